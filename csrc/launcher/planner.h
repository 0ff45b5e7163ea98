// What a step is planned with. Planning needs no driver.
#pragma once

#include "launcher/state.h"

namespace evo {

constexpr i64 kWorkspaceAlignment = 128;

class Planner {
 public:
  Planner(Features features, evo_plan& plan, evo_error* error)
      : features(features), error(error), plan_(plan) {}

  // The offset of a new part of the workspace.
  i64 reserve(i64 bytes) {
    const i64 offset = plan_.workspace_bytes;
    plan_.workspace_bytes += round_up(bytes, kWorkspaceAlignment);
    return offset;
  }

  // Has the caller load `unit` and bind the kernel `name`, which the step then launches by its
  // slot. `shared_bytes` is set on the kernel itself, so it must be the same in every plan.
  void use_kernel(int slot, const char* unit, const char* name, int shared_bytes = 0) {
    evo_kernel& kernel = plan_.kernels[slot];
    snprintf(kernel.unit, sizeof kernel.unit, "%s", unit);
    snprintf(kernel.name, sizeof kernel.name, "%s", name);
    kernel.shared_bytes = shared_bytes;
    state_of(plan_).unbound_slots |= 1u << slot;
  }

  const Features features;  // of the module that will run the step
  evo_error* const error;

 private:
  evo_plan& plan_;
};

}  // namespace evo
