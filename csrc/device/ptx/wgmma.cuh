// Hopper's asynchronous 64xNx16 products (64xNx8 in TF32), issued by four warps together.
#pragma once

#include "common/scalars.h"

namespace evo::ptx {

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most Pending commit groups, the latest, are still running.
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that wgmma uses its registers after it is issued. This emits nothing,
// but stops it from moving a use of them across a fence or a wait.
__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ __forceinline__ void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

template <class T, int N>
__device__ __forceinline__ void pin(T (&array)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(array[i]);
}

// Describes a matrix in shared memory whose rows are RowBytes long, and swizzled over that length.
// The low 16 bits of `start` are its address, and the high 16 the step to the next panel of
// columns, both divided by 16.
template <int RowBytes>
__device__ __forceinline__ u64 matrix_descriptor(u32 start) {
  static_assert(RowBytes == 32 || RowBytes == 64 || RowBytes == 128, "no such swizzle");
  constexpr u64 kSwizzle = RowBytes == 128 ? 1 : RowBytes == 64 ? 2 : 3;
  constexpr u64 kEightRows = 8 * RowBytes / 16;
  return kSwizzle << 62 | kEightRows << 32 | start;
}

// The accumulators of an N-column wgmma, as asm operands (EVO_C<N>) and as their numbers
// (EVO_R<N>).
#define EVO_GROUP(M, j) M(c[j][0]), M(c[j][1]), M(c[j][2]), M(c[j][3])
#define EVO_C8(M) EVO_GROUP(M, 0)
#define EVO_R8 "%0, %1, %2, %3"
#define EVO_C16(M) EVO_GROUP(M, 0), EVO_GROUP(M, 1)
#define EVO_C32(M) EVO_C16(M), EVO_GROUP(M, 2), EVO_GROUP(M, 3)
#define EVO_C64(M) EVO_C32(M), EVO_GROUP(M, 4), EVO_GROUP(M, 5), EVO_GROUP(M, 6), EVO_GROUP(M, 7)
#define EVO_C128(M)                                                                 \
  EVO_C64(M), EVO_GROUP(M, 8), EVO_GROUP(M, 9), EVO_GROUP(M, 10), EVO_GROUP(M, 11), \
      EVO_GROUP(M, 12), EVO_GROUP(M, 13), EVO_GROUP(M, 14), EVO_GROUP(M, 15)
#define EVO_C24(M) EVO_C16(M), EVO_GROUP(M, 2)
#define EVO_C40(M) EVO_C32(M), EVO_GROUP(M, 4)
#define EVO_C72(M) EVO_C64(M), EVO_GROUP(M, 8)
#define EVO_R16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define EVO_R32 EVO_R16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define EVO_R64 \
  EVO_R32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define EVO_R24 EVO_R16 ", %8, %9, %10, %11"
#define EVO_R40 EVO_R32 ", %16, %17, %18, %19"
#define EVO_R72 EVO_R64 ", %32, %33, %34, %35"
#define EVO_R128                                                                \
  EVO_R72                                                                       \
  ", %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50" \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define EVO_FOUR_GROUPS(M, j) \
  EVO_GROUP(M, j), EVO_GROUP(M, j + 1), EVO_GROUP(M, j + 2), EVO_GROUP(M, j + 3)
#define EVO_C48(M) EVO_C40(M), EVO_GROUP(M, 5)
#define EVO_C96(M) EVO_C64(M), EVO_FOUR_GROUPS(M, 8)
#define EVO_C144(M) EVO_C128(M), EVO_GROUP(M, 16), EVO_GROUP(M, 17)
#define EVO_R144 EVO_R128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define EVO_C192(M) EVO_C128(M), EVO_FOUR_GROUPS(M, 16), EVO_FOUR_GROUPS(M, 20)
#define EVO_C240(M) EVO_C192(M), EVO_FOUR_GROUPS(M, 24), EVO_GROUP(M, 28), EVO_GROUP(M, 29)
#define EVO_R48 EVO_R40 ", %20, %21, %22, %23"
#define EVO_R96 EVO_R72 ", %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define EVO_R192                                                 \
  EVO_R128                                                       \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75" \
  ", %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87" \
  ", %88, %89, %90, %91, %92, %93, %94, %95"
#define EVO_R240                                                         \
  EVO_R192                                                               \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107" \
  ", %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119"

#define EVO_WGMMA_AS(TYPE, N, K, MODE, OPERANDS, ...)                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k" #K ".f32." TYPE "." TYPE " {" EVO_R##N \
               "}, " OPERANDS ";"                                                                \
               : EVO_C##N(MODE)                                                                  \
               : __VA_ARGS__)

#define EVO_WGMMA(N, MODE, ...)                     \
  if constexpr (Columns == N && is_same<T, f16>) {  \
    EVO_WGMMA_AS("f16", N, 16, MODE, __VA_ARGS__);  \
  } else if constexpr (Columns == N) {              \
    EVO_WGMMA_AS("bf16", N, 16, MODE, __VA_ARGS__); \
  }

// c = a b^T, or c += a b^T, with both in shared memory.
template <class T, int Columns, bool Accumulate>
__device__ __forceinline__ void wgmma_shared(float (*c)[4], u64 a, u64 b) {
  constexpr bool kIsWide =
      Columns == 96 || Columns == 128 || Columns == 144 || Columns == 192 || Columns == 240;
  static_assert(Columns == 32 || Columns == 64 || (kIsWide && Accumulate),
                "no wrapper for this shape");
  if constexpr (Accumulate) {
    EVO_WGMMA(96, "+f", "%48, %49, 1, 1, 1, 0, 0", "l"(a), "l"(b))
    EVO_WGMMA(128, "+f", "%64, %65, 1, 1, 1, 0, 0", "l"(a), "l"(b))
    EVO_WGMMA(144, "+f", "%72, %73, 1, 1, 1, 0, 0", "l"(a), "l"(b))
    EVO_WGMMA(192, "+f", "%96, %97, 1, 1, 1, 0, 0", "l"(a), "l"(b))
    EVO_WGMMA(240, "+f", "%120, %121, 1, 1, 1, 0, 0", "l"(a), "l"(b))
    EVO_WGMMA(32, "+f", "%16, %17, 1, 1, 1, 0, 0", "l"(a), "l"(b))
    EVO_WGMMA(64, "+f", "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b))
  } else {
    EVO_WGMMA(32, "=f", "%16, %17, 0, 1, 1, 0, 0", "l"(a), "l"(b))
    EVO_WGMMA(64, "=f", "%32, %33, 0, 1, 1, 0, 0", "l"(a), "l"(b))
  }
}

// c += a^T b, with both in shared memory.
template <class T, int Columns>
__device__ __forceinline__ void wgmma_shared_tn(float (*c)[4], u64 a, u64 b) {
  static_assert(Columns == 128, "no wrapper for this shape");
  EVO_WGMMA(128, "+f", "%64, %65, 1, 1, 1, 1, 1", "l"(a), "l"(b))
}

// c += a^T b^T, likewise.
template <class T, int Columns>
__device__ __forceinline__ void wgmma_shared_tt(float (*c)[4], u64 a, u64 b) {
  static_assert(Columns == 8, "no wrapper for this shape");
  EVO_WGMMA(8, "+f", "%4, %5, 1, 1, 1, 1, 0", "l"(a), "l"(b))
}

// c += a b, with a in registers.
template <class T, int Columns>
__device__ __forceinline__ void wgmma_registers(float (*c)[4], const u32 (*a)[2], u64 b) {
  static_assert(Columns / 16 == 1 || Columns / 16 == 2 || Columns == 48 || Columns / 16 == 4,
                "no wrapper for this shape");
#define EVO_INPUTS "r"(a[0][0]), "r"(a[0][1]), "r"(a[1][0]), "r"(a[1][1]), "l"(b)
  EVO_WGMMA(16, "+f", "{%8, %9, %10, %11}, %12, 1, 1, 1, 1", EVO_INPUTS)
  EVO_WGMMA(32, "+f", "{%16, %17, %18, %19}, %20, 1, 1, 1, 1", EVO_INPUTS)
  EVO_WGMMA(64, "+f", "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", EVO_INPUTS)
  EVO_WGMMA(48, "+f", "{%24, %25, %26, %27}, %28, 1, 1, 1, 1", EVO_INPUTS)
  EVO_WGMMA(24, "+f", "{%12, %13, %14, %15}, %16, 1, 1, 1, 1", EVO_INPUTS)
  EVO_WGMMA(40, "+f", "{%20, %21, %22, %23}, %24, 1, 1, 1, 1", EVO_INPUTS)
  EVO_WGMMA(72, "+f", "{%36, %37, %38, %39}, %40, 1, 1, 1, 1", EVO_INPUTS)
}

// c = a b^T, or c += a b^T, with a in registers. A T of float means TF32.
template <class T, int Columns, bool Accumulate>
__device__ __forceinline__ void wgmma_registers_nt(float (*c)[4], const u32 (*a)[2], u64 b) {
  static_assert(Columns == 64 || (Columns == 128 && Accumulate), "no wrapper for this shape");
  if constexpr (is_same<T, float> && Columns == 128) {
    EVO_WGMMA_AS("tf32", 128, 8, "+f", "{%64, %65, %66, %67}, %68, 1, 1, 1", EVO_INPUTS);
  } else if constexpr (is_same<T, float> && Accumulate) {
    EVO_WGMMA_AS("tf32", 64, 8, "+f", "{%32, %33, %34, %35}, %36, 1, 1, 1", EVO_INPUTS);
  } else if constexpr (is_same<T, float>) {
    EVO_WGMMA_AS("tf32", 64, 8, "=f", "{%32, %33, %34, %35}, %36, 0, 1, 1", EVO_INPUTS);
  } else if constexpr (Accumulate) {
    EVO_WGMMA(128, "+f", "{%64, %65, %66, %67}, %68, 1, 1, 1, 0", EVO_INPUTS)
    EVO_WGMMA(64, "+f", "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", EVO_INPUTS)
  } else {
    EVO_WGMMA(64, "=f", "{%32, %33, %34, %35}, %36, 0, 1, 1, 0", EVO_INPUTS)
  }
}

}  // namespace evo::ptx
