// Hopper's Slabs. See tile.cuh.
#pragma once

#include "device/mma/sm90.cuh"
#include "device/pipeline.cuh"
#include "ops/fused/strip.cuh"

namespace evo::fused {

// For a pipeline's stages, in one thread. The loop keeps that in a branch: where it is only
// predicated, racecheck reports a write by every thread.
__device__ __forceinline__ void init_barriers(u32 first, int stages, int fillers, int releasers) {
  if (threadIdx.x != 0) return;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    const Pipeline<1> own{first + kStageBarrierBytes * stage};
    own.full_barrier().init(fillers), own.empty_barrier().init(releasers);
  }
}

// Slabs that all fit are loaded once. Otherwise they go round a ring, which the first warp
// refills ahead of itself. In a long ring that is by half a turn, so the warpgroups can drift half
// a turn apart.
template <class T, int Channels, Kernel Which>
class Slabs {
  static constexpr Shape kShape = shape_of(kFeatures, Which, Channels, sizeof(T));
  static constexpr int kStages = kShape.stages, kBytes = slab_bytes(Channels, sizeof(T));
  static constexpr bool kIsResident = kShape.most_slabs <= kStages;
  // A short ring is refilled as far ahead as the products that a warp leaves unfinished allow.
  static constexpr int kUnfinished =
      Which == Kernel::attended_backward || Which == Kernel::transition_backward ? 2 : 1;
  static constexpr int kLead = kStages <= 5 ? kStages - kUnfinished : kStages / 2;
  static_assert((kStages + kShape.groups) * kStageBarrierBytes <= kShape.inboxes - kShape.barriers);
  // Refilling while the products run takes a register that this kernel lacks.
  static constexpr bool kRefillsFirst = Channels == 256 && Which == Kernel::transition;

 public:
  // Has a barrier for the whole block.
  __device__ __forceinline__ Slabs(const Params& params, int passes) : p(params) {
    const u32 barriers = base + kShape.barriers;
    reads.barriers = releases.barriers = loads.barriers = barriers;
    init_barriers(barriers, kStages, 1, kShape.groups * 4);
    ptx::fence_async_proxy();
    __syncthreads();
    unloaded = kIsResident ? p.slab_count : passes * p.slab_count;
    if (is_loader) {
#pragma unroll 1
      for (int i = 0; i < (kIsResident ? kStages : kLead); ++i) refill();
    }
  }

  __device__ __forceinline__ void project(Fragment<kSlabLines>& c, Operand<T, Channels>& a) {
    const u32 slab = acquire();
    ptx::pin(a);
    issue_wgmmas([&] {
      ptx::wgmma_registers_nt<T, kSlabLines, false>(c, a, descriptor(slab, 0, 0));
#pragma unroll
      for (int k = 2; k < Channels / kChunk<T>; k += 2) {
        ptx::wgmma_registers_nt<T, kSlabLines, true>(c, a + k, descriptor(slab, k / 8, k % 8));
      }
    });
    move_on();
  }

  __device__ __forceinline__ void accumulate(Fragment<Channels>& c, Operand<T, kSlabLines>& a) {
    constexpr int kColumns = Channels == 64 ? 64 : 128;
    const u32 slab = acquire();
    ptx::pin(a), ptx::pin(c);
    issue_wgmmas([&] {
#pragma unroll
      for (int k = 0; k < kSlabLines / kChunk<T>; k += 2) {
#pragma unroll
        for (int column = 0; column < Channels; column += kColumns) {
          const u64 b = descriptor(slab, (k / 8 * Channels + column) / 64, k % 8);
          ptx::wgmma_registers_nt<T, kColumns, true>(c + column / 8, a + k, b);
        }
      }
    });
    move_on();
  }

  template <class... Results>
  __device__ __forceinline__ void finish(Results&... results) {
    ptx::wgmma_wait<0>();
    ((ptx::pin(results), release()), ...);
  }

  __device__ __forceinline__ void skip() { acquire(), move_on(), release(); }

 private:
  const Params& p;
  // The shuffle keeps the compiler from finding it again for each slab, which is slow.
  const u32 base = __shfl_sync(kAllLanes, ptx::shared_address(ptx::dynamic_shared()), 0);
  const bool is_loader = uniform_warp_index() == 0;
  Pipeline<kStages> reads, releases, loads;
  int unloaded, next = 0;
  bool has_arrived = false;  // the next slab, or all that are resident

  __device__ __forceinline__ void refill() {
    if (unloaded == 0) return;
    loads.wait_until_empty();
    if (ptx::elected()) {
      loads.full_barrier().arrive_and_expect(kBytes);
      ptx::load_bytes(base + loads.stage * kBytes, p.slabs + next * kBytes, kBytes,
                      loads.full_barrier().address);
    }
    __syncwarp();
    loads.advance(), --unloaded;
    if (++next == p.slab_count) next = 0;
  }

  __device__ __forceinline__ u32 acquire() {
    if (kRefillsFirst && is_loader) refill();
    if (!has_arrived) reads.wait_until_full();
    return (base + reads.stage * kBytes) / 16;
  }

  // The barriers' latencies are spent while the products run.
  __device__ __forceinline__ void move_on() {
    if constexpr (kIsResident) {
      if (++reads.stage == p.slab_count) reads.stage = 0, has_arrived = true;
    } else {
      if (!kRefillsFirst && is_loader) refill();
      reads.advance();
      has_arrived = reads.is_full();
    }
  }

  __device__ __forceinline__ void release() {
    if constexpr (!kIsResident) releases.release(), releases.advance();
  }

  static __device__ __forceinline__ u64 descriptor(u32 slab, int panel, int chunk) {
    return ptx::matrix_descriptor<kPanelRowBytes>(slab + panel * kPanelBytes / 16 + chunk);
  }
};

}  // namespace evo::fused
