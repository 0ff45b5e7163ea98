// The step's arguments, which the op's Python mirrors.
#pragma once

#include "launcher/facts.h"

namespace evo::atom_sums {

struct Problem {
  int32_t type, lines, terms, sums, channels, is_rectified;
};

// All are contiguous, and `type` is x's. The addend may be null.
EVO_OPERANDS(x, rows, weights, starts, addend, result);

}  // namespace evo::atom_sums
