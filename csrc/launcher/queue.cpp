#include "launcher/queue.h"

namespace evo {
namespace {

bool can_start_early(const PlanState& state) {
  // Drivers before CUDA 12.3 cannot capture such a launch in a graph.
  return state.features.has(kDependentLaunch) && state.gpu.driver_version >= 12030;
}

}  // namespace

int Queue::launch(int slot, i64 blocks, int threads, const void* params, Start start) const {
  if (reinterpret_cast<intptr_t>(call_.stream) == EVO_REHEARSAL) return EVO_OK;
  const PlanState& state = state_of(*call_.plan);
  constexpr int kProgrammaticSerialization = 6;
  LaunchAttribute attribute{kProgrammaticSerialization, {1}};
  const u32 shared_bytes = call_.plan->kernels[slot].shared_bytes;
  const LaunchConfig config{{u32(blocks), 1, 1}, {u32(threads), 1, 1},
                            shared_bytes,        call_.stream,
                            &attribute,          start == Start::early && can_start_early(state)};
  void* arguments[] = {const_cast<void*>(params)};
  return check(driver.cuLaunchKernelEx(&config, state.functions[slot], arguments, nullptr),
               "launching a kernel", error);
}

}  // namespace evo

int evo_run(const evo_call* call, evo_error* error) {
  using namespace evo;
  const PlanState& state = state_of(*call->plan);
  if (state.run == nullptr || state.unbound_slots != 0) {
    return fail(error, EVO_BAD_PROBLEM, "the plan is not made, or its kernels are not all bound");
  }
  if (call->plan->workspace_bytes > 0 && call->workspace == nullptr) {
    return fail(error, EVO_BAD_PROBLEM, "the workspace is null");
  }
  if (reinterpret_cast<uintptr_t>(call->workspace) % 16 != 0) {
    return fail(error, EVO_BAD_PROBLEM, "the workspace is not aligned");
  }
  ContextScope scope;
  EVO_TRY(scope.enter_device(state.gpu.device, state.gpu.context, error));
  return state.run(*call, error);
}
