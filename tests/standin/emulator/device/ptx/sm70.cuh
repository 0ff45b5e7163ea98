// The host's version of csrc/device/ptx/sm70.cuh.
#pragma once

#include "common/scalars.h"

namespace evo::ptx {

inline void mma_m8n8k4(emulator::warp::Mma layout, float (&low)[4], float (&high)[4], uint2 a,
                       uint2 b) {
  emulator::warp::Fragments fragments = {{a.x, a.y}, {b.x, b.y}, {}};
  __builtin_memcpy(fragments.c, low, sizeof low);
  __builtin_memcpy(fragments.c + 4, high, sizeof high);
  emulator::warp::mma(layout, fragments);
  __builtin_memcpy(low, fragments.c, sizeof low);
  __builtin_memcpy(high, fragments.c + 4, sizeof high);
}

inline void mma_m8n8k4_row_col(float (&low)[4], float (&high)[4], uint2 a, uint2 b) {
  mma_m8n8k4(emulator::warp::Mma::kM8n8k4RowCol, low, high, a, b);
}

inline void mma_m8n8k4_row_row(float (&low)[4], float (&high)[4], uint2 a, uint2 b) {
  mma_m8n8k4(emulator::warp::Mma::kM8n8k4RowRow, low, high, a, b);
}

}  // namespace evo::ptx
