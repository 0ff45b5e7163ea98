// The host's version of csrc/device/ptx/memory.cuh.
#pragma once

#include "common/scalars.h"

namespace evo::ptx {

inline char* dynamic_shared() { return emulator::memory::shared(); }
inline u32 shared_address(const void* pointer) { return emulator::memory::shared_offset(pointer); }
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}
inline void add_to_global(float* address, float value) { *address += value; }

}  // namespace evo::ptx
