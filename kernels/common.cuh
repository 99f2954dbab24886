// Small pieces that most kernels use.
#pragma once
#include "ptx.cuh"

using int64 = long long;
using uint64 = unsigned long long;

constexpr unsigned ALL_LANES = 0xffffffff;

#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(turns) PRAGMA(unroll turns)
#define DO_NOT_UNROLL UNROLL_BY(1)

// N values that move as one load or store.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

using Four = Pack<float, 4>;

__device__ inline int lane_id() { return threadIdx.x % 32; }

// How many of the given lanes come before this one.
__device__ inline int rank_among(unsigned lanes) { return __popc(lanes & ((1u << lane_id()) - 1)); }

__host__ __device__ constexpr int ceil_div(int count, int size) {
  return (count + size - 1) / size;
}

// A store that will not be read soon, and so should be the first to leave the cache.
template <typename T>
__device__ inline void store_streaming(T* to, const T& value) {
  if constexpr (sizeof(T) == 16)
    __stcs(reinterpret_cast<float4*>(to), reinterpret_cast<const float4&>(value));
  else
    *to = value;
}

__device__ inline float infinity() { return __uint_as_float(0x7f800000); }
__device__ inline float not_a_number() { return __uint_as_float(0x7fffffff); }

// Non-negative values order as their bits do, with NaN after infinity.
__device__ inline unsigned bits_of(float value) { return __float_as_uint(value); }
__device__ inline uint64 bits_of(double value) { return __double_as_longlong(value); }
__device__ inline float from_bits(unsigned bits) { return __uint_as_float(bits); }
__device__ inline double from_bits(uint64 bits) { return __longlong_as_double(bits); }

// MurmurHash3's finaliser. The CPU draws its noise with the same one.
__device__ inline unsigned mix(unsigned h) {
  h = (h ^ h >> 16) * 0x85ebca6b;
  h = (h ^ h >> 13) * 0xc2b2ae35;
  return h ^ h >> 16;
}

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Combines the values of each SPAN neighbouring lanes; all of them get the result.
template <int SPAN = 32, typename T, typename Combine>
__device__ inline T warp_reduce(T value, Combine combine) {
  UNROLL for (int step = SPAN / 2; step > 0; step /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// The same over a whole block, in a fixed order.
template <typename T, typename Combine>
__device__ inline T block_reduce(T value, Combine combine) {
  __shared__ T by_warp[32];
  value = warp_reduce(value, combine);
  __syncthreads();  // an earlier reduction has been read
  if (lane_id() == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = by_warp[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, by_warp[warp]);
  return value;
}
