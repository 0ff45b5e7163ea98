// Shapes that the hardware dictates. Host code sizes blocks and shared memory with them.
#pragma once

#include "common/types.h"

namespace evo {

// A strip is the rows of a matrix that one warp holds: the M of mma.m16n8.
constexpr int kStrip = 16;
// Threads in the four warps that issue a wgmma together.
constexpr int kWarpgroup = 128;

// The pitch of an unswizzled matrix in shared memory. Sixteen spare bytes put consecutive rows in
// different banks.
constexpr int padded_row_bytes(Precision precision, int width) {
  return width * element_bytes(precision) + 16;
}

// TMA and wgmma swizzle rows of at most 128 bytes, so a wider 16-bit matrix is stored as several
// panels of 64 columns.
constexpr int panel_width(int width) { return width < 64 ? width : 64; }

}  // namespace evo
