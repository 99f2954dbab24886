// Copies a strided array of SOURCE, of three axes, into a contiguous one of TARGET.
// A thread for each element.
#include "common.cuh"

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using uint16 = unsigned short;
using int32 = int;
using uint32 = unsigned;

extern "C" __global__ void gather(const SOURCE* source, TARGET* target, long long count,
                                  long long middle, long long inner, long long outer_stride,
                                  long long middle_stride, long long inner_stride) {
  const int64 index = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const int64 line = index / inner;
  target[index] = static_cast<TARGET>(source[line / middle * outer_stride +
                                             line % middle * middle_stride +
                                             index % inner * inner_stride]);
}
