// Describes the Hopper kernels' tensors to TMA.
#pragma once

#include "launcher/tensor_map.h"
#include "ops/attention/host/variant.h"

namespace evo::attention {

// Fills the maps from `params->attention`. The GPU's context must be current.
int encode_tensor_maps(const Variant& variant, Kernel kernel, HopperParams* params,
                       evo_error* error);

}  // namespace evo::attention
