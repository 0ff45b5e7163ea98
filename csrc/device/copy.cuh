// Copies from global to shared memory, 16 bytes for each thread.
//
// copy() starts one. If `present` is false, it writes zeros and reads nothing. wait() waits for the
// calling thread's copies; other threads can read them after a further __syncthreads().
#pragma once

#include "common/features.h"
#include "device/ptx/sm80.cuh"

namespace evo {

// Through registers, so the thread stalls until the data arrives.
struct BlockingCopy {
  static __device__ __forceinline__ void copy(void* shared, const void* global, bool present) {
    *static_cast<uint4*>(shared) =
        present ? __ldg(static_cast<const uint4*>(global)) : make_uint4(0, 0, 0, 0);
  }
  static __device__ __forceinline__ void wait() {}
};

// With cp.async, so the next tile can arrive while this one is in use.
struct AsyncCopy {
  static __device__ __forceinline__ void copy(void* shared, const void* global, bool present) {
    ptx::copy_async(shared, global, present);
  }
  static __device__ __forceinline__ void wait() { ptx::wait_for_copies(); }
};

// The best that this unit's family has.
using SharedCopy = Either<kFeatures.has(kCpAsync), AsyncCopy, BlockingCopy>;

}  // namespace evo
