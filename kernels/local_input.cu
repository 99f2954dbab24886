// The gradient of a local layer's input (see local.cuh).
//
// A block owns TILE_H x TILE_W pixels of some channels and images, and keeps their sums in
// registers, so there is no scatter and no atomic. It goes through the positions whose windows
// touch those pixels, DEPTH filters at a time, and stages the part of the window that can touch
// them. Each of its WARPS_B x WARPS_C x WARPS_H warps holds TILES_B x TILES_C tiles of 16 images x
// 8 channels for each pixel of every WARPS_H-th row. The result is transposed in shared memory.
#include "local.cuh"

// One axis of the tile: COUNT pixels from `first` on.
template <typename Along, int COUNT>
struct Span {
  static constexpr int DILATION = Along::DILATION;
  static constexpr bool WHOLE = ceil_div(COUNT, DILATION) >= Along::WINDOW;
  static constexpr int PART = WHOLE ? Along::WINDOW : ceil_div(COUNT, DILATION);
  // If the tile can fall between two taps, the positions that touch it come in a run for each tap.
  static constexpr bool GAPS = DILATION > COUNT;
  static constexpr int RUN = ceil_div(COUNT, Along::STRIDE);

  int first;

  __device__ int visits() const {
    if (GAPS) return Along::WINDOW * RUN;
    return max(min(Along::position_from(first + COUNT), Along::OUTPUTS) - position(0), 0);
  }

  __device__ int position(unsigned visit) const {
    if (GAPS) return Along::position_from(first - int(visit / RUN) * DILATION) + visit % RUN;
    return Along::position_from(first - Along::REACH) + visit;
  }

  struct Window {
    int position, tap, pixel;  // the first tap that is staged, and where in the tile it falls
    bool exists;

    __device__ bool touches(int part) const {
      return exists & tap + part < Along::WINDOW & unsigned(pixel + part * DILATION) < COUNT;
    }

    // Which staged tap falls on this pixel of the tile, or -1.
    __device__ int part_at(int place) const {
      const unsigned offset = place - pixel, part = offset / DILATION;
      return exists & offset % DILATION == 0 & part < min(PART, Along::WINDOW - tap) ? part : -1;
    }
  };

  __device__ Window window(unsigned visit) const {
    const int at = position(visit), short_by = max(first - Along::pixel(at), 0);
    const int tap = WHOLE ? 0 : GAPS ? visit / RUN : ceil_div(short_by, DILATION);
    return {at, tap, Along::pixel(at, tap) - first, !GAPS || at < Along::OUTPUTS};
  }
};

using Rows = Span<Down, TILE_H>;
using Columns = Span<Across, TILE_W>;

constexpr int IMAGES = WARPS_B * TILES_B * 16, PLANES = WARPS_C * TILES_C * 8;
constexpr int OWN_ROWS = ceil_div(TILE_H, WARPS_H), FILTER_TURNS = ceil_div(FILTERS, DEPTH);
// Channels an odd distance apart lie in different banks. Whole windows that do so as they lie in
// memory are copied as they lie.
constexpr int PART = Rows::PART * Columns::PART, PART_PITCH = PART | 1;
constexpr bool AS_STORED = PART_PITCH == TAPS && Rows::WHOLE && Columns::WHOLE;
constexpr int UNIT = AS_STORED ? WEIGHT_UNIT : 1;
constexpr int WEIGHT_PITCH = spread(PLANES * PART_PITCH), GRADIENT_PITCH = spread(IMAGES);
constexpr int STEPS = DEPTH == 16 || TILES_B * TILES_C > 2 ? 2 : 4;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    local_input(const float* g, const float* weights, int pitch, int batch, float* out, int add) {
  Digits block{blockIdx.x}, warp{threadIdx.x / 32};
  const int image = block.take(ceil_div(pitch, IMAGES)) * IMAGES;
  const int channel = block.take(ceil_div(CHANNELS, PLANES)) * PLANES;
  const Columns columns{block.take(ceil_div(Across::SIZE, TILE_W)) * TILE_W};
  const Rows rows{int(block.rest) * TILE_H};
  const int own_image = warp.take(WARPS_B) * TILES_B * 16;
  const int own_plane = warp.take(WARPS_C) * TILES_C * 8, own_row = warp.take(WARPS_H);
  const int width = columns.visits();

  // Counts through filters, then columns and rows of positions, with no division.
  struct Cursor {
    int filter, across, down;
  } ahead{}, now{};
  const auto advance = [&](Cursor& at) {
    if ((at.filter += DEPTH) < FILTERS) return;
    at.filter = 0;
    if (++at.across == width) at.across = 0, ++at.down;
  };

  const auto copy = [&](int, float* stage) {
    const auto v = rows.window(ahead.down);
    const auto h = columns.window(ahead.across);
    const int position = v.position * Across::OUTPUTS + h.position, filter = ahead.filter;
    const int corner = channel * TAPS + v.tap * Across::WINDOW + h.tap;
    const bool exists = v.exists & h.exists;
    copy_weights<DEPTH, WEIGHT_PITCH, PLANES * PART / UNIT, UNIT, THREADS>(
        stage, weights + position * POSITION_STRIDE + corner, filter, [&](unsigned unit) {
          if (const int k = unit * UNIT; AS_STORED)
            return Column{k, k, exists && k < FAN_IN - corner};
          Digits at{unit};
          const int t = at.take(Columns::PART), r = at.take(Rows::PART), c = at.rest;
          return Column{c * PART_PITCH + r * Columns::PART + t, c * TAPS + r * Across::WINDOW + t,
                        channel + c < CHANNELS && v.touches(r) && h.touches(t)};
        });
    copy_lines<DEPTH, IMAGES>(
        g, pitch, image,
        [&](int f) {
          return exists & filter + f < FILTERS ? (filter + f) * POSITIONS + position : -1;
        },
        [&](int f, int n) { return stage + DEPTH * WEIGHT_PITCH + f * GRADIENT_PITCH + n; });
    advance(ahead);
  };

  float sums[OWN_ROWS][TILE_W][TILES_B][TILES_C][4] = {};
  const auto use = [&](int, const float* stage) {
    const auto v = rows.window(now.down);
    const auto h = columns.window(now.across);
    DO_NOT_UNROLL for (int f = lane_step(); f - lane_step() < DEPTH; f += 8 * STEPS) {
      const float* const ws = stage + f * WEIGHT_PITCH + (own_plane + lane_row()) * PART_PITCH;
      const float* const gs =
          stage + DEPTH * WEIGHT_PITCH + f * GRADIENT_PITCH + own_image + lane_row();
      Fragments<TILES_B, STEPS, 4> a;
      UNROLL for (int m = 0; m < TILES_B; ++m)
        UNROLL for (int i = 0; i < 4 * STEPS; ++i)
          a.set<true>(m, i / 4, i % 4, gs[i / 2 * 4 * GRADIENT_PITCH + 16 * m + i % 2 * 8]);
      UNROLL for (int row = 0; row < OWN_ROWS; ++row) {
        const int r = v.part_at(row * WARPS_H + own_row);
        if (r < 0 || row * WARPS_H + own_row >= TILE_H) continue;
        UNROLL for (int column = 0; column < TILE_W; ++column) {
          const int t = h.part_at(column);
          if (t < 0) continue;
          const float* const tap = ws + r * Columns::PART + t;
          Fragments<TILES_C, STEPS, 2> b;
          UNROLL for (int n = 0; n < TILES_C; ++n)
            UNROLL for (int i = 0; i < 2 * STEPS; ++i)
              b.set<false>(n, i / 2, i % 2, tap[4 * i * WEIGHT_PITCH + 8 * n * PART_PITCH]);
          add_product(sums[row][column], a, b);
        }
      }
    }
    advance(now);
  };
  pipeline<DEPTH*(WEIGHT_PITCH + GRADIENT_PITCH)>(0, rows.visits() * width * FILTER_TURNS, copy,
                                                  use);

  constexpr int AREA = TILE_H * TILE_W, PLANE_PITCH = AREA | 1;
  constexpr int IMAGE_PITCH = spread(PLANES * PLANE_PITCH) + 1;
  float* const tile = dynamic_shared<float>();
  __syncthreads();
  UNROLL for (int row = 0; row < OWN_ROWS; ++row) {
    if (row * WARPS_H + own_row >= TILE_H) continue;
    float* const own = tile + (own_image + lane_row()) * IMAGE_PITCH +
                       (own_plane + 2 * lane_step()) * PLANE_PITCH +
                       (row * WARPS_H + own_row) * TILE_W;
    UNROLL for (int column = 0; column < TILE_W; ++column)
      UNROLL for (int n = 0; n < 2 * TILES_B; ++n)
        UNROLL for (int c = 0; c < 2 * TILES_C; ++c)
          own[8 * n * IMAGE_PITCH + (c / 2 * 8 + c % 2) * PLANE_PITCH + column] =
              sums[row][column][n / 2][c / 2][n % 2 * 2 + c % 2];
  }
  __syncthreads();
  constexpr int VALUES = PLANES * AREA, GROUPS = THREADS < VALUES ? 1 : THREADS / VALUES;
  share_out<GROUPS * VALUES>([&](unsigned item) {
    Digits at{item};
    const int t = at.take(TILE_W), r = at.take(TILE_H), c = at.take(PLANES);
    if (channel + c >= CHANNELS || rows.first + r >= Down::SIZE ||
        columns.first + t >= Across::SIZE)
      return;
    const int index = (channel + c) * PIXELS + (rows.first + r) * Across::SIZE + columns.first + t;
    UNROLL_BY(4) for (int n = at.rest; n < min(IMAGES, batch - image); n += GROUPS)
      put<1>(out + (image + n) * INPUTS + index,
             {tile[n * IMAGE_PITCH + c * PLANE_PITCH + r * TILE_W + t]}, add);
  });
}
