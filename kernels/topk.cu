// The k smallest values of each row, in the order of topk.cuh.
// A row is cut into `pieces` of `span` columns, and each piece gets a list of its own. A value is
// looked at closely only if it beats the list's current last entry, which few do.
#include "topk.cuh"

using Item = Entry<REAL>;

constexpr int THREADS = 256;

// Bitonic sort by the whole block. The buffer has room for the next power of two.
__device__ inline void sort(Item* items, int count) {
  const int size = 1 << (32 - __clz(count - 1));
  for (int i = count + threadIdx.x; i < size; i += THREADS) items[i] = Item::unfilled();
  __syncthreads();
  for (int run = 2; run <= size; run *= 2)
    for (int gap = run / 2; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
        const int low = 2 * pair - (pair & (gap - 1));
        const Item a = items[low], b = items[low + gap];
        if (low & run ? a < b : b < a) items[low] = b, items[low + gap] = a;
      }
      __syncthreads();
    }
}

// One piece of one row.
struct Piece {
  const REAL* values;
  const int64* indices;
  int begin, end;
  int64 first, skipped;

  __device__ Piece(int64 number, const REAL* all_values, const int64* all_indices, int64 stride,
                   int columns, int pieces, int span, int64 first, int64 skip)
      : first(first) {
    const int64 row = number / pieces;
    values = all_values + row * stride;
    indices = all_indices ? all_indices + row * stride : nullptr;
    begin = number % pieces * span;
    end = min(begin + span, columns);
    skipped = skip + row;
  }

  __device__ REAL value(int column) const { return column < end ? values[column] : not_a_number(); }

  __device__ Item item(REAL value, int column) const {
    if (column >= end) return Item::unfilled();
    const int64 index = indices ? indices[column] : first + column;
    return Item::of(value, index == skipped ? -1 : index);
  }

  // A value that at least k <= THREADS entries do not exceed, and seldom many more: the k-th lowest
  // of the threads' own lowest. Finding it costs a pass, and saves most of the sorting.
  __device__ REAL ceiling(int k, Item* scratch) const {
    Item lowest = Item::unfilled();
    UNROLL_BY(8) for (int column = begin + threadIdx.x; column < end; column += THREADS) {
      const Item offered = item(values[column], column);
      if (offered < lowest) lowest = offered;
    }
    scratch[threadIdx.x] = lowest;
    sort(scratch, THREADS);
    const REAL found = scratch[k - 1].value();
    __syncthreads();  // it has been read before the scratch is reused
    return found;
  }
};

// k <= 32. A warp for each piece, with the list in its lanes.
extern "C" __global__ void __launch_bounds__(THREADS)
    select_few(const REAL* values, const long long* indices, long long stride, int rows,
               int columns, int pieces, int span, long long first, long long skip,
               REAL* best_values, long long* best_indices, int k, int merge) {
  constexpr int IN_FLIGHT = 8;
  const int64 number = (int64(blockIdx.x) * THREADS + threadIdx.x) / 32;
  if (number >= int64(rows) * pieces) return;
  const Piece piece(number, values, indices, stride, columns, pieces, span, first, skip);
  const int64 place = number * k + lane_id();

  Item mine = Item::unfilled();
  if (merge && lane_id() < k) mine = Item::of(best_values[place], best_indices[place]);
  Item last = mine.from_lane(k - 1);
  for (int start = piece.begin; start < piece.end; start += 32 * IN_FLIGHT) {
    REAL loaded[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) loaded[i] = piece.value(start + 32 * i + lane_id());
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      if (__all_sync(ALL_LANES, loaded[i] > last.value())) continue;
      Item offered = piece.item(loaded[i], start + 32 * i + lane_id());
      while (const unsigned better = __ballot_sync(ALL_LANES, offered < last)) {
        const int leader = __ffs(better) - 1;
        mine = insert_sorted(mine, offered.from_lane(leader));
        last = mine.from_lane(k - 1);
        if (lane_id() == leader) offered = Item::unfilled();
      }
    }
  }
  if (lane_id() < k) mine.store(best_values + place, best_indices + place);
}

// A block for each piece. It gathers entries behind its list, in a shared buffer of `capacity`, and
// sorts the two together when that fills.
extern "C" __global__ void __launch_bounds__(THREADS)
    select_many(const REAL* values, const long long* indices, long long stride, int rows,
                int columns, int pieces, int span, long long first, long long skip,
                REAL* best_values, long long* best_indices, int k, int merge, int capacity) {
  constexpr int IN_FLIGHT = 4, ROUND = IN_FLIGHT * THREADS;
  __shared__ int count;
  Item* const items = dynamic_shared<Item>();
  const Piece piece(blockIdx.x, values, indices, stride, columns, pieces, span, first, skip);
  best_values += int64(blockIdx.x) * k, best_indices += int64(blockIdx.x) * k;

  const REAL ceiling = k <= THREADS ? piece.ceiling(k, items) : not_a_number();
  for (int i = threadIdx.x; i < k; i += THREADS)
    items[i] = merge ? Item::of(best_values[i], best_indices[i]) : Item::unfilled();
  if (threadIdx.x == 0) count = k;
  __syncthreads();

  for (int start = piece.begin; start < piece.end; start += ROUND) {
    const Item last = items[k - 1];
    REAL loaded[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      loaded[i] = piece.value(start + THREADS * i + threadIdx.x);
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      if (loaded[i] > ceiling || loaded[i] > last.value()) continue;
      const Item offered = piece.item(loaded[i], start + THREADS * i + threadIdx.x);
      if (offered < last) items[atomicAdd(&count, 1)] = offered;
    }
    __syncthreads();
    const int filled = count;
    __syncthreads();  // everyone has read the count before it changes
    if (filled + ROUND > capacity || start + ROUND >= piece.end) {
      if (threadIdx.x == 0) count = k;
      sort(items, filled);
    }
  }
  for (int i = threadIdx.x; i < k; i += THREADS) items[i].store(best_values + i, best_indices + i);
}

// For lists too long for shared memory. Each row holds `runs` sorted runs of `length`; each two are
// merged, and the first `kept` entries stored. A thread for each entry, an odd run's missing
// partner included: its place is its own, plus the entries of the other run that come before it.
extern "C" __global__ void merge_runs(const REAL* values, const long long* indices, int rows,
                                      int runs, int length, REAL* merged_values,
                                      long long* merged_indices, int kept) {
  const int pairs = ceil_div(runs, 2);
  const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64 pair = thread / length / 2, row = pair / pairs;
  const int own = thread % length, run = thread / length % (2 * pairs);
  if (row >= rows) return;
  const auto item = [&](int run, int place) {
    const int64 at = (row * runs + run) * length + place;
    return run < runs ? Item::of(values[at], indices[at]) : Item::unfilled();
  };
  const Item mine = item(run, own);
  int low = 0, high = length;
  while (low < high) {  // unfilled places are equal, and then the first run's come first
    const int middle = low + (high - low) / 2;
    const Item other = item(run ^ 1, middle);
    if (run % 2 ? !(mine < other) : other < mine)
      low = middle + 1;
    else
      high = middle;
  }
  const int64 place = int64(own) + low;
  if (place < kept)
    mine.store(merged_values + pair * kept + place, merged_indices + pair * kept + place);
}
