// The loss, the gradients of W2 and b2 (H' D2), and their update. `decoder` is W2 followed by b2.
// `new_tiles` and `new_terms` get them as the next step will read them.
// A pass of passes.cuh that owns items and streams rows.
#include "passes.cuh"

extern "C" __global__ void __launch_bounds__(TILE_THREADS, RESIDENT)
    update_decoder(const Tile* tiles, const float* item_terms, const Tile* hidden,
                   const Terms* row_terms, int row_tiles, const Marks* marks,
                   const State* state_pointer, int batch, float* decoder, long long count,
                   Tile* new_tiles, float* new_terms, Totals* totals) {
  const State state = *state_pointer;
  const int rows = state.batch_rows(batch);
  const float item_term[2] = {item_terms[own_line()], item_terms[own_line() + 8]};
  Sums gradient;
  float loss = 0, bias_gradient[2] = {};
  stream_tiles<true>(
      tiles, {hidden, row_terms, row_tiles, marks},
      [&](int tile, const Stage& stage, Block& cells) {
        UNROLL for (int i = 0; i < 32; ++i) cells[i] = logit_of(cells[i], item_term[i / 2 % 2]);
        if (MULTINOMIAL || (tile + 1) * TILE > rows)  // else the rows' terms are all zero
          UNROLL for (int i = 0; i < 32; ++i) cells[i] += stage.terms.of(i);
        loss += logits_to_deltas(cells, stage.marks.words[threadIdx.x], state);
        UNROLL for (int i = 0; i < 32; ++i) bias_gradient[i / 2 % 2] += cells[i];
        add_product(gradient, Operand(cells), stage.tile);
      });

  const float scale = state.loss_scale / (state.headroom * rows);
  Tile& copy = new_tiles[int64(blockIdx.x) * CHUNKS + blockIdx.z];
  update_weights(gradient, scale / HIDDEN_SCALE, state, batch, decoder, count, totals,
                 [&](int run, Four weights) {
                   store_four(copy, Sums::row(run), Sums::column(run), weights, WEIGHT_SCALE);
                 });
  if (blockIdx.z > 0) return;
  add_to_total(totals->loss, loss, LN_2 * state.loss_scale);
  UNROLL for (int h = 0; h < 2; ++h)
    bias_gradient[h] = scale * warp_reduce<4>(bias_gradient[h], Add());
  const int h = threadIdx.x % 4;
  const int64 item = own_line() + 8 * h;
  if (h < 2 && item < state.items) {
    float* const bias = decoder + int64(state.items) * state.width() + item;
    new_terms[item] =
        LOG2_E * update_bias(h ? bias_gradient[1] : bias_gradient[0], state, batch, bias, count);
  }
}
