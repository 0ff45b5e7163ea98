// What the host code and the kernel agree on.
#pragma once

#include "common/scalars.h"

namespace evo::rigid_alignment {

// Weighted sums over a sample's atoms.
struct Moments {
  static constexpr int kCount = 16;
  static constexpr int kWeight = 0, kMoving = 1, kFixed = 4, kProducts = 7;
  double sums[kCount];
};

// An atom goes to atom * rotation + shift, as a row.
struct Motion {
  double rotation[3][3], shift[3];
};

constexpr int kWarps = 16;

struct Shared {
  Moments by_warp[kWarps], total;
  Motion motion;
};

struct BlockShape {
  int threads, resident, shared_bytes;
};
constexpr BlockShape kShape{32 * kWarps, 1, sizeof(Shared)};

struct Params {
  const float *moving, *fixed, *weights;
  float* result;
  i64 atoms;
};

}  // namespace evo::rigid_alignment
