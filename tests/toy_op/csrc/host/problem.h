// The op's arguments. abi.py mirrors them.
#pragma once

#include "include/evoformer.h"

namespace evo::square {

struct Problem {
  int64_t count;
  int32_t type, flags;
};

// All are contiguous. The result is the output, or in the backward pass the gradient of x.
struct Operands {
  void *x, *dout, *result;
};

}  // namespace evo::square
