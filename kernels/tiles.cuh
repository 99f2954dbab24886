// Tensor-core products of tiles of 64 rows x WIDTH columns, by a block of four warps.
//
// A tile is float16, stored as 8 x 8 matrices in row-major order. That one layout serves both
// products, is read without bank conflicts, and lets a tile be copied as it is. With PARTS = 2 a
// second tile follows with what rounding left over, and three products give float32's accuracy.
//
// A 64 x 64 result is 32 floats a thread. With r = 16 * warp + lane / 4 and c = 2 * (lane % 4),
// value 4 j + 2 h + e lies in row r + 8 h and column c + 8 j + e. A tile's columns are stored
// shuffled within each 16, so that a thread's share of a product with it is runs of four.
#pragma once
#include "common.cuh"

constexpr int TILE = 64, TILE_THREADS = 128;
constexpr int TILE_VALUES = TILE * WIDTH;
constexpr int MATRIX_BYTES = 128, BAND_BYTES = 16 * WIDTH;  // a band is eight rows

using Block = float[32];

struct alignas(16) Tile {
  Half parts[PARTS][TILE_VALUES];

  __device__ const char* matrix(int part, int band, int across) const {
    return reinterpret_cast<const char*>(parts[part]) + band * BAND_BYTES + across * MATRIX_BYTES;
  }
};

__device__ inline void split_pair(float low, float high, unsigned (&parts)[PARTS]) {
  parts[0] = pack_halves(low, high);
  if constexpr (PARTS == 2)
    parts[PARTS - 1] = pack_halves(low - Half{static_cast<unsigned short>(parts[0])},
                                   high - Half{static_cast<unsigned short>(parts[0] >> 16)});
}

// Stores the values of a row from `column` on, which is a multiple of four.
__device__ inline void store_four(Tile& tile, unsigned row, unsigned column, Four values,
                                  float scale) {
  UNROLL for (int pair = 0; pair < 2; ++pair) {
    const int matrix = row / 8 * (WIDTH / 8) + column / 16 * 2 + pair;
    unsigned parts[PARTS];
    split_pair(scale * values.at[2 * pair], scale * values.at[2 * pair + 1], parts);
    UNROLL for (int part = 0; part < PARTS; ++part)
      *reinterpret_cast<unsigned*>(tile.parts[part] + 64 * matrix + row % 8 * 8 + column % 16 / 2) =
          parts[part];
  }
}

__device__ inline int result_row(int h) { return threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * h; }

// A thread's share of a 64 x WIDTH product: RUNS runs of four values.
struct Sums {
  static constexpr int RUNS = WIDTH / 8;

  Block blocks[WIDTH / TILE] = {};

  __device__ static constexpr int half(int run) { return run / (RUNS / 2); }
  __device__ static constexpr int group(int run) { return run % (RUNS / 2); }
  __device__ static int row(int run) { return result_row(half(run)); }
  __device__ static int column(int run) { return group(run) * 16 + threadIdx.x % 4 * 4; }

  __device__ Four values(int run, float scale) const {
    const float* at = blocks[group(run) / 4] + group(run) % 4 * 8 + half(run) * 2;
    return {scale * at[0], scale * at[1], scale * at[4], scale * at[5]};
  }
};

// A result made ready to be the left side of the next product, without leaving the registers.
struct Operand {
  unsigned steps[PARTS][TILE / 16][4];

  __device__ Operand(const Block& block) {
    UNROLL for (int pair = 0; pair < 16; ++pair) {
      unsigned parts[PARTS];
      split_pair(block[2 * pair], block[2 * pair + 1], parts);
      UNROLL for (int part = 0; part < PARTS; ++part) steps[part][pair / 4][pair % 4] = parts[part];
    }
  }
};

// Calls product(part of a, part of b). The small terms come first, since tensor cores round down.
template <typename Product>
__device__ inline void for_each_term(Product product) {
  if constexpr (PARTS == 2) product(PARTS - 1, 0), product(0, PARTS - 1);
  product(0, 0);
}

// d += a b'
__device__ inline void multiply_transposed(Block& d, const Tile& a, const Tile& b) {
#ifdef HAS_GROUP_MMA
  const uint64 left = matrix_descriptor(&a, MATRIX_BYTES, BAND_BYTES);
  const uint64 right = matrix_descriptor(&b, MATRIX_BYTES, BAND_BYTES);
  pin_registers(d);
  group_mma_begin();
  for_each_term([&](int a_part, int b_part) {
    UNROLL for (int k = 0; k < WIDTH / 8; k += 2)
      group_mma(d, left + (a_part * 8 * BAND_BYTES + k * MATRIX_BYTES) / 16,
                right + (b_part * 8 * BAND_BYTES + k * MATRIX_BYTES) / 16);
  });
  group_mma_await();
  pin_registers(d);
#else
  const int warp = threadIdx.x / 32, matrix = lane_id() / 8, row = lane_id() % 8 * 16;
  for_each_term([&](int a_part, int b_part) {
    UNROLL for (int k = 0; k < WIDTH / 8; k += 2) {
      unsigned left[4], right[4];
      load_matrices<false>(left, a.matrix(a_part, 2 * warp + matrix % 2, k + matrix / 2) + row);
      UNROLL for (int j = 0; j < 8; j += 2) {
        load_matrices<false>(right, b.matrix(b_part, j + matrix / 2, k + matrix % 2) + row);
        warp_mma(d + 4 * j, left, right[0], right[1]);
        warp_mma(d + 4 * j + 4, left, right[2], right[3]);
      }
    }
  });
#endif
}

// d += a times COUNT blocks of b's columns, from block `first` on.
template <int COUNT>
__device__ inline void multiply(Block (&d)[COUNT], const Operand& a, const Tile& b, int first = 0) {
#ifdef HAS_GROUP_MMA
  const uint64 right = matrix_descriptor(&b, BAND_BYTES, MATRIX_BYTES);
  UNROLL for (int block = 0; block < COUNT; ++block) pin_registers(d[block]);
  group_mma_begin();
  for_each_term([&](int a_part, int b_part) {
    UNROLL for (int k = 0; k < TILE / 16; ++k)
      UNROLL for (int block = 0; block < COUNT; ++block)
        group_mma(
            d[block], a.steps[a_part][k],
            right + ((8 * b_part + 2 * k) * BAND_BYTES + 8 * (first + block) * MATRIX_BYTES) / 16);
  });
  group_mma_await();
  UNROLL for (int block = 0; block < COUNT; ++block) pin_registers(d[block]);
#else
  const int matrix = lane_id() / 8, row = lane_id() % 8 * 16;
  for_each_term([&](int a_part, int b_part) {
    UNROLL for (int k = 0; k < TILE / 16; ++k)
      UNROLL for (int j = 0; j < 8 * COUNT; j += 2) {
        unsigned right[4];
        load_matrices<true>(right,
                            b.matrix(b_part, 2 * k + matrix % 2, 8 * first + j + matrix / 2) + row);
        warp_mma(d[j / 8] + j % 8 * 4, a.steps[a_part][k], right[0], right[1]);
        warp_mma(d[j / 8] + j % 8 * 4 + 4, a.steps[a_part][k], right[2], right[3]);
      }
  });
#endif
}

// sums += a b, for a long series of calls. In float32 mode each call's product is added by the
// ordinary units, because the tensor cores' rounding down would build up.
__device__ inline void add_product(Sums& sums, const Operand& a, const Tile& b) {
  if constexpr (PARTS == 1) {
    multiply(sums.blocks, a, b);
  } else {
    UNROLL for (int block = 0; block < WIDTH / TILE; ++block) {
      Block product[1] = {};
      multiply(product, a, b, block);
      UNROLL for (int i = 0; i < 32; ++i) sums.blocks[block][i] += product[0][i];
    }
  }
}
