// The order of a top-k list, and lists of up to 32 entries that a warp works on together.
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
  __device__ static Key key_of(T value) {
    const Key bits = bits_of(value);
    return bits ^ (-(bits / SIGN) | SIGN);
  }

  __device__ static Entry of(T value, int64 index) {
    if (index < 0) return unfilled();
    return {isnan(value) ? ~Key(0) : key_of(value + T(0)), unsigned(index)};  // -0 + 0 is 0
  }

  __device__ T value() const { return from_bits(key & SIGN ? key ^ SIGN : ~key); }

  __device__ void store(T* to_value, int64* to_index) const {
    *to_value = value();
    *to_index = int(index);
  }

  __device__ bool operator<(const Entry& other) const {
    if constexpr (sizeof(T) == 4)
      return (uint64(key) << 32 | index) < (uint64(other.key) << 32 | other.index);
    else
      return key < other.key | (key == other.key & index < other.index);
  }

  __device__ Entry from_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, key, lane), __shfl_sync(ALL_LANES, index, lane)};
  }
};

// Lane i holds place i of a sorted list. Returns that place once `entry` has been put in.
template <typename T>
__device__ inline Entry<T> insert_sorted(Entry<T> place, Entry<T> entry) {
  const Entry<T> before = place.from_lane(max(lane_id() - 1, 0));
  const Entry<T> moved = (lane_id() > 0) & (entry < before) ? before : entry;
  return entry < place ? moved : place;
}

// Lists of k <= 32 for a tile's ROW_COUNT rows, in shared memory, fed by the kernel that computes
// the values. A row belongs to one warp, so nothing here needs a block-wide barrier.
//
// Threads offer raw keys, which need only rise with the value. A row's bar is the (key, column)
// that an offer must be below to have a chance; few are, and only those are made into entries. A
// `Source` says what a thread's keys are:
//   row(i), column(j)                the place of key [i][j]; the row is within the tile
//   eligible(row, column)
//   entry(key, row, column, wanted)  called by the whole warp; the result matters only if wanted
//   bar(last)                        the bar of a list that ends with this entry
template <typename T, int ROW_COUNT>
struct RowLists {
  using Item = Entry<T>;
  using Key = typename Item::Key;

  Item *bars, *lists;
  int k;

  // Takes ROW_COUNT x (k + 1) entries of memory.
  __device__ RowLists(void* memory, int k)
      : bars(static_cast<Item*>(memory)), lists(bars + ROW_COUNT), k(k) {}

  // Empties the lists, and closes all but the first `rows`.
  __device__ void clear(int rows) const {
    for (int row = threadIdx.x; row < ROW_COUNT; row += blockDim.x)
      bars[row] = row < rows ? Item::unfilled() : Item{};
    DO_NOT_UNROLL for (int place = threadIdx.x; place < ROW_COUNT * k; place += blockDim.x)
      lists[place] = Item::unfilled();
    __syncthreads();
  }

  template <int DOWN, int ACROSS, typename Source>
  __device__ void offer(const Key (&keys)[DOWN][ACROSS], const Source& source) const {
    alignas(16) Key kept[DOWN][ACROSS];  // registers cannot be indexed at run time
    unsigned rows = 0, columns = 0;      // a bit for each that this thread has yet to look at
    UNROLL for (int i = 0; i < DOWN; ++i) {
      Key least = keys[i][0];
      UNROLL for (int j = 1; j < ACROSS; ++j) least = min(least, keys[i][j]);
      if (least <= bars[source.row(i)].key) {
        rows |= 1u << i;
        UNROLL for (int j = 0; j < ACROSS; ++j) kept[i][j] = keys[i][j];
      }
    }
    for (int i = 0; __any_sync(ALL_LANES, rows | columns); columns &= columns - 1) {
      const bool next_row = rows && !columns;
      if (next_row) i = __ffs(rows) - 1, rows &= rows - 1;
      const int row = source.row(i);
      const Item bar = bars[row];
      if (next_row)
        UNROLL for (int j = 0; j < ACROSS; ++j) columns |= (kept[i][j] <= bar.key) << j;
      const unsigned j = columns ? __ffs(columns) - 1 : 0;
      const Item raw{columns ? kept[i][j] : 0, unsigned(source.column(j))};
      const bool wanted = (columns != 0) & (raw < bar) & source.eligible(row, raw.index);
      const Item entry = source.entry(raw.key, row, raw.index, wanted);
      __syncwarp();  // the bars have been read
      for (unsigned lanes = __ballot_sync(ALL_LANES, wanted); lanes; lanes &= lanes - 1) {
        const int leader = __ffs(lanes) - 1, list = __shfl_sync(ALL_LANES, row, leader);
        const bool holds_place = lane_id() < k;
        Item* const place = lists + list * k + lane_id();
        const Item mine = insert_sorted(holds_place ? *place : Item{}, entry.from_lane(leader));
        if (holds_place) *place = mine;
        if (lane_id() == k - 1) bars[list] = source.bar(mine);
      }
      __syncwarp();  // the bars have been written
    }
  }

  // Stores the first `rows` lists, `stride` apart, with `first` added to their indices.
  __device__ void store(int rows, T* values, int64* indices, int64 stride, int64 first) const {
    __syncthreads();
    DO_NOT_UNROLL for (int place = threadIdx.x; place < min(rows, ROW_COUNT) * k;
         place += blockDim.x) {
      Item entry = lists[place];
      if (entry.index != ~0u) entry.index += first;
      const int64 at = place / k * stride + place % k;
      entry.store(values + at, indices + at);
    }
  }
};
