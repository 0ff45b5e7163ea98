// Gated attention over all the tokens, on wgmma. A warpgroup takes 64 queries of one head.
//
// The warpgroups drift apart, so that one's softmax hides another's products. The last warp to
// leave a stage asks TMA to fill it again, and so none ever waits for another.
#pragma once

#include "device/mma/sm90.cuh"
#include "device/pipeline.cuh"
#include "ops/diffusion_transformer/query_strip.cuh"
#include "ops/diffusion_transformer/sm90/params.h"

namespace evo::diffusion::sm90 {

template <int Index>
class AttentionKernel : QueryStrip<PackedOperands<AmpereAtom<f16>>, kWideHeads.width> {
 public:
  __device__ __forceinline__ explicit AttentionKernel(const HopperAttentionParams& params)
      : QueryStrip(params.attention, kShape.queries()), maps_(params) {
    base_ = ptx::shared_address(ptx::dynamic_shared());
    tiles_ = ceil_div(p.tokens, kStageKeys);
  }

  __device__ __forceinline__ void run() {
    Pipeline<kShape.stages> pipeline{base_ + kStagesBytes};
    if (threadIdx.x < kShape.stages) {
      const Pipeline<kShape.stages> own{pipeline.barriers, threadIdx.x};
      own.full_barrier().init(1), own.empty_barrier().init(kWarps);
      *departures(threadIdx.x) = 0;
      ptx::fence_async_proxy();
    }
    if (threadIdx.x == 0) {
      ptx::prefetch_map(&maps_.keys), ptx::prefetch_map(&maps_.bias);
      for (int tile = 0; tile < kShape.stages + kAhead; ++tile) prefetch(tile);
    }
    __syncthreads();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    if (threadIdx.x == 0) {
      for (Pipeline<kShape.stages> own = pipeline; own.phase == 0; own.advance())
        load(own, own.stage);
    }
    __syncwarp();

    u32 queries[kWidth / 8][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Floats<2> q[kWidth / 8];
      read_queries(q, half);
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j)
        queries[j][half] = ptx::round_pair<f16>(q[j][0], q[j][1]);
    }
    ptx::pin(queries);

    Fragment<kStageKeys> logits;
    u32 weights[kStageKeys / 8][2];
    pipeline.wait_until_full();
    issue_wgmmas([&] { find_products(logits, queries, pipeline.stage); });
    ptx::wgmma_wait<0>();
    ptx::pin(logits);
#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile) {
      add_bias(logits, pipeline.stage);
      weigh(logits);
#pragma unroll
      for (int n = 0; n < kStageKeys / 4; ++n) {
        const float* const pair = logits[n / 2] + n % 2 * 2;
        weights[n / 2][n % 2] = ptx::round_pair<f16>(pair[0], pair[1]);
      }
      ptx::pin(weights), ptx::pin(out_);

      // After the last tile, its keys are multiplied once more, which costs less than a branch.
      const Pipeline<kShape.stages> used = pipeline;
      if (tile + 1 < tiles_) pipeline.advance();
      pipeline.wait_until_full();
      issue_wgmmas([&] {
        add_values(weights, used.stage);
        find_products(logits, queries, pipeline.stage);
      });
      ptx::wgmma_wait<0>();
      ptx::pin(logits), ptx::pin(weights), ptx::pin(out_);
      if (tile + kShape.stages < tiles_) leave(used, tile + kShape.stages);
    }
    finish();
  }

 private:
  static constexpr AttentionShape kShape = kAttentionShapes[Index];
  static constexpr int kWidth = kWideHeads.width, kWarps = kShape.threads / 32;
  static constexpr int kStagesBytes = kShape.stages * kShape.stage_bytes();
  // The bias comes from memory, so it is brought to L2 so many tiles before its load.
  static constexpr int kAhead = 4;

  static __device__ __forceinline__ u32* departures(int stage) {
    return reinterpret_cast<u32*>(ptx::dynamic_shared() + kStagesBytes + kBarrierBytes / 2) + stage;
  }

  __device__ __forceinline__ ptx::Coordinates bias_box(int tile) const {
    const int window = place_.block * (kShape.queries() / kWindow);
    return {0, 4 * tile, window, int(place_.head), int(place_.complex)};
  }

  __device__ __forceinline__ void prefetch(int tile) const {
    if (place_.sample == 0 && tile < tiles_) ptx::prefetch_box(&maps_.bias, bias_box(tile));
  }

  __device__ __forceinline__ void load(const Pipeline<kShape.stages>& at, int tile) const {
    if (tile >= tiles_) return;
    const u32 stage = base_ + at.stage * kShape.stage_bytes(), full = at.full_barrier().address;
    const int sample = place_.complex * p.samples + place_.sample;
    at.full_barrier().arrive_and_expect(kShape.stage_bytes());
    ptx::load_box(stage, &maps_.keys, {0, tile * kStageKeys, 0, int(place_.head), sample}, full);
    ptx::load_box(stage + 2 * kKeysBytes, &maps_.bias, bias_box(tile), full);
  }

  __device__ __forceinline__ void leave(const Pipeline<kShape.stages>& used, int next) const {
    __syncwarp();
    if (ptx::elected()) {
      used.empty_barrier().arrive();
      if (atomicAdd(departures(used.stage), 1) % kWarps == kWarps - 1) {
        used.empty_barrier().wait(used.phase);
        load(used, next);
        prefetch(next + kAhead);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ u64 descriptor(u32 stage, int bytes) const {
    return ptx::matrix_descriptor<kRowBytes>((base_ + stage * kShape.stage_bytes()) / 16 +
                                             bytes / 16);
  }

  __device__ __forceinline__ void find_products(Fragment<kStageKeys>& products,
                                                const u32 (&queries)[kWidth / 8][2],
                                                u32 stage) const {
    ptx::wgmma_registers_nt<f16, kStageKeys, false>(products, queries, descriptor(stage, 0));
#pragma unroll
    for (int k = 16; k < kWidth; k += 16) {
      ptx::wgmma_registers_nt<f16, kStageKeys, true>(products, queries + k / 8,
                                                     descriptor(stage, 2 * k));
    }
  }

  __device__ __forceinline__ void add_values(const u32 (&weights)[kStageKeys / 8][2], u32 stage) {
#pragma unroll
    for (int k = 0; k < kStageKeys; k += 16) {
      ptx::wgmma_registers<f16, kWidth>(out_[0], weights + k / 8,
                                        descriptor(stage, kKeysBytes + k * kRowBytes));
    }
  }

  __device__ __forceinline__ void add_bias(Fragment<kStageKeys>& logits, u32 stage) const {
    const char* const bias = ptx::dynamic_shared() + stage * kShape.stage_bytes() + 2 * kKeysBytes;
    const int warp = threadIdx.x / 32;
    const int own =
        warp / 2 * 2 * kTileValues + warp % 2 * kStrip * kTileKeys + 8 * PlainLanes::lane();
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int tile = part / 2, half = part % 2;
      const Floats<8> addends =
          tokenwise::load<f16, 8>(bias, own + tile * kTileValues + 8 * half * kTileKeys).floats();
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        float& logit = logits[4 * tile + n / 2][2 * half + n % 2];
        logit = fmaf(logit, scales_[half], addends[n]);
      }
    }
  }

  const HopperAttentionParams& maps_;
  u32 base_;
  int tiles_;
};

}  // namespace evo::diffusion::sm90
