// The autoencoder's output outside the gradients: the softmax's normaliser, logits, and rankings.
// The kernels that take `hidden` are passes of passes.cuh that own rows and stream items.
#include "passes.cuh"
#include "topk.cuh"

// Makes the float16 tiles of W2, and the items' terms, from `decoder`: W2 followed by b2.
// A block for each tile (blockIdx.x) and chunk (blockIdx.z).
extern "C" __global__ void pack_decoder(const float* decoder, int items, int width, Tile* tiles,
                                        float* terms) {
  for (int run = 0; run < Sums::RUNS; ++run) {
    const int64 item = own_line() + Sums::half(run) * 8,
                unit = blockIdx.z * WIDTH + Sums::column(run);
    const bool exists = item < items && unit < width;
    store_four(tiles[int64(blockIdx.x) * CHUNKS + blockIdx.z], Sums::row(run), Sums::column(run),
               exists ? *reinterpret_cast<const Four*>(decoder + item * width + unit) : Four{},
               WEIGHT_SCALE);
    if (unit == 0)
      terms[item] = exists ? LOG2_E * decoder[int64(items) * width + item] : -infinity();
  }
}

// For each row and split, log2 of the sum of the exponentials of its logits.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, RESIDENT)
    normalise(const Tile* hidden, const Tile* decoder, const Terms* item_terms, int item_tiles,
              float* normalisers) {
  float sums[2] = {}, highest[2] = {-0x1p120f, -0x1p120f};  // the sums are relative to the highest
  stream_tiles<true>(hidden, {decoder, item_terms, item_tiles, nullptr},
                     [&](int, const Stage& stage, Block& cells) {
                       float top[2] = {highest[0], highest[1]};
                       UNROLL for (int i = 0; i < 32; ++i) {
                         cells[i] = logit_of(cells[i], stage.terms.of(i));
                         top[i / 2 % 2] = max(top[i / 2 % 2], cells[i]);
                       }
                       UNROLL for (int h = 0; h < 2; ++h)
                         sums[h] *= fast_exp2(highest[h] - top[h]), highest[h] = top[h];
                       UNROLL for (int i = 0; i < 32; ++i)
                         sums[i / 2 % 2] += fast_exp2(cells[i] - top[i / 2 % 2]);
                     });
  UNROLL for (int h = 0; h < 2; ++h) {
    const float top = warp_reduce<4>(highest[h], Larger());
    const float sum = warp_reduce<4>(sums[h] * exp2f(highest[h] - top), Add());
    if (threadIdx.x % 4 == 0)
      normalisers[(own_line() + 8 * h) * gridDim.y + blockIdx.y] = top + log2f(sum);
  }
}

// Joins each row's normalisers, and makes the row's term minus that, so that its logits become
// log-probabilities. In training (with `order`) the term also gets log2 of the row's entries, as
// the delta is entries x softmax - X; the loss is repaid that here. A warp for each row.
extern "C" __global__ void join_normalisers(const State* state, int batch, const int* order,
                                            const int* starts, const float* normalisers, int splits,
                                            float* row_terms, Totals* totals) {
  const int64 row = (int64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (row >= state->batch_rows(batch)) return;
  const int source = order ? order[state->first_row(batch) + row] : 0;
  const int entries = order ? starts[source + 1] - starts[source] : 1;
  normalisers += row * splits;
  float top = -infinity(), sum = 0;
  for (int split = lane_id(); split < splits; split += 32) top = max(top, normalisers[split]);
  top = warp_reduce(top, Larger());
  for (int split = lane_id(); split < splits; split += 32) sum += exp2f(normalisers[split] - top);
  sum = warp_reduce(sum, Add());
  if (lane_id() > 0) return;
  row_terms[row] = log2f(entries / sum) - top;
  if (entries > 1) atomicAdd(totals->loss + row % Totals::SPREAD, entries * log(double(entries)));
}

// Streams the costs of a tile of rows to visit(tile, costs): minus the logits, so that the best
// item has the lowest. Marked cells are NaN, which ranks last.
template <typename Visit>
__device__ inline void stream_costs(const Tile* hidden, const float* row_terms, Streamed items,
                                    Visit visit) {
  const float row_term[2] = {-LN_2 * row_terms[own_line()], -LN_2 * row_terms[own_line() + 8]};
  stream_tiles<true>(hidden, items, [&](int tile, const Stage& stage, Block& cells) {
    const unsigned seen = items.marks ? stage.marks.words[threadIdx.x] : 0;
    UNROLL for (int i = 0; i < 32; ++i) {
      const float cost = fma(logit_of(cells[i], stage.terms.of(i)), -LN_2, row_term[i / 2 % 2]);
      cells[i] = has_bit(seen, i) ? not_a_number() : cost;
    }
    visit(tile, cells);
  });
}

// Rows and items are whole tiles.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, RESIDENT)
    store_costs(const Tile* hidden, const float* row_terms, const Tile* decoder,
                const Terms* item_terms, int item_tiles, const Marks* marks, float* costs) {
  stream_costs(
      hidden, row_terms, {decoder, item_terms, item_tiles, marks}, [&](int tile, Block& cells) {
        UNROLL for (int i = 0; i < 32; i += 2) {
          float* const line = costs + ((own_line() + i / 2 % 2 * 8) * item_tiles + tile) * TILE;
          *reinterpret_cast<Pack<float, 2>*>(line + i / 4 * 8 + threadIdx.x % 4 * 2) = {
              cells[i], cells[i + 1]};
        }
      });
}

// A tile's costs as a Source for RowLists.
struct Candidates {
  int tile, items;

  __device__ int row(int h) const { return result_row(h); }
  __device__ int column(unsigned j) const {
    return tile * TILE + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
  }
  __device__ bool eligible(int, int item) const { return item < items; }
  __device__ Entry<float> entry(unsigned key, int, unsigned item, bool) const {
    return {key, item};
  }
  __device__ Entry<float> bar(Entry<float> last) const { return last; }
};

// The k <= 32 lowest costs of each row and split, with their items.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, RESIDENT)
    rank_items(const Tile* hidden, const float* row_terms, const Tile* decoder,
               const Terms* item_terms, int item_tiles, const Marks* marks, int rows, int items,
               int k, float* costs, long long* indices) {
  const RowLists<float, TILE> lists(dynamic_shared<char>() + PASS_SHARED_BYTES, k);
  lists.clear(rows - blockIdx.x * TILE);
  stream_costs(hidden, row_terms, {decoder, item_terms, item_tiles, marks},
               [&](int tile, Block& cells) {
                 unsigned keys[2][16];
                 UNROLL for (int i = 0; i < 32; ++i)
                   keys[i / 2 % 2][i / 4 * 2 + i % 2] = Entry<float>::key_of(cells[i]);
                 lists.offer(keys, Candidates{tile, items});
               });
  const int64 corner = (int64(blockIdx.x) * TILE * gridDim.y + blockIdx.y) * k;
  lists.store(TILE, costs + corner, indices + corner, gridDim.y * k, 0);
}

// Turns costs into scores, and the items of NaN costs, if given, into -1.
extern "C" __global__ void score_costs(float* costs, long long* items, long long count,
                                       int multinomial) {
  const int64 at = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at >= count) return;
  if (items && isnan(costs[at])) items[at] = -1;
  costs[at] = multinomial ? expf(-costs[at]) : 1 / (1 + expf(costs[at]));
}
