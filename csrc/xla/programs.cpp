#include "xla/programs.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "launcher/state.h"

namespace evo::xla {

struct Blas {
  evo_xla_blas functions;
  void* handle;
  pthread_mutex_t in_use;  // a handle has one stream and one workspace
  int device;
  Blas* next;
};

namespace {

class Lock {
 public:
  explicit Lock(pthread_mutex_t& mutex) : mutex_(mutex) { pthread_mutex_lock(&mutex_); }
  Lock(const Lock&) = delete;
  ~Lock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t& mutex_;
};

// Nothing is ever removed, so readers need no lock.
constexpr int kBuckets = 4096;
const Program* buckets[kBuckets];
Blas* handles;
pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;

const Program** bucket_of(const char* key) {
  size_t hash = 0;
  for (size_t i = 0; i < kKeyLength; ++i) hash = hash * 31 + key[i];
  return &buckets[hash % kBuckets];
}

template <class... Arguments>
int call_blas(void* function, const char* doing, evo_error* error, Arguments... arguments) {
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (status == 0) return EVO_OK;
  return fail(error, EVO_BLAS_ERROR, "cuBLAS gave status %d while %s", status, doing);
}

template <class T>
int keep(const T& value, T** kept, evo_error* error) {
  *kept = static_cast<T*>(malloc(sizeof value));
  if (*kept == nullptr) return fail(error, EVO_BAD_PROBLEM, "the host is out of memory");
  **kept = value;
  return EVO_OK;
}

int open_blas(const Gpu& gpu, const evo_xla_blas& functions, Blas** blas, evo_error* error) {
  for (*blas = handles; *blas; *blas = (*blas)->next) {
    if ((*blas)->device == gpu.device) return EVO_OK;
  }
  ContextScope scope;
  EVO_TRY(scope.enter(gpu.context, error));
  void* handle;
  EVO_TRY(call_blas(functions.create, "making a handle", error, &handle));
  EVO_TRY(
      keep(Blas{functions, handle, PTHREAD_MUTEX_INITIALIZER, gpu.device, handles}, blas, error));
  handles = *blas;
  return EVO_OK;
}

}  // namespace

int find(const char* key, size_t length, const Program** program, evo_error* error) {
  int device;
  EVO_TRY(open_driver(error));
  EVO_TRY(check(driver.cuCtxGetDevice(&device), "reading the thread's context", error));
  *program = length == kKeyLength ? __atomic_load_n(bucket_of(key), __ATOMIC_ACQUIRE) : nullptr;
  for (; *program; *program = (*program)->next) {
    if ((*program)->device == device && memcmp((*program)->key, key, length) == 0) return EVO_OK;
  }
  return fail(error, EVO_BAD_PROBLEM,
              "this process has no such program for GPU %d. If the function was exported or "
              "serialised, jit it here instead. Otherwise no module covers that GPU: run "
              "`evoformer doctor` on this node",
              device);
}

int run(const Program& program, Handle stream, void* const* buffers, evo_error* error) {
  struct {
    evo_call call;
    void* addresses[kMaxBuffers];
  } packed;
  packed.call = {program.steps, stream, nullptr, nullptr};
  for (int i = 0; i < program.buffers; ++i) {
    if (reinterpret_cast<uintptr_t>(buffers[i]) % 16 != 0) {
      return fail(error, EVO_BAD_PROBLEM,
                  "an array does not start at a multiple of 16 bytes. Pass a copy of it");
    }
    packed.addresses[i] = buffers[i];
  }
  Blas* const blas = program.blas;
  if (blas == nullptr) return evo_run(&packed.call, error);

  // The workspace is the call's own, so calls on several streams and in graphs never share one.
  // Setting the stream forgets it, so that comes first.
  const Lock lock(blas->in_use);
  EVO_TRY(call_blas(blas->functions.set_stream, "taking a stream", error, blas->handle, stream));
  EVO_TRY(call_blas(blas->functions.set_workspace, "taking a workspace", error, blas->handle,
                    buffers[program.buffers - 1], size_t(program.blas_bytes)));
  packed.call.blas = &blas->functions.products;
  packed.call.blas_handle = blas->handle;
  return evo_run(&packed.call, error);
}

}  // namespace evo::xla

int evo_xla_add(const char* key, const evo_step* steps, int64_t buffers, const evo_xla_blas* blas,
                int64_t blas_bytes, evo_error* error) {
  using namespace evo;
  using namespace evo::xla;
  if (strlen(key) != kKeyLength || buffers > kMaxBuffers || steps->plan == nullptr) {
    return fail(error, EVO_BAD_PROBLEM, "a program needs a whole key, a step, and few buffers");
  }
  const Lock lock(adding);
  const Gpu& gpu = state_of(*steps->plan).gpu;
  Program program{{}, gpu.device, steps, buffers, nullptr, blas_bytes, *bucket_of(key)};
  memcpy(program.key, key, kKeyLength);
  if (blas) EVO_TRY(open_blas(gpu, *blas, &program.blas, error));
  Program* kept;
  EVO_TRY(keep(program, &kept, error));
  __atomic_store_n(bucket_of(key), kept, __ATOMIC_RELEASE);
  return EVO_OK;
}
