// What the autoencoder's kernels share. A training step is:
//   encode          H from the sparse rows, and a bit for each stored entry
//   decode          the gradient of H (for the multinomial loss, after a pass for the normaliser)
//   hidden_delta    D1                      | decode   the gradient of W2, the loss, W2's update
//   update_encoder  W1's gradient and update |
// The two columns run side by side. No sum depends on timing, so runs repeat bit for bit.
// The hidden layer is padded to CHUNKS x WIDTH units, and rows and items to whole tiles.
#pragma once
#include "optimizers.cuh"
#include "tiles.cuh"

constexpr int PADDED_HIDDEN = CHUNKS * WIDTH;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f;

// Powers of two that lift H and W2 clear of float16's underflow. W2 must stay under 1023.
constexpr float HIDDEN_SCALE = 0x1p14f, WEIGHT_SCALE = 0x1p6f;

// Everything that may change between two replays of a graph. Mirrored in autoencoder/cuda.py.
struct State {
  int64 step;            // updates made before the graph's first
  int position, rows;    // of the graph's first batch in the epoch's order; of the whole order
  int batch_size, items, hidden;
  unsigned noise_key, noise_threshold;
  float input_scale;
  int normalize;
  float sparsity_target, sparsity_weight;
  float one_limit, zero_limit;  // a cell is active if its logit, in bits and negated for a one, is above
  float one_scale, zero_scale;
  float delta_scale;            // a power of two that brings the largest delta near float16's top
  Optimizer optimizer;

  __device__ int first_row(int batch) const { return position + batch * batch_size; }
  __device__ int batch_rows(int batch) const { return min(batch_size, rows - first_row(batch)); }
  __device__ int row_tiles() const { return ceil_div(batch_size, TILE); }
  __device__ int item_tiles() const { return ceil_div(items, TILE); }
};

// A step's zero-initialised workspace. There are two, and each step clears the next one's.
struct Marks {
  // X as bits, for blocks that own rows and for blocks that own items: [streamed tile][own tile]
  // [thread], with bit i for value i of the thread's result.
  unsigned *by_row, *by_item;
  unsigned* kept;         // [item][row / 32]: the rows that still hold the item after the noise
  uint64* hidden_totals;  // [unit]: the batch's sum of H, in fixed point, so that order is no matter
  int64 words;

  static constexpr float FIXED_ONE = 0x1p38f;

  __device__ Marks(uint64* start, const State& state) {
    const int64 mask = int64(state.item_tiles()) * state.row_tiles() * TILE;
    by_row = reinterpret_cast<unsigned*>(start), by_item = by_row + 2 * mask, kept = by_item + 2 * mask;
    hidden_totals = start + 3 * mask;
    words = 3 * mask + PADDED_HIDDEN;
  }
};

// Running totals of the data loss and of rows x the regularisation term.
struct Totals {
  double loss, penalty;
};

__device__ inline void add_to_total(double* total, float share, float factor) {
  share = block_reduce(share, Add());
  if (threadIdx.x == 0) atomicAdd(total, double(share) * factor);
}
