// Hopper's forward pass: queries stay, and keys stream past.
#pragma once

#include "ops/attention/softmax.cuh"
#include "ops/attention/sm90/walk.cuh"

namespace evo::hopper {

template <class L>
struct Forward {
  using Engine = typename Consumer<L>::Engine;
  static constexpr int kRows = L::kRows, kSums = L::kWidth / 8;

  Consumer<L>& c;
  const AttentionParams& p = c.params.attention;
  const Piece& piece = c.work.piece;
  Softmax<Engine> softmax[kRows];

  __device__ __forceinline__ void run() {
    if (c.work.mode == Mode::quick) {
      quick();
    } else {
      Fragment<L::kWidth> out[kRows] = {};
      ptx::pin(out);
      c.work.mode == Mode::flat ? flat(out) : careful(out);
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
    Weights<Engine, L::kTile> weights[L::kSets] = {};
    ptx::pin(out), ptx::pin(weights);
    const Steps steps{[](u32, int) {},
                      [&](int set, u32 stage, int r) { c.dot(logits[set], 0, stage, r); },
                      [&](int set, u32 stage, int r) {
                        if (L::kSets == 1) ptx::wgmma_wait<0>();
                        ptx::pin(logits[set]);
                        Softmax<Engine>::weigh_quickly(weights[set], logits[set], bias,
                                                       c.vectors(stage, r), p.scale_log2);
                        ptx::pin(weights[set]);
                      },
                      [&](int set, u32 stage, int r) { c.mix(out[r], weights[set], 1, stage, r); }};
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
    Weights<Engine, L::kTile> weights = {};
    ptx::pin(weights);
    const Steps steps{[](u32, int) {}, [&](int, u32 stage, int r) { c.dot(logits, 0, stage, r); },
                      [&](int, u32 stage, int r) {
                        ptx::wgmma_wait<0>();
                        ptx::pin(logits), ptx::pin(out[r]);
                        softmax[r].weigh_carefully(weights, logits, bias, c.vectors(stage, r),
                                                   p.scale_log2, out[r]);
                        ptx::pin(weights), ptx::pin(out[r]);
                      },
                      [&](int, u32 stage, int r) { c.mix(out[r], weights, 1, stage, r); }};
    Walk<L>{c, bias}.template run<1>(p.queries, steps);
    ptx::pin(out);
  }

  __device__ __forceinline__ void flat(Fragment<L::kWidth> (&out)[kRows]) {
    Weights<Engine, L::kTile> ones;
    fill_with_ones<Engine>(ones);
    ptx::pin(ones);
    c.stream_flat([&](u32 stage) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) c.mix(out[r], ones, 1, stage, r);
    });
    ptx::pin(out);
#pragma unroll
    for (int r = 0; r < kRows; ++r) softmax[r].flatten(p, piece, min(r, piece.rows - 1));
  }

  template <int J>
  __device__ __forceinline__ void finish(const float (&out)[kRows][J][4]) const {
    c.begin_results();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      c.put_result(0, r, out[r], {softmax[r].normaliser(0), softmax[r].normaliser(1)});
    }
    c.template send_results<1>();
    Softmax<Engine>::save(softmax, p, piece, c.strip_token());
  }
};

}  // namespace evo::hopper
