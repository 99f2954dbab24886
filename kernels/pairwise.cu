// Distances between the rows of x (n x length) and of y (m x length), for any of metrics.cuh.
//
// A block owns a tile of x's rows and walks through `span` tiles of y's. Each of its
// THREADS_Y x THREADS_X threads keeps ROWS x COLUMNS sums in registers. The series pass through
// shared memory in slabs of SLAB_BYTES each, copied STAGES - 1 slabs ahead, from one tile into the
// next. Rows past an edge and samples past the end arrive as zeros, which add nothing.
//
// x lies in shared memory with each two neighbouring samples exchanged. Registers are in two banks,
// odd and even, and a subtraction whose operands share a bank takes an extra cycle; this way none
// does.
//
// Whatever the tiling, a pair is summed in one order: runs of 128 samples, the runs of a segment of
// 4096, and then the segments in float64 (combine.cu). That bounds the float32 error under 1e-5.
//
// OUTPUT is DISTANCES, the raw SUMS of each segment (blockIdx.y), or each row's k NEIGHBOURS among
// the block's tiles, which it keeps in shared memory. ALIGNED: each row of y starts on 16 bytes.
// LONG: the series have several runs. PACKED (Hopper): `pack_slabs` has laid every slab out in
// advance, so that the copy engine can fill a stage.
#include "metrics.cuh"
#include "topk.cuh"

enum Output { DISTANCES, SUMS, NEIGHBOURS };

constexpr int RUN = 128, SEGMENT = 4096;
constexpr int THREADS = THREADS_Y * THREADS_X;
constexpr int HEIGHT = THREADS_Y * ROWS, WIDTH = THREADS_X * COLUMNS;
constexpr int PACK = 16 / sizeof(real);
constexpr int SLAB = SLAB_BYTES / sizeof(real);
constexpr int PITCH = SLAB + PACK;  // the padding spreads neighbouring rows over the banks
constexpr int STAGE = (HEIGHT + WIDTH) * PITCH;
constexpr int COLUMN_GROUP = COLUMNS < PACK ? COLUMNS : PACK;
constexpr int ROW_GROUP = ROWS < PACK ? ROWS : PACK;

using Sums = real[ROWS][COLUMNS];
using Samples = Pack<real, PACK>;

#define FOR_EACH_SUM                    \
  UNROLL for (int i = 0; i < ROWS; ++i) \
    UNROLL for (int j = 0; j < COLUMNS; ++j)

// Where a thread's sums lie in the tile. Its columns come in groups, for 16-byte stores.
__device__ inline int tile_row(int ty, int i) { return ty * ROWS + i; }
__device__ inline int tile_column(int tx, unsigned j) {
  return (j / COLUMN_GROUP * THREADS_X + tx) * COLUMN_GROUP + j % COLUMN_GROUP;
}

// One tile's corner in the matrix, and this thread's place in the tile.
struct Tile {
  int top, left, ty, tx;

  __device__ int row(int i) const { return top + tile_row(ty, i); }
  __device__ int column(int j) const { return left + tile_column(tx, j); }
};

// Starts copying a slab of COUNT series, of which `remaining` exist, UNIT samples at a time. Line
// `line` of the stage gets series place(line), so that neighbouring threads will read neighbouring
// lines. SWAP exchanges each two neighbouring samples.
template <int COUNT, int UNIT, bool SWAP, typename Place>
__device__ inline void copy_slab(real* stage, const real* series, int remaining, int length,
                                 int start, Place place) {
  constexpr int ACROSS = SLAB / UNIT < 16 ? SLAB / UNIT : 16, LINES_AT_ONCE = THREADS / ACROSS;
  using Unit = Pack<real, UNIT>;
  const unsigned offset = threadIdx.x % ACROSS * UNIT, line = threadIdx.x / ACROSS % LINES_AT_ONCE;
  if (COUNT < LINES_AT_ONCE && line >= COUNT) return;
  stage += line * PITCH + (offset ^ SWAP);
  series += int64(place(line)) * length + (start + offset);
  // place() only permutes bits, so it splits over a sum and the loop's share is a constant.
  const auto copy_lines = [&](int valid_lines, int valid_samples) {
    UNROLL for (int down = 0; down < COUNT; down += LINES_AT_ONCE)
      UNROLL for (int t = 0; t < SLAB; t += ACROSS * UNIT)
        copy_async(reinterpret_cast<Unit*>(stage + down * PITCH + t),
                   reinterpret_cast<const Unit*>(series + int64(place(down)) * length + t),
                   place(down) < valid_lines & t < valid_samples);
  };
  // Inside the edges, the checks compile away.
  if (remaining >= COUNT && start + SLAB <= length)
    copy_lines(COUNT, SLAB);
  else
    copy_lines(remaining - place(line), length - start - int(offset));
}

__device__ inline void copy_x(real* stage, const real* x, int n, int top, int length, int start) {
  const auto place = [](unsigned line) { return tile_row(line % THREADS_Y, line / THREADS_Y); };
  copy_slab<HEIGHT, 1, true>(stage, x + int64(top) * length, n - top, length, start, place);
}

__device__ inline void copy_y(real* stage, const real* y, int m, int left, int length, int start) {
  const auto place = [](unsigned line) { return tile_column(line % THREADS_X, line / THREADS_X); };
  copy_slab<WIDTH, ALIGNED ? PACK : 1, false>(stage, y + int64(left) * length, m - left, length,
                                              start, place);
}

// For each slab, the packed lines are those of y's tiles and then those of x's.
struct Packing {
  int y_lines, x_lines;

  __device__ Packing(int n, int m)
      : y_lines(ceil_div(m, WIDTH) * WIDTH), x_lines(ceil_div(n, HEIGHT) * HEIGHT) {}
  __device__ int at(unsigned start, int line) const {
    return (start / SLAB * (y_lines + x_lines) + line) * PITCH;
  }
};

#if PACKED
// A block for each tile of y or of x, and each slab.
extern "C" __global__ void __launch_bounds__(THREADS)
    pack_slabs(const real* x, const real* y, int n, int m, int length, real* packed) {
  const Packing packing(n, m);
  const int tile = blockIdx.x, x_tile = tile - packing.y_lines / WIDTH, start = blockIdx.y * SLAB;
  real* const stage = dynamic_shared<real>();
  if (x_tile < 0)
    copy_y(stage, y, m, tile * WIDTH, length, start);
  else
    copy_x(stage, x, n, x_tile * HEIGHT, length, start);
  commit_copies();
  await_copies<0>();
  __syncthreads();
  packed += packing.at(start, x_tile < 0 ? tile * WIDTH : packing.y_lines + x_tile * HEIGHT);
  for (int i = threadIdx.x; i < (x_tile < 0 ? WIDTH : HEIGHT) * PITCH / PACK; i += THREADS)
    reinterpret_cast<Samples*>(packed)[i] = reinterpret_cast<const Samples*>(stage)[i];
}
#endif

__device__ inline void accumulate_slab(Sums& sums, const real* stage, int samples, const Tile& tile,
                                       real p) {
  const real* xs = stage + tile.ty * PITCH;
  const real* ys = stage + (HEIGHT + tile.tx) * PITCH;
  constexpr int AT_ONCE = PACKS_AT_ONCE * PACK;
  const auto x_at = [&](int i, int t) {
    return *reinterpret_cast<const Samples*>(xs + i * THREADS_Y * PITCH + t);
  };
  const auto y_at = [&](int j, int t) {
    return *reinterpret_cast<const Samples*>(ys + j * THREADS_X * PITCH + t);
  };
  // The first reads of each turn are made during the one before. The last ones land in the padding.
  Samples next_a = x_at(0, 0), next_b[COLUMNS];
  UNROLL for (int j = 0; j < AHEAD; ++j) next_b[j] = y_at(j, 0);
  DO_NOT_UNROLL do {
    UNROLL for (int t = 0; t < AT_ONCE; t += PACK) {
      Samples b[COLUMNS];
      UNROLL for (int j = 0; j < COLUMNS; ++j) b[j] = j < AHEAD ? next_b[j] : y_at(j, t);
      UNROLL for (int i = 0; i < ROWS; ++i) {
        const Samples a = AHEAD && i == 0 ? next_a : x_at(i, t);
        if (AHEAD && i == ROWS - 1) next_a = x_at(0, t + PACK);
        UNROLL for (int j = 0; j < COLUMNS; ++j) {
          UNROLL for (int s = 0; s < PACK; ++s)
            sums[i][j] = accumulate(sums[i][j], a.at[s ^ 1] - b[j].at[s], p);
          if (i == ROWS - 1 && j < AHEAD) next_b[j] = y_at(j, t + PACK);
        }
      }
    }
    xs += AT_ONCE, ys += AT_ONCE;
  } while ((samples -= AT_ONCE) > 0);
}

struct Matrix {
  real* values;  // may be null
  int64 stride;

  // Stores value(a, b) at (row(a), column(b)), where the columns are contiguous in GROUPs.
  template <int A, int B, int GROUP, typename Value, typename Row, typename Column>
  __device__ void store(int rows, int columns, Value value, Row row, Column column) const {
    real* const corner = values + row(0) * stride + column(0);
    const bool aligned = (uint64(values) | stride * sizeof(real)) % 16 == 0;
    if (aligned && row(A - 1) < rows && column(B - 1) < columns) {
      UNROLL for (int a = 0; a < A; ++a)
        UNROLL for (int b = 0; b < B; b += GROUP) {
          Pack<real, GROUP> group;
          UNROLL for (int g = 0; g < GROUP; ++g) group.at[g] = value(a, b + g);
          real* const line = corner + (row(a) - row(0)) * stride;
          store_streaming(reinterpret_cast<Pack<real, GROUP>*>(line + (column(b) - column(0))),
                          group);
        }
    } else {
      UNROLL for (int a = 0; a < A; ++a) {
        real* const line = corner + (row(a) - row(0)) * stride;
        const int room = row(a) < rows ? columns - column(0) : 0;
        UNROLL for (int b = 0; b < B; ++b)
          if (column(b) - column(0) < room) line[column(b) - column(0)] = value(a, b);
      }
    }
  }
};

__device__ inline void finish_tile(Sums& sums, const Job& job, const Tile& tile) {
  Bits least = bits_of(sums[0][0]), most = least;
  FOR_EACH_SUM least = min(least, bits_of(sums[i][j])), most = max(most, bits_of(sums[i][j]));
  if (!ROOTED || __all_sync(ALL_LANES, least >= bits_of(LEAST_SUM) && most <= bits_of(MOST_SUM))) {
    FOR_EACH_SUM sums[i][j] = finish(sums[i][j], job.p);
    return;
  }
  // Equal series are common, so where there are many, one look at the tile clears all its zeros.
  const int64 rows = min(HEIGHT, job.n - tile.top), columns = min(WIDTH, job.m - tile.left);
  const bool doubt_zeros =
      __popc(__ballot_sync(ALL_LANES, least == 0)) <= 4 ||
      holds_tiny_values(job.x + int64(tile.top) * job.length, rows * job.length, job.p) ||
      holds_tiny_values(job.y + int64(tile.left) * job.length, columns * job.length, job.p);
  real kept[ROWS * COLUMNS];  // registers cannot be indexed at run time
  FOR_EACH_SUM kept[i * COLUMNS + j] = sums[i][j];
  DO_NOT_UNROLL for (unsigned s = 0; s < ROWS * COLUMNS; ++s) {
    const int row = tile.row(s / COLUMNS), column = tile.column(s % COLUMNS);
    kept[s] = job.settle(kept[s], row, column, doubt_zeros || kept[s] != 0);
  }
  FOR_EACH_SUM sums[i][j] = kept[i * COLUMNS + j];
}

// Stores a tile in `out` and, transposed, in `mirror`.
__device__ inline void store_tile(const Sums& sums, const Job& job, const Tile& tile, Matrix out,
                                  Matrix mirror) {
  const auto row = [&](int i) { return tile.row(i); };
  const auto column = [&](int j) { return tile.column(j); };
  if (out.values)
    out.store<ROWS, COLUMNS, COLUMN_GROUP>(
        job.n, job.m, [&](int i, int j) { return sums[i][j]; }, row, column);
  if (mirror.values)
    mirror.store<COLUMNS, ROWS, ROW_GROUP>(
        job.m, job.n, [&](int j, int i) { return sums[i][j]; }, column, row);
}

// A tile's sums as a Source for RowLists. Row i must not match column skip + i.
struct Candidates {
  const Job& job;
  const Tile& tile;
  int64 skip;

  __device__ int row(int i) const { return tile_row(tile.ty, i); }
  __device__ int column(int j) const { return tile.column(j); }
  __device__ bool eligible(int row, int column) const {
    return column < job.m & column != skip + tile.top + row;
  }

  __device__ Entry<real> entry(Bits sum, int row, int column, bool wanted) const {
    return Entry<real>::of(job.settle(from_bits(sum), tile.top + row, column, wanted), column);
  }

  // Where the sum is known from the distance, the index counts too, so that ties cost nothing.
  __device__ Entry<real> bar(Entry<real> last) const {
    const real distance = last.value();
    const bool exact = FINISHED_AS_SUMMED || (ROOTED && distance == 0);
    const Entry<real> bar{bits_of(exact ? distance : sum_bound(distance, job.p)),
                          exact ? last.index : ~0u};
    return isnan(distance) ? Entry<real>::unfilled() : bar;
  }
};

// `groups` blocks share a tile of x. Tiles of y are taken `hop` apart, modulo their number.
// When `mirror` is `out`, x is y, and tiles below the diagonal are left to their mirror images.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    pairwise(const real* x, const real* y, double p, int n, int m, int length, int groups, int span,
             int hop, real* out, long long out_stride, real* mirror, long long mirror_stride,
             long long* indices, int k, long long first, long long skip, const real* packed) {
  const Job job{x, y, n, m, length, real(p)};
  const int group = blockIdx.x % groups, across = ceil_div(m, WIDTH);
  Tile tile{int(blockIdx.x / groups * HEIGHT), 0, int(threadIdx.x / THREADS_X),
            int(threadIdx.x % THREADS_X)};
  const int first_tile = max(group * span, mirror == out ? tile.top / WIDTH : 0);
  int tiles = min((group + 1) * span, across) - first_tile;
  if (tiles <= 0) return;
  const int begin = OUTPUT == SUMS ? blockIdx.y * SEGMENT : 0;
  const int end = OUTPUT == SUMS ? min(begin + SEGMENT, length) : length;
  const auto next_left = [&](int left) {
    if (OUTPUT != NEIGHBOURS) return left + WIDTH;
    return left >= (across - hop) * WIDTH ? left - (across - hop) * WIDTH : left + hop * WIDTH;
  };
  tile.left = (OUTPUT == NEIGHBOURS ? int64(first_tile) * hop % across : first_tile) * WIDTH;

  real* const stages = dynamic_shared<real>();
  static_assert(OUTPUT != NEIGHBOURS || THREADS_X <= 32, "a row's list belongs to one warp");
  const RowLists<real, HEIGHT> neighbours(stages + STAGES * STAGE, k);
  if constexpr (OUTPUT == NEIGHBOURS) neighbours.clear(n - tile.top);

  const int all_tiles = tiles;
  int ahead_tiles = tiles, ahead_left = tile.left, ahead_start = begin;
  __shared__ Arrival filled[STAGES];
  const auto copy_ahead = [&](int stage, bool leads) {
    if (ahead_tiles > 0) {
      real *const xs = stages + stage * STAGE, *const ys = xs + HEIGHT * PITCH;
      if constexpr (!PACKED) {
        // If a slab is the whole series, each stage keeps its copy of x.
        if (LONG || length > SLAB || all_tiles - ahead_tiles < STAGES)
          copy_x(xs, x, n, tile.top, length, ahead_start);
        copy_y(ys, y, m, ahead_left, length, ahead_start);
      } else if (leads) {
        constexpr int LINE = PITCH * sizeof(real);
        const Packing packing(n, m);
        filled[stage].expect((HEIGHT + WIDTH) * LINE);
        filled[stage].copy(xs, packed + packing.at(ahead_start, packing.y_lines + tile.top),
                           HEIGHT * LINE);
        filled[stage].copy(ys, packed + packing.at(ahead_start, ahead_left), WIDTH * LINE);
      }
      ahead_start += SLAB;
      if (ahead_start >= end)
        ahead_start = begin, ahead_left = next_left(ahead_left), --ahead_tiles;
    }
    if (!PACKED) commit_copies();
  };
  if constexpr (PACKED) {
    if (threadIdx.x < STAGES) filled[threadIdx.x].prepare();
    __syncthreads();
  }
  UNROLL for (int stage = 0; stage < STAGES - !PACKED; ++stage) copy_ahead(stage, threadIdx.x == 0);

  int stage = 0;
  unsigned turn = 0;
  const auto sum_run = [&](Sums& sums, int samples) {
    DO_NOT_UNROLL do {
      if constexpr (PACKED) {
        stage = turn % STAGES;
        filled[stage].await(turn / STAGES);
      } else {
        await_copies<STAGES - 2>();
        __syncthreads();  // this slab has arrived, and everyone has left the previous one
        copy_ahead(stage == 0 ? STAGES - 1 : stage - 1, true);
      }
      accumulate_slab(sums, stages + stage * STAGE, min(SLAB, samples), tile, job.p);
      if constexpr (PACKED) {
        __syncthreads();
        copy_ahead(stage, threadIdx.x == 0);
        ++turn;
      }
      stage = stage == STAGES - 1 ? 0 : stage + 1;
    } while ((samples -= SLAB) > 0);
  };

  DO_NOT_UNROLL for (; tiles > 0; --tiles, tile.left = next_left(tile.left)) {
    Sums sums = {};
    if constexpr (LONG) {
      // Indexed at run time, so that it lives in local memory and leaves the registers to the run.
      Pack<real, COLUMN_GROUP> earlier[ROWS * COLUMNS / COLUMN_GROUP + 1];
      auto* const totals = earlier + (length < 0);
      DO_NOT_UNROLL for (int run = begin;; run += RUN) {
        sum_run(sums, min(RUN, end - run));
        real* const flat = &sums[0][0];
        if (run > begin) {
          UNROLL for (int s = 0; s < ROWS * COLUMNS; s += COLUMN_GROUP) {
            const auto total = totals[s / COLUMN_GROUP];
            UNROLL for (int g = 0; g < COLUMN_GROUP; ++g) flat[s + g] += total.at[g];
          }
        }
        if (run + RUN >= end) break;
        UNROLL for (int s = 0; s < ROWS * COLUMNS; s += COLUMN_GROUP) {
          Pack<real, COLUMN_GROUP> total;
          UNROLL for (int g = 0; g < COLUMN_GROUP; ++g) total.at[g] = flat[s + g], flat[s + g] = 0;
          totals[s / COLUMN_GROUP] = total;
        }
      }
    } else {
      sum_run(sums, end - begin);
    }

    if constexpr (OUTPUT == NEIGHBOURS) {
      Bits keys[ROWS][COLUMNS];
      FOR_EACH_SUM keys[i][j] = bits_of(sums[i][j]);
      neighbours.offer(keys, Candidates{job, tile, skip - first});
    } else {
      if constexpr (OUTPUT == DISTANCES) finish_tile(sums, job, tile);
      const int64 segment = OUTPUT == SUMS ? int64(blockIdx.y) * n * m : 0;
      store_tile(sums, job, tile, {out ? out + segment : nullptr, out_stride},
                 {mirror ? mirror + segment : nullptr, mirror_stride});
    }
  }
  if constexpr (OUTPUT == NEIGHBOURS) {
    const int64 corner = tile.top * out_stride + group * k;
    neighbours.store(n - tile.top, out + corner, indices + corner, out_stride, first);
  }
}
