// What the launcher was built to, for the Python side to compare with its own idea.
#include "include/evoformer.h"

#define CONSTANT(name) {#name, name}
#define STRUCT(type) {"sizeof(" #type ")", sizeof(type)}
#define FIELD(type, field)                                      \
  {"offsetof(" #type ", " #field ")", offsetof(type, field)}, { \
    "sizeof(" #type "::" #field ")", sizeof(type::field)        \
  }

namespace {

// clang-format off
const evo_fact kFacts[] = {
    CONSTANT(EVO_OK), CONSTANT(EVO_NO_DRIVER), CONSTANT(EVO_DRIVER_ERROR), CONSTANT(EVO_BAD_MODULE),
    CONSTANT(EVO_BAD_PROBLEM),
    CONSTANT(EVO_GENERIC), CONSTANT(EVO_SM70), CONSTANT(EVO_SM75), CONSTANT(EVO_SM80),
    CONSTANT(EVO_SM90),
    CONSTANT(EVO_ABSENT), CONSTANT(EVO_F16), CONSTANT(EVO_BF16), CONSTANT(EVO_F32),
    CONSTANT(EVO_F64), CONSTANT(EVO_BOOL), CONSTANT(EVO_LENGTHS),
    CONSTANT(EVO_BACKWARD), CONSTANT(EVO_ALIGNED), CONSTANT(EVO_BIAS_PER_ROW),
    CONSTANT(EVO_ALLOW_TF32), CONSTANT(EVO_DETERMINISTIC), CONSTANT(EVO_EXACT_MAXIMUM),

    STRUCT(evo_error), FIELD(evo_error, driver_code), FIELD(evo_error, message),

    STRUCT(evo_strides), FIELD(evo_strides, batch), FIELD(evo_strides, row),
    FIELD(evo_strides, head), FIELD(evo_strides, token), FIELD(evo_strides, last),

    STRUCT(evo_problem), FIELD(evo_problem, batch), FIELD(evo_problem, rows),
    FIELD(evo_problem, heads), FIELD(evo_problem, queries), FIELD(evo_problem, keys),
    FIELD(evo_problem, width), FIELD(evo_problem, type), FIELD(evo_problem, mask_type),
    FIELD(evo_problem, bias_type), FIELD(evo_problem, dbias_type), FIELD(evo_problem, flags),
    FIELD(evo_problem, scale), FIELD(evo_problem, q), FIELD(evo_problem, k), FIELD(evo_problem, v),
    FIELD(evo_problem, out), FIELD(evo_problem, mask), FIELD(evo_problem, bias),
    FIELD(evo_problem, dout), FIELD(evo_problem, dq), FIELD(evo_problem, dk),
    FIELD(evo_problem, dv), FIELD(evo_problem, dbias),

    STRUCT(evo_plan), FIELD(evo_plan, unit), FIELD(evo_plan, workspace_bytes),

    STRUCT(evo_unit), FIELD(evo_unit, opaque),

    STRUCT(evo_device), FIELD(evo_device, major), FIELD(evo_device, minor), FIELD(evo_device, name),

    STRUCT(evo_call), FIELD(evo_call, problem), FIELD(evo_call, staging), FIELD(evo_call, unit),
    FIELD(evo_call, stream), FIELD(evo_call, workspace), FIELD(evo_call, q), FIELD(evo_call, k),
    FIELD(evo_call, v), FIELD(evo_call, mask), FIELD(evo_call, bias), FIELD(evo_call, out),
    FIELD(evo_call, statistics), FIELD(evo_call, dout), FIELD(evo_call, dq), FIELD(evo_call, dk),
    FIELD(evo_call, dv), FIELD(evo_call, dbias), FIELD(evo_call, dmask),

    {nullptr, 0},
};
// clang-format on

}  // namespace

const evo_fact* evo_abi_facts(void) { return kFacts; }

const char* evo_abi_hash(void) { return EVO_ABI_HASH; }
