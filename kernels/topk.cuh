// The order of a top-k list, and a list of up to 32 that a warp keeps in its lanes.
#pragma once
#include "common.cuh"

// Ordered by value, with NaN last, and then by index. An unfilled place comes after all others.
template <typename T>
struct alignas(2 * sizeof(T)) Entry {
  using Key = decltype(bits_of(T()));
  static constexpr Key SIGN = Key(1) << (8 * sizeof(T) - 1);

  Key key;
  unsigned index;

  __device__ static Entry unfilled() { return {~Key(0), ~0u}; }

  // Flipping the bits of negative values, and the sign of the rest, makes keys order as values do.
  __device__ static Entry of(T value, int64 index) {
    if (index < 0) return unfilled();
    const Key bits = bits_of(value + T(0));  // -0 becomes 0
    return {isnan(value) ? ~Key(0) : bits & SIGN ? ~bits : bits | SIGN, unsigned(index)};
  }

  __device__ T value() const { return from_bits(key & SIGN ? key ^ SIGN : ~key); }

  __device__ void store(T* to_value, int64* to_index) const {
    *to_value = value();
    *to_index = int(index);
  }

  __device__ bool operator<(const Entry& other) const {
    return key < other.key || (key == other.key && index < other.index);
  }

  __device__ Entry from_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, key, lane), __shfl_sync(ALL_LANES, index, lane)};
  }
};

// Lane i holds place i of a sorted list. Returns that place once `entry` has been put in.
template <typename T>
__device__ inline Entry<T> insert_sorted(Entry<T> place, Entry<T> entry) {
  const Entry<T> before = place.from_lane(max(lane_id() - 1, 0));
  if (!(entry < place)) return place;
  return lane_id() > 0 && entry < before ? before : entry;
}
