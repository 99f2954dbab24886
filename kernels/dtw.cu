// Dynamic time warping between the series of x and of y, each (count, channels, width) of REAL.
//
// LANES neighbouring threads share a pair. Each holds WIDTH columns of the cost table in registers,
// along with their samples of y, and the lanes move down the rows as a wavefront: one row behind
// the lane to the left, which hands over its last cell. A table wider than LANES x WIDTH is
// swept in strips, with the column between two strips in `edges`. With BANDED, a strip visits only
// the rows that the band crosses. CHANNELS is 0 if there are too many channels for registers.
//
// Cells have the type CELL. A float cell rounds at the size of the whole sum, so its error grows
// with the path. An unsigned cell is fixed-point: sums are exact, and the unit is fitted to each
// pair.
#include "common.cuh"

using Cell = CELL;

constexpr int THREADS = LANES > 128 ? LANES : 128, STRIP = LANES * WIDTH;
static_assert(LANES <= 32 || LANES == THREADS, "a pair has part of a warp, or a whole block");
constexpr int CHANNELS_AT_ONCE = CHANNELS ? CHANNELS : 2;
constexpr bool FIXED = Cell(0.5) == 0, SINGLE = sizeof(Cell) == 4;
using Sample = decltype(Cell() + 0.0f);

// Powers of two, for each difference and for each cost.
struct Scales {
  Sample difference, cost;
};

struct Series {
  const REAL* values;
  int length, width, channels;

  __device__ Sample at(int channel, int t) const { return values[int64(channel) * width + t]; }

  // A bit each for NaN, infinity and minus infinity.
  __device__ int non_finite_values() const {
    int found = 0;
    for (int channel = 0; channel < channels; ++channel)
      DO_NOT_UNROLL for (int t = 0; t < length; ++t) {
        const Sample value = at(channel, t);
        found |= isnan(value) ? 1 : !isinf(value) ? 0 : value > 0 ? 2 : 4;
      }
    return found;
  }
};

// min() on doubles spends several more instructions, on NaN.
__device__ inline Cell lesser(Cell a, Cell b) { return SINGLE ? min(a, b) : a < b ? a : b; }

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

// Combines a value from each of a pair's lanes; all of them get the result.
template <typename T, typename Combine>
__device__ inline T pair_reduce(T value, Combine combine) {
  if constexpr (LANES <= 32)
    return warp_reduce<LANES>(value, combine);
  else
    return block_reduce(value, combine);
}

struct Table {
  Series x, y;
  int below, above;  // cell (i, j) is in the band if -below <= j - i <= above
  Cell* edge;
  int edge_stride;

  // The distance if a sample is not finite, and otherwise 0.
  __device__ Sample undefined_distance() const {
    const int in_x = x.non_finite_values(), in_y = y.non_finite_values();
    return (in_x | in_y) & 1 || in_x & in_y ? not_a_number() : in_x | in_y ? infinity() : 0;
  }
};

// The table's last cell. The whole warp takes part, so that it can shuffle; a pair that is not
// `wanted` has no rows to visit.
template <bool SCALED>
__device__ inline Cell sweep(const Table& table, bool wanted, Scales scales) {
  const Series &x = table.x, &y = table.y;
  const int lane = threadIdx.x % LANES;
  const Cell FAR = FIXED ? Cell(1u << 31) : Cell(infinity());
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
    Cell from_above[WIDTH];
    Sample samples[CHANNELS ? CHANNELS : 1][WIDTH];
    UNROLL for (int w = 0; w < WIDTH; ++w) {
      from_above[w] = first + w == 0 ? 0 : FAR;
      UNROLL for (int c = 0; c < CHANNELS; ++c) samples[c][w] = sample_of_y(c, w);
    }
    if (top > 0) from_above[0] = lesser(from_edge(top - 1), FAR);
    Cell next_edge = from_edge(top);
    Sample next_x = x.at(0, min(top, x.length - 1));
    sync_pair();  // the edge's first cells are read before this strip writes over them

    const int stop = top - lane + warp_reduce(bottom - top, Larger()) + LANES - 1;
    DO_NOT_UNROLL for (int i = top - lane; i < stop; ++i) {
      const Cell from_neighbour = from_left_lane(left, i + lane);
      if (unsigned(i - top) >= unsigned(bottom - top)) continue;
      left = lane == 0 ? next_edge : from_neighbour;
      const Sample x_first = next_x;
      if (i + 1 < bottom) next_x = x.at(0, i + 1);
      next_edge = from_edge(i + 1);

      const auto difference = [&](int c, int w) {
        const Sample d =
            (c == 0 ? x_first : x.at(c, i)) - (CHANNELS ? samples[c][w] : sample_of_y(c, w));
        return SCALED ? d * scales.difference : d;
      };
      Sample costs[WIDTH] = {};
      if constexpr (CHANNELS != 1)
        UNROLL_BY(CHANNELS_AT_ONCE) for (int c = 0; c < (CHANNELS ? CHANNELS : x.channels); ++c)
          UNROLL for (int w = 0; w < WIDTH; ++w)
            costs[w] = fma(difference(c, w), difference(c, w), costs[w]);

      const auto before = [&](int j) { return unsigned((1ull << min(max(j - first, 0), 32)) - 1); };
      const unsigned in_band = before(i + table.above + 1) & ~before(i - table.below);
      UNROLL for (int w = 0; w < WIDTH; ++w) {
        const Cell cheapest = lesser(from_above[w], left);
        const Sample d = difference(0, w), cost = CHANNELS == 1 ? d * d : costs[w];
        Cell cell;
        if constexpr (FIXED)  // the conversion saturates and from_above stops at FAR: no wrapping
          cell = cheapest + __float2int_rn(cost * scales.cost);
        else
          cell = CHANNELS == 1 ? fma(d, d, Sample(cheapest)) : cost + cheapest;
        if (BANDED && !(in_band >> w & 1)) cell = FAR;
        from_above[w] = FIXED ? lesser(lesser(cell, left), FAR) : lesser(cell, left);
        left = cell;
      }
      if (writes_edge) table.edge[i * table.edge_stride] = left;
    }
    sync_pair();  // the edge is written before the next strip reads it
    edge_bottom = bottom;
  }
  return pair_reduce(lane == LANES - 1 ? left : 0, Add());
}

// A sum that left the type's range is computed again, with the differences scaled.
__device__ inline Sample floating_distance(const Table& table, bool wanted) {
  constexpr Sample LEAST_SUM = SINGLE ? 0x1p-100 : 0x1p-900;
  constexpr Sample UP = SINGLE ? 0x1p100 : 0x1p600, DOWN = SINGLE ? 0x1p-80 : 0x1p-600;
  constexpr bool NARROW = sizeof(REAL) == sizeof(Cell);
  const Sample sum = sweep<false>(table, wanted, {});
  Sample distance = sqrt(sum);
  bool again = wanted && sum < LEAST_SUM && table.x.values != table.y.values;
  if (wanted && !isfinite(sum)) {  // the minimum drops NaN, so look for the cause
    distance = table.undefined_distance();
    again = distance == 0;
  }
  if (NARROW && __any_sync(ALL_LANES, again)) {
    const Sample scale = sum < LEAST_SUM ? UP : DOWN;
    const Sample scaled = sweep<true>(table, again, {scale});
    if (again) distance = sqrt(scaled) / scale;
  }
  return distance;
}

// Shares the straight path from corner to corner among the lanes. It lies in every band, and meets
// every sample.
template <typename Visit>
__device__ inline void walk_diagonal(const Table& table, bool wanted, Visit visit) {
  const Series &x = table.x, &y = table.y;
  const int steps = wanted ? max(x.length, y.length) : 0;
  const auto slope = [&](int length) { return ceil_div((length - 1) << 16, max(steps - 1, 1)); };
  const int x_slope = wanted ? slope(x.length) : 0, y_slope = wanted ? slope(y.length) : 0;
  for (int c = 0; c < x.channels; ++c)
    UNROLL_BY(4) for (int t = threadIdx.x % LANES; t < steps; t += LANES)
      visit(x.at(c, t * x_slope >> 16), y.at(c, t * y_slope >> 16));
}

// The unit is fitted to an upper bound. Each step rounds by half a unit at most, so a sum of 2^15
// units a step is good to 2^-16. A smaller sum gives a tighter bound, and the table is swept again.
__device__ inline float fixed_distance(const Table& table, bool wanted) {
  const auto gap = [](float a, float b) { return min(fabsf(a - b), 0x1.fffffep127f); };
  unsigned largest = 0, least_inverted = 0;  // bits of the samples, 0 aside
  float widest_gap = 0;
  walk_diagonal(table, wanted, [&](float a, float b) {
    const unsigned a_bits = bits_of(fabsf(a)), b_bits = bits_of(fabsf(b));
    largest = max(largest, max(a_bits, b_bits));
    least_inverted = max(least_inverted, max(0 - a_bits, 0 - b_bits));
    widest_gap = max(widest_gap, gap(a, b));
  });
  widest_gap = pair_reduce(widest_gap, Larger());
  const bool finite = pair_reduce(largest, Larger()) < bits_of(infinity());
  // Every difference is a whole multiple of 2^finest.
  const int finest = max(int((0 - pair_reduce(least_inverted, Larger())) >> 23), 1) - 150;
  float distance = finite ? 0 : table.undefined_distance();
  wanted &= finite && widest_gap > 0;

  // In whole numbers, so that the bound does not depend on how the lanes share the path.
  const int shift = wanted ? min(11 - ilogbf(widest_gap), 127) : 0;
  const float boost = ldexpf(1, shift);
  uint64 bound = 0;
  walk_diagonal(table, wanted, [&](float a, float b) {
    bound += __float2uint_ru(gap(a, b) * boost * (gap(a, b) * boost));
  });
  bound = pair_reduce(bound, Add());

  const int path = table.x.length + table.y.length;
  int exponent = 2 * shift;  // `bound` counts units of 2^-exponent
  while (__any_sync(ALL_LANES, wanted)) {
    if (wanted) exponent += __clzll(bound + bound / 1024 + 1) - 33;
    const int half = abs(exponent) <= 80 ? 0 : min(max(exponent / 2, -120), 120);
    const Scales scales{ldexpf(1, half), ldexpf(1, exponent - 2 * half)};
    const unsigned sum = __any_sync(ALL_LANES, wanted && half)
                             ? sweep<true>(table, wanted, scales)
                             : sweep<false>(table, wanted, scales);
    if (wanted) distance = sqrt(ldexp(double(sum), -exponent));
    wanted &= sum < path << 15 && exponent + 2 * finest < 0;
    bound = sum + path;
  }
  return distance;
}

// The band's radius is `radius` samples, or radius / per of the longer series if `per` is not 0.
// This launch takes the pairs whose lengths add up to more than `above` and at most `up_to`.
// When `mirror` is `out`, x is y, and pairs below the diagonal are left to their mirror images.
extern "C" __global__ void __launch_bounds__(THREADS)
    dtw(const REAL* x, const int* x_lengths, int n, int x_width, const REAL* y,
        const int* y_lengths, int m, int y_width, int channels, long long radius, long long per,
        int above, int up_to, Cell* edges, REAL* out, long long out_stride, REAL* mirror,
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
    const bool wanted = pair < pairs && above < a.length + b.length &&
                        a.length + b.length <= up_to && (mirror != out || column >= row);
    const REAL distance = FIXED ? fixed_distance(table, wanted) : floating_distance(table, wanted);
    if (wanted && threadIdx.x % LANES == 0) {
      out[row * out_stride + column] = distance;
      if (mirror) mirror[column * mirror_stride + row] = distance;
    }
  }
}
