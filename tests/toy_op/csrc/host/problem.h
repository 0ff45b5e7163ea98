// The step's arguments. abi.py mirrors them.
#pragma once

#include "launcher/facts.h"

namespace evo::squares {

struct Problem {
  int64_t count;
  int32_t type, flags;
};

// All are contiguous. The result is the squares, or with EVO_BACKWARD the gradient of x.
EVO_OPERANDS(x, dout, result);

}  // namespace evo::squares
