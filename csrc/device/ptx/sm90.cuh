// Hopper's mbarriers, TMA copies and register reallocation.
#pragma once

#include "device/ptx/memory.cuh"

namespace evo::ptx {

// The maximum of each 16-bit half, as an unsigned integer.
__device__ __forceinline__ u32 larger_halves(u32 a, u32 b) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Barriers and TMA name shared memory by its 32-bit address.

__device__ __forceinline__ void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// One arrival for a converged warp, with no branch.
__device__ __forceinline__ void barrier_arrive_once(u32 barrier) {
  asm volatile(
      "{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\n"
      "@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(barrier)
      : "memory");
}

__device__ __forceinline__ void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void barrier_arrive_and_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity.
__device__ __forceinline__ void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{\n.reg .pred done;\nAGAIN:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ bool barrier_test(u32 barrier, u32 parity) {
  u32 done;
  asm volatile(
      "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
      "selp.u32 %0, 1, 0, p;\n}"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done;
}

// True in one lane of a converged warp, the same each time.
__device__ __forceinline__ bool elected() {
  u32 chosen;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(chosen));
  return chosen;
}

// Orders this thread's accesses to shared memory before later ones by TMA and wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// __syncthreads_or() on a named barrier, for only some of a block's warps.
__device__ __forceinline__ bool sync_threads_or(int barrier, int threads, bool condition) {
  u32 any;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\nbar.red.or.pred p, %1, %2, p;\n"
      "selp.u32 %0, 1, 0, p;\n}"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(u32{condition})
      : "memory");
  return any;
}

__device__ __forceinline__ void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// Where a box starts in a tensor map of five axes, innermost first. A box is the part of a tensor
// that one TMA instruction moves. What lies out of bounds is loaded as zeros, and is not stored.
struct Coordinates {
  int i0, i1, i2, i3, i4;
};

#define EVO_COORDINATES(at) "r"(at.i0), "r"(at.i1), "r"(at.i2), "r"(at.i3), "r"(at.i4)

__device__ __forceinline__ void load_box(u32 shared, const void* map, Coordinates at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared),
      "l"(map), "r"(barrier), EVO_COORDINATES(at)
      : "memory");
}

// For what is read once, and should not push the rest out of L2.
constexpr u64 kEvictFirst = 0x12f0000000000000;

__device__ __forceinline__ void stream_box(u32 shared, const void* map, Coordinates at,
                                           u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared),
      "l"(map), "r"(barrier), EVO_COORDINATES(at), "l"(kEvictFirst)
      : "memory");
}

__device__ __forceinline__ void store_box(const void* map, Coordinates at, u32 shared) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
          "l"(map),
      "r"(shared), EVO_COORDINATES(at)
      : "memory");
}

__device__ __forceinline__ void prefetch_box(const void* map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map),
               EVO_COORDINATES(at));
}

#undef EVO_COORDINATES

// A run of bytes, which needs no tensor map.
__device__ __forceinline__ void load_bytes(u32 shared, const void* global, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared),
      "l"(global), "r"(bytes), "r"(barrier)
      : "memory");
}

// Waits until this thread's TMA stores have read their shared memory, which can then be reused.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Waits until they have also been written to global memory.
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group 0;" ::: "memory");
}

// The inverse of load_matrices.
__device__ __forceinline__ void store_matrices(u32 row, u32 m0, u32 m1, u32 m2, u32 m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m0), "r"(m1), "r"(m2), "r"(m3)
               : "memory");
}

__device__ __forceinline__ void add_to_global_if(bool wanted, float* address, const float (&x)[4]) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n"
      "@p red.global.add.v4.f32 [%0], {%1, %2, %3, %4};\n}" ::"l"(address),
      "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(u32{wanted}));
}

// These set each thread's number of registers to Count. A whole warpgroup must call them.
template <int Count>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace evo::ptx
