// MAXIMUM or mean pooling, a thread for each value written. Pixels outside the image play no part.
#include "geometry.cuh"

// The pixels of one window along one axis.
template <typename Along>
struct Pixels {
  int first, end;

  __device__ Pixels(int position)
      : first(max(Along::pixel(position), 0)),
        end(min(Along::pixel(position, Along::WINDOW), Along::SIZE)) {}
};

__device__ inline float share(int down, int across) {
  const Pixels<Down> rows(down);
  const Pixels<Across> columns(across);
  return 1.0f / ((rows.end - rows.first) * (columns.end - columns.first));
}

// NaN wins, and a tie goes to the first pixel.
extern "C" __global__ void __launch_bounds__(THREADS)
    pool(const float* x, unsigned count, float* y, int* winners) {
  const unsigned index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= count) return;
  Digits at{index};
  const int across = at.take(Across::OUTPUTS), down = at.take(Down::OUTPUTS);
  const Pixels<Down> rows(down);
  const Pixels<Across> columns(across);
  const float* const plane = x + at.rest * PIXELS;
  int winner = rows.first * Across::SIZE + columns.first;
  float result = MAXIMUM ? plane[winner] : 0;
  for (int r = rows.first; r < rows.end; ++r)
    for (int pixel = r * Across::SIZE + columns.first; pixel < r * Across::SIZE + columns.end;
         ++pixel)
      if (!MAXIMUM)
        result += plane[pixel];
      else if (plane[pixel] > result || isnan(plane[pixel]))
        result = plane[pixel], winner = pixel;
  y[index] = MAXIMUM ? result : result * share(down, across);
  if (MAXIMUM) winners[index] = winner;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    pool_backward(const float* dy, const int* winners, unsigned count, float* dx) {
  const unsigned index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= count) return;
  const int pixel = index % PIXELS, plane = index / PIXELS * POSITIONS;
  float sum = 0;
  Down::for_each_window(pixel / Across::SIZE, [&](int down, int) {
    Across::for_each_window(pixel % Across::SIZE, [&](int across, int) {
      const int output = plane + down * Across::OUTPUTS + across;
      if (!MAXIMUM || winners[output] == pixel)
        sum += dy[output] * (MAXIMUM ? 1 : share(down, across));
    });
  });
  dx[index] = sum;
}
