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

// These hide how an address was found, so that constants added to it stay immediate offsets. The
// compiler would otherwise move them into the index, and find or keep each sum by itself.
template <class T>
__device__ __forceinline__ T* global_base(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

template <class T>
__device__ __forceinline__ T* shared_base(T* pointer) {
  u32 address = shared_address(pointer);
  asm("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address));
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

// Each is one instruction. In C++ the compiler would split a store whose words were made far apart,
// and branch round one with a condition, finding its address anew inside.
#define EVO_STORE_IF(OPERATION, ...)                                             \
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p st.global" OPERATION \
               ";\n}" ::"r"(u32{wanted}),                                        \
               "l"(global), __VA_ARGS__                                          \
               : "memory")
#define EVO_FOUR_WORDS "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])

__device__ __forceinline__ void store_if(bool wanted, void* global, const u32 (&words)[2]) {
  EVO_STORE_IF(".v2.b32 [%1], {%2, %3}", "r"(words[0]), "r"(words[1]));
}

__device__ __forceinline__ void store_if(bool wanted, void* global, const u32 (&words)[4]) {
  EVO_STORE_IF(".v4.b32 [%1], {%2, %3, %4, %5}", EVO_FOUR_WORDS);
}

// Marks the line to leave the caches first.
__device__ __forceinline__ void store_streaming_if(bool wanted, void* global,
                                                   const u32 (&words)[4]) {
  EVO_STORE_IF(".cs.v4.b32 [%1], {%2, %3, %4, %5}", EVO_FOUR_WORDS);
}

#undef EVO_FOUR_WORDS
#undef EVO_STORE_IF

__device__ __forceinline__ void add_to_global(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value));
}

}  // namespace evo::ptx
