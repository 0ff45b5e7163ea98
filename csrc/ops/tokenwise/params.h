// What the host code and the tokenwise kernels agree on.
#pragma once

#include "common/scalars.h"

namespace evo::tokenwise {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kMaxChannels = 512;

// A thread moves this many adjacent elements of a matrix's line at a time.
constexpr int kVector = 8;
// In a norm over lines, a thread holds this many vectors of one token.
constexpr int kNormVectors = 2;
// In a norm over planes, a thread holds this many channels of this many adjacent tokens.
constexpr int kPlaneChannels = 8, kPlaneTokens = 4;
// A block centres this many channels of one row.
constexpr int kCentredChannels = 32;

struct BlockShape {
  int threads, resident, shared_bytes;
};

constexpr int kFloatBytes = sizeof(float);
constexpr int kPlaneSumBytes = kWarps * 32 * kPlaneTokens * kFloatBytes;

constexpr BlockShape kElementwiseShape{kThreads, 4, 0};
constexpr BlockShape kNormShape{kThreads, 4, 0};
constexpr BlockShape kNormBackwardShape{kThreads, 2, 2 * kMaxChannels * kFloatBytes};
constexpr BlockShape kPlaneNormShape{kThreads, 3, 2 * kPlaneSumBytes};
constexpr BlockShape kPlaneNormBackwardShape{kThreads, 2, 4 * kPlaneSumBytes};
constexpr BlockShape kCentreShape{kThreads, 4, kWarps * 2 * kCentredChannels * kFloatBytes};

// With no gate, `none` passes the value on and `relu` clips it. The others are of the gate.
enum class Activation : int { none, relu, sigmoid, silu };

// Divides by multiplying. It is exact while (dividend + 1) * value is at most 2^64.
struct Divisor {
  u64 reciprocal;  // (2^64 - 1) / value
  u32 value;
};

constexpr Divisor divisor(i64 value) { return {~u64{0} / value, u32(value)}; }

// A caller's tensor, [batch, rows, columns, channels], with adjacent channels.
struct Tensor {
  void* data;
  i64 batch, row, column;
};

// An intermediate result, [lines, width]. A line is a token or, in planes, a channel.
struct Matrix {
  void* data;
  i64 pitch;
};

// host/problem.h says which kernel takes which operand. An absent one is null.
struct Params {
  Tensor x, dout, result;
  Tensor update_mask;   // float32
  bool masks_channels;  // it has a value for each channel, and not one for the token
  Tensor mask;          // of the keys
  bool mask_is_bool;    // and not float32, to be added to the logits
  Matrix value, gate, y, dy, dvalue, dgate;
  const float *weight, *bias, *gate_bias, *shrinkage;
  const void* keep;
  float *dweight, *dbias;
  void* means;

  // Each block's share of dweight, then of dbias: [2 * channels, partial_count].
  float* partials;
  int partial_count;

  int lines, width, channels;
  Divisor vectors;  // in a line
  // The matrices list the tokens of a grid, which may be larger than the tensors.
  Divisor rows, columns;
  u32 real_rows, real_columns;

  int group_bits;  // a norm spreads a token over 2^group_bits threads
  Activation activation;
  bool is_planar;
  float eps;
};

}  // namespace evo::tokenwise
