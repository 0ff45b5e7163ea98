// What the host code and the kernels agree on.
#pragma once

#include "common/scalars.h"

namespace evo::squares {

struct Params {
  const void *x, *dout;
  void* result;
  i64 count;
};

struct BlockShape {
  int threads, resident, shared_bytes;
};
constexpr BlockShape kShape{128, 1, 0};

}  // namespace evo::squares
