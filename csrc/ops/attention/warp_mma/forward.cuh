// The warp MMA forward kernel. Queries stay in shared memory, and keys stream past.
#pragma once

#include "ops/attention/softmax.cuh"
#include "ops/attention/warp_mma/block.cuh"

namespace evo::attention {

template <class Config>
struct Forward : Block<Config, Kernel::forward> {
  using B = Block<Config, Kernel::forward>;
  using Mma = typename Config::Mma;
  using Stage = typename B::Stage;
  using B::B, B::p, B::work, B::kRows, B::kTile, B::kWidth;

  // Real logits overflow fp16 too often for the quick softmax to pay, and FMA gains too little.
  static constexpr bool kTriesQuickly = Mma::kTensorCores && !is_same<typename B::T, f16>;
  // No sum of fp16's products can overflow, so its steady steps need no check at the end.
  static constexpr bool kIsSteady = Mma::kTensorCores && is_same<typename B::T, f16>;

  Softmax<Mma> softmax[kRows];
  Fragment<kWidth> out[kRows];

  __device__ __forceinline__ void run() {
    B::load_stationary(0, p.q, p.queries);
    const KeyRange keys = find_keys<kRows>(p, work, B::kTokens);
    if (keys.fully_masked) {
      fully_masked_loop();
    } else if (!succeeds_quickly(keys)) {
      loop<true>(keys);
    }

#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r >= work.rows) break;
      B::store(p.out, 0, r, p.queries, out[r], softmax[r].normaliser(0), softmax[r].normaliser(1));
    }
    Softmax<Mma>::save(softmax, p, work, B::strip_token());
  }

  __device__ __forceinline__ bool succeeds_quickly(const KeyRange& keys) {
    if (!kTriesQuickly || !keys.suit_quick_softmax) return false;
    if constexpr (kTriesQuickly) loop<false>(keys);
    bool failed = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      failed |= r < work.rows && !softmax[r].template stayed_in_range<kWidth>(out[r]);
    }
    return !__syncthreads_or(failed && B::strip_token() < p.queries);
  }

  // One tile of the bias, held in registers, serves every row.
  template <bool Careful>
  __device__ __forceinline__ void loop(const KeyRange& keys) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) softmax[r] = {}, clear(out[r]);
    const auto source = B::key_source(Careful || B::kIsTf32 ? kAddends : kFactors);
    Fragment<kTile> bias;
    B::stream(keys.begin, keys.end, p.queries, source, bias, [&](const Stage& stage, int) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r > 0 && r >= work.rows) break;
        Fragment<kTile> logits;
        OperandA<Mma, kTile> weights;
        Mma::gemm_nt(logits, B::strip(0, r), stage.tensor[0][r][0]);
        Softmax<Mma>& own = softmax[r];
        bool is_weighed = false;
        if constexpr (kIsSteady) {
          is_weighed = !p.exact_maximum && own.is_settled();
          if (is_weighed) {
            own.weigh_steadily(weights, logits, bias, stage.vectors[r], p.scale_log2);
            if (!own.adds_finite_sums(weights)) {
              own.weigh_logits(weights, logits, out[r]);
              own.add_to_sums(weights);
            }
          }
        }
        if constexpr (!Careful) {
          own.weigh_quickly(weights, logits, bias, stage.vectors[r], p.scale_log2);
          own.add_to_sums(weights);
        } else if (!is_weighed) {
          own.weigh_carefully(weights, logits, bias, stage.vectors[r], p.scale_log2, out[r]);
          own.add_to_sums(weights);
        }
        Mma::gemm_nn(out[r], weights, stage.tensor[1][r][0]);
      }
    });
  }

  // In a fully masked row every weight is one, so this only sums v.
  __device__ __forceinline__ void fully_masked_loop() {
    OperandA<Mma, kTile> ones;
    fill_with_ones<Mma>(ones);
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      softmax[r].set_fully_masked(p, work, min(r, work.rows - 1)), clear(out[r]);
    const auto v = B::cursor(p.v);
    auto& tiles = B::shared.stages[0].tensor[1];
#pragma unroll 1
    for (int key = 0; key < p.keys; key += kTile) {
      B::load(tiles, v, key, p.keys);
      B::await_loads(tiles);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r < work.rows) Mma::gemm_nn(out[r], ones, tiles[r][0]);
      }
      __syncthreads();
    }
  }
};

}  // namespace evo::attention
