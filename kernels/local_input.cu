// The gradient of a local layer's input (see local.cuh).
//
// A block owns TILE_H x TILE_W pixels of some channels and images, and keeps their sums in
// registers, so there is no scatter and no atomic. It goes through the positions whose windows
// touch those pixels, DEPTH filters at a time, and stages the part of the window that can touch
// them. Each of its WARPS_B x WARPS_C x WARPS_H warps holds TILES_B x TILES_C tiles of 16 images x
// 8 channels for each pixel of every WARPS_H-th row, and WARPS_F such teams share the filters. The
// teams' results are added up, and transposed, in shared memory.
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

  // The window whose first tap falls `start` pixels into the tile.
  __device__ static Window window_from(int start, int position = 0) {
    const int tap = WHOLE ? 0 : ceil_div(max(-start, 0), DILATION);
    return {position, tap, start + tap * DILATION, true};
  }

  __device__ int start(int visit) const { return Along::pixel(position(visit)) - first; }

  __device__ Window window(unsigned visit) const {
    if (!GAPS) return window_from(start(visit), position(visit));
    const int at = position(visit), tap = visit / RUN;
    return {at, tap, Along::pixel(at, tap) - first, at < Along::OUTPUTS};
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
constexpr int OWN_DEPTH = DEPTH / WARPS_F;
constexpr int STEPS = OWN_DEPTH == 16 || TILES_B * TILES_C > 2 ? 2 : 4;
// A narrow window gets code of its own for each place in the tile, which is free of branches.
constexpr bool UNROLLED = Across::REACH < 5 && !Columns::GAPS;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    local_input(const float* g, const float* weights, int pitch, int batch, float* out, int add) {
  Digits block{blockIdx.x}, warp{warp_id()};
  const int image = block.take(ceil_div(pitch, IMAGES)) * IMAGES;
  const int channel = block.take(ceil_div(CHANNELS, PLANES)) * PLANES;
  const Columns columns{block.take(ceil_div(Across::SIZE, TILE_W)) * TILE_W};
  const Rows rows{int(block.rest) * TILE_H};
  const int own_image = warp.take(WARPS_B) * TILES_B * 16;
  const int own_plane = warp.take(WARPS_C) * TILES_C * 8, own_row = warp.take(WARPS_H);
  const int team = warp.take(WARPS_F), height = rows.visits(), width = columns.visits();

  // Rows of positions are taken in order of their number modulo the usual count. Blocks above and
  // below then read a position's weights at the same time, and all but one find them in the cache.
  constexpr int CYCLE = Down::touching(TILE_H);
  const int lead = Rows::GAPS ? 0 : (CYCLE - rows.position(0) % CYCLE) % CYCLE;
  struct Cursor {
    int filter, across, down;
  };
  Cursor now{0, 0, lead < height ? lead : 0}, ahead = now;
  const auto advance = [&](Cursor& at) {
    if ((at.filter += DEPTH) < FILTERS) return;
    at.filter = 0;
    if (++at.across < width) return;
    at.across = 0;
    if (++at.down == height) at.down = 0;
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
    copy_lines<DEPTH, GRADIENT_PITCH, IMAGES>(
        stage + DEPTH * WEIGHT_PITCH, g, pitch, image, [&](int f) {
          return exists & filter + f < FILTERS ? (filter + f) * POSITIONS + position : -1;
        });
    advance(ahead);
  };

  float sums[OWN_ROWS][TILE_W][TILES_B][TILES_C][4] = {};
  // A lane's two rows of a tile are neighbouring images, which it reads together.
  const int own_filter = team * OWN_DEPTH + lane_step(), own_pair = own_image + 2 * lane_row();
  const auto add_to_row = [&](auto& row_sums, const float* stage, int part, Columns::Window h) {
    const float* ws = stage + (own_filter * WEIGHT_PITCH + (own_plane + lane_row()) * PART_PITCH +
                               part * Columns::PART);
    const float* gs = stage + (DEPTH * WEIGHT_PITCH + own_filter * GRADIENT_PITCH + own_pair);
    UNROLL for (int f = 0; f < OWN_DEPTH; f += 8 * STEPS) {
      Fragments<TILES_B, STEPS, 4> a;
      UNROLL for (int m = 0; m < TILES_B; ++m)
        UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
          const auto pair =
              *reinterpret_cast<const Pack<float, 2>*>(gs + (4 * i * GRADIENT_PITCH + 16 * m));
          UNROLL for (int n = 0; n < 2; ++n) a.set<true>(m, i / 2, i % 2 * 2 + n, pair.at[n]);
        }
      UNROLL for (int column = 0; column < TILE_W; ++column) {
        if (h.part_at(column) < 0) continue;
        const float* const tap = ws + h.part_at(column);
        Fragments<TILES_C, STEPS, 2> b;
        UNROLL for (int n = 0; n < TILES_C; ++n)
          UNROLL for (int i = 0; i < 2 * STEPS; ++i)
            b.set<false>(n, i / 2, i % 2, tap[4 * i * WEIGHT_PITCH + 8 * n * PART_PITCH]);
        add_product(row_sums[column], a, b);
      }
      ws += 8 * STEPS * WEIGHT_PITCH, gs += 8 * STEPS * GRADIENT_PITCH;
    }
  };
  const auto use = [&](int, const float* stage) {
    const auto v = rows.window(now.down);
    UNROLL for (int row = 0; row < OWN_ROWS; ++row) {
      const int part = v.part_at(row * WARPS_H + own_row);
      if (part < 0 || row * WARPS_H + own_row >= TILE_H) continue;
      if constexpr (UNROLLED) {
        UNROLL for (int start = -Across::REACH; start < TILE_W; ++start)
          if (start == columns.start(now.across))
            add_to_row(sums[row], stage, part, Columns::window_from(start));
      } else {
        add_to_row(sums[row], stage, part, columns.window(now.across));
      }
    }
    advance(now);
  };
  constexpr int STAGE = DEPTH * (WEIGHT_PITCH + GRADIENT_PITCH);
  pipeline<STAGE>(0, height * width * FILTER_TURNS, copy, use);

  constexpr int AREA = TILE_H * TILE_W, PLANE_PITCH = AREA | 1;
  constexpr int IMAGE_PITCH = PLANES * PLANE_PITCH + 4;
  float* const tile = dynamic_shared<float>();
  DO_NOT_UNROLL for (int turn = 0; turn < WARPS_F; ++turn) {
    __syncthreads();
    UNROLL for (int row = 0; row < OWN_ROWS; ++row) {
      const int r = row * WARPS_H + own_row;
      if (turn != team || r >= TILE_H) continue;
      float* const own = tile + (own_pair * IMAGE_PITCH +
                                 (own_plane + 2 * lane_step()) * PLANE_PITCH + r * TILE_W);
      UNROLL for (int column = 0; column < TILE_W; ++column)
        UNROLL for (int n = 0; n < 2 * TILES_B; ++n)
          UNROLL for (int c = 0; c < 2 * TILES_C; ++c) {
            float& total = own[(n / 2 * 16 + n % 2) * IMAGE_PITCH +
                               (c / 2 * 8 + c % 2) * PLANE_PITCH + column];
            total = (turn ? total : 0) + sums[row][column][n / 2][c / 2][n % 2 * 2 + c % 2];
          }
    }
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
