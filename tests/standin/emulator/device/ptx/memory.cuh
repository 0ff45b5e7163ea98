// The host's version of csrc/device/ptx/memory.cuh.
#pragma once

#include "common/scalars.h"

namespace evo::ptx {

inline char* dynamic_shared() { return emulator::memory::shared(); }
inline u32 shared_address(const void* pointer) { return emulator::memory::shared_offset(pointer); }
template <class T>
T* global_base(T* pointer) {
  return pointer;
}
template <class T>
T* shared_base(T* pointer) {
  return pointer;
}
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}
inline void prefetch_line(const void*) {}
inline void store_if(bool wanted, void* global, const u32 (&words)[2]) {
  if (wanted) *static_cast<uint2*>(global) = make_uint2(words[0], words[1]);
}
inline void store_if(bool wanted, void* global, const u32 (&words)[4]) {
  if (wanted) *static_cast<uint4*>(global) = make_uint4(words[0], words[1], words[2], words[3]);
}
inline void store_streaming_if(bool wanted, void* global, const u32 (&words)[4]) {
  store_if(wanted, global, words);
}
inline void add_to_global(float* address, float value) { *address += value; }

}  // namespace evo::ptx
