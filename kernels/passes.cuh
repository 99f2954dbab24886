// The loop of the autoencoder's dense passes, which never store the rows x items output.
//
// A block of four warps owns one tile of 64 rows, or of 64 items, and tiles of the other kind
// stream past it through STAGES stages of shared memory. For each it forms the 64 x 64 logits on
// tensor cores. A gradient pass turns those into deltas in registers, and multiplies them by the
// same streamed tile. So the gradients of H and of W2 are one loop with the roles swapped: the
// logits are formed twice, but no delta passes between blocks and nothing needs an atomic.
//
// blockIdx.x is the own tile, and blockIdx.y splits the streamed ones. A hidden layer of several
// CHUNKS has a block for each (blockIdx.z), which keeps that chunk of the gradient; to form the
// logits it goes through every chunk, its own last. Unless it has room and KEEPS_OWN, it streams
// the chunks of its own tile too.
#pragma once
#include "autoencoder.cuh"

// What each of a tile's rows or items adds to its logits. It is minus infinity for padding.
struct alignas(16) Terms {
  Pack<float, 2> pairs[TILE / 2];

  // For value i of this thread's result.
  __device__ float of(int i) const { return pairs[i / 4 * 4 + threadIdx.x % 4].at[i % 2]; }
};

struct Stage {
  Tile tile;
  Terms terms;
  Marks marks;
};

// What stream_tiles takes when it forms products: its stages, and then the own tiles.
constexpr int PASS_SHARED_BYTES =
    STAGES * sizeof(Stage) + (KEEPS_OWN ? CHUNKS : STAGES) * sizeof(Tile);

struct Streamed {
  const Tile* tiles;
  const Terms* terms;
  int count;
  const Marks* marks;  // may be null
  int own_count = gridDim.x;
};

// This thread's results are in two lines (rows or items): this one, and the one 8 further.
__device__ inline int64 own_line() { return int64(blockIdx.x) * TILE + result_row(0); }

template <typename T>
__device__ inline void copy_to_shared(T& to, const T& from) {
  constexpr int UNITS = sizeof(T) / sizeof(Four);
  UNROLL for (int start = 0; start < UNITS; start += TILE_THREADS)
    if (UNITS % TILE_THREADS == 0 || threadIdx.x < UNITS)
      copy_async(reinterpret_cast<Four*>(&to) + start + threadIdx.x,
                 reinterpret_cast<const Four*>(&from) + start + threadIdx.x);
}

// Calls visit(tile, stage, cells) for this block's share of the streamed tiles. With PRODUCT, cells
// is the own tile times the streamed one; own_tiles is read only then.
template <bool PRODUCT, typename Visit>
__device__ inline void stream_tiles(const Tile* own_tiles, Streamed streamed, Visit visit) {
  constexpr int STEPS = PRODUCT ? CHUNKS : 1;  // for each tile
  Stage* const stages = dynamic_shared<Stage>();
  const auto own = [&](unsigned step) -> Tile& {
    return reinterpret_cast<Tile*>(stages + STAGES)[step % (KEEPS_OWN ? CHUNKS : STAGES)];
  };
  const unsigned first = blockIdx.y * streamed.count / gridDim.y;
  const unsigned steps = ((blockIdx.y + 1) * streamed.count / gridDim.y - first) * STEPS;

  const auto copy_step = [&](unsigned step) {
    if (step < steps) {
      const int64 tile = first + step / STEPS;
      const unsigned chunk = STEPS == 1 ? blockIdx.z : (blockIdx.z + 1 + step) % CHUNKS;
      Stage& stage = stages[step % STAGES];
      if (PRODUCT && (!KEEPS_OWN || step < CHUNKS))
        copy_to_shared(own(step), own_tiles[int64(blockIdx.x) * CHUNKS + chunk]);
      copy_to_shared(stage.tile, streamed.tiles[tile * CHUNKS + chunk]);
      copy_to_shared(stage.terms, streamed.terms[tile]);
      if (streamed.marks)
        copy_to_shared(stage.marks, streamed.marks[tile * streamed.own_count + blockIdx.x]);
    }
    commit_copies();
  };
  UNROLL for (int step = 0; step < STAGES - 1; ++step) copy_step(step);

  DO_NOT_UNROLL for (unsigned step = 0; step < steps;) {
    Block cells = {};
    DO_NOT_UNROLL for (int chunk = 0; chunk < STEPS; ++chunk, ++step) {
      if constexpr (STAGES == 1) {
        __syncthreads();  // everyone has left the only stage
        copy_step(step);
      }
      await_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
      publish_to_tensor_cores();
      __syncthreads();  // this step's tiles have arrived, and everyone has left the previous ones
      if constexpr (STAGES > 1) copy_step(step + STAGES - 1);
      if constexpr (PRODUCT) multiply_transposed(cells, own(step), stages[step % STAGES].tile);
    }
    visit(first + (step - 1) / STEPS, stages[(step - 1) % STAGES], cells);
  }
}

// A logit in bits, from a cell of H W2 and the terms that go with it.
__device__ inline float logit_of(float cell, float terms) {
  return fma(cell, LOG2_E / (HIDDEN_SCALE * WEIGHT_SCALE), terms);
}

// Turns logits into deltas, times headroom / loss_scale. Returns their loss in bits, over
// loss_scale. WEIGHTED: the marginal loss has targets or unequal scales.
__device__ inline float logits_to_deltas(Block& cells, unsigned ones, const State& state) {
  float loss = 0;
  if constexpr (MULTINOMIAL) {  // the row's term holds log2(entries) less the normaliser
    UNROLL for (int i = 0; i < 32; ++i) {
      if (has_bit(ones, i)) loss -= cells[i];
      cells[i] = fma(fast_exp2(cells[i]), state.headroom, has_bit(ones, i) ? -state.headroom : 0);
    }
    return loss;
  }
  // With e = 2^logit and q = 1 + e, a zero has delta e / q and loss log2 q. A one has delta -1 / q
  // and loss log2 q - logit. The special-function units bind, so two cells share a reciprocal and,
  // where that is accurate enough, a logarithm.
  constexpr float CAP = 39.8631371f;  // -log2(1e-12), the most that a cell can lose
  constexpr bool SHARED_LOGARITHM = PARTS == 1 && !WEIGHTED;
  UNROLL for (int pair = 0; pair < 32; pair += 2) {
    float logits[2], e[2], q[2];
    UNROLL for (int c = 0; c < 2; ++c) {
      logits[c] = min(cells[pair + c], CAP);
      e[c] = fast_exp2(logits[c]), q[c] = 1 + e[c];
    }
    const float inverse = state.headroom * fast_reciprocal(q[0] * q[1]);
    if (SHARED_LOGARITHM) loss += fast_log2(q[0] * q[1]);
    UNROLL for (int c = 0; c < 2; ++c) {
      const bool one = has_bit(ones, pair + c);
      const float logit = cells[pair + c], x = e[c];
      float weight = 1;
      if (WEIGHTED)
        weight = one ? (logit < state.one_limit) * state.one_weight
                     : (logit > state.zero_limit) * state.zero_weight;
      cells[pair + c] = weight * (one ? -1 : x) * (inverse * q[1 - c]);
      if (SHARED_LOGARITHM) {
        if (one) loss -= max(logits[c], -CAP);
      } else {  // a series takes over where adding 1 rounds e away
        const float log_q =
            x < 0x1p-7f ? x * (LOG2_E - x * (LOG2_E / 2 - x * (LOG2_E / 3))) : fast_log2(q[c]);
        loss += weight * (one ? log_q - max(logits[c], -CAP) : log_q);
      }
    }
  }
  return loss;
}

// Starts fetching what update_weights will read, in long runs, as memory prefers.
__device__ inline void prefetch_weights(const State& state, const float* weights) {
  const int top = blockIdx.x * TILE + threadIdx.x / 32 * 16, rows = min(16, state.items - top);
  const int width = state.width(), first_unit = blockIdx.z * WIDTH;
  weights += int64(top + lane_id()) * width + first_unit;
  if (CHUNKS == 1 && lane_id() == 0 && rows > 0) prefetch_to_l2(weights, 4 * rows * width);
  if (CHUNKS > 1 && lane_id() < rows) prefetch_to_l2(weights, 4 * min(width - first_unit, WIDTH));
}

// Updates this block's part of W1 or W2 (items x width, `count` floats to a slot of state), from
// gradient x scale. Calls updated(run, weights) for each run, and adds to the regularisation total.
template <typename Updated>
__device__ inline void update_weights(const Sums& gradient, float scale, const State& state,
                                      int batch, float* weights, int64 count, Totals* totals,
                                      Updated updated) {
  constexpr int IN_FLIGHT = 8;
  if constexpr (SLOTS == 0) prefetch_weights(state, weights);  // with state, it overfills the cache
  Update update(state.optimizer, state.step + batch + 1);
  const int width = state.width(), first_unit = blockIdx.z * WIDTH + Sums::column(0);
  float* const corner = weights + own_line() * width + first_unit;
  const auto at = [&](int run) {
    return corner + Sums::half(run) * 8 * width + Sums::group(run) * 16;
  };
  const auto exists = [&](int run) {
    return own_line() + Sums::half(run) * 8 < state.items &
           first_unit + Sums::group(run) * 16 < width;
  };
  UNROLL for (int start = 0; start < Sums::RUNS; start += IN_FLIGHT) {
    Parameters<4> loaded[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      if (exists(start + i)) loaded[i] = Parameters<4>::load(at(start + i), count);
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      if (exists(start + i)) {
        update.apply(loaded[i], gradient.values(start + i, scale), true);
        loaded[i].store(at(start + i), count);
        updated(start + i, loaded[i].weights);
      }
  }
  add_to_total(totals->penalty, update.penalty(), state.batch_rows(batch));
}

// Updates one bias, and returns it.
__device__ inline float update_bias(float gradient, const State& state, int batch, float* bias,
                                    int64 count) {
  auto loaded = Parameters<1>::load(bias, count);
  Update(state.optimizer, state.step + batch + 1).apply(loaded, {gradient}, false);
  loaded.store(bias, count);
  return loaded.weights.at[0];
}
