// Dynamic time warping between the series of x and of y, each (count, channels, width) of REAL.
//
// LANES neighbouring threads share a pair. Each holds WIDTH columns of the cost table in registers,
// along with their samples of y, and the lanes move down the rows as a wavefront: one row behind
// the lane to the left, which hands over its last cell. A table wider than LANES x WIDTH is
// swept in strips, with the column between two strips in `edges`. With BANDED, a strip visits only
// the rows that the band crosses. Cells have the type CELL. CHANNELS is 0 if there are too many
// channels for registers.
#include "common.cuh"

using Cell = CELL;

constexpr int THREADS = LANES > 128 ? LANES : 128, STRIP = LANES * WIDTH;
static_assert(LANES <= 32 || LANES == THREADS, "a pair has part of a warp, or a whole block");
constexpr int CHANNELS_AT_ONCE = CHANNELS ? CHANNELS : 2;
constexpr bool SINGLE = sizeof(Cell) == 4;
// A final cell outside this range is computed again, with the differences scaled.
constexpr Cell LEAST_SUM = SINGLE ? 0x1p-100 : 0x1p-900;
constexpr Cell SCALE_UP = SINGLE ? 0x1p100 : 0x1p600, SCALE_DOWN = SINGLE ? 0x1p-80 : 0x1p-600;

struct Series {
  const REAL* values;
  int length, width, channels;

  __device__ Cell at(int channel, int t) const { return values[int64(channel) * width + t]; }

  // A bit each for NaN, infinity and minus infinity.
  __device__ int non_finite_values() const {
    int found = 0;
    for (int channel = 0; channel < channels; ++channel)
      DO_NOT_UNROLL for (int t = 0; t < length; ++t) {
        const Cell value = at(channel, t);
        found |= isnan(value) ? 1 : !isinf(value) ? 0 : value > 0 ? 2 : 4;
      }
    return found;
  }
};

__device__ inline void sync_pair() {
  if constexpr (LANES > 32)
    __syncthreads();
  else
    __syncwarp();
}

// The value of the lane to the left. Between warps it passes through shared memory, in two sets
// that `turn` alternates, so that one barrier is enough.
__device__ inline Cell from_left_lane(Cell value, int turn) {
  const Cell within_warp = LANES > 1 ? __shfl_up_sync(ALL_LANES, value, 1) : value;
  if constexpr (LANES <= 32) return within_warp;
  __shared__ Cell handed[2][THREADS / 32 + 1];
  if (lane_id() == 31) handed[turn % 2][threadIdx.x / 32 + 1] = value;
  __syncthreads();
  return lane_id() == 0 && threadIdx.x > 0 ? handed[turn % 2][threadIdx.x / 32] : within_warp;
}

__device__ inline Cell from_last_lane(Cell value) {
  if constexpr (LANES <= 32)
    return __shfl_sync(ALL_LANES, value, LANES - 1, LANES);
  else
    return block_reduce(threadIdx.x == LANES - 1 ? value : 0, Add());
}

struct Table {
  Series x, y;
  int below, above;  // cell (i, j) is in the band if -below <= j - i <= above
  Cell* edge;
  int edge_stride;
};

// The table's last cell. The whole warp takes part, so that it can shuffle; a pair that is not
// `wanted` has no rows to visit.
template <bool SCALED>
__device__ inline Cell sweep(const Table& table, bool wanted, Cell scale) {
  const Series &x = table.x, &y = table.y;
  const int lane = threadIdx.x % LANES;
  const Cell FAR = infinity();
  Cell left = FAR;  // the cell last computed
  int edge_bottom = 0;

  // The strips are flush with the right side, so the answer is the last lane's last cell.
  const int leftmost = y.length - ceil_div(y.length, STRIP) * STRIP;
  for (int start = leftmost; __any_sync(ALL_LANES, wanted && start < y.length); start += STRIP) {
    const int first = start + lane * WIDTH;
    const bool live = wanted && start < y.length;
    const bool writes_edge = lane == LANES - 1 && start + STRIP < y.length;
    const int top = BANDED ? max(0, start - table.above) : 0;
    const int bottom = !live ? top : BANDED ? min(x.length, start + STRIP + table.below) : x.length;
    const int edge_rows = lane == 0 && live ? edge_bottom : 0;
    const auto from_edge = [&](int i) {
      return i < edge_rows ? table.edge[i * table.edge_stride] : FAR;
    };
    const auto sample_of_y = [&](int c, int w) {
      return y.at(c, min(max(first + w, 0), y.length - 1));
    };

    // from_above[w] is the lesser of the cells above and diagonally above: all that a row leaves.
    Cell from_above[WIDTH], samples[CHANNELS ? CHANNELS : 1][WIDTH];
    UNROLL for (int w = 0; w < WIDTH; ++w) {
      from_above[w] = first + w == 0 ? 0 : FAR;
      UNROLL for (int c = 0; c < CHANNELS; ++c) samples[c][w] = sample_of_y(c, w);
    }
    if (top > 0) from_above[0] = from_edge(top - 1);
    Cell next_edge = from_edge(top), next_x = x.at(0, min(top, x.length - 1));
    sync_pair();  // the edge's first cells are read before this strip writes over them

    const int stop = top - lane + warp_reduce(bottom - top, Larger()) + LANES - 1;
    DO_NOT_UNROLL for (int i = top - lane; i < stop; ++i) {
      const Cell from_neighbour = from_left_lane(left, i + lane);
      if (unsigned(i - top) >= unsigned(bottom - top)) continue;
      left = lane == 0 ? next_edge : from_neighbour;
      const Cell x_first = next_x;
      if (i + 1 < bottom) next_x = x.at(0, i + 1);
      next_edge = from_edge(i + 1);

      const auto difference = [&](int c, int w) {
        const Cell d =
            (c == 0 ? x_first : x.at(c, i)) - (CHANNELS ? samples[c][w] : sample_of_y(c, w));
        return SCALED ? d * scale : d;
      };
      Cell costs[WIDTH] = {};
      if constexpr (CHANNELS != 1)
        UNROLL_BY(CHANNELS_AT_ONCE) for (int c = 0; c < (CHANNELS ? CHANNELS : x.channels); ++c)
          UNROLL for (int w = 0; w < WIDTH; ++w)
            costs[w] = fma(difference(c, w), difference(c, w), costs[w]);

      const auto before = [&](int j) { return unsigned((1ull << min(max(j - first, 0), 32)) - 1); };
      const unsigned in_band = before(i + table.above + 1) & ~before(i - table.below);
      UNROLL for (int w = 0; w < WIDTH; ++w) {
        const Cell cheapest = min(from_above[w], left);
        Cell cell =
            CHANNELS == 1 ? fma(difference(0, w), difference(0, w), cheapest) : costs[w] + cheapest;
        if (BANDED && !(in_band >> w & 1)) cell = FAR;
        from_above[w] = min(cell, left);
        left = cell;
      }
      if (writes_edge) table.edge[i * table.edge_stride] = left;
    }
    sync_pair();  // the edge is written before the next strip reads it
    edge_bottom = bottom;
  }
  return from_last_lane(left);
}

// The band's radius is `radius` samples, or radius / per of the longer series if `per` is not 0.
// Float32 pairs with paths over `longest_single` steps belong to the launch with float64 cells.
// When `mirror` is `out`, x is y, and pairs below the diagonal are left to their mirror images.
extern "C" __global__ void __launch_bounds__(THREADS)
    dtw(const REAL* x, const int* x_lengths, int n, int x_width, const REAL* y,
        const int* y_lengths, int m, int y_width, int channels, long long radius, long long per,
        int longest_single, Cell* edges, REAL* out, long long out_stride, REAL* mirror,
        long long mirror_stride) {
  const int64 slots = int64(gridDim.x) * THREADS / LANES, pairs = int64(n) * m;
  const int64 slot = (int64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
  for (int64 pair = slot; __any_sync(ALL_LANES, pair < pairs); pair += slots) {
    const int row = min(pair, pairs - 1) / m, column = min(pair, pairs - 1) % m;
    const Series a{x + int64(row) * channels * x_width, x_lengths ? x_lengths[row] : x_width,
                   x_width, channels};
    const Series b{y + int64(column) * channels * y_width, y_lengths ? y_lengths[column] : y_width,
                   y_width, channels};
    const int reach = per ? (radius * max(a.length, b.length) + per - 1) / per : radius;
    const Table table{a,
                      b,
                      reach + max(a.length - b.length, 0),
                      reach + max(b.length - a.length, 0),
                      edges + slot,
                      int(slots)};
    const bool single = sizeof(REAL) == 4 && a.length + b.length <= longest_single;
    const bool wanted = pair < pairs && single == SINGLE && (mirror != out || column >= row);

    const Cell sum = sweep<false>(table, wanted, 1);
    Cell distance = sqrt(sum);
    bool again = wanted && sizeof(REAL) == sizeof(Cell) && a.values != b.values && sum < LEAST_SUM;
    if (wanted && !isfinite(sum)) {  // the minimum drops NaN, so look for the cause
      const int in_a = a.non_finite_values(), in_b = b.non_finite_values();
      distance = (in_a | in_b) & 1 || in_a & in_b ? not_a_number() : infinity();
      again = !(in_a | in_b);
    }
    if (sizeof(REAL) == sizeof(Cell) && __any_sync(ALL_LANES, again)) {
      const Cell scale = sum < LEAST_SUM ? SCALE_UP : SCALE_DOWN;
      const Cell scaled = sweep<true>(table, again, scale);
      if (again) distance = sqrt(scaled) / scale;
    }
    if (wanted && threadIdx.x % LANES == 0) {
      out[row * out_stride + column] = distance;
      if (mirror) mirror[column * mirror_stride + row] = distance;
    }
  }
}
