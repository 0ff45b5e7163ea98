// The step's arguments. evoformer/_ops/rigid_alignment mirrors them.
#pragma once

#include "launcher/facts.h"

namespace evo::rigid_alignment {

struct Problem {
  int64_t samples, atoms;
};

// All are contiguous float32. The weights are [samples, atoms], and the rest [samples, atoms, 3].
EVO_OPERANDS(moving, fixed, weights, result);

}  // namespace evo::rigid_alignment
