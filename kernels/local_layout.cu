// Moves a local layer's arrays between the user's layout, (image, value), and the packed one,
// (value, image), in which lines are `pitch` floats and end in zeros (see local.cuh).
//
// A block transposes IMAGES x VALUES numbers in shared memory.
#include "activations.cuh"
#include "common.cuh"

constexpr int THREADS = 256, TURNS = 8, VALUES = THREADS * TURNS / IMAGES;

// tile(image, value) = read(...), and then write(..., tile(image, value)). PACKING says on which
// side the images are the fast axis.
template <bool PACKING, typename Read, typename Write>
__device__ inline void transpose(unsigned block, int pitch, Read read, Write write) {
  __shared__ float tile[IMAGES][VALUES + 32 / IMAGES];
  const unsigned across = ceil_div(pitch, IMAGES);
  const unsigned image = block % across * IMAGES, value = block / across * VALUES;
  const auto each = [&](bool images_fast, auto visit) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const unsigned i = turn * THREADS + threadIdx.x;
      visit(turn, images_fast ? i % IMAGES : i / VALUES, images_fast ? i / IMAGES : i % VALUES);
    }
  };
  float held[TURNS];
  each(!PACKING, [&](int turn, int n, int v) { held[turn] = read(image + n, value + v); });
  each(!PACKING, [&](int turn, int n, int v) { tile[n][v] = held[turn]; });
  __syncthreads();
  each(PACKING, [&](int, int n, int v) { write(image + n, value + v, tile[n][v]); });
}

// Packs x and, in the blocks after `x_blocks`, G = dy * slope(y).
extern "C" __global__ void __launch_bounds__(THREADS)
    pack(int batch, int pitch, int x_blocks, const float* x, int inputs, float* packed_x,
         const float* dy, const float* y, int outputs, float* packed_g) {
  const bool gradient = blockIdx.x >= x_blocks;
  const unsigned count = gradient ? outputs : inputs;
  const float* const source = gradient ? dy : x;
  float* const packed = gradient ? packed_g : packed_x;
  transpose<true>(
      blockIdx.x - gradient * x_blocks, pitch,
      [&](unsigned n, unsigned v) {
        const bool real = n < batch & v < count;
        const float value = real ? source[n * count + v] : 0;
        const float output = real & gradient ? y[n * count + v] : 0;
        return gradient ? value * slope(output) : value;
      },
      [&](unsigned n, unsigned v, float value) {
        if (n < pitch & v < count) packed[int64(v) * pitch + n] = MIXED ? to_tf32(value) : value;
      });
}

// y = activate(bias + the sum of the SPLITS). Each bias serves `run` outputs in a row.
extern "C" __global__ void __launch_bounds__(THREADS)
    finish(int batch, int pitch, const float* sums, int outputs, const float* biases, unsigned run,
           float* y) {
  transpose<false>(
      blockIdx.x, pitch,
      [&](unsigned n, unsigned v) {
        const bool real = n < batch & v < outputs;
        const float* const first = sums + int64(v) * pitch + n;
        float sum = 0;
        UNROLL for (int split = 0; split < SPLITS; ++split)
          sum += real ? first[int64(split) * outputs * pitch] : 0;
        return sum;
      },
      [&](unsigned n, unsigned v, float z) {
        const float bias = biases && v < outputs ? __ldg(biases + v / run) : 0;
        if (n < batch & v < outputs) y[n * outputs + v] = activate(z + bias);
      });
}

// Adds up the splits of the weights' gradient and, after them, of the biases'. Eight lanes share a
// value, as there are many splits only where there are few values.
extern "C" __global__ void __launch_bounds__(THREADS)
    join_splits(int splits, const float* weight_parts, long long weight_count,
                const float* bias_parts, int bias_count, float* weights, int add_to_weights,
                float* biases, int add_to_biases) {
  int64 i = (int64(blockIdx.x) * THREADS + threadIdx.x) / 8;
  const bool bias = i >= weight_count;
  const int64 count = bias ? bias_count : weight_count;
  const float* const parts = bias ? bias_parts : weight_parts;
  i -= bias * weight_count;
  float sum = 0;
  UNROLL_BY(8) for (int split = threadIdx.x % 8; split < (i < count ? splits : 0); split += 8)
    sum += parts[split * count + i];
  sum = warp_reduce<8>(sum, Add());
  float* const out = (bias ? biases : weights) + i;
  if (i < count && threadIdx.x % 8 == 0)
    *out = (bias ? add_to_biases : add_to_weights) ? *out + sum : sum;
}
