// What the three products of a local layer share. At each position they are, with the patch X,
//
//   y = W X (local_forward.cu),   dW = G X' (local_weights.cu),   dX = W' G (local_input.cu).
//
// x and G come packed with the batch innermost, `pitch` floats a line (local_layout.cu), so that a
// patch is gathered by copying whole lines, BATCH_UNIT floats at a time. Weights are used as they
// lie, WEIGHT_UNIT floats at a time. Operands pass through STAGES stages of shared memory.
#pragma once
#include "geometry.cuh"

// Through a shuffle, so that the compiler knows that all lanes branch alike on it.
__device__ inline unsigned warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// A lane's place in the fragments of a tensor-core product.
__device__ inline int lane_row() { return lane_id() / 4; }
__device__ inline int lane_step() { return lane_id() % 4; }

// Padding that sets four neighbouring lines eight banks apart.
__host__ __device__ constexpr int spread(int floats) { return ceil_div(floats - 8, 16) * 16 + 8; }

// STEPS fragments of SIZE floats a lane, for each of TILES tiles.
template <int TILES, int STEPS, int SIZE>
struct Fragments {
  float high[TILES][STEPS][SIZE], low[TILES][STEPS][SIZE];

  // In MIXED precision, packed values are already ROUNDED.
  template <bool ROUNDED>
  __device__ void set(int tile, int step, int i, float value) {
    high[tile][step][i] = MIXED && ROUNDED ? value : to_tf32(value);
    low[tile][step][i] = value - high[tile][step][i];
  }
};

// sums += a b, in tiles of 16 x 8, over steps of 8. Three products give float32's accuracy. Tensor
// cores round down, which builds up: so in float32, or if the sum is LONG, ordinary units keep it.
template <int M, int N, int STEPS>
__device__ inline void add_product(float (&sums)[M][N][4], const Fragments<M, STEPS, 4>& a,
                                   const Fragments<N, STEPS, 2>& b) {
#ifdef HAS_TF32
  constexpr bool DIRECT = MIXED && !LONG;
  UNROLL for (int n = 0; n < N; ++n)
    UNROLL for (int m = 0; m < M; ++m) {
      float product[4] = {};
      UNROLL for (int s = 0; s < STEPS && !MIXED; ++s) {
        warp_mma_tf32(product, a.low[m][s], b.high[n][s]);
        warp_mma_tf32(product, a.high[m][s], b.low[n][s]);
      }
      UNROLL for (int s = 0; s < STEPS; ++s)
        warp_mma_tf32(DIRECT ? sums[m][n] : product, a.high[m][s], b.high[n][s]);
      UNROLL for (int i = 0; i < 4 && !DIRECT; ++i) sums[m][n][i] += product[i];
    }
#else
  DO_NOT_UNROLL for (int t = 0; t < 4; ++t)
    UNROLL for (int k = 0; k < 2 * STEPS; ++k) {
      float left[M][2];
      UNROLL for (int i = 0; i < 2 * M; ++i)
        left[i / 2][i % 2] = __shfl_sync(ALL_LANES, a.high[i / 2][k / 2][k % 2 * 2 + i % 2], t, 4);
      UNROLL for (int j = 0; j < 2 * N; ++j) {
        const float right =
            __shfl_sync(ALL_LANES, b.high[j / 2][k / 2][k % 2], 8 * lane_step() + j % 2 * 4 + t);
        UNROLL for (int i = 0; i < 2 * M; ++i)
          sums[i / 2][j / 2][i % 2 * 2 + j % 2] += left[i / 2][i % 2] * right;
      }
    }
#endif
}

// Runs copy(step, stage) STAGES - 1 steps ahead of use(step, stage).
template <int STAGE_FLOATS, typename Copy, typename Use>
__device__ inline void pipeline(int first, int end, Copy copy, Use use) {
  const auto stage = [&](int step) {
    return dynamic_shared<float>() + unsigned(step - first) % STAGES * STAGE_FLOATS;
  };
  DO_NOT_UNROLL for (int step = first + 1 - STAGES; step < end; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();  // this step's stage has arrived, and everyone has left the previous one
    if (step + STAGES - 1 < end) copy(step + STAGES - 1, stage(step + STAGES - 1));
    commit_copies();
    if (step >= first) use(step, stage(step));
  }
}

template <int UNIT>
__device__ inline void copy_floats(float* to, const float* from, bool valid) {
  using Unit = Pack<float, UNIT>;
  copy_async(reinterpret_cast<Unit*>(to), reinterpret_cast<const Unit*>(from), valid);
}

// Copies COLUMNS images, from `image` on, of LINES packed lines. source(line) is the line's number
// in the array, or -1 for zeros.
template <int LINES, int PITCH, int COLUMNS, typename Source>
__device__ inline void copy_lines(float* stage, const float* packed, int pitch, int image,
                                  Source source) {
  constexpr int AT_ONCE = COLUMNS < 32 ? COLUMNS : 32, LANES = AT_ONCE / BATCH_UNIT;
  share_out<LINES * LANES>([&](unsigned item) {
    const int line = item / LANES, column = item % LANES * BATCH_UNIT, number = source(line);
    const float* const from = packed + int64(number) * pitch + (image + column);
    float* const to = stage + (line * PITCH + column);
    const int room = number < 0 ? 0 : pitch - image - column;
    UNROLL for (int more = 0; more < COLUMNS; more += AT_ONCE)
      copy_floats<BATCH_UNIT>(to + more, from + more, more < room);
  });
}

struct Column {
  int to, from;
  bool valid;
};

// Copies COLUMNS units of the weights of ROWS filters, from `filter` on. column(number) places one.
template <int ROWS, int PITCH, int COLUMNS, int UNIT, int TEAM, typename Place>
__device__ inline void copy_weights(float* stage, const float* weights, int filter, Place column) {
  constexpr int GROUPS = TEAM < COLUMNS ? 1 : TEAM / COLUMNS;
  share_out<GROUPS * COLUMNS, TEAM>([&](unsigned item) {
    const Column place = column(item % COLUMNS);
    const int row = item / COLUMNS;
    const float* const from = weights + int64(filter + row) * FAN_IN + place.from;
    float* const to = stage + (row * PITCH + place.to);
    UNROLL for (int more = 0; more < ROWS; more += GROUPS)
      if (more + GROUPS <= ROWS || row + more < ROWS)
        copy_floats<UNIT>(to + more * PITCH, from + int64(more) * FAN_IN,
                          place.valid & (FILTERS % ROWS == 0 || filter + row + more < FILTERS));
  });
}

// COUNT inputs of the patches of PLACES neighbouring positions. Their windows overlap, so each row
// of the window is held once, lengthened by EXTRA lines: a position starts a stride further along.
template <int COUNT, int PLACES>
struct Patches {
  static_assert(PLACES == 1 || Across::DILATION == 1);
  static constexpr int SHIFT = (PLACES - 1) * Across::STRIDE;
  static constexpr int EXTRA = ceil_div(SHIFT, 4) * 4;  // keeps neighbours in different banks
  static constexpr int LINES = COUNT + ceil_div(COUNT - 1, Across::WINDOW) * EXTRA + SHIFT;

  int down, across, start;  // the first position and the first input

  // The line of input start + k, at the strip's position `place`.
  __device__ int line(int place, int k) const {
    const unsigned column = unsigned(start) % Across::WINDOW + k;
    return k + column / Across::WINDOW * EXTRA + place * Across::STRIDE;
  }

  __device__ int source(int number) const {
    Digits at{unsigned(start) % Across::WINDOW + number};
    const int column = at.take(Across::WINDOW + EXTRA);
    const int index = input_index(down, across, unsigned(start) / Across::WINDOW + at.rest, column);
    return column < Across::WINDOW + SHIFT & number <= line(PLACES - 1, COUNT - 1) ? index : -1;
  }
};
