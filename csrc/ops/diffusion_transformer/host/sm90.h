// How the steps choose among Hopper's tilings. A plan binds them all, since only a launch knows how
// many SMs there are.
#pragma once

#include <math.h>

#include "launcher/tensor_map.h"
#include "ops/diffusion_transformer/host/units.h"
#include "ops/diffusion_transformer/sm90/params.h"

namespace evo::diffusion::sm90 {

template <class Tiling, int Count>
int use_kernels(Planner& planner, const char* stem, const Tiling (&tilings)[Count], int named) {
  static_assert(Count <= EVO_KERNEL_SLOTS);
  if (!planner.features.has(kWgmma | kTma) || named < 0 || named > Count) {
    return fail(planner.error, EVO_BAD_PROBLEM, "there is no kernel %s_%d", stem, named - 1);
  }
  for (int slot = 0; slot < Count; ++slot) {
    char name[80];
    snprintf(name, sizeof name, "evoformer_%s_%d_diffusion_transformer_sm90", stem, slot);
    planner.use_kernel(slot, "diffusion_transformer_sm90", name, tilings[slot].shared_bytes);
  }
  return EVO_OK;
}

// The one that the problem names, if it can run, or else the fastest. A time is infinite where a
// tiling does not suit.
template <class Tiling, int Count, class Time>
int choose(const Tiling (&tilings)[Count], int named, Time time) {
  if (named > 0 && time(tilings[named - 1]) < INFINITY) return named - 1;
  int best = 0;
  for (int slot = 1; slot < Count; ++slot) {
    if (time(tilings[slot]) < time(tilings[best])) best = slot;
  }
  return best;
}

// In cycles, for one step of a tile. The tensor cores bound it, or else the bytes from L2.
inline double step_time(const ProductTiling& tiling) {
  const double bytes = tiling.stage_bytes();
  const double tensor = tiling.lines() * tiling.columns / 32.0;
  return tensor > bytes / 40 ? tensor : bytes / 40;
}

// [planes, lines, terms]
inline int describe_operand(TensorMap* map, void* data, int planes, int lines, int terms,
                            const ProductTiling& tiling, evo_error* error) {
  return encode_tensor_map(map, data, 2, Swizzle::by_row,
                           {{terms, 1, kStepChannels},
                            {lines, terms, tiling.lines()},
                            {planes, i64{lines} * terms, 1},
                            {1, 0, 1},
                            {1, 0, 1}},
                           error);
}

}  // namespace evo::diffusion::sm90
