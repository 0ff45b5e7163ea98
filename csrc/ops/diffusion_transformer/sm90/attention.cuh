// Gated attention over all the tokens, on wgmma. A block takes many tasks, each of which is 64
// queries for each warpgroup, in one head. Its last warp only asks TMA for the stages.
//
// While a tile's weights are found, the tensor cores take the next tile's keys and the last one's
// values. So a stage has a tile's bias and values, and the next one's keys. A task's opening stage
// has the first keys, the queries, the gates, and their columns' terms.
#pragma once

#include "device/mma/sm90.cuh"
#include "device/pipeline.cuh"
#include "ops/diffusion_transformer/query_strip.cuh"
#include "ops/diffusion_transformer/sm90/params.h"

namespace evo::diffusion::sm90 {

constexpr int kHeadWidth = kWideHeads.width;
using HeadMma = PackedOperands<AmpereAtom<f16>>;

// One warp's part of a task.
template <int Index>
class AttentionTask : QueryStrip<HeadMma, kHeadWidth> {
 public:
  static constexpr AttentionShape kShape = kAttentionShapes[Index];
  using Stages = Pipeline<kShape.stages>;

  __device__ __forceinline__ AttentionTask(const HopperAttentionParams& params, Stages& stages,
                                           u32 task)
      : QueryStrip(params.attention, kShape.queries(), task), maps_(params), stages_(stages) {
    tiles_ = ceil_div(p.tokens, kStageKeys);
  }

  // The bias comes from memory, so a block's first tiles go to L2 while the kernel before runs.
  __device__ __forceinline__ void prefetch() const {
    if (place_.sample > 0) return;
#pragma unroll 1
    for (int tile = 0; tile < min(kShape.stages, tiles_); ++tile) {
      ptx::prefetch_box(&maps_.bias, bias_box(tile));
    }
  }

  __device__ __forceinline__ void produce() const {
    const int sample = place_.complex * p.samples + place_.sample, head = place_.head;
#pragma unroll 1
    for (int tile = -1; tile < tiles_; ++tile, stages_.advance()) {
      const u32 stage = ptx::shared_address(shared(stages_.stage));
      const Barrier full = stages_.full_barrier();
      stages_.wait_until_empty();
      full.arrive_and_expect(tile < 0 ? kShape.opening_bytes() : kShape.tile_bytes());
      if (tile < 0) {
        const int first = place_.block * kShape.queries();
        ptx::load_box(stage + kKeysBytes, &maps_.queries, {0, first, 0, head, sample},
                      full.address);
        const float* const scales = p.queries.columns + kScales * p.queries.columns_pitch;
        const float* const sources[] = {scales,
                                        p.queries.columns + kBiases * p.queries.columns_pitch,
                                        scales + hidden_, p.key_units};
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          ptx::load_bytes(stage + kTerms + 4 * kHeadWidth * n, sources[n] + head * kHeadWidth,
                          4 * kHeadWidth, full.address);
        }
      } else {
        ptx::stream_box(stage + 2 * kKeysBytes, &maps_.bias, bias_box(tile), full.address);
        ptx::load_box(stage + kKeysBytes, &maps_.keys, {0, tile * kStageKeys, 1, head, sample},
                      full.address);
      }
      ptx::load_box(stage, &maps_.keys, {0, (tile + 1) * kStageKeys, 0, head, sample},
                    full.address);
    }
  }

  __device__ __forceinline__ void consume() {
    Fragment<kStageKeys> products;
    u32 held_gates[kHeadWidth / 8][2];  // in float16, to spare registers
    stages_.wait_until_full();
    open(products, held_gates);

    Weights weights = {};
    Stages last = stages_;
    stages_.advance();
#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile) {
      Fragment<kStageKeys> logits;
      stages_.wait_until_full();
      add_bias(logits, products);
      if (tile == 0) raise_tops(largest_of(logits));
      ptx::pin(logits), ptx::pin(weights), ptx::pin(out_);
      issue_wgmmas([&] {
        find_products(products);
        add_values(weights, tile > 0 ? last.stage : stages_.stage);  // the first weights are zeros
      });
      // The compiler would find all the weights first, unless they hang on a load that follows.
      const u32 zero = u32(maps_.tasks) >> 31;
      const u32 word = *reinterpret_cast<const volatile u32*>(shared(stages_.stage));
      tops_[0] += __uint_as_float(word & zero), tops_[1] += __uint_as_float(word & zero);
      Weights next;
      // The tops are raised only when the weights overflow.
      Floats<2> sums = weigh(next, logits), factors;
      const bool overflows = !__all_sync(kAllLanes, sums[0] + sums[1] < kRange);
      if (overflows) factors = raise_tops(largest_of(logits)), sums = weigh(next, logits);
      sums_[0] += sums[0], sums_[1] += sums[1];
      ptx::pin(next);
      ptx::wgmma_wait<0>();
      ptx::pin(products), ptx::pin(weights), ptx::pin(out_);
      last.release();
      last = stages_;
      stages_.advance();
      if (overflows) scale_out(factors);
      // With a plain copy, the compiler would merge the two and wait for each product.
#pragma unroll
      for (int n = 0; n < kStageKeys / 4; ++n) weights[n / 2][n % 2] = next[n / 2][n % 2] | zero;
    }
    ptx::pin(weights), ptx::pin(out_);
    issue_wgmmas([&] { add_values(weights, last.stage); });
    Gates gates;
#pragma unroll
    for (int n = 0; n < kHeadWidth / 2; ++n) {
      gates[n % 2][n / 4][n / 2 % 2] = widen_half<f16>(held_gates[n / 4][n % 2], n / 2 % 2);
    }
    sums_[0] *= kRange, sums_[1] *= kRange;
    ptx::wgmma_wait<0>();
    ptx::pin(weights), ptx::pin(out_);
    last.release();
    finish(gates);
  }

 private:
  using Weights = OperandA<HeadMma, kStageKeys>;
  static constexpr int kTerms = kKeysBytes + 2 * 2 * kShape.queries() * kQueryPitch;

  static __device__ __forceinline__ const char* shared(u32 stage) {
    return ptx::dynamic_shared() + stage * kShape.stage_bytes();
  }

  static __device__ __forceinline__ u64 descriptor(u32 stage, int bytes) {
    return ptx::matrix_descriptor<kRowBytes>(ptx::shared_address(shared(stage)) / 16 + bytes / 16);
  }

  __device__ __forceinline__ ptx::Coordinates bias_box(int tile) const {
    const int window = place_.block * (kShape.queries() / kWindow);
    return {0, 4 * tile, window, int(place_.head), int(place_.complex)};
  }

  __device__ __forceinline__ void open(Fragment<kStageKeys>& products,
                                       u32 (&held_gates)[kHeadWidth / 8][2]) {
    const int column = HeadMma::lane() % 4 * 2,
              row = threadIdx.x / 32 * kStrip + HeadMma::lane() / 4;
    const f16* const sums =
        reinterpret_cast<const f16*>(shared(stages_.stage) + kKeysBytes) + column;
    const float* const terms =
        reinterpret_cast<const float*>(shared(stages_.stage) + kTerms) + column;
    const auto line_of = [&](int half, int part) {
      const Product product{sums, nullptr, terms + 2 * part * kHeadWidth, kQueryPitch, kHeadWidth};
      return Projection<>(product, part * kShape.queries() + row + 8 * half);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Floats<2> q[kHeadWidth / 8];
      read_queries(q, half, line_of(half, 0), terms + 3 * kHeadWidth);
#pragma unroll
      for (int j = 0; j < kHeadWidth / 8; ++j) queries_[j][half] = HeadMma::pair(q[j][0], q[j][1]);
    }
    ptx::pin(queries_);
    issue_wgmmas([&] { find_products(products); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Floats<2> gates[kHeadWidth / 8];
      read_gates(gates, line_of(half, 1));
#pragma unroll
      for (int j = 0; j < kHeadWidth / 8; ++j) {
        held_gates[j][half] = HeadMma::pair(gates[j][0] * kRange, gates[j][1] * kRange);
      }
    }
    ptx::pin(held_gates);
    ptx::wgmma_wait<0>();
    ptx::pin(products);
  }

  __device__ __forceinline__ void find_products(Fragment<kStageKeys>& products) const {
    ptx::wgmma_registers_nt<f16, kStageKeys, false>(products, queries_,
                                                    descriptor(stages_.stage, 0));
#pragma unroll
    for (int k = 16; k < kHeadWidth; k += 16) {
      ptx::wgmma_registers_nt<f16, kStageKeys, true>(products, queries_ + k / 8,
                                                     descriptor(stages_.stage, 2 * k));
    }
  }

  __device__ __forceinline__ void add_values(const Weights& weights, u32 stage) {
#pragma unroll
    for (int k = 0; k < kStageKeys; k += 16) {
      ptx::wgmma_registers<f16, kHeadWidth>(out_[0], weights + k / 8,
                                            descriptor(stage, kKeysBytes + k * kRowBytes));
    }
  }

  __device__ __forceinline__ void add_bias(Fragment<kStageKeys>& logits,
                                           const Fragment<kStageKeys>& products) const {
    const int warp = threadIdx.x / 32;
    const f16* const bias = reinterpret_cast<const f16*>(shared(stages_.stage) + 2 * kKeysBytes) +
                            warp / 2 * 2 * kTileValues + warp % 2 * kStrip * kTileKeys +
                            8 * HeadMma::lane();
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int tile = part / 2, half = part % 2;
      const Floats<8> addends = read<8>(bias, tile * kTileValues + 8 * half * kTileKeys);
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int j = 4 * tile + n / 2, i = 2 * half + n % 2;
        logits[j][i] = fmaf(products[j][i], scales_[half], addends[n]);
      }
    }
  }

  // Returns the sums of the lane's own.
  __device__ __forceinline__ Floats<2> weigh(Weights& weights,
                                             const Fragment<kStageKeys>& logits) const {
    Floats<2> sums{-0.0f, -0.0f};
#pragma unroll
    for (int n = 0; n < kStageKeys / 4; ++n) {
      const float* const pair = logits[n / 2] + n % 2 * 2;
      const float x = ptx::exp2(pair[0] - tops_[n % 2]), y = ptx::exp2(pair[1] - tops_[n % 2]);
      weights[n / 2][n % 2] = HeadMma::pair(x, y);
      sums[n % 2] += x + y;
    }
    return sums;
  }

  const HopperAttentionParams& maps_;
  Stages& stages_;
  u32 queries_[kHeadWidth / 8][2];
  int tiles_;
};

template <int Index>
__device__ __forceinline__ void attend(const HopperAttentionParams& p) {
  using Task = AttentionTask<Index>;
  constexpr AttentionShape kShape = Task::kShape;
  constexpr int kWarps = kShape.queries() / kStrip;
  typename Task::Stages stages{ptx::shared_address(ptx::dynamic_shared()) + kShape.shared_bytes -
                               kBarrierBytes};
  if (threadIdx.x < kShape.stages) {
    const typename Task::Stages own{stages.barriers, threadIdx.x};
    own.full_barrier().init(1), own.empty_barrier().init(kWarps);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  const int warp = uniform_warp_index();
  if (warp < kWarps) {
    if constexpr (kShape.warpgroups == 3) ptx::take_registers<160>();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
#pragma unroll 1
    for (int task = blockIdx.x; task < p.tasks; task += gridDim.x) Task(p, stages, task).consume();
  } else {
    if constexpr (kShape.warpgroups == 3) ptx::give_up_registers<32>();
    if (warp > kWarps || !ptx::elected()) return;
    ptx::prefetch_map(&p.queries), ptx::prefetch_map(&p.keys);
    Task(p, stages, blockIdx.x).prefetch();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
#pragma unroll 1
    for (int task = blockIdx.x; task < p.tasks; task += gridDim.x) {
      Task(p, stages, task).produce();
    }
  }
}

}  // namespace evo::diffusion::sm90
