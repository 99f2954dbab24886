// Copies the part of a block of distances that lies above the diagonal to its place in SciPy's
// condensed form. The block starts at (top, left) of an n x n matrix. A thread block for each row.
#include "common.cuh"

extern "C" __global__ void condense(const REAL* block, int columns, REAL* condensed, int n, int top,
                                    int left) {
  const int64 row = top + blockIdx.x;
  const REAL* from = block + int64(blockIdx.x) * columns;
  REAL* to = condensed + row * (2LL * n - row - 3) / 2 + left - 1;
  for (int column = max(0, int(row) + 1 - left) + threadIdx.x; column < columns;
       column += blockDim.x)
    to[column] = from[column];
}
