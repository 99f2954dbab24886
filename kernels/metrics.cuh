// The metrics that compare two series sample by sample, in the type REAL. METRIC names one.
// Each is a running sum of differences, then a finish such as a root.
#pragma once
#include "common.cuh"

using real = REAL;
using Bits = decltype(bits_of(real()));

enum Metric { CITYBLOCK, SQEUCLIDEAN, EUCLIDEAN, CHEBYSHEV, MINKOWSKI, CHORD };

constexpr bool SINGLE = sizeof(real) == 4;
// A root can fit the type when its sum does not.
constexpr bool ROOTED = METRIC == EUCLIDEAN || METRIC == MINKOWSKI;
constexpr bool FINISHED_AS_SUMMED = !ROOTED && METRIC != CHORD;

// Sums in this range lost nothing at either end. It is narrower for float32 Minkowski, whose
// powers go through logarithms and so lose digits as the exponent grows.
constexpr real LEAST_SUM = !SINGLE ? 0x1p-900 : METRIC == MINKOWSKI ? 0x1p-48 : 0x1p-90;
constexpr real MOST_SUM = !SINGLE ? 0x1p1020 : METRIC == MINKOWSKI ? 0x1p48 : 0x1p126;

__device__ inline float power(float base, float p) { return fast_exp2(p * fast_log2(base)); }

// pow() takes hundreds of instructions, so a whole power is made by squaring.
__device__ __noinline__ double power(double base, double p) {
  if (p != int(p) || p > 64) return pow(base, p);
  double result = 1;
  for (int bits = p; bits; bits /= 2, base *= base)
    if (bits % 2) result *= base;
  return result;
}

// Joins two sums of non-negative terms.
template <typename T>
__device__ inline T join(T a, T b) {
  if constexpr (METRIC != CHEBYSHEV)
    return a + b;
  else if constexpr (sizeof(T) == 4)
    return max_keeping_nan(a, b);
  else
    return from_bits(max(bits_of(a), bits_of(b)));
}

__device__ inline real accumulate(real sum, real difference, real p) {
  if constexpr (METRIC == CITYBLOCK || METRIC == CHEBYSHEV)
    return join(sum, fabs(difference));
  else if constexpr (METRIC == MINKOWSKI)
    return sum + power(fabs(difference), p);
  else
    return fma(difference, difference, sum);
}

// Within a unit in the last place, and exact for squares of whole numbers.
__device__ inline float root(float sum) { return fast_sqrt(sum); }
__device__ inline double root(double sum) { return sqrt(sum); }

__device__ inline real finish(real sum, real p) {
  if constexpr (METRIC == EUCLIDEAN)
    return root(sum);
  else if constexpr (METRIC == MINKOWSKI)
    return power(sum, 1 / p);
  else if constexpr (METRIC == CHORD)
    return sum > 4 ? 2 : sum / 2;
  else
    return sum;
}

// No sum above this can finish at or below `distance`.
__device__ inline real sum_bound(real distance, real p) {
  if (FINISHED_AS_SUMMED || isnan(distance)) return distance;
  if constexpr (METRIC == CHORD) return distance >= 2 ? real(infinity()) : 2 * distance + LEAST_SUM;
  const real widened = distance * real(1 + 0x1p-16);
  return max(METRIC == MINKOWSKI ? power(widened, p) : widened * widened, LEAST_SUM);
}

// False if a rooted sum may have overflowed or underflowed. NaN is simply NaN.
__device__ inline bool in_range(real sum) {
  return !(ROOTED && (sum < LEAST_SUM || sum > MOST_SUM));
}

// Whether two of these values could differ by so little that the difference's power vanishes.
// If none does, a sum of zero means equal series. The warp reads them together.
__device__ inline bool holds_tiny_values(const real* values, int64 count, real p) {
  const real exponent = METRIC == MINKOWSKI ? p : 2;
  const real tiny = exp2(SINGLE ? 25 - 120 / exponent : 54 - 1000 / exponent);
  bool found = false;
  UNROLL_BY(4) for (int64 i = lane_id(); i < count; i += 32)
    found |= values[i] != 0 && fabs(values[i]) < tiny;
  return __any_sync(ALL_LANES, found);
}

// The distance of a pair whose sum left the range, from differences divided by the largest.
// The warp works on one pair together.
__device__ inline real rescaled_distance(const real* x, const real* y, int length, real p) {
  real largest = 0;
  UNROLL_BY(4) for (int t = lane_id(); t < length; t += 32)
    largest = max(largest, fabs(x[t] - y[t]));
  largest = warp_reduce(largest, Larger());
  if (largest == 0 || isinf(largest)) return largest;
  double sum = 0;
  DO_NOT_UNROLL for (int t = lane_id(); t < length; t += 32) {
    const real share = fabs(x[t] - y[t]) / largest;
    sum += share == 1 ? 1 : accumulate(0, share, p);
  }
  return largest * finish(warp_reduce(sum, Add()), p);
}

// The two sets of series: x is n x length, and y is m x length.
struct Job {
  const real *x, *y;
  int n, m, length;
  real p;

  // finish() for each lane's own pair, but a `doubted` sum that is out of range is computed again.
  __device__ real settle(real sum, int row, int column, bool doubted = true) const {
    real distance = finish(sum, p);
    if constexpr (ROOTED) {
      const bool itself = x + int64(row) * length == y + int64(column) * length;
      const bool again = doubted && !in_range(sum) && row < n && column < m && !itself;
      for (unsigned lanes = __ballot_sync(ALL_LANES, again); lanes; lanes &= lanes - 1) {
        const int leader = __ffs(lanes) - 1;
        const real rescued = rescaled_distance(
            x + int64(__shfl_sync(ALL_LANES, row, leader)) * length,
            y + int64(__shfl_sync(ALL_LANES, column, leader)) * length, length, p);
        if (lane_id() == leader) distance = rescued;
      }
    }
    return distance;
  }
};
