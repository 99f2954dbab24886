// The gradient of H, D2 W2', as `shares` (row x split x unit) that hidden_delta adds up.
// A pass of passes.cuh that owns rows and streams items.
#include "passes.cuh"

extern "C" __global__ void __launch_bounds__(TILE_THREADS, RESIDENT)
    hidden_gradient(const Tile* hidden, const float* row_terms, const Tile* decoder,
                    const Terms* item_terms, int item_tiles, const Marks* marks,
                    const State* state_pointer, float* shares) {
  const State state = *state_pointer;
  const float row_term[2] = {row_terms[own_line()], row_terms[own_line() + 8]};
  Sums gradient;
  stream_tiles<true>(
      hidden, {decoder, item_terms, item_tiles, marks}, [&](int, const Stage& stage, Block& cells) {
        UNROLL for (int i = 0; i < 32; ++i) {
          cells[i] = logit_of(cells[i], stage.terms.of(i));
          if (MULTINOMIAL)
            cells[i] += row_term[i / 2 % 2];  // else hidden_delta sees to the padding
        }
        logits_to_deltas(cells, stage.marks.words[threadIdx.x], state);
        add_product(gradient, Operand(cells), stage.tile);
      });

  const int width = state.width();
  const float scale = state.loss_scale / (WEIGHT_SCALE * state.headroom);
  UNROLL for (int run = 0; run < Sums::RUNS; ++run) {
    const int64 share = (own_line() + Sums::half(run) * 8) * gridDim.y + blockIdx.y;
    const int unit = blockIdx.z * WIDTH + Sums::column(run);
    if (unit < width)
      *reinterpret_cast<Four*>(shares + share * width + unit) = gradient.values(run, scale);
  }
}
