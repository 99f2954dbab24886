// Finishes the distances of long series: joins the sums of their segments (segments x n x m, from
// pairwise.cu) in float64, and stores them in `out` and, transposed, in `mirror`. Either may be
// null. A thread for each pair.
#include "metrics.cuh"

extern "C" __global__ void combine(const real* x, const real* y, int n, int m, int length, double p,
                                   const real* sums, int segments, real* out, long long out_stride,
                                   real* mirror, long long mirror_stride) {
  const int64 pairs = int64(n) * m, pair = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int row = pair / m, column = pair % m;
  double total = 0;
  if (pair < pairs) {
    UNROLL_BY(16) for (int segment = 0; segment < segments; ++segment)
      total = join(total, double(sums[segment * pairs + pair]));
  }
  const real distance = Job{x, y, n, m, length, real(p)}.settle(total, row, column);
  if (pair < pairs && out) out[row * out_stride + column] = distance;
  if (pair < pairs && mirror) mirror[column * mirror_stride + row] = distance;
}
