// What the opaque parts of an evo_unit and an evo_plan hold.
#pragma once

#include "common/features.h"
#include "launcher/driver.h"

namespace evo {

struct Gpu {
  int device;
  Handle context;  // the primary one
  int multiprocessors;
  int driver_version;
};

struct __attribute__((may_alias)) LoadedUnit {
  Gpu gpu;
  Handle module;
};
static_assert(sizeof(LoadedUnit) <= sizeof(evo_unit), "the caller's storage is too small");

struct __attribute__((may_alias)) PlanState {
  int (*run)(const evo_step& step, const evo_call& call, evo_error* error);
  Features features;
  u32 unbound_slots;  // a bit for each
  Gpu gpu;            // known once a kernel is bound
  Handle functions[EVO_KERNEL_SLOTS];
  u64 own_plan[240];
};
static_assert(sizeof(PlanState) <= sizeof evo_plan::opaque, "the caller's storage is too small");

inline PlanState& state_of(evo_plan& plan) { return *reinterpret_cast<PlanState*>(plan.opaque); }

inline const PlanState& state_of(const evo_plan& plan) {
  return *reinterpret_cast<const PlanState*>(plan.opaque);
}

}  // namespace evo
