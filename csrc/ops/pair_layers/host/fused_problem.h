// One fused stage of a layer. evoformer/_ops/pair_layers/fused/abi.py mirrors this.
#pragma once

#include "include/evoformer.h"

namespace evo::fused_layers {

// What each reads and writes, then the same with EVO_BACKWARD. Brackets mark optional operands.
// A backward kernel with an adder also gives [sums], in the place of the matrices that it adds up.
// All take x and the weights, and those that take dout or give the result take [update_mask].
// Standardised tokens, and so `sums`, have kOnes more channels.
enum Stage {
  // [mask], [shrinkage] -> planes
  // [mask], dplanes, dout, the last fifth of dprojections -> the rest of it, result, [planes] of
  // the standardised x, which may lie on dplanes
  EVO_EDGES,
  // planes, [shrinkage] -> result
  // the same, dout -> dplanes, dhidden, the last fifth of dprojections, [hidden]
  EVO_PRODUCT,
  // -> [projections], [planes]
  // dprojections (the gate, q, v and k), dbias, dout -> result, [dhidden], a copy of dbias
  EVO_QKV,
  // attended, [means] -> result
  // attended, means, dout -> dhidden, the first quarter of dprojections, [hidden], [standardised],
  // [dupdate]
  EVO_ATTENDED,
  // -> result
  // dout -> result, dprojections, [hidden], [standardised], [dupdate]
  EVO_TRANSITION,
};

enum FusedFlag {
  EVO_RESIDUAL = 16,
  EVO_GATED = 32,  // the transition has a gate
  // In place of the stage, its layer's: sums -> the gradients of the norms and of what follows them
  EVO_WEIGHT_GRADIENTS = 64,
  // A forward pass's first stage packs the weights of its last too, which takes that one's
  // workspace as `packed`.
  EVO_PACKED_ONCE = 128,
};

// In elements.
struct Strides {
  int64_t batch, row, column, channel;
  int64_t type;
};

struct Problem {
  // The grid whose tokens the matrices list. The streams may have fewer rows and columns.
  int64_t batch, rows, columns, stream_rows, stream_columns;
  int32_t channels, heads;
  // Which edges, or how many of q, k and v's channels, or the transition's width.
  int32_t first_line, lines;
  int32_t stage, flags;
  int32_t type;  // of the matrices; float32 needs EVO_ALLOW_TF32
  float eps;
  int32_t weight_types[12];
  Strides x, dout, result, update_mask, mask, dbias, means;
  // The elements from one line to the next.
  int64_t planes, dplanes, projections, dprojections, attended, hidden, dhidden, standardised;
  int64_t dupdate;
};

// Matrices start at a multiple of 16 bytes, as does each token of a stream with all the channels.
struct Operands {
  void *x, *dout, *result, *update_mask, *mask, *dbias;
  void* means;  // a stream in the matrices' type: what was taken out of attention's values
  void *planes, *dplanes, *projections, *dprojections, *attended, *hidden, *dhidden, *standardised;
  void* dupdate;
  void* shrinkage;  // one float32; see shrinkage.cuh
  void* packed;
  void* sums;  // float32 [lines, channels + kOnes], or kShares of those from an adder
  // Contiguous, and in the order of the layer's arguments.
  void *w0, *w1, *w2, *w3, *w4, *w5, *w6, *w7, *w8, *w9, *w10, *w11;
  void *dw0, *dw1, *dw2, *dw3, *dw4, *dw5, *dw6, *dw7, *dw8, *dw9, *dw10, *dw11;
};

}  // namespace evo::fused_layers
