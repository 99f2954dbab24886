// The gradients of W1 and b1, and their update. `encoder` is W1 followed by b1.
// A pass of passes.cuh that owns items and streams rows of D1. The noisy input arrives as bits and
// is spelled out in registers. Tensor cores multiply its zeros faster than a sparse loop can skip
// them, and a popular item costs no more than any other. Further blocks take b1, 16 units each.
#include "passes.cuh"

extern "C" __global__ void __launch_bounds__(TILE_THREADS, RESIDENT)
    update_encoder(const Tile* delta_tiles, const Terms* delta_terms, int row_tiles,
                   const Marks* kept, const float* deltas, const State* state_pointer, int batch,
                   float* encoder, long long count, Totals* totals) {
  const State state = *state_pointer;
  const int rows = state.batch_rows(batch), item_tiles = gridDim.x - WIDTH / 16;
  if (blockIdx.x >= item_tiles) {
    const int first = blockIdx.z * WIDTH + (blockIdx.x - item_tiles) * 16 + threadIdx.x / 32 * 4;
    if (first >= state.hidden) return;
    const float gradient = unit_total(deltas, state.width(), rows, first) / rows;
    float* const bias = encoder + int64(state.items) * state.width() + first + lane_id();
    if (lane_id() < 4) update_bias(gradient, state, batch, bias, count);
    return;
  }
  Sums gradient;
  stream_tiles<false>(nullptr, {delta_tiles, delta_terms, row_tiles, kept, item_tiles},
                      [&](int, const Stage& stage, Block& cells) {
                        const unsigned ones = stage.marks.words[threadIdx.x];
                        UNROLL for (int i = 0; i < 32; ++i) {
                          const float term = stage.terms.of(i);
                          cells[i] = has_bit(ones, i) ? term : 0;
                        }
                        add_product(gradient, Operand(cells), stage.tile);
                      });
  const float scale = 1 / (DELTA_SCALE * rows);
  update_weights(gradient, scale, state, batch, encoder, count, totals, [](int, Four) {});
}
