// The host's version of csrc/device/ptx/sm75.cuh.
#pragma once

#include "device/ptx/memory.cuh"

namespace evo::ptx {

inline void load_matrices(u32 (&m)[4], const void* row) {
  emulator::warp::load_matrices(m, row, false);
}

inline void load_matrices_transposed(u32 (&m)[4], const void* row) {
  emulator::warp::load_matrices(m, row, true);
}

inline void mma_m16n8k8_f16(float (&d)[4], u32 a0, u32 a1, u32 b) {
  emulator::warp::mma(emulator::warp::Mma::kM16n8k8F16, d, {{a0, a1}, {b}, {}});
}

}  // namespace evo::ptx
