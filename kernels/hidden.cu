// The autoencoder's hidden layer and its delta, in float32. Both add up rows of a table: a warp
// reads a row as one float4 a lane for each 128 units, with several rows in flight.
// TANH picks the activation, else it is logistic.
#include "autoencoder.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int VECTORS = ceil_div(PADDED_HIDDEN, 128);

__device__ inline Four& four_at(const float* at) {
  return *reinterpret_cast<Four*>(const_cast<float*>(at));
}

// One value for each hidden unit, spread over a warp.
struct Units {
  Four vectors[VECTORS] = {};

  __device__ static int unit(int vector) { return 128 * vector + 4 * lane_id(); }

  // Adds rows row(0) to row(count - 1) of a table, in that order.
  template <typename Row>
  __device__ void add_rows(const float* table, int width, int count, Row row) {
    constexpr int IN_FLIGHT = ceil_div(8, VECTORS);
    DO_NOT_UNROLL for (int start = 0; start < count; start += IN_FLIGHT) {
      Four loaded[IN_FLIGHT][VECTORS] = {};
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
        const float* const from = table + int64(row(start + i)) * width;
        UNROLL for (int v = 0; v < VECTORS; ++v)
          if (start + i < count & unit(v) < width) loaded[i][v] = four_at(from + unit(v));
      }
      __syncwarp();  // keeps the compiler from waiting for each load before it starts the next
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
        UNROLL for (int v = 0; v < VECTORS; ++v)
          UNROLL for (int e = 0; e < 4; ++e) vectors[v].at[e] += loaded[i][v].at[e];
    }
  }

  // Adds up the block's warps. Thread t gets units 4 t to 4 t + 3.
  __device__ Four block_total() const {
    __shared__ Four by_warp[WARPS][32 * VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) by_warp[threadIdx.x / 32][unit(v) / 4] = vectors[v];
    __syncthreads();
    Four total = {};
    if (threadIdx.x < 32 * VECTORS) {
      UNROLL for (int warp = 0; warp < WARPS; ++warp)
        UNROLL for (int e = 0; e < 4; ++e) total.at[e] += by_warp[warp][threadIdx.x].at[e];
    }
    return total;
  }
};

// The sum of `count` consecutive rows of a table, shared out over the block as in block_total().
__device__ inline Four column_sums(const float* table, int width, int count) {
  const int warp = threadIdx.x / 32;
  Units sum;
  sum.add_rows(table, width, ceil_div(count - warp, WARPS),
               [&](int i) { return warp + i * WARPS; });
  return sum.block_total();
}

// Stores a row's units 4 t to 4 t + 3 in its tile.
__device__ inline void store_units(Tile* tiles, int row, Four values, float scale) {
  const int unit = 4 * threadIdx.x;
  if (unit < PADDED_HIDDEN)
    store_four(tiles[row / TILE * CHUNKS + unit / WIDTH], row % TILE, unit % WIDTH, values, scale);
}

// One block's work in encode: a piece of a row.
struct alignas(16) Task {
  int start, count;  // the piece's entries
  int row,
      source;  // in the batch and in the matrix. Padding has source -1; a spare task has row -1
  int entries, pieces;   // of the whole row
  int first_slot, slot;  // where the row's pieces leave their sums, and this one
};

// Rows are very uneven, so long ones are cut up. A batch of `lines` rows, padding included, gets
// `slots` tasks, which must exceed `lines`. A null `order` takes the rows as they come.
// A block for each batch.
extern "C" __global__ void __launch_bounds__(THREADS)
    plan_batches(const State* state, const int* order, const int* starts, int lines, int slots,
                 Task* tasks) {
  constexpr int LEAST_PIECE = 128;
  __shared__ int taken;
  const int batch = blockIdx.x, rows = state->batch_rows(batch);
  const auto whole_row = [&](int row) {
    if (row >= rows) return Task{0, 0, row, -1, 0};
    const int place = state->first_row(batch) + row, source = order ? order[place] : place;
    return Task{starts[source], 0, row, source, starts[source + 1] - starts[source]};
  };
  tasks += int64(blockIdx.x) * slots;
  if (threadIdx.x == 0) taken = 0;
  int entries = 0;
  for (int row = threadIdx.x; row < rows; row += THREADS) entries += whole_row(row).entries;
  const int piece = max(LEAST_PIECE, block_reduce(entries, Add()) / (slots - lines) + 1);

  for (int row = threadIdx.x; row < lines; row += THREADS) {
    Task task = whole_row(row);
    task.pieces = max(1, ceil_div(task.entries, piece));
    task.slot = task.first_slot = atomicAdd(&taken, task.pieces);
    for (int done = 0; task.slot < task.first_slot + task.pieces; ++task.slot) {
      task.count = min(piece, task.entries - done);
      tasks[task.slot] = task;
      task.start += task.count, done += task.count;
    }
  }
  __syncthreads();
  for (int slot = taken + threadIdx.x; slot < slots; slot += THREADS) tasks[slot].row = -1;
}

// H = activation(noisy X W1 + b1), as floats and as tiles. `encoder` is W1 followed by b1.
// A block for each task; of a row's blocks, the last to finish adds their sums, in order.
// It marks the entries in up to three masks: for passes that own rows, for those that own items,
// and for the latter again after the noise.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    encode(const State* state_pointer, const Task* tasks, const int* items, const bool* keep,
           const float* encoder, Marks* by_row, Marks* by_item, Marks* kept_by_item, int row_tiles,
           float* piece_sums, int* arrivals, float* hidden, float* input_scales, Tile* hidden_tiles,
           float* row_terms) {
  const Task task = tasks[blockIdx.x];
  const State state = *state_pointer;
  if (task.row < 0) return;
  const int warp = threadIdx.x / 32, width = state.width(), unit = 4 * threadIdx.x;
  const Four bias = unit < width ? four_at(encoder + int64(state.items) * width + unit) : Four{};

  // Entries are dealt out to the warps in turn, so that even a short row uses them all.
  __shared__ int kept_items[WARPS][32 + 8];
  const unsigned row_key = mix(state.noise_key + task.source);
  Units sum;
  for (int first = warp; first < task.count; first += THREADS) {
    const int entry = first + lane_id() * WARPS;
    const int item = entry < task.count ? items[task.start + entry] : -1;
    const bool kept =
        item >= 0 && (keep ? keep[task.start + entry]
                           : mix(row_key + item * 0x9e3779b9) >= state.noise_threshold);
    const unsigned lanes = __ballot_sync(ALL_LANES, kept);
    if (kept) kept_items[warp][rank_among(lanes)] = item;
    __syncwarp();
    if (by_row && item >= 0) mark_cell(by_row, row_tiles, task.row, item);
    if (by_item && item >= 0) mark_cell(by_item, ceil_div(state.items, TILE), item, task.row);
    if (by_item && kept) mark_cell(kept_by_item, ceil_div(state.items, TILE), item, task.row);
    sum.add_rows(encoder, width, __popc(lanes), [&](int i) { return kept_items[warp][i]; });
    __syncwarp();
  }

  Four total = sum.block_total();
  if (task.pieces > 1) {
    if (unit < width) {
      four_at(piece_sums + int64(task.slot) * width + unit) = total;
      __threadfence();
    }
    __syncthreads();  // the whole piece is visible before it is counted
    const bool last = threadIdx.x == 0 && atomicAdd(arrivals + task.row, 1) == task.pieces - 1;
    if (last) arrivals[task.row] = 0, __threadfence();
    if (!__syncthreads_or(last)) return;
    total = column_sums(piece_sums + int64(task.first_slot) * width, width, task.pieces);
  }

  const bool padding = task.source < 0;
  const float scale = state.input_scale * (state.normalize ? rsqrtf(max(task.entries, 1)) : 1);
  if (threadIdx.x == 0)
    input_scales[task.row] = scale, row_terms[task.row] = padding ? -infinity() : 0;
  if (unit >= PADDED_HIDDEN) return;
  Four h;
  UNROLL for (int e = 0; e < 4; ++e) {
    const float z = scale * total.at[e] + bias.at[e];
    h.at[e] = padding || unit + e >= state.hidden ? 0 : TANH ? tanhf(z) : 1 / (1 + expf(-z));
  }
  if (unit < width) four_at(hidden + int64(task.row) * width + unit) = h;
  store_units(hidden_tiles, task.row, h, HIDDEN_SCALE);
}

// The sparseness penalty of each unit, from its mean over the batch. A one-warp block for four
// units.
extern "C" __global__ void __launch_bounds__(32, 1)
    sparseness(const State* state, int batch, const float* hidden, float* penalties) {
  const int rows = state->batch_rows(batch), first = 4 * blockIdx.x;
  const float p = state->sparsity_target, weight = state->sparsity_weight;
  const float mean =
      min(max(unit_total(hidden, state->width(), rows, first) / rows, 1e-6f), 0.999999f);
  if (lane_id() < 4) penalties[first + lane_id()] = weight * ((1 - p) / (1 - mean) - p / mean);
}

// D1 = (the gradient of H + the sparseness penalty) x the activation's slope. `shares` (row x split
// x unit) holds the gradient's parts. The tiles get D1 times the row's input scale and a power of
// two that suits the row; its term undoes that power. A block for each row.
// It also clears the `stale` marks for the next step.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    hidden_delta(const State* state, int batch, const float* shares, int splits, int width,
                 const float* hidden, const float* input_scales, const float* penalties,
                 float* deltas, Tile* delta_tiles, float* delta_terms, Four* stale,
                 long long stale_count) {
  const int64 row = blockIdx.x;
  const int unit = 4 * threadIdx.x;
  const Four h = unit < width ? four_at(hidden + row * width + unit) : Four{};
  const Four penalty = unit < width ? four_at(penalties + unit) : Four{};
  const float input_scale = input_scales[row];
  const bool present = row < state->batch_rows(batch);
  for (int64 at = row * THREADS + threadIdx.x; at < stale_count; at += gridDim.x * THREADS)
    stale[at] = {};
  const Four gradient = column_sums(shares + row * splits * width, width, splits);

  Four delta;
  float largest = 0;
  UNROLL for (int e = 0; e < 4; ++e) {
    const float slope = TANH ? 1 - h.at[e] * h.at[e] : h.at[e] * (1 - h.at[e]);
    delta.at[e] = present ? (gradient.at[e] + penalty.at[e]) * slope : 0;
    largest = max(largest, fabsf(delta.at[e]));
  }
  largest = input_scale *
            (VECTORS == 1 ? warp_reduce(largest, Larger()) : block_reduce(largest, Larger()));
  // The limits keep the term within float16's normal range.
  const int lift = min(max(14 - (int(bits_of(largest) >> 23) - 127), -10), 19);
  if (unit < width) four_at(deltas + row * width + unit) = delta;
  store_units(delta_tiles, row, delta, scalbnf(input_scale, lift));
  if (threadIdx.x == 0) delta_terms[row] = scalbnf(DELTA_SCALE, -lift);
}

// Ends a graph of `batches` steps, so that it can be replayed at once.
extern "C" __global__ void end_graph(State* state, int batches) {
  state->step += batches;
  state->position = state->first_row(batches);
}
