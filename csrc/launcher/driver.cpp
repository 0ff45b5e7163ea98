#include "launcher/driver.h"

#include <dlfcn.h>
#include <pthread.h>

namespace evo {

Driver driver;

namespace {

pthread_once_t opened = PTHREAD_ONCE_INIT;
evo_error open_error;
int open_status = EVO_OK;

template <class Function>
void resolve(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr && open_status == EVO_OK) {
    open_status = fail(&open_error, EVO_NO_DRIVER, "libcuda.so.1 has no %s", name);
  }
}

void open_once() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    open_status = fail(&open_error, EVO_NO_DRIVER, "%s", dlerror());
    return;
  }
#define EVO_RESOLVE(name) resolve(library, #name, driver.name)
  EVO_RESOLVE(cuInit);
  EVO_RESOLVE(cuDriverGetVersion);
  EVO_RESOLVE(cuGetErrorName);
  EVO_RESOLVE(cuDeviceGetCount);
  EVO_RESOLVE(cuDeviceGet);
  EVO_RESOLVE(cuDeviceGetName);
  EVO_RESOLVE(cuDeviceGetAttribute);
  EVO_RESOLVE(cuDevicePrimaryCtxRetain);
  EVO_RESOLVE(cuCtxGetCurrent);
  EVO_RESOLVE(cuCtxSetCurrent);
  EVO_RESOLVE(cuCtxGetDevice);
  EVO_RESOLVE(cuThreadExchangeStreamCaptureMode);
  EVO_RESOLVE(cuModuleLoadDataEx);
  EVO_RESOLVE(cuModuleGetFunction);
  EVO_RESOLVE(cuFuncSetAttribute);
  EVO_RESOLVE(cuLaunchKernelEx);
  EVO_RESOLVE(cuTensorMapEncodeTiled);
#undef EVO_RESOLVE
}

int start_driver(evo_error* error) {
  EVO_TRY(open_driver(error));
  return check(driver.cuInit(0), "starting the driver", error);
}

}  // namespace

int open_driver(evo_error* error) {
  pthread_once(&opened, open_once);
  if (open_status != EVO_OK) *error = open_error;
  return open_status;
}

int find_device(int ordinal, int* device, evo_error* error) {
  EVO_TRY(start_driver(error));
  return check(driver.cuDeviceGet(device, ordinal), "finding the GPU", error);
}

int check(Result result, const char* doing, evo_error* error) {
  if (result == 0) return EVO_OK;
  const char* name = nullptr;
  driver.cuGetErrorName(result, &name);
  fail(error, EVO_DRIVER_ERROR, "%s (%d) while %s", name ? name : "an unknown error", result,
       doing);
  error->driver_code = result;
  return EVO_DRIVER_ERROR;
}

}  // namespace evo

using namespace evo;

int evo_driver_version(int32_t* version, evo_error* error) {
  EVO_TRY(open_driver(error));
  return check(driver.cuDriverGetVersion(version), "reading the driver's version", error);
}

int evo_device_count(int32_t* count, evo_error* error) {
  EVO_TRY(start_driver(error));
  return check(driver.cuDeviceGetCount(count), "counting GPUs", error);
}

int evo_describe_device(int32_t ordinal, evo_device* out, evo_error* error) {
  const char* doing = "describing the GPU";
  int device;
  EVO_TRY(find_device(ordinal, &device, error));
  EVO_TRY(check(driver.cuDeviceGetAttribute(&out->major, kCapabilityMajor, device), doing, error));
  EVO_TRY(check(driver.cuDeviceGetAttribute(&out->minor, kCapabilityMinor, device), doing, error));
  return check(driver.cuDeviceGetName(out->name, sizeof out->name, device), doing, error);
}
