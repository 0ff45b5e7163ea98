// Hands buffers in shared memory from a producer to its consumers, with mbarriers.
#pragma once

#include "device/ptx/sm90.cuh"

namespace evo {

// An mbarrier. Its phase ends when it has had all its arrivals, and all the bytes that it was told
// to expect from TMA. The next phase then begins.
struct Barrier {
  u32 address;  // in shared memory

  __device__ __forceinline__ void init(int arrivals) const { ptx::barrier_init(address, arrivals); }

  // One arrival for each thread that calls it.
  __device__ __forceinline__ void arrive() const { ptx::barrier_arrive(address); }

  __device__ __forceinline__ void expect(u32 bytes) const { ptx::barrier_expect(address, bytes); }

  __device__ __forceinline__ void arrive_and_expect(u32 bytes) const {
    ptx::barrier_arrive_and_expect(address, bytes);
  }

  // `phase` is a parity, 0 or 1.
  __device__ __forceinline__ void wait(u32 phase) const { ptx::barrier_wait(address, phase); }
  __device__ __forceinline__ bool test(u32 phase) const {
    return ptx::barrier_test(address, phase);
  }
};

// Each stage of a pipeline has two barriers of 8 bytes: full, then empty.
constexpr u32 kStageBarrierBytes = 16;

// One warp's position in a circular queue of Stages buffers. Each warp has its own copy.
//
//   producer:  wait_until_empty(), fill the stage and arrive on full_barrier(), advance()
//   consumer:  wait_until_full(), use the stage, release(), advance()
template <int Stages>
struct Pipeline {
  u32 barriers;  // the address of the first stage's
  u32 stage = 0, phase = 0;

  __device__ __forceinline__ Barrier full_barrier() const {
    return {barriers + kStageBarrierBytes * stage};
  }
  __device__ __forceinline__ Barrier empty_barrier() const { return {full_barrier().address + 8}; }

  // The address after this pipeline's barriers, where the next pipeline's may start.
  __device__ __forceinline__ u32 barriers_end() const {
    return barriers + kStageBarrierBytes * Stages;
  }

  // Even a wait that succeeds at once has a latency. A caller can hide it by asking this early,
  // and waiting only if the answer was no.
  __device__ __forceinline__ bool is_full() const { return full_barrier().test(phase); }

  __device__ __forceinline__ void wait_until_full() const { full_barrier().wait(phase); }

  // A new barrier counts phase 1 as over, so every stage starts out empty.
  __device__ __forceinline__ void wait_until_empty() const { empty_barrier().wait(phase ^ 1); }

  // Called by each consumer warp, for a pipeline whose empty barriers count warps.
  __device__ __forceinline__ void release() const {
    __syncwarp();
    ptx::barrier_arrive_once(empty_barrier().address);
  }

  __device__ __forceinline__ void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }
};

}  // namespace evo
