// Loads units, and finds a plan's kernels in them.
#include <string.h>

#include "launcher/state.h"

namespace evo {
namespace {

// A first call may come while a stream is being captured, where loading counts as unsafe.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

int open_gpu(int ordinal, Gpu& gpu, evo_error* error) {
  EVO_TRY(find_device(ordinal, &gpu.device, error));
  EVO_TRY(check(driver.cuDeviceGetAttribute(&gpu.multiprocessors, kMultiprocessors, gpu.device),
                "describing the GPU", error));
  EVO_TRY(evo_driver_version(&gpu.driver_version, error));
  const RelaxedCapture relaxed;
  // Never released: the kernels live as long as the process.
  return check(driver.cuDevicePrimaryCtxRetain(&gpu.context, gpu.device), "opening the GPU", error);
}

int load_module(Handle* module, const void* image, evo_error* error) {
  char log[256] = "";
  int options[] = {5, 6};  // CU_JIT_ERROR_LOG_BUFFER and its size
  void* values[] = {log, reinterpret_cast<void*>(sizeof log - 1)};
  const Result result = driver.cuModuleLoadDataEx(module, image, 2, options, values);
  char doing[sizeof log + 32];
  snprintf(doing, sizeof doing, "loading it%s%s", log[0] ? ": " : "", log);
  if (check(result, doing, error) == EVO_OK) return EVO_OK;
  // The codes of the 200s are about the image; others, such as no memory, are not its fault.
  return result / 100 == 2 ? EVO_BAD_MODULE : EVO_DRIVER_ERROR;
}

int find_function(Handle* function, Handle module, const evo_kernel& kernel, evo_error* error) {
  char doing[sizeof kernel.name + 32];
  snprintf(doing, sizeof doing, "looking for the kernel %s", kernel.name);
  if (check(driver.cuModuleGetFunction(function, module, kernel.name), doing, error) != EVO_OK) {
    return EVO_BAD_MODULE;
  }
  if (kernel.shared_bytes == 0) return EVO_OK;
  constexpr int kMaxDynamicShared = 8;
  return check(driver.cuFuncSetAttribute(*function, kMaxDynamicShared, kernel.shared_bytes),
               "reserving shared memory", error);
}

}  // namespace
}  // namespace evo

using namespace evo;

int evo_load_unit(int32_t ordinal, const void* image, evo_unit* storage, evo_error* error) {
  LoadedUnit unit{};
  EVO_TRY(open_gpu(ordinal, unit.gpu, error));
  const RelaxedCapture relaxed;
  ContextScope scope;
  EVO_TRY(scope.enter(unit.gpu.context, error));
  EVO_TRY(load_module(&unit.module, image, error));
  memcpy(storage, &unit, sizeof unit);
  return EVO_OK;
}

int evo_bind_kernel(evo_plan* plan, int32_t slot, const evo_unit* storage, evo_error* error) {
  const LoadedUnit& unit = *reinterpret_cast<const LoadedUnit*>(storage);
  PlanState& state = state_of(*plan);
  if (state.gpu.context != nullptr && state.gpu.context != unit.gpu.context) {
    return fail(error, EVO_BAD_PROBLEM, "the plan's units are not on one GPU");
  }
  // The driver may load a kernel only when it is first looked for.
  const RelaxedCapture relaxed;
  ContextScope scope;
  EVO_TRY(scope.enter(unit.gpu.context, error));
  EVO_TRY(find_function(&state.functions[slot], unit.module, plan->kernels[slot], error));
  state.gpu = unit.gpu;
  state.unbound_slots &= ~(1u << slot);
  return EVO_OK;
}

int evo_bind_device(evo_plan* plan, int32_t ordinal, evo_error* error) {
  return open_gpu(ordinal, state_of(*plan).gpu, error);
}

int evo_attach_thread(int32_t ordinal, evo_error* error) {
  Gpu gpu;
  Handle current;
  EVO_TRY(open_gpu(ordinal, gpu, error));
  EVO_TRY(check(driver.cuCtxGetCurrent(&current), "reading the thread's context", error));
  if (current != nullptr) return EVO_OK;
  return check(driver.cuCtxSetCurrent(gpu.context), "binding the GPU's context", error);
}
