// One stage of a layer. evoformer/_ops/pair_layers/abi.py mirrors this.
#pragma once

#include "include/evoformer.h"

namespace evo::pair_layers {

// What each reads and writes, then the same with EVO_BACKWARD. Brackets mark optional operands.
enum Stage {
  // x, [weight], [bias] -> y
  // x, [weight], dy, [dout] -> result, dweight, dbias
  EVO_NORM,
  // value, [weight], [bias], [eps_factor] -> y
  // value, [weight], [eps_factor], dy -> dvalue, dweight, dbias
  EVO_PLANE_NORM,
  // value, [bias], [gate], [gate_bias], [keep] -> y
  // the same, dy -> dvalue, [dgate], [y]
  EVO_GATE,
  // value, [bias], [gate], [gate_bias], [update_mask], [x] -> result
  // [value], [bias], [gate], [gate_bias], [update_mask], dout -> dvalue, [dgate]
  EVO_FINISH,
};

enum ActivationKind { EVO_NO_ACTIVATION, EVO_RELU, EVO_SIGMOID, EVO_SILU };

enum LayersFlag {
  EVO_PLANAR = 16,          // the matrices are [channels, tokens], and not [tokens, channels]
  EVO_MASKS_CHANNELS = 32,  // update_mask has an axis of channels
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
  int32_t type;         // of the matrices and of keep
  int32_t stream_type;  // that, or float32
  float eps;
  float scale;  // of a plane norm's value
  Strides x, dout, result, update_mask;
  int64_t value, gate, y, dy, dvalue, dgate;  // the elements from one line to the next
};

// Each starts at a multiple of 16 bytes, as does each of its lines and tokens of several channels.
struct Operands {
  void *x, *dout, *result;                       // streams: [batch, rows, columns, channels]
  void* update_mask;                             // a float32 stream, which may have one channel
  void *value, *gate, *y, *dy, *dvalue, *dgate;  // matrices
  void* keep;                                    // [tokens], which scales planes
  void *weight, *bias, *gate_bias, *dweight, *dbias;  // float32 [channels]
  void* eps_factor;                                   // one float32, at most 1
};

}  // namespace evo::pair_layers
