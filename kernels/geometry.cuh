// The shape of a layer that slides a window, known when it is compiled: CHANNELS in, FILTERS out,
// the axes DOWN and ACROSS, and whether all positions have SHARED weights. THREADS share a block.
#pragma once
#include "common.cuh"

template <int PIXELS, int TAPS, int STEP, int SPACING, int ZEROS, int PLACES>
struct Axis {
  static constexpr int SIZE = PIXELS, WINDOW = TAPS, STRIDE = STEP, DILATION = SPACING;
  static constexpr int OUTPUTS = PLACES, REACH = (WINDOW - 1) * DILATION;
  // The most windows that hold one pixel.
  static constexpr int OVERLAP = DILATION == 1 ? ceil_div(WINDOW, STRIDE) : WINDOW;

  __device__ static int pixel(int position, int tap = 0) {
    return position * STRIDE + tap * DILATION - ZEROS;
  }
  __device__ static bool inside(int pixel) { return unsigned(pixel) < SIZE; }

  // The first position whose window starts at or after a pixel.
  __device__ static int position_from(int pixel) {
    return unsigned(max(pixel + ZEROS, 0) + STRIDE - 1) / STRIDE;
  }

  // The most positions whose windows reach across so many neighbouring pixels.
  __device__ static constexpr int touching(int pixels) {
    return ceil_div(pixels + REACH, STRIDE) < OUTPUTS ? ceil_div(pixels + REACH, STRIDE) : OUTPUTS;
  }

  // Calls visit(position, tap) for each window that holds the pixel.
  template <typename Visit>
  __device__ static void for_each_window(int pixel, Visit visit) {
    UNROLL_BY(4) for (int turn = 0; turn < OVERLAP; ++turn) {
      const int tap = DILATION == 1 ? unsigned(pixel + ZEROS) % STRIDE + turn * STRIDE : turn;
      const int start = pixel + ZEROS - tap * DILATION;
      if (tap < WINDOW && start >= 0 && start / STRIDE < OUTPUTS && start % STRIDE == 0)
        visit(start / STRIDE, tap);
    }
  }
};

using Down = Axis<DOWN>;
using Across = Axis<ACROSS>;

constexpr int PIXELS = Down::SIZE * Across::SIZE, POSITIONS = Down::OUTPUTS * Across::OUTPUTS;
constexpr int TAPS = Down::WINDOW * Across::WINDOW, FAN_IN = CHANNELS * TAPS;
constexpr int INPUTS = CHANNELS * PIXELS, OUTPUTS = FILTERS * POSITIONS;
constexpr int64 POSITION_STRIDE = SHARED ? 0 : FILTERS * FAN_IN;  // between weights

// Where in an image a window has this column of one of its CHANNELS x Down::WINDOW rows; -1 if that
// is padding or past the last row.
__device__ inline int input_index(int down, int across, unsigned row, int column) {
  const int channel = row / Down::WINDOW;
  const int r = Down::pixel(down, row % Down::WINDOW), t = Across::pixel(across, column);
  const bool real = channel < CHANNELS & Down::inside(r) & Across::inside(t);
  return real ? channel * PIXELS + r * Across::SIZE + t : -1;
}

// Shares COUNT items among each TEAM of neighbouring threads.
template <int COUNT, int TEAM = THREADS, typename Work>
__device__ inline void share_out(Work work) {
  UNROLL_BY(16) for (int turn = 0; turn < ceil_div(COUNT, TEAM); ++turn) {
    const unsigned item = turn * TEAM + threadIdx.x % TEAM;
    if (COUNT % TEAM == 0 || item < COUNT) work(item);
  }
}

// Peels coordinates off a flat index, fastest first.
struct Digits {
  unsigned rest;

  __device__ int take(unsigned count) {
    const unsigned digit = rest % count;
    rest /= count;
    return digit;
  }
};

template <int N>
__device__ inline void put(float* to, Pack<float, N> values, bool add) {
  auto* const target = reinterpret_cast<Pack<float, N>*>(to);
  if (add) {
    const auto before = *target;
    UNROLL for (int i = 0; i < N; ++i) values.at[i] += before.at[i];
  }
  store_streaming(target, values);
}
