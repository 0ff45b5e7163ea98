// Multiplies a block's tiles, one after another, on wgmma.
//
// The first warp also asks TMA for the stages. A warp of its own for that would take a third of
// the registers, which the epilogues need.
#pragma once

#include "device/mma/sm90.cuh"
#include "device/pipeline.cuh"
#include "ops/diffusion_transformer/sm90/params.h"

namespace evo::diffusion::sm90 {

// Where a tile's first step lies in the two tensor maps.
struct Boxes {
  ptx::Coordinates operand, weights;
};

enum class Shared { operand, weights };

// `Tiles` has `tiling`, a ProductTiling. Its method boxes(tile) gives the Boxes of a block's tile.
template <class Tiles, Shared InCommon>
class Mainloop {
  static constexpr ProductTiling kTiling = Tiles::tiling;

 public:
  template <class Params>
  __device__ __forceinline__ Mainloop(const Params& p, const Tiles& tiles, int count)
      : operand_(&p.operand), weights_(&p.weights), tiles_(tiles), steps_(p.steps) {
    base_ = ptx::shared_address(ptx::dynamic_shared());
    using_.barriers = filling_.barriers = base_ + kTiling.stages * kTiling.stage_bytes();
    warp_ = uniform_warp_index(), left_to_load_ = warp_ == 0 ? count * steps_ : 0;
    if (threadIdx.x < kTiling.stages) {
      const Pipeline<kTiling.stages> own{using_.barriers, threadIdx.x};
      own.full_barrier().init(1);
      own.empty_barrier().init(kTiling.threads / 32 * kSharers);
      ptx::fence_async_proxy();
    }
    if constexpr (kTiling.cluster > 1) ptx::cluster_arrive();
  }

  // Brings the first tile's weights to L2 while the kernel before still runs. The `count` blocks
  // that need them take turns.
  __device__ __forceinline__ void start(int turn, int count) {
    if (left_to_load_ && ptx::elected()) {
      ptx::prefetch_map(operand_), ptx::prefetch_map(weights_);
      ptx::Coordinates at = tiles_.boxes(0).weights;
      for (int step = turn; step < steps_; step += count) {
        at.i0 = step * kStepChannels;
        ptx::prefetch_box(weights_, at);
      }
    }
    __syncwarp();
    kTiling.cluster > 1 ? ptx::cluster_wait() : __syncthreads();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
#pragma unroll 1
    for (int stage = 0; stage < kTiling.stages; ++stage) load();
  }

  __device__ __forceinline__ void multiply(Fragment<kTiling.columns>& sums) {
    clear(sums);
    ptx::pin(sums);
    Barrier last{};
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const u32 stage = base_ + using_.stage * kTiling.stage_bytes();
      const u32 left = (stage + warp_ / 4 * kWarpgroupLines * kRowBytes) / 16 & kAddressBits;
      const u32 right = (stage + kOperandBytes) / 16 & kAddressBits;
      using_.wait_until_full();
      issue_wgmmas([&] {
#pragma unroll
        for (int k = 0; k < kRowBytes / 16; k += 2) {
          ptx::wgmma_shared<f16, kTiling.columns, true>(
              sums, ptx::matrix_descriptor<kRowBytes>(left + k),
              ptx::matrix_descriptor<kRowBytes>(right + k));
        }
      });
      ptx::wgmma_wait<1>();
      if (step > 0) release(last);
      last = using_.empty_barrier();
      using_.advance();
    }
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    if (steps_ > 0) release(last);
  }

 private:
  static constexpr int kSharers = kTiling.multicasts ? kTiling.cluster : 1;
  static constexpr int kOperandBytes = kTiling.lines() * kRowBytes;
  // In a cluster, an address has its block's rank above these.
  static constexpr u32 kAddressBits = 0x3fff;

  __device__ __forceinline__ void release(Barrier empty) {
    const u32 lane = PlainLanes::lane();
    if constexpr (kSharers == 1) {
      ptx::barrier_arrive_once(empty.address);
    } else {
      if (lane < kSharers)
        ptx::barrier_arrive_in_cluster(ptx::address_in_block(empty.address, lane));
      __syncwarp();
    }
    // Other blocks may be behind, so the stage that they share is filled a step later.
    if (kSharers == 1 || has_released_) load();
    has_released_ = true;
  }

  __device__ __forceinline__ void load() {
    if (left_to_load_ == 0) return;
    if (step_ == 0) boxes_ = tiles_.boxes(tile_++);
    boxes_.operand.i0 = boxes_.weights.i0 = step_ * kStepChannels;
    filling_.wait_until_empty();
    if (ptx::elected()) {
      const u32 stage = base_ + filling_.stage * kTiling.stage_bytes();
      filling_.full_barrier().arrive_and_expect(kTiling.stage_bytes());
      load_side(Shared::operand, stage, operand_, boxes_.operand);
      load_side(Shared::weights, stage + kOperandBytes, weights_, boxes_.weights);
    }
    __syncwarp();
    filling_.advance();
    --left_to_load_, step_ = step_ + 1 == steps_ ? 0 : step_ + 1;
  }

  __device__ __forceinline__ void load_side(Shared side, u32 place, const TensorMap* map,
                                            ptx::Coordinates at) const {
    const u32 full = filling_.full_barrier().address;
    if (kSharers == 1 || side != InCommon) {
      ptx::load_box(place, map, at, full);
    } else if (u32(left_to_load_) % kSharers == blockIdx.x % kSharers) {
      ptx::multicast_box(place, map, at, full, (1 << kSharers) - 1);
    }
  }

  const TensorMap *operand_, *weights_;
  const Tiles& tiles_;
  Pipeline<kTiling.stages> using_{}, filling_{};
  Boxes boxes_{};
  u32 base_;
  int steps_, warp_, left_to_load_;
  int tile_ = 0, step_ = 0;  // of the next load
  bool has_released_ = false;
};

}  // namespace evo::diffusion::sm90
