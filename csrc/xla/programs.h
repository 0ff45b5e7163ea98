// The programs that XLA's executables call. An executable holds only a program's key, since it can
// come from the compilation cache of another process. Each process adds its own as it lowers them.
#pragma once

#include "launcher/driver.h"

// The functions of a cuBLAS. XLA lends no handle, so we make one for each GPU.
typedef struct {
  evo_blas products;
  void* create;         // cublasCreate_v2
  void* set_stream;     // cublasSetStream_v2
  void* set_workspace;  // cublasSetWorkspace_v2
} evo_xla_blas;

// Gives a key to steps that are bound to one GPU, and that must then outlive the process's calls.
// Their operands index a call's buffers. If they multiply, `blas` is not null, and its workspace is
// the first `blas_bytes` of the last buffer.
extern "C" EVO_API int evo_xla_add(const char* key, const evo_step* steps, int64_t buffers,
                                   const evo_xla_blas* blas, int64_t blas_bytes, evo_error* error);

namespace evo::xla {

constexpr size_t kKeyLength = 32;
constexpr int kMaxBuffers = 64;

struct Blas;

struct Program {
  char key[kKeyLength];
  int device;
  const evo_step* steps;
  int64_t buffers;
  Blas* blas;
  int64_t blas_bytes;
  const Program* next;
};

// For the GPU whose context XLA has made current.
int find(const char* key, size_t length, const Program** program, evo_error* error);

int run(const Program& program, Handle stream, void* const* buffers, evo_error* error);

}  // namespace evo::xla
