// A local layer with so few weights a position that packing would cost more than the products.
// One launch goes forward and one back, in float32, on the arrays as the user has them.
//
// Shared memory holds images in fours, so that one read feeds four sums. Going forward, a block
// takes STRIP positions, which follow each other in row order, and QUADS fours. For dW it takes
// WEIGHT_STRIP positions through the batch, WEIGHT_QUADS fours at a time. For dx it owns
// TILE_H x TILE_W pixels of INPUT_QUADS fours: it forms W' G at each position that touches them,
// and then each pixel gathers its share.
#include "activations.cuh"
#include "geometry.cuh"

// A patch ends in a 1, whose weight is the bias. Odd pitches spread positions over the banks.
constexpr int TERMS = FAN_IN + 1, PATCH_PITCH = TERMS | 1, FILTER_PITCH = FILTERS | 1;
constexpr int WEIGHTS = FILTERS * FAN_IN;

#define EACH_OF_FOUR UNROLL for (int n = 0; n < 4; ++n)

// The images from `first` on.
struct Images {
  int first, batch;

  __device__ bool has(int quad, int n) const { return first + 4 * quad + n < batch; }
  __device__ unsigned index(int quad, int n, unsigned size, int value) const {
    return (first + 4 * quad + n) * size + value;
  }

  // Zeros if `value` is negative.
  __device__ Four read(const float* array, int quad, int size, int value) const {
    Four four;
    EACH_OF_FOUR four.at[n] =
        value >= 0 & has(quad, n) ? __ldg(array + index(quad, n, size, value)) : 0;
    return four;
  }
};

// patches[quad][place][input]
template <int PLACES, int FOURS>
__device__ inline void stage_patches(Four* patches, const float* x, Images images, int first) {
  share_out<FOURS * PLACES * TERMS>([&](unsigned item) {
    Digits at{item};
    const unsigned k = at.take(TERMS), place = at.take(PLACES), position = first + place;
    const int index = input_index(position / Across::OUTPUTS, position % Across::OUTPUTS,
                                  k / Across::WINDOW, k % Across::WINDOW);
    const Four four = images.read(x, at.rest, INPUTS, index);
    patches[item / TERMS * PATCH_PITCH + k] = k == FAN_IN ? Four{1, 1, 1, 1} : four;
  });
}

// gradients[quad][place][filter]; position(place) is -1 where there is none.
template <int PLACES, int FOURS, typename Position>
__device__ inline void stage_gradients(Four* gradients, const float* dy, const float* y,
                                       Images images, Position position) {
  share_out<FOURS * FILTERS * PLACES>([&](unsigned item) {
    Digits at{item};
    const int place = at.take(PLACES), f = at.take(FILTERS), quad = at.rest;
    const int index = position(place) < 0 ? -1 : f * POSITIONS + position(place);
    Four four = images.read(dy, quad, OUTPUTS, index);
    const Four outputs = images.read(y, quad, OUTPUTS, index);
    EACH_OF_FOUR four.at[n] *= slope(outputs.at[n]);
    gradients[(quad * PLACES + place) * FILTER_PITCH + f] = four;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    thin_forward(const float* x, const float* weights, const float* biases, int batch, float* y) {
  Digits block{blockIdx.x};
  const int first = block.take(ceil_div(POSITIONS, STRIP)) * STRIP;
  const Images images{int(block.rest) * 4 * QUADS, batch};
  Four* const patches = dynamic_shared<Four>();
  float* const staged = reinterpret_cast<float*>(patches + QUADS * STRIP * PATCH_PITCH);
  constexpr int WEIGHT_PITCH = FILTERS * TERMS | 1;

  share_out<STRIP * WEIGHTS>([&](unsigned item) {
    Digits at{item};
    const int k = at.take(FAN_IN), f = at.take(FILTERS), place = at.rest;
    copy_async(staged + place * WEIGHT_PITCH + f * TERMS + k,
               weights + first * POSITION_STRIDE + item, first + place < POSITIONS);
  });
  share_out<FILTERS * STRIP>([&](unsigned item) {
    const int place = item % STRIP, f = item / STRIP;
    copy_async(staged + place * WEIGHT_PITCH + f * TERMS + FAN_IN,
               biases + f * POSITIONS + first + place, biases && first + place < POSITIONS);
  });
  commit_copies();
  stage_patches<STRIP, QUADS>(patches, x, images, first);
  await_copies<0>();
  __syncthreads();

  share_out<QUADS * FILTERS * STRIP>([&](unsigned item) {
    Digits at{item};
    const int place = at.take(STRIP), f = at.take(FILTERS), quad = at.rest;
    Four sums{};
    UNROLL_BY(32) for (int k = 0; k < TERMS; ++k) {
      const float weight = staged[place * WEIGHT_PITCH + f * TERMS + k];
      const Four four = patches[(quad * STRIP + place) * PATCH_PITCH + k];
      EACH_OF_FOUR sums.at[n] += weight * four.at[n];
    }
    EACH_OF_FOUR if (first + place < POSITIONS && images.has(quad, n))
        y[images.index(quad, n, OUTPUTS, f * POSITIONS + first + place)] = activate(sums.at[n]);
  });
}

struct Gradient {
  float* values;
  bool add;

  __device__ void store(int64 index, float value) const { put<1>(values + index, {value}, add); }
};

__device__ inline void weight_gradient(int first, const float* dy, const float* x, const float* y,
                                       int batch, Gradient dweight, Gradient dbias) {
  constexpr int ITEMS = WEIGHT_STRIP * FILTERS * TERMS, TURNS = ceil_div(ITEMS, THREADS);
  Four* const patches = dynamic_shared<Four>();
  Four* const gradients = patches + WEIGHT_QUADS * WEIGHT_STRIP * PATCH_PITCH;
  float sums[TURNS] = {};
  const auto each_sum = [&](auto visit) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      Digits at{turn * THREADS + threadIdx.x % THREADS};
      const int k = at.take(TERMS), f = at.take(FILTERS), place = at.rest;
      if (place < WEIGHT_STRIP && first + place < POSITIONS) visit(sums[turn], place, f, k);
    }
  };
  DO_NOT_UNROLL for (Images images{0, batch}; images.first < batch;
       images.first += 4 * WEIGHT_QUADS) {
    stage_patches<WEIGHT_STRIP, WEIGHT_QUADS>(patches, x, images, first);
    stage_gradients<WEIGHT_STRIP, WEIGHT_QUADS>(gradients, dy, y, images, [&](int place) {
      return first + place < POSITIONS ? first + place : -1;
    });
    __syncthreads();
    each_sum([&](float& sum, int place, int f, int k) {
      Four parts{};
      UNROLL for (int quad = 0; quad < WEIGHT_QUADS; ++quad) {
        const Four g = gradients[(quad * WEIGHT_STRIP + place) * FILTER_PITCH + f];
        const Four four = patches[(quad * WEIGHT_STRIP + place) * PATCH_PITCH + k];
        EACH_OF_FOUR parts.at[n] += g.at[n] * four.at[n];
      }
      sum += (parts.at[0] + parts.at[1]) + (parts.at[2] + parts.at[3]);
    });
    __syncthreads();
  }
  each_sum([&](float sum, int place, int f, int k) {
    if (k == FAN_IN)
      dbias.store(f * POSITIONS + first + place, sum);
    else
      dweight.store((first + place) * POSITION_STRIDE + f * FAN_IN + k, sum);
  });
}

__device__ inline void input_gradient(Digits block, const float* dy, const float* weights,
                                      const float* y, int batch, Gradient dx) {
  constexpr int ROWS = Down::touching(TILE_H), COLUMNS = Across::touching(TILE_W);
  constexpr int PLACES = ROWS * COLUMNS;
  const int left = block.take(ceil_div(Across::SIZE, TILE_W)) * TILE_W;
  const int top = block.take(ceil_div(Down::SIZE, TILE_H)) * TILE_H;
  const Images images{int(block.rest) * 4 * INPUT_QUADS, batch};
  const int down = Down::position_from(top - Down::REACH);
  const int across = Across::position_from(left - Across::REACH);
  const auto position = [&](unsigned place) {
    const int i = down + place / COLUMNS, j = across + place % COLUMNS;
    return i < Down::OUTPUTS & j < Across::OUTPUTS ? i * Across::OUTPUTS + j : -1;
  };
  Four* const shares = dynamic_shared<Four>();
  Four* const gradients = shares + INPUT_QUADS * PLACES * PATCH_PITCH;

  stage_gradients<PLACES, INPUT_QUADS>(gradients, dy, y, images, position);
  __syncthreads();
  share_out<PLACES * FAN_IN>([&](unsigned item) {
    const int k = item % FAN_IN, place = item / FAN_IN;
    const float* const column = weights + max(position(place), 0) * POSITION_STRIDE + k;
    Four sums[INPUT_QUADS] = {};
    UNROLL_BY(16) for (int f = 0; f < FILTERS; ++f) {
      const float weight = __ldg(column + f * FAN_IN);
      UNROLL for (int quad = 0; quad < INPUT_QUADS; ++quad) {
        const Four g = gradients[(quad * PLACES + place) * FILTER_PITCH + f];
        EACH_OF_FOUR sums[quad].at[n] += weight * g.at[n];
      }
    }
    UNROLL for (int quad = 0; quad < INPUT_QUADS; ++quad)
      shares[(quad * PLACES + place) * PATCH_PITCH + k] = sums[quad];
  });
  __syncthreads();
  share_out<INPUT_QUADS * CHANNELS * TILE_H * TILE_W>([&](unsigned item) {
    Digits at{item};
    const int t = left + at.take(TILE_W), r = top + at.take(TILE_H);
    const int c = at.take(CHANNELS), quad = at.rest;
    if (r >= Down::SIZE || t >= Across::SIZE) return;
    Four sums{};
    Down::for_each_window(r, [&](int i, int u) {
      Across::for_each_window(t, [&](int j, int v) {
        const int place = (i - down) * COLUMNS + j - across, k = c * TAPS + u * Across::WINDOW + v;
        const Four share = shares[(quad * PLACES + place) * PATCH_PITCH + k];
        EACH_OF_FOUR sums.at[n] += share.at[n];
      });
    });
    EACH_OF_FOUR if (images.has(quad, n))
        dx.store(images.index(quad, n, INPUTS, c * PIXELS + r * Across::SIZE + t), sums.at[n]);
  });
}

// The first blocks do dW and db, and any others dx.
extern "C" __global__ void __launch_bounds__(THREADS)
    thin_backward(const float* dy, const float* x, const float* weights, const float* y, int batch,
                  float* dx, int add_to_dx, float* dweight, int add_to_dweight, float* dbias,
                  int add_to_dbias) {
  constexpr int STRIPS = ceil_div(POSITIONS, WEIGHT_STRIP);
  if (blockIdx.x < STRIPS)
    weight_gradient(blockIdx.x * WEIGHT_STRIP, dy, x, y, batch, {dweight, add_to_dweight != 0},
                    {dbias, add_to_dbias != 0});
  else
    input_gradient({blockIdx.x - STRIPS}, dy, weights, y, batch, {dx, add_to_dx != 0});
}
