// Small kernels around decoder.cu.
#include "autoencoder.cuh"

// Makes the float16 tiles of W2, and the items' terms, from `decoder`: W2 followed by b2.
// A block for each tile and chunk.
extern "C" __global__ void pack_decoder(const float* decoder, int items, Tile* tiles, float* terms) {
  const float* weights = decoder + int64(blockIdx.x) * TILE_VALUES;
  for (int place = 2 * threadIdx.x; place < TILE_VALUES; place += 2 * blockDim.x)
    store_pair(tiles[blockIdx.x], place, WEIGHT_SCALE * weights[place], WEIGHT_SCALE * weights[place + 1]);
  const int item = blockIdx.x / CHUNKS * TILE + threadIdx.x;
  if (blockIdx.x % CHUNKS == 0 && threadIdx.x < TILE)
    terms[item] = item < items ? LOG2_E * decoder[int64(gridDim.x) * TILE_VALUES + item] : -infinity();
}

// Joins each row's `splits` normalisers, and makes the row's term minus that, so that its logits
// become log-probabilities. In training (with `order`) the term also gets log2 of the row's entries,
// as the delta is entries x softmax - X; the loss is repaid that here. A warp for each row.
extern "C" __global__ void join_normalisers(const State* state, int batch, const int* order,
                                            const long long* starts, const float* normalisers,
                                            int splits, float* row_terms, Totals* totals) {
  const int64 row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (row >= state->batch_rows(batch)) return;
  const int source = order ? order[state->first_row(batch) + row] : 0;
  const int entries = order ? starts[source + 1] - starts[source] : 1;
  float top = -infinity(), sum = 0;
  for (int split = lane_id(); split < splits; split += 32) top = max(top, normalisers[row * splits + split]);
  top = warp_reduce(top, Larger());
  for (int split = lane_id(); split < splits; split += 32) sum += exp2f(normalisers[row * splits + split] - top);
  sum = warp_reduce(sum, Add());
  if (lane_id() > 0) return;
  row_terms[row] = log2f(entries / sum) - top;
  if (entries > 1) atomicAdd(&totals->loss, entries * log(double(entries)));
}

// Puts the seen items of each row last in the ranking. A block for each row.
extern "C" __global__ void hide_seen(float* ranked, long long stride, const long long* starts,
                                     const int* items) {
  for (int64 entry = starts[blockIdx.x] + threadIdx.x; entry < starts[blockIdx.x + 1]; entry += blockDim.x)
    ranked[blockIdx.x * stride + items[entry]] = not_a_number();
}

// Turns the top of the ranking into items and scores. A hidden item becomes -1.
extern "C" __global__ void score_ranking(float* ranked, const long long* indices, int* items,
                                         long long count, int multinomial) {
  const int64 at = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at >= count) return;
  items[at] = isnan(ranked[at]) ? -1 : indices[at];
  ranked[at] = multinomial ? expf(-ranked[at]) : 1 / (1 + expf(ranked[at]));
}

// Moves W2 between `plain` (hidden x items) and the layout of its tiles, in the direction given.
// A block for each tile and chunk.
extern "C" __global__ void arrange_decoder(float* plain, int hidden, int items, float* decoder,
                                           int to_plain) {
  for (int at = threadIdx.x; at < TILE_VALUES; at += blockDim.x) {
    const int64 item = blockIdx.x / CHUNKS * TILE + at % TILE, unit = blockIdx.x % CHUNKS * WIDTH + at / TILE;
    if (item >= items || unit >= hidden) continue;
    float& tiled = decoder[int64(blockIdx.x) * TILE_VALUES + place_in_tile(at % TILE, at / TILE)];
    if (to_plain) plain[unit * items + item] = tiled;
    else tiled = plain[unit * items + item];
  }
}
