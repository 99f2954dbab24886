// Rescales each channel of each series, with its statistics in float64. MODE is one of:
//   Z         mean 0 and deviation 1; a constant channel becomes zeros
//   UNIT      length 1; all zeros become NaN
//   CENTERED  mean 0 and length 1; a constant channel becomes NaN
// A block for each channel. How its threads share the sums depends only on that channel's length.
#include "common.cuh"

enum Mode { Z, UNIT, CENTERED };

extern "C" __global__ void rescale(const REAL* values, const int* lengths, int channels, int width,
                                   REAL* result) {
  const REAL* series = values + int64(blockIdx.x) * width;
  const int length = lengths ? lengths[blockIdx.x / channels] : width;
  const int step = length <= 2048 ? 32 : blockDim.x;
  const int first = threadIdx.x < step ? threadIdx.x : length;

  double highest = -infinity(), lowest = infinity();
  for (int t = first; t < length; t += step) {
    highest = max(highest, isfinite(series[t]) ? double(series[t]) : double(infinity()));
    lowest = min(lowest, double(series[t]));
  }
  highest = block_reduce(highest, Larger());
  lowest = -block_reduce(-lowest, Larger());

  // A power of two brings the values near 1 without rounding, so that no square leaves the range.
  const double largest = max(fabs(highest), fabs(lowest));
  const bool finite = isfinite(largest);
  const double scale = finite && largest > 0 ? scalbn(1.0, min(-ilogb(largest), 1000)) : 1.0;
  // Measuring from the lowest value keeps a large offset from swamping the mean's digits.
  const double origin = MODE == UNIT ? 0.0 : lowest * scale;

  double mean = 0, squares = 0;
  if (MODE != UNIT) {
    for (int t = first; t < length; t += step) mean += series[t] * scale - origin;
    mean = block_reduce(mean, Add()) / length;
  }
  for (int t = first; t < length; t += step) {
    const double deviation = series[t] * scale - origin - mean;
    squares += deviation * deviation;
  }
  squares = block_reduce(squares, Add());

  double factor = 1 / sqrt(MODE == Z ? squares / length : squares);
  if (squares == 0) factor = MODE == Z ? 0 : not_a_number();
  if (!finite) factor = not_a_number();
  for (int t = first; t < length; t += step)
    result[int64(blockIdx.x) * width + t] = (series[t] * scale - origin - mean) * factor;
}
