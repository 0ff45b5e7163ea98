// How the steps name Hopper's kernels, and choose among their tilings.
#pragma once

#include "launcher/tensor_map.h"
#include "ops/diffusion_transformer/host/units.h"
#include "ops/diffusion_transformer/sm90/params.h"

namespace evo::diffusion::sm90 {

inline void use_hopper_kernel(Planner& planner, int slot, const char* stem, int shared_bytes = 0) {
  char name[80];
  snprintf(name, sizeof name, "evoformer_%s_diffusion_transformer_sm90", stem);
  planner.use_kernel(slot, "diffusion_transformer_sm90", name, shared_bytes);
}

// A plan binds them all, since only a launch knows how many SMs there are.
template <class Tiling, int Count>
int use_tilings(Planner& planner, const char* stem, const Tiling (&tilings)[Count], int named) {
  if (named < 0 || named > Count) {
    return fail(planner.error, EVO_BAD_PROBLEM, "%s has no tiling %d", stem, named);
  }
  for (int slot = 0; slot < Count; ++slot) {
    char numbered[24];
    snprintf(numbered, sizeof numbered, "%s_%d", stem, slot);
    use_hopper_kernel(planner, slot, numbered, tilings[slot].shared_bytes);
  }
  return EVO_OK;
}

// The slot of the one that the problem names, or else of the fastest.
template <class Tiling, int Count, class Time>
int choose(const Tiling (&tilings)[Count], int named, Time time) {
  if (named > 0) return named - 1;
  int best = 0;
  for (int slot = 1; slot < Count; ++slot) {
    if (time(tilings[slot]) < time(tilings[best])) best = slot;
  }
  return best;
}

// Persistent blocks, each of which takes tasks until there are none.
template <class Tiling>
i64 blocks_for(i64 tasks, const Tiling& tiling, const Queue& queue) {
  const i64 room = queue.multiprocessors() * tiling.resident;
  return tasks < room ? tasks : room;
}

}  // namespace evo::diffusion::sm90
