// The fused kernels, for families with Ampere's tensor cores or Hopper's. The builder compiles this
// once for each precision (EVO_TYPE) and number of channels (EVO_CHANNELS). TF32 has no backward
// kernels.
#include "device/kernel.cuh"
#include "ops/pair_layers/fused/multiplication.cuh"
#include "ops/pair_layers/fused/self_attention.cuh"
#include "ops/pair_layers/fused/transition.cuh"

using namespace evo;
using namespace evo::fused_layers;

#define EVO_FUSED_KERNEL(NAME)                                                                    \
  EVO_KERNEL(NAME, shape_of(kFeatures, Kernel::NAME, EVO_CHANNELS, sizeof(UnitElement)),          \
             const __grid_constant__ Params p) {                                                  \
    Tile<UnitElement, EVO_CHANNELS, Kernel::NAME>::for_each(p,                                    \
                                                            [](const auto& tile) { run(tile); }); \
  }

EVO_FUSED_KERNEL(edges)
EVO_FUSED_KERNEL(product)
EVO_FUSED_KERNEL(qkv)
EVO_FUSED_KERNEL(attended)
EVO_FUSED_KERNEL(transition)
#ifdef EVO_WITH_BACKWARD
EVO_FUSED_KERNEL(edges_backward)
EVO_FUSED_KERNEL(product_backward)
EVO_FUSED_KERNEL(attended_backward)
EVO_FUSED_KERNEL(transition_backward)
EVO_FUSED_KERNEL(gradient_of_x)
#endif
