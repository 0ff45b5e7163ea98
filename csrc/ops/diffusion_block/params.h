// What the host code and the kernels agree on. A line is a row of a matrix: a token, or one of a
// weight's outputs.
#pragma once

#include "common/scalars.h"

namespace evo::diffusion_block {

// A block takes one line, which its threads hold in registers.
constexpr int kThreads = 192, kWidth = 4, kMostVectors = 3;
constexpr int kLongestLine = kThreads * kWidth * kMostVectors;

struct BlockShape {
  int threads, resident, shared_bytes;
};
constexpr BlockShape kShape{kThreads, 4, 256};

constexpr int kLinesToMeasure = 16;  // by one block

// One side of a product. Each line is scaled into float16's range, and is then cut into `parts`:
// 1 for TF32's precision, 3 for float32's, or 0 to stay float32.
struct Operand {
  void* lines;
  float* scales;  // what undoes that, for each line
  // For three parts: the largest weight on each channel. It moves from the weights to the tokens,
  // so that a token's channels are as large as they matter.
  const float* balance;
  int parts;
};

// cuBLAS's sums of two Operands, and what turns them into a projection.
struct Product {
  const float* sums;
  const float* line_scales;
  const float* columns;  // three rows, of each weight's scale, its bias and its sum
  int pitch;             // of `sums` and of `columns`
};

struct Params {
  const float *x, *gain, *bias, *update_mask;
  float* result;
  Operand operand;
  Product product, conditioning;
  int lines, channels, tokens;
  int condition_samples, mask_samples;  // how many samples share each of those lines
  int scale_column, gate_column;        // in the conditioning
  float eps;
};

}  // namespace evo::diffusion_block
