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

__device__ __forceinline__ void add_to_global(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value));
}

}  // namespace evo::ptx
