// What the host code and the fused kernels agree on.
#pragma once

#include "common/shapes.h"
#include "ops/tokenwise/params.h"

namespace evo::fused {

using tokenwise::Divisor;
using tokenwise::Matrix;

// Four warps take this many tokens through a whole kernel, in registers.
constexpr int kTileTokens = kWarpgroup / 32 * kStrip;

// The weights come in slabs of 64 lines by all the channels. A line is an output of a projection,
// or a term of a sum. A slab is made of panels, each swizzled as wgmma wants its B operand.
constexpr int kSlabLines = 64, kPanelRowBytes = 128, kPanelBytes = kSlabLines * kPanelRowBytes;
constexpr int slab_bytes(int channels, int value_bytes) {
  return kSlabLines * channels * value_bytes;
}

constexpr int kMaxHeads = 8;   // the N of one mma
constexpr int kMaxFactor = 4;  // of a transition

// A standardised token is stored with this many more channels, which are ones. The product that
// gives a weight's gradient then gives its bias's too. They fill a sector.
constexpr int kOnes = 16;

// The norms' parameters and the biases, as floats. Each starts at this multiple of the channels.
// The projections' biases lie one after another. Attention's pair bias has its weight here too.
enum Vector { kNorm = 0, kOutNorm = 2, kOutBias = 4, kBiases = 5, kPairBiasWeight = 9 };
constexpr int vector_bytes(int channels, int value_bytes) {
  return channels * (kPairBiasWeight * 4 + kMaxHeads * value_bytes);
}

enum class Kernel {
  edges,
  product,
  qkv,
  attended,
  transition,
  edges_backward,
  product_backward,
  attended_backward,
  transition_backward,
  gradient_of_x,
};

// Values of 4 bytes are TF32, whose operands take twice the registers.
constexpr bool has_kernel(Kernel kernel, int channels, int value_bytes) {
  return value_bytes == 2 || (kernel <= Kernel::transition && channels <= 128);
}

// Whether a backward kernel has the registers to go on to the gradient of x.
constexpr bool reaches_x(int channels) { return channels <= 128; }

// The two operands of a weight's gradient: its outputs' gradients, and its inputs.
enum Side { kOutputs, kInputs };

// A block that sums part of such a gradient has a share of its own. No Hopper GPU has more SMs.
constexpr int kShares = 144;
constexpr int kAdderChannels = 128;  // only on Hopper

struct Shape {
  int groups;             // of four warps, that take tiles
  bool has_inbox;         // see inbox.cuh
  bool has_second_inbox;  // for the means of attention's values
  bool has_adder;         // one more group; see tray_sm90.cuh
  int added_lines;        // of the weights whose gradient it sums
  int most_slabs, stages;
  // In shared memory the slabs come first.
  int trays, ones, vectors, barriers, inboxes;
  int threads, resident, shared_bytes;
};

constexpr Shape shape_of(Features features, Kernel kernel, int channels, int value_bytes) {
  // By channels, then by kernel: as many as leave each thread the registers that it needs.
  constexpr int kGroups[][10] = {
      {4, 4, 4, 4, 4, 4, 4, 4, 3, 4},
      {4, 3, 3, 3, 3, 2, 2, 3, 2, 3},
      {3, 2, 2, 2, 2, 2, 2, 2, 2, 2},
  };
  constexpr int kTf32Groups[][5] = {{4, 3, 4, 3, 3}, {3, 2, 3, 2, 2}};
  // The most that each kernel multiplies by, in matrices of channels by channels.
  constexpr int kSquareWeights[] = {4, 2, 3, 2, 3 * kMaxFactor, 9, 3, 2, 5 * kMaxFactor, 8};
  constexpr int kHopperBytes = 227 << 10, kBarrierBytes = 512;
  const bool is_hopper = features.has(kWgmma), is_tf32 = value_bytes == 4;
  const bool needs_long_ring = channels == 256 && kernel == Kernel::transition_backward;

  Shape shape{};
  shape.has_inbox = !is_tf32 && (is_hopper ? !needs_long_ring : channels == 64);
  shape.has_second_inbox = shape.has_inbox && channels <= 128 &&
                           (kernel == Kernel::attended || kernel == Kernel::attended_backward);
  shape.has_adder = is_hopper && channels == kAdderChannels && kernel > Kernel::transition &&
                    kernel != Kernel::transition_backward;
  shape.added_lines = channels + (kernel == Kernel::gradient_of_x ? kMaxHeads : 0);
  const int* groups = is_tf32 ? kTf32Groups[channels / 128] : kGroups[channels / 128];
  shape.groups = shape.has_adder ? 2 : groups[int(kernel)];
  shape.threads = (shape.groups + shape.has_adder) * kWarpgroup;
  shape.resident = 1;

  const int line_bytes = shape.groups * kTileTokens * value_bytes;
  const int inboxes = (shape.has_inbox + shape.has_second_inbox) * channels * line_bytes;
  const int trays = shape.has_adder * (channels + shape.added_lines) * line_bytes;
  const int ones = shape.has_adder * 8 * kPanelRowBytes;
  const int slab = slab_bytes(channels, value_bytes), vectors = vector_bytes(channels, value_bytes);
  shape.most_slabs = kSquareWeights[int(kernel)] * channels / kSlabLines;
  shape.stages =
      is_hopper ? (kHopperBytes - trays - ones - vectors - kBarrierBytes - inboxes) / slab : 2;
  if (shape.stages > shape.most_slabs) shape.stages = shape.most_slabs;
  shape.trays = shape.stages * slab;
  shape.ones = shape.trays + trays;
  shape.vectors = shape.ones + ones;
  shape.barriers = shape.vectors + vectors;
  shape.inboxes = shape.barriers + kBarrierBytes;
  shape.shared_bytes = shape.inboxes + inboxes;
  return shape;
}

// A caller's tensor, [batch, rows, columns, channels].
struct Tensor {
  void* data;
  i64 batch, row, column, channel;  // the last is 0 or 1, but for the heads of `dbias`
  Type type;
};

// Each op's host/problem.h says which kernel takes which operand. An absent one is null.
struct Params {
  Tensor x, dout, result, update_mask, mask, dbias, means;
  Matrix planes, dplanes, projections, dprojections, attended, hidden;
  union {
    Matrix dvalue, dattended, dbias_lines;  // no kernel has two of them
  };
  Matrix standardised, dupdate;
  const float* shrinkage;
  float* shares;  // [kShares, added_lines, channels + kOnes]

  const char* slabs;  // in the order of their use
  const float* vectors;
  int slab_count;

  int tokens;
  Divisor rows, columns;
  u32 real_rows, real_columns;

  int first_line, lines, heads;
  bool has_biases, is_gated, is_residual;
  bool follows_packing;  // so the weights may not be ready when it starts
  float eps;
};

// ---- The weights, before and after

constexpr int kMaxWeights = 12;
constexpr int kMaxSlabs = 80, kMaxSegments = 10, kMaxGradients = 5;
constexpr int kPackThreads = kPanelBytes / 16, kGradientWarps = 8;

struct Weight {
  void* data;  // contiguous, or null
  Type type;
};

enum SlabKind : u8 {
  kProjects = 0,
  kAccumulates = 1,   // its lines are the terms of a sum
  kByColumns = 2,     // they are columns of the weight, and not rows
  kScalesValues = 4,  // its first half is multiplied by kGateScale
  kScalesGates = 8,   // its second half is
  kScalesAll = kScalesValues | kScalesGates,
};

// Each half of its lines is a run of one weight's.
struct Slab {
  u16 first[2];
  u8 weight[2];
  u8 kind;
  signed char factor;  // the norm's weight that scales its channels, or -1
};

struct Segment {
  u16 start, length;
  u8 weight;
  bool is_factor;  // so ones stand in for it, and not zeros
};

struct PackParams {
  Weight weights[kMaxWeights];
  Slab slabs[kMaxSlabs];
  Segment segments[kMaxSegments];
  int slab_count, segment_count;
  int channels, columns;        // of the weights that go by rows, and by columns
  int pair_bias_weight, heads;  // there is none without heads
  bool is_backward;
  char* packed_slabs;
  float* packed_vectors;
};

// The lines of `sums` that belong to one linear layer. A norm's bias follows its weight.
struct LinearGradient {
  int first_line, lines;
  int weight, bias, norm;  // the bias may be -1
};

struct GradientParams {
  Weight weights[kMaxWeights], gradients[kMaxWeights];
  LinearGradient linears[kMaxGradients];
  int linear_count, channels;
  // [lines, channels + kOnes]: the projections' gradients times the standardised tokens
  const float* sums;
  float* partials;  // [2 * channels, blocks]: each block's share of its norm's two gradients
  int blocks;
  // The blocks up to `first_out_block` have the first norm, and any others the second.
  int norms[2], first_out_block;
};

constexpr tokenwise::BlockShape kPackShape{kPackThreads, 1, 0};
constexpr tokenwise::BlockShape kLinearGradientShape{32 * kGradientWarps, 1,
                                                     kGradientWarps * 2 * 256 * 4};
constexpr tokenwise::BlockShape kNormGradientShape{32 * kGradientWarps, 1, 0};

}  // namespace evo::fused
