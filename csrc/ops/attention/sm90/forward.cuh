// Hopper's forward kernel: out = softmax(scale q k^T + bias + mask) v.
//
// A block is persistent. Its work tile is 128 queries of up to four rows, in one head. Their q
// stays in shared memory, while k, v, the mask and the bias stream past in tiles of 64 keys.
//
//   scheduler warp       picks each work tile, loads its q, and chooses its loop and range of keys
//   producer warp        loads the streamed tiles
//   consumer warpgroups  compute 64 queries each, and store the results
//
// A task is a work tile with the scheduler's choices. block.cuh defines it, the pipelines that
// carry it, and L, the layout of shared memory. producer.cuh is the same for all three kernels.
#pragma once

#include "ops/attention/sm90/mainloop.cuh"
#include "ops/attention/sm90/producer.cuh"
#include "ops/attention/sm90/scheduler.cuh"
#include "ops/attention/softmax.cuh"

namespace evo::attention::sm90::forward {

constexpr int kQ = 0;          // the stationary tensor, which `out` replaces
constexpr int kK = 0, kV = 1;  // the streamed tensors

// ---- Scheduler warp: how to compute one work tile

template <class L>
__device__ __forceinline__ void plan_task(const Scheduler<L>& scheduler, Task& task) {
  const AttentionParams& p = scheduler.p;
  // q is the caller's, so it can be loaded while the staging kernel still runs. What that kernel
  // writes is only touched after the wait, here or by a warp given the task.
  scheduler.load_stationary_tensors(task.work);
  ptx::wait_for_previous_kernel();

  const KeyRange keys = find_keys<L::kRows>(p, task.work, L::kTokens);
  const auto range = StreamedRange<L>::of(keys);
  task.mode = keys.fully_masked
                  ? Mode::fully_masked
                  : scheduler.fastest_mode(keys.suit_quick_softmax, !p.exact_maximum, task.work);
  range.assign_to(task);
}

// ---- Consumer warpgroups: one task

template <class L>
struct ConsumerTask {
  using Mma = typename L::Mma;
  static constexpr int kRows = L::kRows;

  Consumer<L>& c;
  const AttentionParams& p = c.params.attention;
  const WorkTile& work = c.task.work;
  Softmax<Mma> softmax[kRows];

  // The tensor cores sum the weights, in eight extra columns of `out`.
  using Out = Fragment<L::kWidth + 8>[kRows];
  static constexpr int kSums = L::kWidth / 8;

  __device__ __forceinline__ void run() {
    if (c.task.mode == Mode::quick) {
      quick_loop();
    } else {
      Out out = {};
      ptx::pin(out);
      c.task.mode == Mode::fully_masked ? fully_masked_loop(out) : steady_loop(out);
      // If this is a retry, the failed attempt's stores must land before these do.
      ptx::wait_for_stores();
      epilogue(out);
    }
  }

  __device__ __forceinline__ void read_sums(const Out& out, int r) {
    softmax[r].sum[0] = out[r][kSums][0], softmax[r].sum[1] = out[r][kSums][2];
  }

  // A softmax with no running maximum. A logit costs one FMA and one exp2, and shares a rounding
  // and a multiplication by the mask with its neighbour.
  __device__ __forceinline__ void quick_loop() {
    Out out = {};
    Fragment<L::kTile> logits[L::kSets], bias;
    OperandA<Mma, L::kTile> weights[L::kSets] = {};
    ptx::pin(out), ptx::pin(weights);
    const Steps steps{
        [](LoadVectors, u32, int) {},
        [&](FirstGemms, int set, u32 stage, int r) { c.gemm_nt(logits[set], kQ, kK, stage, r); },
        [&](Compute, int set, u32 stage, int r) {
          if (L::kSets == 1) ptx::wgmma_wait<0>();
          ptx::pin(logits[set]);
          Softmax<Mma>::weigh_quickly(weights[set], logits[set], bias, c.vectors(stage, r),
                                      p.scale_log2, c.hidden_zero());
          ptx::pin(weights[set]);
        },
        [&](LastGemm, int set, u32 stage, int r) { c.gemm_nn(out[r], weights[set], kV, stage, r); },
    };
    Mainloop<L>{c, bias}.template run<L::kSets>(p.queries, steps);
    ptx::pin(out);

    // The results are stored even if a sum left the safe range. The retry then overwrites them.
    bool failed = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      read_sums(out, r);
      failed |= r < work.rows && !softmax[r].template stayed_in_range<L::kWidth>(out[r]);
    }
    if (failed && c.strip_token() < p.queries) c.request_retry();
    epilogue(out);
  }

  // An online softmax. Its tiles are careful until every query has a reference, or throughout if
  // the mode is. A careful step rescales out[r], while the only product in flight is the previous
  // row's.
  __device__ __forceinline__ void steady_loop(Out& out) {
    Fragment<L::kTile> logits[L::kSets], bias;
    OperandA<Mma, L::kTile> weights[L::kSets] = {};
    ptx::pin(weights);
    const bool is_steady = c.task.mode == Mode::steady;
    bool is_settled = true;
    const auto steps_with = [&](auto weigh) {
      return Steps{
          [](LoadVectors, u32, int) {},
          [&](FirstGemms, int set, u32 stage, int r) { c.gemm_nt(logits[set], kQ, kK, stage, r); },
          [&, weigh](Compute, int set, u32 stage, int r) {
            if (L::kSets == 1) ptx::wgmma_wait<0>();
            ptx::pin(logits[set]);
            weigh(set, stage, r);
            ptx::pin(weights[set]);
          },
          [&](LastGemm, int set, u32 stage, int r) {
            c.gemm_nn(out[r], weights[set], kV, stage, r);
          },
          [&](HandsOver) {
            const bool all_are = is_steady && !c.any_in_warpgroup(!is_settled);
            is_settled = true;
            return __all_sync(kAllLanes, all_are);  // which shows the compiler that it is uniform
          },
      };
    };
    const auto careful = steps_with([&](int set, u32 stage, int r) {
      ptx::pin(out[r]), read_sums(out, r);
      is_settled &= softmax[r].weigh_carefully(weights[set], logits[set], bias, c.vectors(stage, r),
                                               p.scale_log2, out[r]);
      ptx::pin(out[r]);
    });
    // With no branch before the arithmetic, the compiler can interleave it with the products.
    const auto steady = steps_with([&](int set, u32 stage, int r) {
      const int top = softmax[r].template weigh_steadily<kRoundedGroups>(
          weights[set], logits[set], bias, c.vectors(stage, r), p.scale_log2, c.hidden_zero());
      if (__builtin_expect(leave_room(weights[set], top), true)) return;
      ptx::pin(out[r]), read_sums(out, r);
      softmax[r].weigh_logits(weights[set], logits[set], out[r]);
      ptx::pin(out[r]);
    });
    Mainloop<L>{c, bias}.template run<L::kSets>(p.queries, careful, steady);
    ptx::pin(out);

    // Weights above one can make a huge v overflow.
    bool failed = false, is_wild = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      read_sums(out, r);
      is_wild |= r < work.rows && !softmax[r].looks_tame();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        failed |= r < work.rows && !(size_of<L::kWidth>(out[r], half) < infinity());
      }
    }
    if (!is_steady || c.strip_token() >= p.queries) return;
    if (failed) c.request_retry();
    if (is_wild) c.report_wild_logits();
  }

  // Whether the warp's weights are finite in fp16, or in bf16 below 2^64, which leaves room for v.
  // None is negative, so their bits are in order, and those of NaN come last. It takes fewer
  // instructions to judge rounded weights, but the last groups go by `top`, their largest exponent,
  // so that the verdict need not wait for their exponentials.
  static constexpr int kRoundedGroups = 5;
  static __device__ __forceinline__ bool leave_room(const OperandA<Mma, L::kTile>& weights,
                                                    int top) {
    constexpr bool kIsNarrow = Softmax<Mma>::kIsNarrow;
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kRoundedGroups; ++i) {
      largest = ptx::larger_halves(largest, weights[i / 2][i % 2]);
    }
    return __all_sync(kAllLanes,
                      (top < __float_as_int(kIsNarrow ? 15.99f : 64.0f)) &
                          (max(largest >> 16, largest & 0xffff) < (kIsNarrow ? 0x7c00 : 0x5f80)));
  }

  // In a fully masked row every weight is one, so this only sums v.
  __device__ __forceinline__ void fully_masked_loop(Out& out) {
    OperandA<Mma, L::kTile> ones;
    fill_with_ones<Mma>(ones);
    ptx::pin(ones);
    c.release_previous_task();
#pragma unroll 1
    for (int i = 0; i < c.task.tiles; ++i, c.tiles.advance()) {
      c.tiles.wait_until_full();
      issue_wgmmas([&] {
#pragma unroll
        for (int r = 0; r < kRows; ++r) c.gemm_nn(out[r], ones, kV, c.tiles.stage, r);
      });
      ptx::wgmma_wait<0>();
      c.tiles.release();
    }
    ptx::pin(out);
#pragma unroll
    for (int r = 0; r < kRows; ++r) softmax[r].set_fully_masked(p, work, min(r, work.rows - 1));
  }

  // Divides by the sums, and stores `out` and the statistics that the backward pass needs.
  __device__ __forceinline__ void epilogue(const Out& out) const {
    c.begin_epilogue();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      c.write_result(kQ, r, out[r], {softmax[r].normaliser(0), softmax[r].normaliser(1)});
    }
    c.template store_results<1>();
    Softmax<Mma>::save(softmax, p, work, c.strip_token());
  }
};

// ---- The kernel

template <class L>
__device__ __forceinline__ void run(const HopperParams& params) {
  // The next kernel may take over each SM as soon as this one leaves it.
  ptx::let_next_kernel_start();

  // Set-up, by all warps.
  prefetch_tensor_maps(params);
  // The quick loop's products read these as eight more columns of v.
  const u32 two_ones = L::Mma::pair(1.0f, 1.0f);
  for (int i = threadIdx.x; i < L::kOnesBytes / 4; i += L::kTiling.threads) {
    reinterpret_cast<u32*>(ptx::dynamic_shared() + L::kOnes)[i] = two_ones;
  }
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
    }
  } else {
    ptx::take_registers<kConsumerRegisters>();
    Consumer<L> consumer(params);
    consumer.for_each_task([&] { ConsumerTask<L>{consumer}.run(); });
  }
}

}  // namespace evo::attention::sm90::forward
