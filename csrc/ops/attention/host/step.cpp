// Attention's entry points.
#include "launcher/step.h"

#include "ops/attention/host/launches.h"

namespace evo::attention {

// clang-format off
const evo_fact kFacts[] = {
    EVO_CONSTANT(EVO_BIAS_PER_ROW), EVO_CONSTANT(EVO_EXACT_MAXIMUM),

    EVO_STRUCT(Strides), EVO_FIELD(Strides, batch), EVO_FIELD(Strides, row),
    EVO_FIELD(Strides, head), EVO_FIELD(Strides, token), EVO_FIELD(Strides, last),

    EVO_STRUCT(Problem), EVO_FIELD(Problem, batch), EVO_FIELD(Problem, rows),
    EVO_FIELD(Problem, heads), EVO_FIELD(Problem, queries), EVO_FIELD(Problem, keys),
    EVO_FIELD(Problem, width), EVO_FIELD(Problem, type), EVO_FIELD(Problem, mask_type),
    EVO_FIELD(Problem, bias_type), EVO_FIELD(Problem, dbias_type), EVO_FIELD(Problem, flags),
    EVO_FIELD(Problem, scale), EVO_FIELD(Problem, q), EVO_FIELD(Problem, k), EVO_FIELD(Problem, v),
    EVO_FIELD(Problem, out), EVO_FIELD(Problem, mask), EVO_FIELD(Problem, bias),
    EVO_FIELD(Problem, dout), EVO_FIELD(Problem, dq), EVO_FIELD(Problem, dk),
    EVO_FIELD(Problem, dv), EVO_FIELD(Problem, dbias),

    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::attention

EVO_DEFINE_STEP(attention)
