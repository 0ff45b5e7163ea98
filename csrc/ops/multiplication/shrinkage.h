// What the host code and the kernel that finds the shrinkage agree on.
#pragma once

#include "ops/fused/params.h"

namespace evo::shrinkage {

constexpr int kWarps = 32;
constexpr tokenwise::BlockShape kShape{32 * kWarps, 1, kWarps * sizeof(float)};

struct Linear {
  fused::Weight weight, bias;
};

struct Params {
  Linear norm, value, gate;
  float* result;
  int side, channels, hidden;
};

}  // namespace evo::shrinkage
