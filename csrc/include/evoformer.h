// The launcher's C ABI. It is private to this package: evoformer/runtime mirrors it with ctypes.
//
// A step is planned once for each problem, and its kernels are bound. A list of steps then runs any
// number of times, in one call. Each kind of step exports two functions; see launcher/step.h.
//
// A function that can fail returns an evo_status and fills the caller's evo_error. None allocates
// memory, synchronises or exits. All are safe to call from several threads.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define EVO_API __attribute__((visibility("default")))
#define EVO_KERNEL_SLOTS 8

typedef enum {
  EVO_OK = 0,
  EVO_NO_DRIVER = 1,     // libcuda.so.1 is missing, or lacks a function that we call
  EVO_DRIVER_ERROR = 2,  // a driver call failed; see evo_error.driver_code
  EVO_BAD_MODULE = 3,    // the driver refused a unit, or a kernel is missing from it
  EVO_BAD_PROBLEM = 4,   // past a limit, or inconsistent with the plan
  EVO_BLAS_ERROR = 5,    // cuBLAS refused a product
} evo_status;

typedef struct {
  int32_t driver_code;  // a CUresult, or 0
  int32_t step;         // the index of the last one that evo_run began
  char message[504];
} evo_error;

typedef enum { EVO_ABSENT, EVO_F16, EVO_BF16, EVO_F32, EVO_F64, EVO_BOOL, EVO_I32 } evo_type;

// The flags that any problem can have. A step's own start at 16.
typedef enum {
  EVO_BACKWARD = 1,       // the backward pass, not the forward
  EVO_ALIGNED = 2,        // the operands that can move as vectors start at multiples of 16 bytes
  EVO_ALLOW_TF32 = 4,     // float32 may use tensor cores
  EVO_DETERMINISTIC = 8,  // sum gradients in a fixed order
} evo_flag;

// One file of a module, loaded on one device. The caller owns the storage.
typedef struct {
  uint64_t opaque[8];
} evo_unit;

// A kernel that a step launches. An unused slot has an empty name.
typedef struct {
  char unit[48];
  char name[92];
  int32_t shared_bytes;  // dynamic
} evo_kernel;

typedef struct {
  int64_t workspace_bytes;  // need not be initialised; must start at a multiple of 128 bytes
  evo_kernel kernels[EVO_KERNEL_SLOTS];
  uint64_t opaque[256];
} evo_plan;

// Some bytes past one of a call's addresses. An absent operand has a negative index.
typedef struct {
  int64_t index, offset;
} evo_operand;

typedef struct {
  const evo_plan* plan;
  const evo_operand* operands;  // the workspace, and then those that the problem names
} evo_step;

// The functions of the caller's own cuBLAS.
typedef struct {
  void* set_math_mode;  // cublasSetMathMode
  void* gemm;           // cublasGemmEx
  void* batched_gemm;   // cublasGemmStridedBatchedEx
} evo_blas;

// The addresses that the steps' operands index follow. All are pointers, to be packed at once.
typedef struct {
  const evo_step* steps;  // on one device, up to one with no plan
  void* stream;           // or EVO_REHEARSAL, for every check and no launch
  const evo_blas* blas;   // these two may be null if no step is a product
  void* blas_handle;      // already set to the stream, with a workspace for it
} evo_call;

enum { EVO_REHEARSAL = -1 };

typedef struct {
  int32_t major, minor;
  char name[120];
} evo_device;

// A constant's value, a structure's size, or a field's offset or size.
typedef struct {
  const char* name;
  int64_t value;
} evo_fact;

// All of this header that its mirror relies on, up to a fact with no name.
EVO_API const evo_fact* evo_abi_facts(void);

// The hash of the .h files that this launcher was built from.
EVO_API const char* evo_abi_hash(void);

// 1000 * major + 10 * minor of the newest CUDA that the driver supports.
EVO_API int evo_driver_version(int32_t* version, evo_error* error);
EVO_API int evo_device_count(int32_t* count, evo_error* error);
EVO_API int evo_describe_device(int32_t ordinal, evo_device* device, evo_error* error);

// Loads a cubin, or NUL-terminated PTX.
EVO_API int evo_load_unit(int32_t ordinal, const void* image, evo_unit* unit, evo_error* error);

// Finds the kernel that a slot of the plan names. All of a plan's units must be on one device.
EVO_API int evo_bind_kernel(evo_plan* plan, int32_t slot, const evo_unit* unit, evo_error* error);

// Gives a device to a plan that has no kernel.
EVO_API int evo_bind_device(evo_plan* plan, int32_t ordinal, evo_error* error);

// Gives the thread the device's primary context, if it has none.
EVO_API int evo_attach_thread(int32_t ordinal, evo_error* error);

// Queues the steps on the call's stream: in the thread's context if that is on their device, and
// otherwise in that device's primary one.
EVO_API int evo_run(const evo_call* call, evo_error* error);

#ifdef __cplusplus
}
#endif
