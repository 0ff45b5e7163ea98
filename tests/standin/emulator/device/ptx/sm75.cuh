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

inline u32 transpose_matrix(u32 pair) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto element = [&](int row) { return u16(__shfl_sync(~0u, pair, 4 * row + g / 2) >> g % 2 * 16); };
  const u32 low = element(2 * t);
  return low | u32{element(2 * t + 1)} << 16;
}

inline void mma_m16n8k8_f16(float (&d)[4], u32 a0, u32 a1, u32 b) {
  emulator::warp::mma(emulator::warp::Mma::kM16n8k8F16, d, {{a0, a1}, {b}, {}});
}

}  // namespace evo::ptx
