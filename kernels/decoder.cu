// The autoencoder's dense side, on tensor cores. The rows x items output is never stored.
//
// A group of four warps owns one tile of 64 rows of H, or of 64 items of W2, and the tiles of the
// other kind stream past it through shared memory. For each it forms the 64 x 64 logits, turns them
// into deltas in registers, and multiplies those by the same streamed tile. The gradients of H and
// of W2 are this one loop with the roles swapped. Forming the logits twice is cheaper than passing
// deltas or partial gradients between blocks, and needs no atomics. PASS is one of:
//   NORMALISER       owns rows; log2 of the sum of exponentials over this block's items
//   HIDDEN_GRADIENT  owns rows; this block's share of D2 W2'
//   WEIGHT_UPDATE    owns items; H' D2, the loss, and the update of W2 and b2
//   LOGITS           owns rows; stores minus the logits, for ranking
// GROUPS groups in a block share the streamed tiles; blockIdx.y splits those among blocks.
// A hidden layer of several CHUNKS has a block for each (blockIdx.z). It streams all the chunks of
// both operands to form the logits, its own last, and keeps the gradient of that chunk.
// Logits are in bits: the product times log2(e), plus a term for the row and one for the item. Those
// are minus infinity for padding, whose deltas and losses are then zero.
#include "autoencoder.cuh"

enum Pass { NORMALISER, HIDDEN_GRADIENT, WEIGHT_UPDATE, LOGITS };

constexpr int THREADS = GROUPS * GROUP_THREADS, BLOCKS = WIDTH / TILE;
constexpr bool OWNS_ITEMS = PASS == WEIGHT_UPDATE, TRAINS = OWNS_ITEMS || PASS == HIDDEN_GRADIENT;
constexpr float LOSS_CAP = 39.8631371f;  // -log2(1e-12)

using Two = Pack<float, 2>;

struct Shared {
  Tile own[CHUNKS == 1 ? 1 : STAGES][GROUPS], streamed[STAGES];
  Two terms[STAGES][TILE / 2];
};

template <int COPIERS, typename T>
__device__ inline void copy_to_shared(T& to, const T& from) {
  using Unit = Pack<unsigned, 4>;
  constexpr int UNITS = sizeof(T) / sizeof(Unit);
  UNROLL for (int pass = 0; pass < ceil_div(UNITS, COPIERS); ++pass) {
    const int unit = pass * COPIERS + threadIdx.x % COPIERS;
    if (UNITS % COPIERS == 0 || unit < UNITS)
      copy_async(reinterpret_cast<Unit*>(&to) + unit, reinterpret_cast<const Unit*>(&from) + unit);
  }
}

// log2(1 + e). In float32 mode a series takes over where adding 1 would round e away.
__device__ inline float log2_of_one_plus(float e) {
  if (PARTS == 2 && e < 0x1p-7f) return e * (LOG2_E - e * (LOG2_E / 2 - e * (LOG2_E / 3)));
  return fast_log2(1 + e);
}

// One cell's delta, times delta_scale. Its loss in bits, scaled alike, is added to `loss`.
__device__ inline float delta_of(float logit, bool one, const State& state, float& loss) {
  if constexpr (MULTINOMIAL) {  // the row's term holds log2(entries) less the normaliser
    const float target = one ? state.delta_scale : 0;
    if (OWNS_ITEMS && one) loss -= target * logit;
    return fma(fast_exp2(logit), state.delta_scale, -target);
  } else {  // a one is a zero with the logit negated
    const float wrongness = one ? -logit : logit;
    const float e = fast_exp2(min(wrongness, LOSS_CAP));
    float scale = one ? -state.one_scale : state.zero_scale;
    if (MARGINS && wrongness <= (one ? state.one_limit : state.zero_limit)) scale = 0;
    if (OWNS_ITEMS) loss += fabsf(scale) * log2_of_one_plus(e);
    return scale * e * fast_reciprocal(1 + e);
  }
}

// Updates this thread's part of a tile of W2, which is laid out like its float16 copy.
__device__ inline void update_weights(const Block (&gradient)[BLOCKS], float scale, Update& update,
                                      float* weights, int64 count, Tile& copy) {
  constexpr int IN_FLIGHT = SLOTS == 0 ? 16 : 8;
  const int first = threadIdx.x / 32 % 4 * 16 * WIDTH + 2 * lane_id();
  UNROLL for (int start = 0; start < 16 * BLOCKS; start += IN_FLIGHT) {
    const auto place = [&](int i) { return first + (start + i) % 2 * 8 * WIDTH + (start + i) / 2 * 64; };
    Parameters<2> pairs[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) pairs[i] = Parameters<2>::load(weights + place(i), count);
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      const float* sums = gradient[(start + i) / 16] + (start + i) % 16 * 2;
      const float gradients[2] = {scale * sums[0], scale * sums[1]};
      update.apply(pairs[i], gradients, true);
      pairs[i].store(weights + place(i), count);
      store_pair(copy, place(i), WEIGHT_SCALE * pairs[i].weights.at[0], WEIGHT_SCALE * pairs[i].weights.at[1]);
    }
  }
}

// `out` is [row][split] normalisers, [row][split][unit] shares, W2 followed by b2, or [row][item].
// `new_tiles` and `new_terms` get W2 and b2 as the next step will read them.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    decode(const State* state_pointer, int batch, const Tile* own_tiles, const float* own_terms,
           int own_count, const Tile* streamed_tiles, const float* streamed_terms, int streamed_count,
           unsigned long long* marks_start, float* out, Tile* new_tiles, float* new_terms,
           Totals* totals) {
  Shared& shared = *dynamic_shared<Shared>();
  const int group = threadIdx.x / GROUP_THREADS, quad_lane = lane_id() % 4;
  // A spare group repeats the last tile, to keep the barriers whole, and stores nothing.
  const bool spare = blockIdx.x * GROUPS + group >= own_count;
  const int own_tile = min(int(blockIdx.x) * GROUPS + group, own_count - 1), own_chunk = blockIdx.z;
  const int64 line = own_tile * TILE + threadIdx.x / 32 % 4 * 16 + lane_id() / 4;  // and line + 8
  const int first = int64(blockIdx.y) * streamed_count / gridDim.y;
  const int steps = (int64(blockIdx.y + 1) * streamed_count / gridDim.y - first) * CHUNKS;

  const auto copy_step = [&](int step) {
    if (step < steps) {
      const int64 tile = first + step / CHUNKS;
      const int chunk = (own_chunk + 1 + step) % CHUNKS, stage = step % STAGES;
      if (CHUNKS > 1 || step == 0)
        copy_to_shared<GROUP_THREADS>(shared.own[stage][group], own_tiles[int64(own_tile) * CHUNKS + chunk]);
      copy_to_shared<THREADS>(shared.streamed[stage], streamed_tiles[tile * CHUNKS + chunk]);
      copy_to_shared<THREADS>(shared.terms[stage], reinterpret_cast<const Two(*)[TILE / 2]>(streamed_terms)[tile]);
    }
    commit_copies();
  };
  UNROLL for (int step = 0; step < STAGES - 1; ++step) copy_step(step);

  State state = *state_pointer;
  state.one_scale *= state.delta_scale, state.zero_scale *= state.delta_scale;
  const Marks marks(marks_start, state);
  const unsigned* const masks = (OWNS_ITEMS ? marks.by_item : marks.by_row) + int64(own_tile) * GROUP_THREADS + threadIdx.x % GROUP_THREADS;
  const float own_term[2] = {own_terms[line], own_terms[line + 8]};
  const int64 weight_count = int64(own_count) * TILE * PADDED_HIDDEN, count = weight_count + own_count * TILE;
  const int64 own_block = int64(own_tile) * CHUNKS + own_chunk;
  if constexpr (OWNS_ITEMS && PREFETCH)
    for (int slot = 0; slot <= SLOTS; ++slot)
      for (int at = threadIdx.x % GROUP_THREADS * 32; at < TILE_VALUES; at += GROUP_THREADS * 32)
        prefetch_to_l2(out + slot * count + own_block * TILE_VALUES + at);

  Block gradient[BLOCKS] = {};
  float loss = 0, line_sums[2] = {}, highest[2] = {-0x1p120f, -0x1p120f};
  DO_NOT_UNROLL for (int step = 0; step < steps;) {
    const int64 tile = first + step / CHUNKS;
    const unsigned ones = TRAINS ? masks[tile * own_count * GROUP_THREADS] : 0;

    Block cells = {};
    int stage;
    DO_NOT_UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk, ++step) {
      if constexpr (STAGES == 1) {
        __syncthreads();  // everyone has left the only stage
        copy_step(step);
      }
      await_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
      publish_to_tensor_cores();
      __syncthreads();  // this step's tiles have arrived, and everyone has left the previous ones
      if constexpr (STAGES > 1) copy_step(step + STAGES - 1);
      stage = step % STAGES;
      multiply_transposed(cells, shared.own[CHUNKS == 1 ? 0 : stage][group], shared.streamed[stage]);
    }
    UNROLL for (int i = 0; i < 32; ++i)
      cells[i] = fma(cells[i], LOG2_E / (HIDDEN_SCALE * WEIGHT_SCALE),
                     shared.terms[stage][i / 4 * 4 + quad_lane].at[i % 2]) + own_term[i / 2 % 2];

    if constexpr (TRAINS) {
      UNROLL for (int i = 0; i < 32; ++i) {
        cells[i] = delta_of(cells[i], has_bit(ones, i), state, loss);
        if (OWNS_ITEMS) line_sums[i / 2 % 2] += cells[i];
      }
      add_product(gradient, Operand(cells), shared.streamed[stage]);
    } else if constexpr (PASS == NORMALISER) {
      UNROLL for (int h = 0; h < 2; ++h) {
        float top = highest[h];
        UNROLL for (int i = 0; i < 16; ++i) top = max(top, cells[i / 2 * 4 + 2 * h + i % 2]);
        line_sums[h] *= fast_exp2(highest[h] - top);
        UNROLL for (int i = 0; i < 16; ++i) line_sums[h] += fast_exp2(cells[i / 2 * 4 + 2 * h + i % 2] - top);
        highest[h] = top;
      }
    } else if (!spare) {
      UNROLL for (int i = 0; i < 32; i += 2)
        *reinterpret_cast<Two*>(out + ((line + i / 2 % 2 * 8) * streamed_count + tile) * TILE + i / 4 * 8 + 2 * quad_lane) =
            {-LN_2 * cells[i], -LN_2 * cells[i + 1]};
    }
  }

  if constexpr (PASS == NORMALISER) {
    UNROLL for (int h = 0; h < 2; ++h) {
      const float top = warp_reduce<4>(highest[h], Larger());
      const float sum = warp_reduce<4>(line_sums[h] * exp2f(highest[h] - top), Add());
      if (quad_lane == 0 && !spare) out[(line + 8 * h) * gridDim.y + blockIdx.y] = top + log2f(sum);
    }
  } else if constexpr (PASS == HIDDEN_GRADIENT) {
    const float scale = 1 / (WEIGHT_SCALE * state.delta_scale);
    if (spare) return;
    UNROLL for (int h = 0; h < 2; ++h) {
      float* const share = out + ((line + 8 * h) * gridDim.y + blockIdx.y) * PADDED_HIDDEN + own_chunk * WIDTH;
      UNROLL for (int j = 0; j < WIDTH / 8; ++j) {
        const float* sums = gradient[j / 8] + j % 8 * 4 + 2 * h;
        *reinterpret_cast<Two*>(share + 8 * j + 2 * quad_lane) = {scale * sums[0], scale * sums[1]};
      }
    }
  } else if constexpr (PASS == WEIGHT_UPDATE) {
    const int rows = state.batch_rows(batch);
    const float scale = 1 / (state.delta_scale * rows);
    Update update(state.optimizer, state.step + batch + 1);
    UNROLL for (int h = 0; h < 2; ++h) line_sums[h] = scale * warp_reduce<4>(line_sums[h], Add());
    const int64 item = line + 8 * quad_lane;
    const bool takes_bias = !spare && own_chunk == 0 && quad_lane < 2 && item < state.items;
    Parameters<1> bias;
    if (takes_bias) bias = Parameters<1>::load(out + weight_count + item, count);
    if (!spare)
      update_weights(gradient, scale / HIDDEN_SCALE, update, out + own_block * TILE_VALUES, count, new_tiles[own_block]);
    if (takes_bias) {
      const float bias_gradient = quad_lane ? line_sums[1] : line_sums[0];
      update.apply(bias, &bias_gradient, false);
      bias.store(out + weight_count + item, count);
      new_terms[item] = LOG2_E * bias.weights.at[0];
    }
    add_to_total(&totals->loss, spare || own_chunk > 0 ? 0 : loss, LN_2 / state.delta_scale);
    add_to_total(&totals->penalty, update.penalty(), rows);
  }
}
