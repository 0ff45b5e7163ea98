// Attention's arguments. evoformer/_ops/attention/abi.py mirrors them.
#pragma once

#include "launcher/facts.h"

namespace evo::attention {

// Beside the evo_flags. EVO_ALIGNED is about q, k, v, out and their gradients.
enum {
  EVO_BIAS_PER_ROW = 16,   // each row has a pair bias, and a bias gradient, of its own
  EVO_EXACT_MAXIMUM = 32,  // the first statistic is the true maximum logit
};

// In elements; 0 broadcasts. `last` is the channel of q, k and v, and the key of a mask or bias.
// A mask has no head or token stride.
struct Strides {
  int64_t batch, row, head, token, last;
};

struct Problem {
  int64_t batch, rows, heads, queries, keys, width;  // each at least 1
  int32_t type;                                      // of q, k, v, out and their gradients
  // A bool mask keeps a key where it is true. An int32 one gives how many leading keys each row
  // keeps, and a row that keeps none gives zeros.
  int32_t mask_type;
  int32_t bias_type;
  int32_t dbias_type;  // EVO_ABSENT when the bias gradient is not wanted
  int32_t flags;
  double scale;
  Strides q, k, v, out, mask, bias;
  Strides dout, dq, dk, dv;
  Strides dbias;  // [batch, rows if EVO_BIAS_PER_ROW else 1, heads, queries, keys]
};

// `statistics` is float32 [batch, rows, heads, queries, 2], contiguous; the forward pass accepts
// null. In units of log2, a weight is 2^((logit - statistics[0]) - statistics[1]). A query whose
// logits are all -inf has (0, +inf).
//
// `dmask` is float32 [batch, rows, heads, keys], contiguous, for the caller to sum; or null.
EVO_OPERANDS(q, k, v, mask, bias, out, statistics, dout, dq, dk, dv, dbias, dmask);

}  // namespace evo::attention
