// Hopper's forward pass: queries stay, and keys stream past.
#pragma once

#include "ops/attention/sm90/walk.cuh"
#include "ops/attention/softmax.cuh"

namespace evo::attention::sm90 {

template <class L>
struct Forward {
  using Mma = typename Consumer<L>::Mma;
  static constexpr int kRows = L::kRows, kSums = L::kWidth / 8;

  Consumer<L>& c;
  const AttentionParams& p = c.params.attention;
  const WorkTile& piece = c.work.piece;
  Softmax<Mma> softmax[kRows];

  __device__ __forceinline__ void run() {
    if (c.work.mode == Mode::quick) {
      quick();
    } else {
      Fragment<L::kWidth> out[kRows] = {};
      ptx::pin(out);
      c.work.mode == Mode::fully_masked ? fully_masked(out) : careful(out);
      // A failed quick attempt's results must not land after these.
      ptx::wait_for_stores();
      finish(out);
    }
  }

  // A logit costs a multiply-add, its exponential, and half a rounding and half a product with the
  // mask; the tensor cores take the sums.
  __device__ __forceinline__ void quick() {
    Fragment<L::kWidth + 8> out[kRows] = {};
    Fragment<L::kTile> logits[L::kSets], bias;
    OperandA<Mma, L::kTile> weights[L::kSets] = {};
    ptx::pin(out), ptx::pin(weights);
    const Steps steps{
        [](u32, int) {}, [&](int set, u32 stage, int r) { c.gemm_nt(logits[set], 0, stage, r); },
        [&](int set, u32 stage, int r) {
          if (L::kSets == 1) ptx::wgmma_wait<0>();
          ptx::pin(logits[set]);
          Softmax<Mma>::weigh_quickly(weights[set], logits[set], bias, c.vectors(stage, r),
                                      p.scale_log2);
          ptx::pin(weights[set]);
        },
        [&](int set, u32 stage, int r) { c.gemm_nn(out[r], weights[set], 1, stage, r); }};
    Walk<L>{c, bias}.template run<L::kSets>(p.queries, steps);
    ptx::pin(out);

    bool failed = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      softmax[r].sum[0] = out[r][kSums][0], softmax[r].sum[1] = out[r][kSums][2];
      failed |= r < piece.rows && !softmax[r].template stayed_in_range<L::kWidth>(out[r]);
    }
    if (failed && c.strip_token() < p.queries) c.have_piece_sent_again();
    finish(out);
  }

  __device__ __forceinline__ void careful(Fragment<L::kWidth> (&out)[kRows]) {
    Fragment<L::kTile> logits, bias;
    OperandA<Mma, L::kTile> weights = {};
    ptx::pin(weights);
    const Steps steps{[](u32, int) {},
                      [&](int, u32 stage, int r) { c.gemm_nt(logits, 0, stage, r); },
                      [&](int, u32 stage, int r) {
                        ptx::wgmma_wait<0>();
                        ptx::pin(logits), ptx::pin(out[r]);
                        softmax[r].weigh_carefully(weights, logits, bias, c.vectors(stage, r),
                                                   p.scale_log2, out[r]);
                        ptx::pin(weights), ptx::pin(out[r]);
                      },
                      [&](int, u32 stage, int r) { c.gemm_nn(out[r], weights, 1, stage, r); }};
    Walk<L>{c, bias}.template run<1>(p.queries, steps);
    ptx::pin(out);
  }

  __device__ __forceinline__ void fully_masked(Fragment<L::kWidth> (&out)[kRows]) {
    OperandA<Mma, L::kTile> ones;
    fill_with_ones<Mma>(ones);
    ptx::pin(ones);
    c.stream_flat([&](u32 stage) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) c.gemm_nn(out[r], ones, 1, stage, r);
    });
    ptx::pin(out);
#pragma unroll
    for (int r = 0; r < kRows; ++r) softmax[r].set_fully_masked(p, piece, min(r, piece.rows - 1));
  }

  template <int J>
  __device__ __forceinline__ void finish(const float (&out)[kRows][J][4]) const {
    c.begin_results();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      c.put_result(0, r, out[r], {softmax[r].normaliser(0), softmax[r].normaliser(1)});
    }
    c.template send_results<1>();
    Softmax<Mma>::save(softmax, p, piece, c.strip_token());
  }
};

}  // namespace evo::attention::sm90
