// The gradients of a local layer's weights and biases (see local.cuh).
//
// A block takes STRIP neighbouring positions, with WARPS_F x WARPS_K warps for each. A warp holds
// TILES_F x TILES_K tiles of 16 filters x 8 inputs. Images come 16 at a time, and with SHARED
// weights the sum runs on through every position. blockIdx.y splits a sum that is too long for so
// few tiles; each split then writes a copy of its own.
#include "local.cuh"

constexpr int HEIGHT = WARPS_F * TILES_F * 16, WIDTH = WARPS_K * TILES_K * 8;
static_assert(!SHARED || STRIP == 1);

using Inputs = Patches<WIDTH, STRIP>;

// A stage holds G's lines and then the patches'.
constexpr int DEPTH = 16, GRADIENT_LINES = STRIP * HEIGHT;
constexpr int64 WEIGHTS = int64(SHARED ? 1 : POSITIONS) * FILTERS * FAN_IN;
constexpr int BIASES = SHARED ? FILTERS : OUTPUTS;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    local_weights(const float* x, const float* g, int pitch, int turns, float* weights,
                  int add_to_weights, float* biases, int add_to_biases) {
  Digits block{blockIdx.x}, warp{warp_id()};
  const int start = block.take(ceil_div(FAN_IN, WIDTH)) * WIDTH;
  const int filter = block.take(ceil_div(FILTERS, HEIGHT)) * HEIGHT;
  const int across = block.take(ceil_div(Across::OUTPUTS, STRIP)) * STRIP, down = block.rest;
  const int left = warp.take(WARPS_K) * TILES_K * 8, top = warp.take(WARPS_F) * TILES_F * 16;
  const int place = warp.take(STRIP), chunks = ceil_div(pitch, DEPTH);
  const bool sums_biases = start + left == 0;

  const auto copy = [&](int turn, float* stage) {
    Digits at{unsigned(turn)};
    const int image = (SHARED ? at.take(chunks) : turn) * DEPTH;
    const int j = SHARED ? at.take(Across::OUTPUTS) : across, i = SHARED ? at.rest : down;
    const auto gradient = [&](unsigned line) {
      const int f = filter + line % HEIGHT, column = j + line / HEIGHT;
      const bool real = f < FILTERS & column < Across::OUTPUTS;
      return real ? f * POSITIONS + i * Across::OUTPUTS + column : -1;
    };
    const auto input = [&](int line) { return Inputs{i, j, start}.source(line); };
    copy_lines<GRADIENT_LINES, DEPTH, DEPTH>(stage, g, pitch, image, gradient);
    copy_lines<Inputs::LINES, DEPTH, DEPTH>(stage + DEPTH * GRADIENT_LINES, x, pitch, image, input);
  };

  // Each two tiles interleave their inputs, which leaves a lane with runs of four.
  const Inputs inputs{down, across, start};
  const int own_input = left + lane_row() / 2 * 4 + lane_row() % 2;
  float sums[TILES_F][TILES_K][4] = {}, bias_sums[2 * TILES_F] = {};
  const auto use = [&](int, const float* stage) {
    const auto read = [&](int line) {
      return reinterpret_cast<const Four*>(stage)[4 * line + lane_step()];
    };
    Fragments<TILES_F, 2, 4> a;
    Fragments<TILES_K, 2, 2> b;
    UNROLL for (int row = 0; row < 2 * TILES_F; ++row) {
      const Four four = read(place * HEIGHT + top + 8 * row + lane_row());
      UNROLL for (int i = 0; i < 4; ++i)
        a.set<true>(row / 2, i / 2, i % 2 * 2 + row % 2, four.at[i]);
      bias_sums[row] += (four.at[0] + four.at[1]) + (four.at[2] + four.at[3]);
    }
    UNROLL for (int n = 0; n < TILES_K; ++n) {
      const Four four =
          read(GRADIENT_LINES + inputs.line(place, own_input + n / 2 * 16 + n % 2 * 2));
      UNROLL for (int i = 0; i < 4; ++i) b.set<true>(n, i / 2, i % 2, four.at[i]);
    }
    add_product(sums, a, b);
  };
  const int first = blockIdx.y * turns, all = chunks * (SHARED ? POSITIONS : 1);
  constexpr int STAGE = DEPTH * (GRADIENT_LINES + Inputs::LINES);
  pipeline<STAGE>(first, min(first + turns, all), copy, use);

  const int position = down * Across::OUTPUTS + across + place, k = start + left + 4 * lane_step();
  weights += blockIdx.y * WEIGHTS + position * POSITION_STRIDE + k;
  biases += int64(blockIdx.y) * BIASES + position;
  UNROLL for (int row = 0; row < 2 * TILES_F; ++row) {
    const int f = filter + top + 8 * row + lane_row();
    const float bias = warp_reduce<4>(bias_sums[row], Add());
    if (f >= FILTERS || across + place >= Across::OUTPUTS) continue;
    if (sums_biases && lane_step() == 0)
      put<1>(biases + f * (SHARED ? 1 : POSITIONS), {bias}, add_to_biases);
    UNROLL for (int more = 0; more < 4 * (TILES_K / 2); more += WEIGHT_UNIT) {
      Pack<float, WEIGHT_UNIT> run;
      UNROLL for (int i = more; i < more + WEIGHT_UNIT; ++i)
        run.at[i - more] = sums[row / 2][i / 2][row % 2 * 2 + i % 2];
      const int offset = more / 4 * 16 + more % 4;
      if (offset < FAN_IN - k) put(weights + f * FAN_IN + offset, run, add_to_weights);
    }
  }
}
