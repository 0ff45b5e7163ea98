// What the problems of all fused kernels hold. evoformer/_ops/fused/abi.py mirrors this.
//
// An operand is a tensor, [batch, rows, columns, channels]; a matrix, with a line for each token or
// as planes; or a contiguous weight. Matrices start at a multiple of 16 bytes, as does each token
// of a tensor with all the channels.
//
// Every kernel takes x and the weights, and those that take dout or give the result take
// [update_mask]. Brackets mark optional operands. A backward kernel with an adder also gives
// kShares of [sums], in the place of the matrices that it adds up. Standardised tokens, and so
// `sums`, which is float32, have kOnes more channels.
#pragma once

#include "launcher/facts.h"
#include "ops/fused/params.h"

namespace evo::fused {

// Beside EVO_ALLOW_TF32.
enum Flag {
  EVO_RESIDUAL = 16,
  EVO_GATED = 32,  // the transition has a gate
  // In place of the kernel: sums -> the gradients of the norms and of what follows them
  EVO_WEIGHT_GRADIENTS = 64,
  // Also packs the weights of the op's last kernel, which takes this workspace as `packed`.
  EVO_PACKS_AHEAD = 128,
};

// In elements. A matrix has only a pitch, and a weight only a type.
struct Layout {
  int64_t batch, row, column, channel, pitch;
  int64_t type;
};

struct Settings {
  // The grid whose tokens the matrices list. The tensors may have fewer rows and columns.
  int64_t batch, rows, columns, real_rows, real_columns;
  int32_t channels, heads;
  int32_t first_line, lines;  // of the weights, where a kernel can take only some
  int32_t kernel, flags;
  int32_t type;  // of the matrices; float32 needs EVO_ALLOW_TF32
  float eps;
};

template <template <class> class Names>
struct ProblemOf {
  Settings settings;
  Names<Layout> layouts;
};

}  // namespace evo::fused

// clang-format off
#define EVO_KERNEL_FACT(NAME, name) {"EVO_" #NAME, int(Kernel::name)}

#define EVO_FUSED_FACTS                                                                            \
  EVO_CONSTANT(EVO_RESIDUAL), EVO_CONSTANT(EVO_GATED), EVO_CONSTANT(EVO_WEIGHT_GRADIENTS),         \
  EVO_CONSTANT(EVO_PACKS_AHEAD), {"EVO_MAX_HEADS", kMaxHeads}, {"EVO_MAX_FACTOR", kMaxFactor},     \
  {"EVO_SLAB_LINES", kSlabLines}, {"EVO_SHARES", kShares}, {"EVO_ONES", kOnes},                    \
  {"EVO_ADDER_CHANNELS", kAdderChannels},                                                          \
  EVO_STRUCT(Layout), EVO_FIELD(Layout, batch), EVO_FIELD(Layout, row), EVO_FIELD(Layout, column), \
  EVO_FIELD(Layout, channel), EVO_FIELD(Layout, pitch), EVO_FIELD(Layout, type),                   \
  EVO_STRUCT(Settings), EVO_FIELD(Settings, batch), EVO_FIELD(Settings, rows),                     \
  EVO_FIELD(Settings, columns), EVO_FIELD(Settings, real_rows), EVO_FIELD(Settings, real_columns), \
  EVO_FIELD(Settings, channels), EVO_FIELD(Settings, heads), EVO_FIELD(Settings, first_line),      \
  EVO_FIELD(Settings, lines), EVO_FIELD(Settings, kernel), EVO_FIELD(Settings, flags),             \
  EVO_FIELD(Settings, type), EVO_FIELD(Settings, eps),                                             \
  EVO_STRUCT(Problem), EVO_FIELD(Problem, settings), EVO_FIELD(Problem, layouts), kOperandsFact,   \
  EVO_END_OF_FACTS
// clang-format on
