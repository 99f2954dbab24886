// Instructions that C++ cannot spell, each with its stand-in for older cards.
// The kernels include no CUDA header, so compiling them needs nothing but NVRTC.
#pragma once

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// The block's dynamic shared memory.
template <typename T>
__device__ inline T* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

// Starts copying one T from global to shared memory; writes zeros instead unless `valid`.
template <typename T>
__device__ inline void copy_async(T* to, const T* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
#define COPY_ASYNC(level)                                                                  \
  asm volatile(                                                                            \
      "{.reg .pred skip; setp.eq.s32 skip, %2, 0;"                                         \
      "cp.async." level ".shared.global [%0], [%1], %3, skip;}" ::"r"(shared_address(to)), \
      "l"(from), "r"(int(valid)), "n"(sizeof(T)))
  if constexpr (sizeof(T) == 16)
    COPY_ASYNC("cg");
  else
    COPY_ASYNC("ca");
#else
  *to = valid ? *from : T{};
#endif
}

// Closes a group of copies.
__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

// Waits until at most PENDING of this thread's groups are in flight.
template <int PENDING>
__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Tells when copies by Hopper's copy engine have arrived in shared memory, round after round.
struct Arrival {
  unsigned long long barrier;

  // A block barrier must follow.
  __device__ void prepare() {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(shared_address(this))
                 : "memory");
  }

  // Begins a round, which ends when this many bytes have been copied.
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void copy(void* to, const void* from, int bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  __device__ void await(unsigned round) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "@!done bra again;}" ::"r"(shared_address(this)),
        "r"(round % 2)
        : "memory");
  }
};

// A hint that these bytes, a multiple of 16, will be read soon.
__device__ inline void prefetch_to_l2(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

// Written out, since the compiler otherwise spends three instructions on each bit it tests.
__device__ inline bool has_bit(unsigned word, int bit) {
  asm("and.b32 %0, %0, %1;" : "+r"(word) : "r"(1u << bit));
  return word;
}

// The larger of two non-negative values, or NaN if either is.
__device__ inline float max_keeping_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
#else
  return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
#endif
}

// One special-function instruction each, good to about 2^-22. Denormals count as zero.
#define SPECIAL_FUNCTION(name, instruction)                        \
  __device__ inline float name(float x) {                          \
    float y;                                                       \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                                      \
  }
SPECIAL_FUNCTION(fast_exp2, "ex2")
SPECIAL_FUNCTION(fast_log2, "lg2")
SPECIAL_FUNCTION(fast_reciprocal, "rcp")
SPECIAL_FUNCTION(fast_sqrt, "sqrt")
SPECIAL_FUNCTION(fast_rsqrt, "rsqrt")

struct Half {
  unsigned short bits;

  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

// Two values rounded to float16; `low` has the lower address in memory.
__device__ inline unsigned pack_halves(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

// Four 8 x 8 float16 matrices; lane i points at row i % 8 of matrix i / 8.
template <bool TRANSPOSED>
__device__ inline void load_matrices(unsigned (&fragment)[4], const void* row) {
#define LDMATRIX(suffix)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3]) \
               : "r"(shared_address(row))                                                   \
               : "memory")
  if constexpr (TRANSPOSED)
    LDMATRIX(".trans");
  else
    LDMATRIX("");
}

#define FOUR_SUMS(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])

// d (16 x 8, four floats a lane) += a (16 x 16) b (16 x 8), for one warp.
__device__ inline void warp_mma(float* d, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : FOUR_SUMS(d, 0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : FOUR_SUMS(d, 0)
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

#if __CUDA_ARCH__ >= 800
#define HAS_TF32

// Rounded to the 11 bits that tensor cores read; they would cut the rest off.
__device__ inline float to_tf32(float value) {
  unsigned bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return __uint_as_float(bits);
}

// d (16 x 8) += a (16 x 8) b (8 x 8), for one warp.
__device__ inline void warp_mma_tf32(float* d, const float (&a)[4], const float (&b)[2]) {
#define BITS(value) "r"(__float_as_uint(value))
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : FOUR_SUMS(d, 0)
      : BITS(a[0]), BITS(a[1]), BITS(a[2]), BITS(a[3]), BITS(b[0]), BITS(b[1]));
}
#else
__device__ inline float to_tf32(float value) { return value; }
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_GROUP_MMA

// Hopper's products by a group of four warps. They run in the background, between
// group_mma_begin() and group_mma_await(), and read their operands straight from shared memory.

// Describes unswizzled 8 x 8 matrices: the bytes between neighbours along k, and across it.
__device__ inline unsigned long long matrix_descriptor(const void* start, int along, int across) {
  return (shared_address(start) & 0x3ffff) >> 4 | (along >> 4) << 16 |
         static_cast<unsigned long long>(across >> 4) << 32;
}

#define GROUP_MMA                                                                         \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "                                   \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18," \
  " %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define GROUP_SUMS(d)                                                                    \
  FOUR_SUMS(d, 0), FOUR_SUMS(d, 4), FOUR_SUMS(d, 8), FOUR_SUMS(d, 12), FOUR_SUMS(d, 16), \
      FOUR_SUMS(d, 20), FOUR_SUMS(d, 24), FOUR_SUMS(d, 28)

// d (64 x 64) += a b'; a and b are 64 x 16, in shared memory.
__device__ inline void group_mma(float (&d)[32], unsigned long long a, unsigned long long b) {
  asm volatile(GROUP_MMA "%32, %33, 1, 1, 1, 0, 0;" : GROUP_SUMS(d) : "l"(a), "l"(b));
}

// d (64 x 64) += a b; a is 64 x 16, in registers, and b is 16 x 64, in shared memory.
__device__ inline void group_mma(float (&d)[32], const unsigned (&a)[4], unsigned long long b) {
  asm volatile(GROUP_MMA "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : GROUP_SUMS(d)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

__device__ inline void group_mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void group_mma_await() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Stops the compiler from moving uses of d across the calls above.
__device__ inline void pin_registers(float (&d)[32]) { asm volatile("" : GROUP_SUMS(d)::"memory"); }
#endif

// Makes this thread's writes to shared memory visible to group products, ahead of a barrier.
__device__ inline void publish_to_tensor_cores() {
#ifdef HAS_GROUP_MMA
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
