// Hopper's dk/dv kernel, the second of the backward pass. gradient.cuh has the formulas.
//
// A block is persistent. Its work tile is 128 keys of up to four rows, in one head. Their k and v
// stay in shared memory, while q, dout, the query terms and the bias stream past in tiles of 32
// queries. So every fragment is transposed: its rows are keys, and its columns are queries.
//
//   scheduler warp       picks each work tile, loads its k and v, and chooses its loop
//   producer warp        loads the streamed tiles
//   two spare warps      convert the dq kernel's bias gradient to the caller's form
//   consumer warpgroups  compute dk, dv and the mask gradient for 64 keys each
#pragma once

#include "ops/attention/gradient.cuh"
#include "ops/attention/sm90/mainloop.cuh"
#include "ops/attention/sm90/producer.cuh"
#include "ops/attention/sm90/scheduler.cuh"
#include "ops/attention/staged.cuh"

namespace evo::attention::sm90::dkv {

constexpr int kK = 0, kV = 1;     // the stationary tensors, which dk and dv replace
constexpr int kQ = 0, kDout = 1;  // the streamed tensors

// ---- Scheduler warp: how to compute one work tile

template <class L>
__device__ __forceinline__ void plan_task(const Scheduler<L>& scheduler, Task& task) {
  const AttentionParams& p = scheduler.p;
  const WorkTile& work = task.work;
  // k and v are the caller's, so they can be loaded while the dq kernel still runs. What that
  // kernel writes is only touched after the wait, here or by a warp given the task.
  scheduler.load_stationary_tensors(work);
  ptx::wait_for_previous_kernel();

  task.mode = scheduler.fastest_mode(masks_are_binary<L::kRows>(p, work),
                                     !keys_need_care<typename L::Mma>(p, work), work);
  const int queries = keys_are_masked_out<L::kRows>(p, work, L::kTokens) ? 0 : p.queries;
  StreamedRange<L>{0, queries}.assign_to(task);
}

// ---- Spare warps

// These warps would be idle, so doing the gather kernel's job here saves a launch. If the launcher
// wants that kernel after all, `p.blocks` is 0.
__device__ __forceinline__ void gather_bias_gradient(const GatherParams& p, u32 spare_warp) {
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (u32 i = spare_warp * gridDim.x + blockIdx.x; i < p.blocks * kStageWarps;
       i += kSpareWarps * gridDim.x) {
    gather_dbias(p, i / kStageWarps, i % kStageWarps);
  }
}

// ---- Consumer warpgroups: one task

template <class L>
struct ConsumerTask {
  using Mma = typename L::Mma;

  Consumer<L>& c;
  const AttentionParams& p = c.params.attention;
  const WorkTile& work = c.task.work;

  __device__ __forceinline__ void run() {
    if (c.task.mode == Mode::careful) return loop<Mode::careful>();
    c.task.mode == Mode::steady ? loop<Mode::steady>() : loop<Mode::quick>();
  }

  template <Mode M>
  __device__ __forceinline__ void loop() {
    constexpr bool kIsQuick = M == Mode::quick, kIsCareful = M == Mode::careful;
    KeyStrip<Mma> strips[L::kRows];
    const auto load_masks = [&] {
#pragma unroll
      for (int r = 0; r < L::kRows; ++r) {
        // A row past the end gets a strip past the last key, which reads nothing and is all masked.
        strips[r].load_mask(p, work, r, r < work.rows ? c.strip_token() : p.keys);
      }
    };
    if (!kIsQuick) load_masks();
    // The quick loop leaves the mask to the epilogue. The compiler drops an addition of -0.
    KeyStrip<Mma> unmasked{{-0.0f, -0.0f}};

    // Main loop. With dk and dv in registers there is no room for a second set. To overlap products
    // and arithmetic all the same, Compute has two halves, and each waits only for what it needs.
    Fragment<L::kWidth> dk[L::kRows] = {}, dv[L::kRows] = {};
    Fragment<L::kTile> products, dweights, bias;
    OperandA<Mma, L::kTile> weights = {}, dlogits = {};
    Columns<L::kTile> shift, delta;
    ptx::pin(dk), ptx::pin(dv), ptx::pin(weights), ptx::pin(dlogits);
    const Steps steps{
        [&](LoadVectors, u32 stage, int r) {
          read_columns<Mma>(shift, c.vectors(stage, r) + kShift * L::kTile);
        },
        [&](FirstGemms, int, u32 stage, int r) {
          // A commit group of its own lets `products` be waited for alone.
          c.gemm_nt(products, kK, kQ, stage, r);
          ptx::wgmma_commit();
          c.gemm_nt(dweights, kV, kDout, stage, r);
        },
        [&](Compute, int, u32 stage, int r) {
          KeyStrip<Mma>& strip = kIsQuick ? unmasked : strips[r];
          const float* query_terms = c.vectors(stage, r);

          // The weights, while the tensor cores work on dweights and on the previous row's dk.
          ptx::wgmma_wait<1>();
          ptx::pin(products), ptx::pin(weights);
          read_columns<Mma>(delta, query_terms + kDelta * L::kTile);
          strip.template weigh<kIsCareful>(weights, products, bias, shift, query_terms,
                                           p.scale_log2);
          ptx::pin(weights);
          issue_wgmmas([&] { c.gemm_nn(dv[r], weights, kDout, stage, r); });

          // The logits' gradient, while they work on dv.
          ptx::wgmma_wait<1>();
          ptx::pin(dweights), ptx::pin(dlogits);
          strip.template differentiate<kIsCareful>(dlogits, products, dweights, delta);
          ptx::pin(dlogits);
        },
        [&](LastGemm, int, u32 stage, int r) { c.gemm_nn(dk[r], dlogits, kQ, stage, r); },
    };
    Mainloop<L>{c, bias}.template run<1>(p.keys, steps);
    ptx::pin(dk), ptx::pin(dv);

    // Epilogue. If this is a retry, the failed attempt's stores must land before these do.
    kIsQuick ? load_masks() : ptx::wait_for_stores();
    c.begin_epilogue();
    bool failed = false;
#pragma unroll
    for (int r = 0; r < L::kRows; ++r) {
      // The quick loop applies its binary mask here, by zeroing the masked keys' results. The
      // steady one does so for False keys, whose logits it has not replaced.
      const float (&mask)[2] = strips[r].mask;
      const auto keeps = [](float x) {
        return kIsCareful || (kIsQuick ? x == 0.0f : x != kFalseKey);
      };
      const bool kept[2] = {keeps(mask[0]), keeps(mask[1])};
      c.write_result(kK, r, dk[r], {p.scale, p.scale}, kept);
      c.write_result(kV, r, dv[r], {1.0f, 1.0f}, kept);
      // That is wrong if a logit was large enough to outweigh an additive mask. Without the mask,
      // its weight has then overflowed, which shows in every channel of dv.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool overflowed = !(fabsf(dv[r][0][2 * half]) < infinity());
        failed |= overflowed & !kept[half] & (mask[half] > kFalseKey) & (r < work.rows);
      }
    }
    if (kIsQuick && failed) c.request_retry();
    c.template store_results<2>();
#pragma unroll
    for (int r = 0; r < L::kRows; ++r) {
      if (kIsCareful && r < work.rows) strips[r].store_dmask(p, work, r, c.strip_token());
    }
  }
};

// ---- The kernel

template <class L>
__device__ __forceinline__ void run(const HopperParams& params) {
  // Set-up, by all warps.
  prefetch_tensor_maps(params);
  Pipelines<L>().init_barriers();
  ptx::fence_async_proxy();
  __syncthreads();

  // From here on each warp has one role, and they meet only through the pipelines.
  const int warp = uniform_warp_index();
  if (warp >= kConsumerWarps) {
    ptx::give_up_registers<kProducerRegisters>();
    if (warp == kProducerWarp) {
      Producer<L>(params).run();
    } else if (warp == kSchedulerWarp) {
      Scheduler<L>(params).template run<plan_task<L>>();
    } else {
      gather_bias_gradient(params.gather, warp - kFirstSpareWarp);
    }
  } else {
    ptx::take_registers<kConsumerRegisters>();
    Consumer<L> consumer(params);
    consumer.for_each_task([&] { ConsumerTask<L>{consumer}.run(); });
  }
}

}  // namespace evo::attention::sm90::dkv
