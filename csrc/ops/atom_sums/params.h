// What the host code and the kernel agree on.
#pragma once

#include "common/scalars.h"

namespace evo::atom_sums {

constexpr int kWidth = 4;  // a thread's channels

struct BlockShape {
  int threads, resident, shared_bytes;
};
constexpr BlockShape kShape{128, 8, 0};

struct Params {
  const void* x;
  const int *rows, *starts;
  const float *weights, *addend;
  float* result;
  int lines, terms, sums, channels;
  bool is_bf16, is_rectified;
};

}  // namespace evo::atom_sums
