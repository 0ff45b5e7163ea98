// Memory instructions that every GPU has.
#pragma once

#include "common/features.h"

namespace evo::ptx {

__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ __align__(1024) char shared[];
  return shared;
}

__device__ __forceinline__ u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Programmatic dependent launch: lets the stream's next kernel start before this one has ended, if
// it was launched with that attribute. Only families with kDependentLaunch ever are.
__device__ __forceinline__ void let_next_kernel_start() {
  if constexpr (kFeatures.has(kDependentLaunch)) {
    asm volatile("griddepcontrol.launch_dependents;");
  }
}

// In a kernel that may have started early, waits until the one before has ended and its writes are
// visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (kFeatures.has(kDependentLaunch)) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
  }
}

__device__ __forceinline__ void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Each in one instruction. The compiler would split it if the words were made far apart.
__device__ __forceinline__ void store_two_words(void* global, u32 first, u32 second) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(global), "r"(first), "r"(second));
}

__device__ __forceinline__ void store_four_words(void* global, const u32 (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Marks the line to leave the caches first.
__device__ __forceinline__ void store_streaming(void* global, const u32 (&words)[4]) {
  asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

__device__ __forceinline__ void add_to_global(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value));
}

}  // namespace evo::ptx
