// Instructions that came with Ampere.
#pragma once

#include "common/features.h"
#include "device/ptx/memory.cuh"

namespace evo::ptx {

// Two floats rounded to T, `low` in the low half.
template <class T>
__device__ __forceinline__ u32 round_pair(float low, float high) {
  u32 bits;
  if constexpr (is_same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

template <class T>
__device__ __forceinline__ u32 multiply_pairs(u32 x, u32 y) {
  u32 bits;
  if constexpr (is_same<T, f16>) {
    asm("mul.f16x2 %0, %1, %2;" : "=r"(bits) : "r"(x), "r"(y));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(x), "r"(y), "r"(0x80008000u));
  }
  return bits;
}

template <class T>
__device__ __forceinline__ u32 add_pairs(u32 x, u32 y) {
  u32 bits;
  if constexpr (is_same<T, f16>) {
    asm("add.f16x2 %0, %1, %2;" : "=r"(bits) : "r"(x), "r"(y));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(x), "r"(0x3f803f80u), "r"(y));
  }
  return bits;
}

__device__ __forceinline__ float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ u32 round_to_tf32(float x) {
  u32 bits;
  if constexpr (kFeatures.has(kWgmma)) {  // one instruction, where the other takes three
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  } else {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  }
  return bits;
}

#define EVO_MMA(SHAPE, TYPE)                                                 \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class T>
__device__ __forceinline__ void mma_m16n8k16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same<T, f16>) {
    EVO_MMA("m16n8k16", "f16");
  } else {
    EVO_MMA("m16n8k16", "bf16");
  }
}

__device__ __forceinline__ void mma_m16n8k8_tf32(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  EVO_MMA("m16n8k8", "tf32");
}

#undef EVO_MMA

// Copies 16 bytes, or writes 16 zeros without reading when `present` is false.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(present ? 16 : 0)
               : "memory");
}

// The same, and L2 fetches the 256 bytes round them, for neighbours that will soon want those.
__device__ __forceinline__ void copy_async_ahead(void* shared, const void* global, bool present) {
  asm volatile(
      "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
      "l"(global), "r"(present ? 16 : 0)
      : "memory");
}

// Waits for all of this thread's copies.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace evo::ptx
