// The launcher's C ABI. It is private to this package: evoformer/runtime mirrors it with ctypes.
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

typedef enum {
  EVO_OK = 0,
  EVO_NO_DRIVER = 1,     // libcuda.so.1 is missing, or lacks a function that we call
  EVO_DRIVER_ERROR = 2,  // a driver call failed; see evo_error.driver_code
  EVO_BAD_MODULE = 3,    // the driver refused a unit, or a kernel is missing from it
  EVO_BAD_PROBLEM = 4,   // past a limit, or inconsistent with the plan
} evo_status;

typedef struct {
  int32_t driver_code;  // a CUresult, or 0
  char message[508];
} evo_error;

typedef enum { EVO_GENERIC, EVO_SM70, EVO_SM75, EVO_SM80, EVO_SM90 } evo_family;

typedef enum {
  EVO_ABSENT,
  EVO_F16,
  EVO_BF16,
  EVO_F32,
  EVO_F64,      // biases only
  EVO_BOOL,     // mask only: true keeps a key
  EVO_LENGTHS,  // mask only: one int32 a row, how many leading keys to keep; 0 gives zeros
} evo_type;

typedef enum {
  EVO_BACKWARD = 1,        // the backward pass, not the forward
  EVO_ALIGNED = 2,         // q, k, v, out and their gradients all start at multiples of 16 bytes
  EVO_BIAS_PER_ROW = 4,    // each row has a pair bias, and a bias gradient, of its own
  EVO_ALLOW_TF32 = 8,      // float32 may use tensor cores
  EVO_DETERMINISTIC = 16,  // sum the bias gradient in a fixed order
  EVO_EXACT_MAXIMUM = 32,  // the first statistic is the true maximum logit
} evo_flag;

// In elements; 0 broadcasts. `last` is the channel of q, k and v, and the key of a mask or bias.
// A mask has no head or token stride.
typedef struct {
  int64_t batch, row, head, token, last;
} evo_strides;

// Everything about a call but its addresses, so that callers can cache it with its plan.
typedef struct {
  int64_t batch, rows, heads, queries, keys, width;  // each at least 1
  int32_t type;                                      // of q, k, v, out and their gradients
  int32_t mask_type, bias_type;
  int32_t dbias_type;  // EVO_ABSENT when the bias gradient is not wanted
  int32_t flags;
  float scale;
  evo_strides q, k, v, out, mask, bias;
  evo_strides dout, dq, dk, dv;
  evo_strides dbias;  // [batch, rows if EVO_BIAS_PER_ROW else 1, heads, queries, keys]
} evo_problem;

typedef struct {
  char unit[32];            // the file of the module that serves the problem, such as "bf16_d32"
  int64_t workspace_bytes;  // need not be initialised; must start at a multiple of 128 bytes
} evo_plan;

// One file of a module, loaded on one device. The caller owns the storage.
typedef struct {
  uint64_t opaque[16];
} evo_unit;

// All fields are pointers, so that a caller can pack them in one step.
typedef struct {
  const evo_problem* problem;
  const evo_unit* staging;  // the unit named "staging"
  const evo_unit* unit;     // the unit that the plan names
  void* stream;
  void* workspace;
  void *q, *k, *v, *mask, *bias;
  void* out;
  // float32 [batch, rows, heads, queries, 2], contiguous; the forward pass accepts null. In units
  // of log2, a weight is 2^((logit - statistics[0]) - statistics[1]). A query whose logits are all
  // -inf has (0, +inf).
  void* statistics;
  void *dout, *dq, *dk, *dv, *dbias;
  void* dmask;  // float32 [batch, rows, heads, keys], contiguous, for the caller to sum; or null
} evo_call;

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

// The hash of csrc/include and csrc/common that this launcher was built from.
EVO_API const char* evo_abi_hash(void);

// 1000 * major + 10 * minor of the newest CUDA that the driver supports.
EVO_API int evo_driver_version(int32_t* version, evo_error* error);
EVO_API int evo_device_count(int32_t* count, evo_error* error);
EVO_API int evo_describe_device(int32_t ordinal, evo_device* device, evo_error* error);

// Needs no driver.
EVO_API int evo_make_plan(int32_t family, const evo_problem* problem, evo_plan* plan,
                          evo_error* error);

// Loads a cubin, or NUL-terminated PTX, and resolves all of the unit's kernels.
EVO_API int evo_load_unit(int32_t ordinal, int32_t family, const char* name, const void* image,
                          evo_unit* unit, evo_error* error);

// Queues one pass on the call's stream: in the thread's context if that is on the units' device,
// and otherwise in that device's primary one.
EVO_API int evo_run(const evo_call* call, evo_error* error);

#ifdef __cplusplus
}
#endif
