// Copies an array of SOURCE into one of TARGET. Each has three axes, with strides of its own.
// A thread for each element.
#include "common.cuh"

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using uint16 = unsigned short;
using int32 = int;
using uint32 = unsigned;

extern "C" __global__ void convert(long long count, long long middle, long long inner,
                                   const SOURCE* source, long long from_0, long long from_1,
                                   long long from_2, TARGET* target, long long to_0, long long to_1,
                                   long long to_2) {
  const int64 index = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const int64 i = index / inner / middle, j = index / inner % middle, k = index % inner;
  target[i * to_0 + j * to_1 + k * to_2] =
      static_cast<TARGET>(source[i * from_0 + j * from_1 + k * from_2]);
}
