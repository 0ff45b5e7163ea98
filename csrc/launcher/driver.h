// The part of the CUDA driver API that we use, found at run time. No CUDA header is needed.
#pragma once

#include "common/scalars.h"
#include "launcher/error.h"

namespace evo {

using Result = int;    // CUresult
using Handle = void*;  // CUcontext, CUmodule, CUfunction or CUstream

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  Result (*cuInit)(unsigned flags);
  Result (*cuDriverGetVersion)(int* version);
  Result (*cuGetErrorName)(Result result, const char** name);
  Result (*cuDeviceGetCount)(int* count);
  Result (*cuDeviceGet)(int* device, int ordinal);
  Result (*cuDeviceGetName)(char* name, int size, int device);
  Result (*cuDeviceGetAttribute)(int* value, int attribute, int device);
  Result (*cuDevicePrimaryCtxRetain)(Handle* context, int device);
  Result (*cuCtxGetCurrent)(Handle* context);
  Result (*cuCtxSetCurrent)(Handle context);
  Result (*cuCtxGetDevice)(int* device);
  Result (*cuThreadExchangeStreamCaptureMode)(int* mode);
  Result (*cuModuleLoadDataEx)(Handle* module, const void* image, unsigned count, int* options,
                               void** values);
  Result (*cuModuleGetFunction)(Handle* function, Handle module, const char* name);
  Result (*cuFuncSetAttribute)(Handle function, int attribute, int value);
  Result (*cuLaunchKernelEx)(const LaunchConfig* config, Handle function, void** arguments,
                             void** extra);
  Result (*cuTensorMapEncodeTiled)(void* map, int type, u32 rank, void* data, const u64* sizes,
                                   const u64* strides, const u32* box, const u32* steps,
                                   int interleave, int swizzle, int promotion, int fill);
};

// Valid once open_driver has succeeded.
extern Driver driver;

// Opens libcuda.so.1 on first use.
int open_driver(evo_error* error);

// The driver's handle of a GPU, starting the driver if need be.
int find_device(int ordinal, int* device, evo_error* error);

// EVO_OK, or a description of what failed while `doing`.
int check(Result result, const char* doing, evo_error* error);

enum DeviceAttribute { kMultiprocessors = 16, kCapabilityMajor = 75, kCapabilityMinor = 76 };

// Binds a context and then restores the thread's own: autograd's threads can have none, or
// another GPU's.
class ContextScope {
 public:
  ContextScope() = default;
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    if (switched_) driver.cuCtxSetCurrent(previous_);
  }

  int enter(Handle context, evo_error* error) {
    EVO_TRY(check(driver.cuCtxGetCurrent(&previous_), kReading, error));
    return bind(context, error);
  }

  // Keeps a context that is on this GPU already. A green one confines the caller's work to some
  // SMs and has its own default stream, and it runs the kernels that the primary one loaded.
  int enter_device(int device, Handle primary, evo_error* error) {
    EVO_TRY(check(driver.cuCtxGetCurrent(&previous_), kReading, error));
    if (previous_ != primary && previous_ != nullptr) {
      int current;
      EVO_TRY(check(driver.cuCtxGetDevice(&current), kReading, error));
      if (current == device) return EVO_OK;
    }
    return bind(primary, error);
  }

 private:
  static constexpr const char* kReading = "reading the thread's context";

  int bind(Handle context, evo_error* error) {
    if (previous_ == context) return EVO_OK;
    EVO_TRY(check(driver.cuCtxSetCurrent(context), "binding the GPU's context", error));
    switched_ = true;
    return EVO_OK;
  }

  Handle previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace evo
