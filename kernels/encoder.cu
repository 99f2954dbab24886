// The autoencoder's sparse side, in float32: the hidden layer, its delta, and the update of W1.
// All three add up rows of a table. A warp reads a row as one float4 a lane for each 128 units,
// with several rows in flight. TANH picks the activation, else it is logistic.
#include "autoencoder.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int VECTORS = ceil_div(PADDED_HIDDEN, 128);
constexpr int PIECE = 256, MOST_PIECES = 4;

using Four = Pack<float, 4>;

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
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) UNROLL for (int v = 0; v < VECTORS; ++v)
        if (start + i < count && unit(v) < width)
          loaded[i][v] = *reinterpret_cast<const Four*>(table + int64(row(start + i)) * width + unit(v));
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) UNROLL for (int v = 0; v < VECTORS; ++v)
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
      UNROLL for (int warp = 0; warp < WARPS; ++warp) UNROLL for (int e = 0; e < 4; ++e)
        total.at[e] += by_warp[warp][threadIdx.x].at[e];
    }
    return total;
  }
};

// The sum of `count` consecutive rows of a table, shared out over the block as in block_total().
__device__ inline Four column_sums(const float* table, int width, int count) {
  const int warp = threadIdx.x / 32;
  Units sum;
  sum.add_rows(table, width, ceil_div(count - warp, WARPS), [&](int i) { return warp + i * WARPS; });
  return sum.block_total();
}

// Floats in a row of W1, H and D1.
__device__ inline int row_width(const State& state) { return ceil_div(state.hidden, 4) * 4; }

// MurmurHash3's finaliser. The CPU draws its noise with the same one.
__device__ inline unsigned mix(unsigned h) {
  h = (h ^ h >> 16) * 0x85ebca6b;
  h = (h ^ h >> 13) * 0xc2b2ae35;
  return h ^ h >> 16;
}

// Sets the bit of one cell for the thread of decoder.cu that will hold it.
__device__ inline void mark_cell(unsigned* mask, int own_tiles, unsigned own, unsigned streamed) {
  const unsigned thread = own % TILE / 16 * 32 + own % 8 * 4 + streamed % 8 / 2;
  const unsigned value = streamed % TILE / 8 * 4 + own % 16 / 8 * 2 + streamed % 2;
  atomicOr(mask + (int64(streamed / TILE) * own_tiles + own / TILE) * GROUP_THREADS + thread, 1u << value);
}

// H = activation(noisy X W1 + b1), as floats and as tiles. `encoder` is W1 with b1 as a last row.
// Block (row, piece): rows are very uneven, so a long one is cut into up to MOST_PIECES pieces, and
// the block that finishes last adds their sums in order. Null `order` and `marks` mean prediction.
extern "C" __global__ void __launch_bounds__(THREADS)
    encode(const State* state_pointer, int batch, const int* order, const long long* starts,
           const int* items, const bool* keep, const float* encoder, unsigned long long* marks_start,
           unsigned long long* next_marks, float* piece_sums, int* arrivals, float* hidden,
           float* input_scales, Tile* hidden_tiles, float* row_terms) {
  const State state = *state_pointer;
  const int row = blockIdx.x, piece = blockIdx.y, warp = threadIdx.x / 32, width = row_width(state);
  const Marks marks(marks_start, state);
  if (next_marks && piece == 0)
    for (int64 word = row * THREADS + threadIdx.x; word < marks.words / 2; word += gridDim.x * THREADS)
      reinterpret_cast<Pack<uint64, 2>*>(next_marks)[word] = {};

  const bool present = row < state.batch_rows(batch);
  const int place = state.first_row(batch) + row;
  const int source = present && order ? order[place] : place;
  const int64 start = present ? starts[source] : 0;
  const int entries = present ? starts[source + 1] - start : 0;
  const int pieces = max(1, min(ceil_div(entries, PIECE), int(gridDim.y)));
  if (piece >= pieces) return;

  // Entries are dealt out to the warps in turn, so that even a short row uses them all.
  __shared__ int kept_items[WARPS][32];
  const int share = ceil_div(entries, pieces), end = min(entries, (piece + 1) * share);
  const unsigned row_key = mix(state.noise_key + source);
  Units sum;
  for (int first = piece * share + warp; first < end; first += THREADS) {
    const int entry = first + lane_id() * WARPS;
    const int item = entry < end ? items[start + entry] : -1;
    const bool kept = item >= 0 && (keep ? keep[start + entry]
                                         : mix(row_key + item * 0x9e3779b9) >= state.noise_threshold);
    if (marks_start && item >= 0) {
      mark_cell(marks.by_row, state.row_tiles(), row, item);
      mark_cell(marks.by_item, state.item_tiles(), item, row);
      if (kept) atomicOr(marks.kept + int64(item) * (gridDim.x / 32) + row / 32, 1u << row % 32);
    }
    const unsigned lanes = __ballot_sync(ALL_LANES, kept);
    if (kept) kept_items[warp][__popc(lanes & ((1u << lane_id()) - 1))] = item;
    __syncwarp();
    sum.add_rows(encoder, width, __popc(lanes), [&](int i) { return kept_items[warp][i]; });
    __syncwarp();
  }

  const int unit = 4 * threadIdx.x;
  Four bias = {};
  if (unit < width) bias = *reinterpret_cast<const Four*>(encoder + int64(state.items) * width + unit);
  Four total = sum.block_total();
  if (pieces > 1) {
    float* const sums = piece_sums + int64(row) * MOST_PIECES * width + unit;
    if (unit < width) *reinterpret_cast<Four*>(sums + piece * width) = total;
    __threadfence();
    __syncthreads();  // the whole piece is visible before it is counted
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(arrivals + row, 1) == pieces - 1)) return;
    if (threadIdx.x == 0) arrivals[row] = 0;
    total = {};
    UNROLL for (int other = 0; other < MOST_PIECES; ++other) UNROLL for (int e = 0; e < 4; ++e)
      if (other < pieces && unit < width) total.at[e] += __ldcg(sums + other * width + e);
  }

  const float scale = state.input_scale * (state.normalize ? rsqrtf(max(entries, 1)) : 1);
  if (threadIdx.x == 0) input_scales[row] = scale, row_terms[row] = present ? 0 : -infinity();
  if (unit >= PADDED_HIDDEN) return;
  Four h;
  UNROLL for (int e = 0; e < 4; ++e) {
    const float z = scale * total.at[e] + bias.at[e];
    h.at[e] = !present || unit + e >= state.hidden ? 0 : TANH ? tanhf(z) : 1 / (1 + expf(-z));
    if (marks_start && state.sparsity_weight != 0)
      atomicAdd(marks.hidden_totals + unit + e, uint64(h.at[e] * Marks::FIXED_ONE));
  }
  if (unit < width) *reinterpret_cast<Four*>(hidden + int64(row) * width + unit) = h;
  UNROLL for (int e = 0; e < 4; e += 2)
    store_pair(hidden_tiles[row / TILE * CHUNKS + unit / WIDTH], place_in_tile(row % TILE, unit % WIDTH + e),
               HIDDEN_SCALE * h.at[e], HIDDEN_SCALE * h.at[e + 1]);
}

// D1 = (the gradient of H + the sparseness penalty) x the activation's slope, divided by the rows.
// `shares` (row x split x unit) holds decode's parts of the gradient. `deltas` gets D1, then D1
// times each row's input scale. A block for each row.
extern "C" __global__ void __launch_bounds__(THREADS)
    hidden_delta(const State* state_pointer, int batch, const float* shares, int splits,
                 const float* hidden, const float* input_scales, unsigned long long* marks_start,
                 float* deltas) {
  const int64 row = blockIdx.x;
  const Four gradient = column_sums(shares + row * splits * PADDED_HIDDEN, PADDED_HIDDEN, splits);
  const State state = *state_pointer;
  const int rows = state.batch_rows(batch), width = row_width(state), unit = 4 * threadIdx.x;
  if (unit >= width) return;
  const Four h = *reinterpret_cast<const Four*>(hidden + row * width + unit);
  Four delta, scaled;
  UNROLL for (int e = 0; e < 4; ++e) {
    const float total = Marks(marks_start, state).hidden_totals[unit + e] / Marks::FIXED_ONE;
    const float mean = min(max(total / rows, 1e-6f), 0.999999f), p = state.sparsity_target;
    const float penalty = state.sparsity_weight * ((1 - p) / (1 - mean) - p / mean);
    const float slope = TANH ? 1 - h.at[e] * h.at[e] : h.at[e] * (1 - h.at[e]);
    delta.at[e] = (gradient.at[e] + penalty) * slope / rows;
    scaled.at[e] = delta.at[e] * input_scales[row];
  }
  *reinterpret_cast<Four*>(deltas + row * width + unit) = delta;
  *reinterpret_cast<Four*>(deltas + (gridDim.x + row) * width + unit) = scaled;
}

// Updates W1 and b1. Block 0 takes b1. In the others a warp takes an item at a time, and adds up the
// deltas of the rows that kept it. Every row of W1 is visited, since every weight decays.
extern "C" __global__ void __launch_bounds__(THREADS)
    update_encoder(const State* state_pointer, int batch, const float* deltas,
                   unsigned long long* marks_start, float* encoder, Totals* totals) {
  const State state = *state_pointer;
  const int rows = state.batch_rows(batch), width = row_width(state), warp = threadIdx.x / 32;
  const int64 count = int64(state.items + 1) * width;
  Update update(state.optimizer, state.step + batch + 1);

  if (blockIdx.x == 0) {
    const Four gradient = column_sums(deltas, width, rows);
    if (4 * threadIdx.x >= width) return;
    float* const bias = encoder + count - width + 4 * threadIdx.x;
    auto parameters = Parameters<4>::load(bias, count);
    update.apply(parameters, gradient.at, false);
    parameters.store(bias, count);
    return;
  }

  __shared__ unsigned char kept_rows[WARPS][256];
  const int mask_bytes = state.row_tiles() * TILE / 8;
  const float* const scaled_deltas = deltas + int64(8 * mask_bytes) * width;
  const auto* const masks = reinterpret_cast<const unsigned char*>(Marks(marks_start, state).kept);
  for (int item = (blockIdx.x - 1) * WARPS + warp; item < state.items; item += (gridDim.x - 1) * WARPS) {
    float* const weights = encoder + int64(item) * width;
    Parameters<4> parameters[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v)
      if (Units::unit(v) < width) parameters[v] = Parameters<4>::load(weights + Units::unit(v), count);

    // 256 rows at a time: each lane lists the set bits of one byte, behind those of earlier lanes.
    Units gradient;
    for (int byte = 0; byte < mask_bytes; byte += 32) {
      unsigned bits = byte + lane_id() < mask_bytes ? masks[int64(item) * mask_bytes + byte + lane_id()] : 0;
      if (!__any_sync(ALL_LANES, bits)) continue;
      int listed = __popc(bits);
      UNROLL for (int step = 1; step < 32; step *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, listed, step);
        if (lane_id() >= step) listed += earlier;
      }
      for (int place = listed - __popc(bits); bits; bits &= bits - 1)
        kept_rows[warp][place++] = 8 * lane_id() + __ffs(bits) - 1;
      __syncwarp();
      gradient.add_rows(scaled_deltas, width, __shfl_sync(ALL_LANES, listed, 31),
                        [&](int i) { return 8 * byte + kept_rows[warp][i]; });
      __syncwarp();
    }

    UNROLL for (int v = 0; v < VECTORS; ++v)
      if (Units::unit(v) < width) {
        update.apply(parameters[v], gradient.vectors[v].at, true);
        parameters[v].store(weights + Units::unit(v), count);
      }
  }
  add_to_total(&totals->penalty, update.penalty(), rows);
}

// Ends a graph of `batches` steps, so that it can be replayed at once.
extern "C" __global__ void end_graph(State* state, int batches) {
  state->step += batches;
  state->position = state->first_row(batches);
}
