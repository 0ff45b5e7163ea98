// What the steps' host code shares.
#pragma once

#include "launcher/step.h"
#include "ops/diffusion_transformer/host/problem.h"
#include "ops/diffusion_transformer/params.h"

namespace evo::diffusion {

inline float* floats(void* address) { return static_cast<float*>(address); }

// As the step's only one.
inline void use_kernel(Planner& planner, int type, const char* stem, int shared_bytes = 0) {
  char unit[32], name[80];
  snprintf(unit, sizeof unit, "diffusion_transformer_%s", type == EVO_F16 ? "f16" : "f32");
  snprintf(name, sizeof name, "evoformer_%s_%s", stem, unit);
  planner.use_kernel(0, unit, name, shared_bytes);
}

inline int check_lines(const Planner& planner, int lines, int channels, int longest) {
  if (lines > 0 && channels > 0 && channels % kWidth == 0 && channels <= longest) return EVO_OK;
  return fail(planner.error, EVO_BAD_PROBLEM, "a diffusion transformer has no kernel for %d x %d",
              lines, channels);
}

}  // namespace evo::diffusion
