// A local layer's sums, packed: sums[split][filter][position][image] (see local.cuh).
//
// A block takes STRIP neighbouring positions, with WARPS_F x WARPS_B warps for each. A warp holds
// TILES_F x TILES_B tiles of 16 filters x 8 images. Inputs come DEPTH at a time, and blockIdx.y
// splits them when there are too few tiles to fill the card.
#include "local.cuh"

using Inputs = Patches<DEPTH, STRIP>;

constexpr int HEIGHT = WARPS_F * TILES_F * 16, WIDTH = WARPS_B * TILES_B * 8;
constexpr int WEIGHT_PITCH = DEPTH + 4, INPUT_PITCH = spread(WIDTH);
constexpr int WEIGHT_FLOATS = STRIP * HEIGHT * WEIGHT_PITCH;
constexpr int STEPS = 2;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    local_forward(const float* x, const float* weights, int pitch, int turns, float* out) {
  Digits block{blockIdx.x}, warp{warp_id()};
  const int image = block.take(ceil_div(pitch, WIDTH)) * WIDTH;
  const int filter = block.take(ceil_div(FILTERS, HEIGHT)) * HEIGHT;
  const int across = block.take(ceil_div(Across::OUTPUTS, STRIP)) * STRIP, down = block.rest;
  const int left = warp.take(WARPS_B) * TILES_B * 8, top = warp.take(WARPS_F) * TILES_F * 16;
  const int place = warp.take(STRIP), position = down * Across::OUTPUTS + across;
  const bool busy = across + place < Across::OUTPUTS;
  const int own_weights = place * HEIGHT * WEIGHT_PITCH;
  weights += (position + place) * POSITION_STRIDE;

  const auto copy = [&](int turn, float* stage) {
    const Inputs inputs{down, across, turn * DEPTH};
    copy_weights<HEIGHT, WEIGHT_PITCH, DEPTH / WEIGHT_UNIT, WEIGHT_UNIT, THREADS / STRIP>(
        stage + own_weights, weights + inputs.start, filter, [&](int unit) {
          const int k = unit * WEIGHT_UNIT;
          return Column{k, k, busy && k < FAN_IN - inputs.start};
        });
    copy_lines<Inputs::LINES, INPUT_PITCH, WIDTH>(stage + WEIGHT_FLOATS, x, pitch, image,
                                                  [&](int line) { return inputs.source(line); });
  };

  float sums[TILES_F][TILES_B][4] = {};
  const auto use = [&](int turn, const float* stage) {
    const Inputs inputs{down, across, turn * DEPTH};
    const float* const ws =
        stage + own_weights + (top + lane_id() % 16) * WEIGHT_PITCH + lane_id() / 16 * 4;
    const float* const xs = stage + WEIGHT_FLOATS + left + lane_row();
    UNROLL for (int k = 0; k < DEPTH; k += 8 * STEPS) {
      Fragments<TILES_F, STEPS, 4> a;
      Fragments<TILES_B, STEPS, 2> b;
      UNROLL for (int s = 0; s < STEPS; ++s) {
        UNROLL for (int m = 0; m < TILES_F; ++m) {
          unsigned bits[4];
          load_matrices<false>(bits, ws + 16 * m * WEIGHT_PITCH + k + 8 * s);
          UNROLL for (int i = 0; i < 4; ++i) a.set<false>(m, s, i, from_bits(bits[i]));
        }
        UNROLL for (int i = 0; i < 2; ++i) {
          const int line = inputs.line(place, k + 8 * s + 4 * i + lane_step());
          UNROLL for (int n = 0; n < TILES_B; ++n)
            b.set<true>(n, s, i, xs[line * INPUT_PITCH + 8 * n]);
        }
      }
      add_product(sums, a, b);
    }
  };
  const int first = blockIdx.y * turns;
  pipeline<WEIGHT_FLOATS + Inputs::LINES * INPUT_PITCH>(
      first, min(first + turns, ceil_div(FAN_IN, DEPTH)), copy, use);

  constexpr int RUN = BATCH_UNIT == 1 ? 1 : 2;
  using Run = Pack<float, RUN>;
  UNROLL for (int row = 0; row < 2 * TILES_F; ++row) {
    const int f = filter + top + 8 * row + lane_row(), column = image + left + 2 * lane_step();
    float* const line =
        out + (int64(blockIdx.y) * OUTPUTS + f * POSITIONS + position + place) * pitch + column;
    UNROLL for (int n = 0; n < TILES_B; ++n)
      if (busy && f < FILTERS && column + 8 * n < pitch) {
        Run run;
        UNROLL for (int i = 0; i < RUN; ++i) run.at[i] = sums[row / 2][n][row % 2 * 2 + i];
        *reinterpret_cast<Run*>(line + 8 * n) = run;
      }
  }
}
