// Describes the Hopper kernels' tensors to the copy engine.
#pragma once

#include "ops/attention/sm90/tiling.h"
#include "launcher/unit.h"

namespace evo {

// Fills the maps from `params->attention`. The GPU's context must be current.
int encode_tensor_maps(const Variant& variant, Pass pass, HopperParams* params, evo_error* error);

}  // namespace evo
