// Volta's tensor-core instruction: four independent 8x8x4 products, one to each pair of quads.
#pragma once

#include "common/scalars.h"

namespace evo::ptx {

#define EVO_MMA_M8N8K4(LAYOUT_B)                                                           \
  asm volatile("mma.sync.aligned.m8n8k4.row." LAYOUT_B                                     \
               ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, " \
               "{%0, %1, %2, %3, %4, %5, %6, %7};"                                         \
               : "+f"(low[0]), "+f"(low[1]), "+f"(low[2]), "+f"(low[3]), "+f"(high[0]),    \
                 "+f"(high[1]), "+f"(high[2]), "+f"(high[3])                               \
               : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y))

// `low` and `high` are accumulator registers 0 to 3 and 4 to 7.
__device__ __forceinline__ void mma_m8n8k4_row_col(float (&low)[4], float (&high)[4], uint2 a,
                                                   uint2 b) {
  EVO_MMA_M8N8K4("col");
}

__device__ __forceinline__ void mma_m8n8k4_row_row(float (&low)[4], float (&high)[4], uint2 a,
                                                   uint2 b) {
  EVO_MMA_M8N8K4("row");
}

#undef EVO_MMA_M8N8K4

}  // namespace evo::ptx
