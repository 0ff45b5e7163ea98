// One stage of a layer. evoformer/_ops/pair_layers/abi.py mirrors this.
#pragma once

#include "include/evoformer.h"

namespace evo::pair_layers {

// What each reads and writes, then the same with EVO_BACKWARD. Brackets mark optional operands.
enum Stage {
  // x, [weight], [bias] -> y
  // x, [weight], dy, [dout] -> result, dweight, dbias
  EVO_NORM,
  // value, [weight], [bias], [shrinkage] -> y
  // value, [weight], [shrinkage], dy -> dvalue, dweight, dbias
  EVO_PLANE_NORM,
  // value, [bias], [means], [gate], [gate_bias], [keep], [shrinkage] -> y
  // the same, dy -> dvalue, [dgate], [y]
  EVO_GATE,
  // value, [bias], [gate], [gate_bias], [update_mask], [x] -> result
  // [value], [bias], [gate], [gate_bias], [update_mask], dout -> dvalue, [dgate]
  EVO_FINISH,
  // y, [mask] -> y, means
  EVO_CENTRE,
};

enum ActivationKind { EVO_NO_ACTIVATION, EVO_RELU, EVO_SIGMOID, EVO_SILU };

enum LayersFlag {
  EVO_PLANAR = 16,          // the matrices are [channels, tokens], and not [tokens, channels]
  EVO_MASKS_CHANNELS = 32,  // update_mask has an axis of channels
  EVO_BOOL_MASK = 64,       // `mask` keeps keys, and is not added to their logits
};

// In elements.
struct Strides {
  int64_t batch, row, column;
};

struct Problem {
  // The grid whose tokens the matrices list. The streams may have fewer rows and columns.
  int64_t batch, rows, columns, stream_rows, stream_columns;
  int64_t channels;
  int32_t stage, activation, flags;
  int32_t type;         // of the matrices, keep and means
  int32_t stream_type;  // that, or float32
  float eps;
  Strides x, dout, result, update_mask, mask;
  int64_t value, gate, y, dy, dvalue, dgate;  // the elements from one line to the next
};

// Each starts at a multiple of 16 bytes, as does each of its lines and tokens of several channels.
// A mask with one channel may start anywhere.
struct Operands {
  void *x, *dout, *result;                       // streams: [batch, rows, columns, channels]
  void* update_mask;                             // a float32 stream, which may have one channel
  void* mask;                                    // a stream of one channel, bool or float32
  void *value, *gate, *y, *dy, *dvalue, *dgate;  // matrices
  void* keep;                                    // [tokens], which scales planes
  void *weight, *bias, *gate_bias, *dweight, *dbias;  // float32 [channels]
  void* means;                                        // [batch * rows, channels], contiguous
  void* shrinkage;                                    // one float32; see shrinkage.cuh
};

}  // namespace evo::pair_layers
