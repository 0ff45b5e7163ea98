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

// `Tiles` has `tiling`, a ProductTiling, and these methods:
//
//   boxes(tile)     the Boxes of one of the block's tiles
//   operand_lines() in a box
//   take(stage)     for one thread, as each stage in turn is needed no more
template <class Tiles>
class Mainloop {
  static constexpr ProductTiling kTiling = Tiles::tiling;

 public:
  template <class Params>
  __device__ __forceinline__ Mainloop(const Params& p, const Tiles& tiles, int count)
      : operand_(&p.operand), weights_(&p.weights), tiles_(tiles), steps_(p.steps) {
    base_ = ptx::shared_address(ptx::dynamic_shared());
    using_.barriers = next_.pipeline.barriers = base_ + kTiling.shared_bytes - kBarrierBytes;
    warp_ = uniform_warp_index(), next_.left = count * steps_;
    turn_ = kTiling.stages - 1 - (u32(next_.left) + kTiling.stages - 1) % kTiling.stages;
    if (threadIdx.x < kTiling.stages) {
      const Pipeline<kTiling.stages> own{using_.barriers, threadIdx.x};
      own.full_barrier().init(1);
      own.empty_barrier().init(kTiling.threads / 32);
      ptx::fence_async_proxy();
    }
    __syncwarp();
  }

  // The first weights do not wait for the kernel before, which never writes them. The rest are
  // brought to L2, in turns by the `count` blocks that need them.
  __device__ __forceinline__ void start(int turn, int count) {
    if (warp_ == 0) {
      Cursor early = next_;
#pragma unroll 1
      for (int stage = 0; stage < kTiling.stages && early.left > 0; ++stage) load(early, kWeights);
    } else if (warp_ == 1 && steps_ > 0 && ptx::elected()) {
      ptx::prefetch_map(operand_);
      ptx::Coordinates at = tiles_.boxes(0).weights;
      for (int step = kTiling.stages + turn; step < steps_; step += count) {
        at.i0 = step * kStepChannels;
        ptx::prefetch_box(weights_, at);
      }
    }
    __syncwarp();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
#pragma unroll 1
    for (int stage = 0; stage < kTiling.stages && warp_ == 0; ++stage) load(next_, kOperand);
  }

  // After start() and a barrier of the whole block.
  __device__ __forceinline__ void multiply(Fragment<kTiling.columns>& sums) {
    clear(sums);
    ptx::pin(sums);
    Barrier last{};
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const u32 stage = address_of(using_.stage);
      const u32 left = (stage + warp_ / 4 * kWarpgroupLines * kRowBytes) / 16;
      const u32 right = (stage + kOperandBytes) / 16;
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
  static constexpr int kOperandBytes = kTiling.lines() * kRowBytes;
  static constexpr int kOperand = 1, kWeights = 2;

  struct Cursor {
    Pipeline<kTiling.stages> pipeline;
    Boxes boxes;
    int tile, step, left;
  };

  // The ring is turned so that the last steps leave the stages in the order of their addresses.
  __device__ __forceinline__ u32 address_of(u32 stage) const {
    return base_ + min(stage + turn_, stage + turn_ - kTiling.stages) * kTiling.stage_bytes();
  }

  __device__ __forceinline__ void release(Barrier empty) {
    ptx::barrier_arrive_once(empty.address);
    if (warp_ == 0) load(next_, kOperand | kWeights);
  }

  __device__ __forceinline__ void load(Cursor& at, int sides) const {
    if (at.left > 0) {
      if (at.step == 0) at.boxes = tiles_.boxes(at.tile++);
      at.boxes.operand.i0 = at.boxes.weights.i0 = at.step * kStepChannels;
      at.step = at.step + 1 == steps_ ? 0 : at.step + 1;
    }
    at.pipeline.wait_until_empty();
    if (ptx::elected()) {
      const u32 stage = address_of(at.pipeline.stage);
      const Barrier full = at.pipeline.full_barrier();
      if (at.left <= 0) {
        tiles_.take(-at.left);
      } else {
        if (sides & kWeights) {
          full.arrive_and_expect((tiles_.operand_lines() + kTiling.columns) * kRowBytes);
          ptx::load_box(stage + kOperandBytes, weights_, at.boxes.weights, full.address);
        }
        if (sides & kOperand) ptx::load_box(stage, operand_, at.boxes.operand, full.address);
      }
    }
    __syncwarp();
    at.pipeline.advance();
    --at.left;
  }

  const TensorMap *operand_, *weights_;
  const Tiles& tiles_;
  Pipeline<kTiling.stages> using_{};
  Cursor next_{};
  u32 base_, turn_;
  int steps_, warp_;
};

}  // namespace evo::diffusion::sm90
