// One build of attention's three kernels, which is one unit.
#pragma once

#include "ops/attention/sm90/tiling.h"

namespace evo::attention {

constexpr int kWidths[] = {16, 32, 64, 128};

// The warp MMA kernels, their form for a bias that no two rows share, or Hopper's.
enum class Kind { warp_mma, single, tma };

struct Variant {
  Features features;
  Precision precision;
  int width;
  Kind kind;

  bool tma() const { return kind == Kind::tma; }
  bool single() const { return kind == Kind::single; }
  Tiling tiling(Kernel kernel) const {
    return tma() ? hopper_tiling(width, kernel)
                 : warp_mma_tiling(features, precision, width, kernel, single());
  }
};

}  // namespace evo::attention
