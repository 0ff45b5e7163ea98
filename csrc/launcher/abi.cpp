// The facts of the part of the ABI that all ops share.
#include "common/types.h"
#include "launcher/facts.h"

namespace evo::abi {
namespace {

static_assert(static_cast<int>(Type::i32) == EVO_I32, "Type must mirror evo_type");

using Error = evo_error;
using Unit = evo_unit;
using Kernel = evo_kernel;
using Plan = evo_plan;
using Operand = evo_operand;
using Step = evo_step;
using Blas = evo_blas;
using Call = evo_call;
using Device = evo_device;

// clang-format off
const evo_fact kFacts[] = {
    EVO_CONSTANT(EVO_OK), EVO_CONSTANT(EVO_NO_DRIVER), EVO_CONSTANT(EVO_DRIVER_ERROR),
    EVO_CONSTANT(EVO_BAD_MODULE), EVO_CONSTANT(EVO_BAD_PROBLEM), EVO_CONSTANT(EVO_BLAS_ERROR),
    EVO_CONSTANT(EVO_ABSENT), EVO_CONSTANT(EVO_F16), EVO_CONSTANT(EVO_BF16), EVO_CONSTANT(EVO_F32),
    EVO_CONSTANT(EVO_F64), EVO_CONSTANT(EVO_BOOL), EVO_CONSTANT(EVO_I32),
    EVO_CONSTANT(EVO_BACKWARD), EVO_CONSTANT(EVO_ALIGNED), EVO_CONSTANT(EVO_ALLOW_TF32),
    EVO_CONSTANT(EVO_DETERMINISTIC), EVO_CONSTANT(EVO_REHEARSAL),

    {"EVO_MMA_M8N8K4", kMmaM8N8K4}, {"EVO_MMA_M16N8K8", kMmaM16N8K8},
    {"EVO_MMA_M16N8K16", kMmaM16N8K16}, {"EVO_MMA_TF32", kMmaTf32}, {"EVO_CP_ASYNC", kCpAsync},
    {"EVO_LARGE_SHARED", kLargeShared}, {"EVO_WGMMA", kWgmma}, {"EVO_TMA", kTma},
    {"EVO_DEPENDENT_LAUNCH", kDependentLaunch},

    EVO_STRUCT(Error), EVO_FIELD(Error, driver_code), EVO_FIELD(Error, step),
    EVO_FIELD(Error, message),
    EVO_STRUCT(Unit), EVO_FIELD(Unit, opaque),
    EVO_STRUCT(Kernel), EVO_FIELD(Kernel, unit), EVO_FIELD(Kernel, name),
    EVO_FIELD(Kernel, shared_bytes),
    EVO_STRUCT(Plan), EVO_FIELD(Plan, workspace_bytes), EVO_FIELD(Plan, kernels),
    EVO_FIELD(Plan, opaque),
    EVO_STRUCT(Operand), EVO_FIELD(Operand, index), EVO_FIELD(Operand, offset),
    EVO_STRUCT(Step), EVO_FIELD(Step, plan), EVO_FIELD(Step, operands),
    EVO_STRUCT(Blas), EVO_FIELD(Blas, set_math_mode), EVO_FIELD(Blas, gemm),
    EVO_FIELD(Blas, batched_gemm),
    EVO_STRUCT(Call), EVO_FIELD(Call, steps), EVO_FIELD(Call, stream), EVO_FIELD(Call, blas),
    EVO_FIELD(Call, blas_handle),
    EVO_STRUCT(Device), EVO_FIELD(Device, major), EVO_FIELD(Device, minor), EVO_FIELD(Device, name),

    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace
}  // namespace evo::abi

const evo_fact* evo_abi_facts(void) { return evo::abi::kFacts; }

const char* evo_abi_hash(void) { return EVO_ABI_HASH; }
