// Describes a tensor to TMA.
#pragma once

#include "common/types.h"
#include "launcher/driver.h"

namespace evo {

// In elements. `box` is how many of them one copy moves along this axis.
struct MapAxis {
  i64 size, stride;
  int box;
};

// A swizzle spans one row of a box, which must then be 32, 64 or 128 bytes long.
enum class Swizzle { none, by_row };

// The axes come innermost first, and the innermost stride is 1. Elements have 2 or 4 bytes. What a
// box holds beyond the tensor is read as zeros. The GPU's context must be current.
int encode_tensor_map(TensorMap* map, void* data, int element_bytes, Swizzle swizzle,
                      const MapAxis (&axes)[5], evo_error* error);

}  // namespace evo
