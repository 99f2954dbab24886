// What the autoencoder's kernels share. A training step is:
//   encode           H from the sparse rows, and a bit for each stored entry
//   hidden_gradient  D2 W2'   (for the multinomial loss, after a pass for the normaliser)
//   hidden_delta     D1
//   update_encoder   W1 and b1
// and, beside those and the next step's encode,
//   update_decoder   the loss, W2 and b2.
// No sum that feeds the weights depends on timing, so runs repeat bit for bit.
// In tiles, the hidden layer is padded to CHUNKS x WIDTH units. In float32 arrays a row has
// `width` units, the next multiple of four, and W2 is stored by item, like W1.
#pragma once
#include "optimizers.cuh"
#include "tiles.cuh"

constexpr int PADDED_HIDDEN = CHUNKS * WIDTH;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f;

// Powers of two that lift H and W2 clear of float16's underflow. W2 must stay under 1023.
constexpr float HIDDEN_SCALE = 0x1p14f, WEIGHT_SCALE = 0x1p6f;
// The same for D1, each of whose rows also has a scale of its own.
constexpr float DELTA_SCALE = 0x1p5f;

// Everything that may change between two replays of a graph. Mirrored in cuda_kernels.py.
struct State {
  int64 step;          // updates made before the graph's first
  int position, rows;  // of the graph's first batch in the epoch's order; of the whole order
  int batch_size, items, hidden;
  unsigned noise_key, noise_threshold;
  float input_scale;
  int normalize;
  float sparsity_target, sparsity_weight;
  float one_limit, zero_limit;  // a one is active below this logit, and a zero above that, in bits
  float one_weight, zero_weight;  // the loss's two scales, over the larger
  float loss_scale;               // the larger
  float headroom;                 // a power of two that brings the largest D2 near float16's top
  Optimizer optimizer;

  __device__ int first_row(int batch) const { return position + batch * batch_size; }
  __device__ int batch_rows(int batch) const { return min(batch_size, rows - first_row(batch)); }
  __device__ int width() const { return ceil_div(hidden, 4) * 4; }
};

// Which cells of a 64 x 64 result are stored entries: bit i of a thread's word is for its value i.
// A mask of a whole batch is [streamed tile][own tile], in the terms of passes.cuh.
struct alignas(16) Marks {
  unsigned words[TILE_THREADS];
};

__device__ inline void mark_cell(Marks* mask, int own_tiles, unsigned own, unsigned streamed) {
  const unsigned thread = own % TILE / 16 * 32 + own % 8 * 4 + streamed % 8 / 2;
  const unsigned value = streamed % TILE / 8 * 4 + own % 16 / 8 * 2 + streamed % 2;
  atomicOr(mask[int64(streamed / TILE) * own_tiles + own / TILE].words + thread, 1u << value);
}

// Running totals of the data loss and of rows x the regularisation term, spread over several
// addresses so that the additions do not queue.
struct Totals {
  static constexpr int SPREAD = 64;
  double loss[SPREAD], penalty[SPREAD];
};

__device__ inline void add_to_total(double* total, float share, float factor) {
  share = warp_reduce(share, Add());
  if (lane_id() == 0) atomicAdd(total + blockIdx.x % Totals::SPREAD, double(share) * factor);
}

// Units `first` to first + 3 of a table, summed over its rows by a warp. Lane e % 4 gets unit e.
__device__ inline float unit_total(const float* table, int width, int rows, int first) {
  constexpr int IN_FLIGHT = 8;
  Four totals = {};
  DO_NOT_UNROLL for (int start = 0; start < rows; start += 32 * IN_FLIGHT) {
    Four loaded[IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int64 row = start + 32 * i + lane_id(); row < rows)
        loaded[i] = *reinterpret_cast<const Four*>(table + row * width + first);
    __syncwarp();  // keeps the compiler from waiting for each load before it starts the next
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      UNROLL for (int e = 0; e < 4; ++e) totals.at[e] += loaded[i].at[e];
  }
  float mine = 0;
  UNROLL for (int e = 0; e < 4; ++e) {
    const float total = warp_reduce(totals.at[e], Add());
    if (lane_id() % 4 == e) mine = total;
  }
  return mine;
}
