// One of the kernels that lie between a layer's products. evoformer/_ops/tokenwise/abi.py
// mirrors this.
#pragma once

#include "launcher/facts.h"

namespace evo::tokenwise {

// What each reads and writes, then the same with EVO_BACKWARD. Brackets mark optional operands.
enum Kernel {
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

enum Flag {
  EVO_PLANAR = 16,          // the matrices are [channels, tokens], and not [tokens, channels]
  EVO_MASKS_CHANNELS = 32,  // update_mask has an axis of channels
  EVO_BOOL_MASK = 64,       // `mask` keeps keys, and is not added to their logits
};

// In elements.
struct Strides {
  int64_t batch, row, column;
};

struct Problem {
  // The grid whose tokens the matrices list. The tensors may have fewer rows and columns.
  int64_t batch, rows, columns, real_rows, real_columns;
  int64_t channels;
  int32_t kernel, activation, flags;
  int32_t type;         // of the matrices, keep and means
  int32_t tensor_type;  // that, or float32
  double eps;
  Strides x, dout, result, update_mask, mask;
  int64_t value, gate, y, dy, dvalue, dgate;  // the elements from one line to the next
};

// Each starts at a multiple of 16 bytes, as does each of its lines and tokens of several channels.
// A mask with one channel may start anywhere.
EVO_OPERANDS(x, dout, result,                    // tensors: [batch, rows, columns, channels]
             update_mask,                        // a float32 tensor, which may have one channel
             mask,                               // a tensor of one channel, bool or float32
             value, gate, y, dy, dvalue, dgate,  // matrices
             keep,                               // [tokens], which scales planes
             weight, bias, gate_bias, dweight, dbias,  // float32 [channels]
             means,                                    // [batch * rows, channels], contiguous
             shrinkage);                               // one float32; see shrinkage.cuh

}  // namespace evo::tokenwise
