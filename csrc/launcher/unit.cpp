#include "launcher/unit.h"

#include <string.h>

namespace evo {

void Variant::write_name(char (&name)[sizeof evo_plan::unit]) const {
  const char* const precisions[] = {"f16", "bf16", "f32", "tf32"};
  snprintf(name, sizeof name, "%s_d%d%s", precisions[static_cast<int>(precision)], width,
           tma()      ? "_tma"
           : single() ? "_single"
                      : "");
}

namespace {

bool find_variant(Family family, const char* wanted, Variant* variant) {
  const Kind kind = strstr(wanted, "_tma")      ? Kind::tma
                    : strstr(wanted, "_single") ? Kind::single
                                                : Kind::portable;
  for (int precision = 0; precision <= static_cast<int>(Precision::tf32); ++precision) {
    for (const int width : kWidths) {
      char name[sizeof evo_plan::unit];
      *variant = {family, static_cast<Precision>(precision), width, kind};
      variant->write_name(name);
      if (strcmp(name, wanted) == 0) return true;
    }
  }
  return false;
}

// A first call may come while a stream is being captured, where loading counts as unsafe.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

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

int resolve(Handle* kernel, Handle module, const char* name, evo_error* error) {
  char doing[128];
  snprintf(doing, sizeof doing, "looking for the kernel %s", name);
  const bool found =
      check(driver.cuModuleGetFunction(kernel, module, name), doing, error) == EVO_OK;
  return found ? EVO_OK : EVO_BAD_MODULE;
}

int resolve_kernels(Unit& unit, Handle module, const char* unit_name, evo_error* error) {
  if (unit.staging) {
    EVO_TRY(resolve(&unit.kernels[kStage], module, "evoformer_stage", error));
    return resolve(&unit.kernels[kGatherDbias], module, "evoformer_gather_dbias", error);
  }
  const char* const passes[] = {"forward", "backward_queries", "backward_keys"};
  for (int pass = 0; pass < 3; ++pass) {
    char name[96];
    snprintf(name, sizeof name, "evoformer_%s_%s", passes[pass], unit_name);
    EVO_TRY(resolve(&unit.kernels[pass], module, name, error));
    constexpr int kMaxDynamicShared = 8;
    const int bytes = unit.variant.tiling(static_cast<Pass>(pass)).shared_bytes;
    EVO_TRY(check(driver.cuFuncSetAttribute(unit.kernels[pass], kMaxDynamicShared, bytes),
                  "reserving shared memory", error));
  }
  return EVO_OK;
}

}  // namespace
}  // namespace evo

int evo_load_unit(int32_t ordinal, int32_t family, const char* name, const void* image,
                  evo_unit* storage, evo_error* error) {
  using namespace evo;
  Unit unit{};
  unit.staging = strcmp(name, "staging") == 0;
  if (!unit.staging && !find_variant(static_cast<Family>(family), name, &unit.variant)) {
    return fail(error, EVO_BAD_MODULE, "this launcher knows no unit named '%s'", name);
  }

  EVO_TRY(find_device(ordinal, &unit.device, error));
  EVO_TRY(check(driver.cuDeviceGetAttribute(&unit.multiprocessors, kMultiprocessors, unit.device),
                "describing the GPU", error));
  int version;
  EVO_TRY(evo_driver_version(&version, error));
  // Older drivers cannot capture such a launch in a graph.
  unit.starts_early = unit.variant.tma() && version >= 12030;
  const RelaxedCapture relaxed;
  // Never released: the kernels live as long as the process.
  EVO_TRY(
      check(driver.cuDevicePrimaryCtxRetain(&unit.context, unit.device), "opening the GPU", error));
  ContextScope scope;
  EVO_TRY(scope.enter(unit.context, error));

  Handle module;
  EVO_TRY(load_module(&module, image, error));
  const int status = resolve_kernels(unit, module, name, error);
  if (status == EVO_OK) {
    memcpy(storage, &unit, sizeof unit);
  } else {
    driver.cuModuleUnload(module);
  }
  return status;
}
