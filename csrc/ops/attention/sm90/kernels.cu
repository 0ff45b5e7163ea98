// Attention on Hopper, with TMA and wgmma. The builder compiles this once for each 16-bit type
// (EVO_TYPE) and head width (EVO_WIDTH). forward.cuh is the kernel to read first.
#include "device/kernel.cuh"
#include "ops/attention/sm90/backward_dkv.cuh"
#include "ops/attention/sm90/backward_dq.cuh"
#include "ops/attention/sm90/forward.cuh"

using namespace evo;
using namespace evo::attention;

static_assert(kFeatures.has(kWgmma | kTma), "these kernels need Hopper's instructions");

template <Kernel K, bool PackedBias>
using UnitLayout = sm90::Layout<UnitElement, EVO_WIDTH, K, PackedBias>;

// At a width where the bias may be packed, a kernel holds its code twice, once for each form.
#define EVO_HOPPER_KERNEL(NAME, KERNEL, BODY)                                          \
  EVO_KERNEL(NAME, hopper_tiling(EVO_WIDTH, KERNEL),                                   \
             const __grid_constant__ HopperParams params) {                            \
    if constexpr (packs_bias(EVO_WIDTH)) {                                             \
      if (params.attention.bias.packed) return BODY<UnitLayout<KERNEL, true>>(params); \
    }                                                                                  \
    BODY<UnitLayout<KERNEL, false>>(params);                                           \
  }

EVO_HOPPER_KERNEL(forward, Kernel::forward, sm90::forward::run)
EVO_HOPPER_KERNEL(backward_queries, Kernel::dq, sm90::dq::run)
EVO_HOPPER_KERNEL(backward_keys, Kernel::dkv, sm90::dkv::run)
