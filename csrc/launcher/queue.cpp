#include "launcher/queue.h"

namespace evo {
namespace {

bool can_start_early(const PlanState& state) {
  // Drivers before CUDA 12.3 cannot capture such a launch in a graph.
  return state.features.has(kDependentLaunch) && state.gpu.driver_version >= 12030;
}

int check_ready(const evo_step& step, const evo_call& call, evo_error* error) {
  const PlanState& state = state_of(*step.plan);
  if (state.run == nullptr || state.unbound_slots != 0 || state.gpu.context == nullptr) {
    return fail(error, EVO_BAD_PROBLEM, "the plan is not made, or its kernels are not all bound");
  }
  const char* const workspace = address(call, step.operands[0]);
  if (step.plan->workspace_bytes > 0 && workspace == nullptr) {
    return fail(error, EVO_BAD_PROBLEM, "the workspace is null");
  }
  if (reinterpret_cast<uintptr_t>(workspace) % 16 != 0) {
    return fail(error, EVO_BAD_PROBLEM, "the workspace is not aligned");
  }
  return EVO_OK;
}

}  // namespace

int Queue::launch(int slot, i64 blocks, int threads, const void* params, Start start) const {
  if (is_rehearsal()) return EVO_OK;
  const PlanState& state = state_of(plan_);
  constexpr int kProgrammaticSerialization = 6;
  LaunchAttribute attribute{kProgrammaticSerialization, {1}};
  const u32 shared_bytes = plan_.kernels[slot].shared_bytes;
  const LaunchConfig config{{u32(blocks), 1, 1}, {u32(threads), 1, 1},
                            shared_bytes,        call.stream,
                            &attribute,          start == Start::early && can_start_early(state)};
  void* arguments[] = {const_cast<void*>(params)};
  return check(driver.cuLaunchKernelEx(&config, state.functions[slot], arguments, nullptr),
               "launching a kernel", error);
}

}  // namespace evo

int evo_run(const evo_call* call, evo_error* error) {
  using namespace evo;
  ContextScope scope;
  for (const evo_step* step = call->steps; step->plan; ++step) {
    const PlanState& state = state_of(*step->plan);
    error->step = step - call->steps;
    EVO_TRY(check_ready(*step, *call, error));
    if (error->step == 0) EVO_TRY(scope.enter_device(state.gpu.device, state.gpu.context, error));
    EVO_TRY(state.run(*step, *call, error));
  }
  return EVO_OK;
}
