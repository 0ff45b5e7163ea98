// Hopper's backward passes. Each has a quick loop and a careful one, neither with a branch in its
// arithmetic.
#pragma once

#include "ops/attention/gradient.cuh"
#include "ops/attention/sm90/walk.cuh"

namespace evo::attention::sm90 {

// Queries stay and keys stream past: dq and dbias.
template <class L>
struct BackwardDq {
  using Mma = typename Consumer<L>::Mma;
  static constexpr int kRows = L::kRows, kJ = L::kTile / 8;

  Consumer<L>& c;
  const AttentionParams& p = c.params.attention;
  const WorkTile& piece = c.work.piece;
  QueryStrip<Mma> strips[kRows];

  __device__ __forceinline__ void run() {
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const int r = i / 2, half = i % 2;
      const float* own =
          L::query_terms(c.pieces.slot, r) + c.strip * kStrip + Mma::lane() / 4 + 8 * half;
      strips[r].shift[half] = own[kShift * L::kTokens];
      strips[r].delta[half] = own[kDelta * L::kTokens];
      strips[r].residual[half] = own[kResidual * L::kTokens];
    }
    c.work.mode == Mode::careful ? sweep<true, 1>() : sweep<false, L::kSets>();
  }

  template <bool Careful, int Sets>
  __device__ __forceinline__ void sweep() {
    const bool sums_dbias =
        p.dbias.data != nullptr && piece.rows > 0 && c.strip_token() < p.queries;
    // A tile's sums leave a little at a time during the next, so that nothing queues behind them.
    Fragment<L::kTile> leaving;
    bool is_leaving = false;
    float* sums = staged_strip(p.dbias, piece, c.strip_token(), p.padded_queries) +
                  piece.group * p.dbias_copy + (c.work.begin - L::kTile) * kStrip + 4 * Mma::lane();
    const auto send = [&](int j) { ptx::add_to_global_if(is_leaving, sums + 128 * j, leaving[j]); };

    Fragment<L::kWidth> dq[kRows] = {};
    Fragment<L::kTile> products[Sets], dweights[Sets], bias, dbias;
    OperandA<Mma, L::kTile> dlogits[Sets] = {};
    Columns<L::kTile> mask;
    ptx::pin(dq), ptx::pin(dlogits);
    const Steps steps{
        [&](u32 stage, int r) { read_columns<Mma>(mask, c.vectors(stage, r)); },
        [&](int set, u32 stage, int r) {
          c.gemm_nt(products[set], 0, stage, r);
          c.gemm_nt(dweights[set], 1, stage, r);
        },
        [&](int set, u32, int r) {
#pragma unroll
          for (int j = 0; j < kJ; ++j) {
            if (j * kRows / kJ == r) send(j);
          }
          if (Sets == 1) ptx::wgmma_wait<0>();
          ptx::pin(products[set]), ptx::pin(dweights[set]);
          if (r == 0) begin_sum(dbias);
          strips[r].template step<Careful>(dlogits[set], dbias, products[set], dweights[set], bias,
                                           mask, p.scale_log2);
          ptx::pin(dlogits[set]);
          if (r < kRows - 1) return;
#pragma unroll
          for (int i = 0; i < 4 * kJ; ++i) leaving[i / 4][i % 4] = dbias[i / 4][i % 4];
          is_leaving = sums_dbias;
          sums += L::kTile * kStrip;
        },
        [&](int set, u32 stage, int r) { c.gemm_nn(dq[r], dlogits[set], 0, stage, r); }};
    Walk<L>{c, bias}.template run<Sets>(p.queries, steps);
    ptx::pin(dq);

    c.begin_results();
#pragma unroll
    for (int r = 0; r < kRows; ++r) c.put_result(0, r, dq[r], {p.scale, p.scale});
    c.template send_results<1>();
#pragma unroll
    for (int j = 0; j < kJ; ++j) send(j);
  }
};

// Keys stay and queries stream past, so every fragment is transposed: dk, dv and dmask.
template <class L>
struct BackwardDkv {
  using Mma = typename Consumer<L>::Mma;

  Consumer<L>& c;
  const AttentionParams& p = c.params.attention;
  const WorkTile& piece = c.work.piece;

  __device__ __forceinline__ void run() {
    c.work.mode == Mode::careful ? sweep<true>() : sweep<false>();
  }

  // Two results leave no room for a second set of registers. Instead the arithmetic comes in two
  // halves, each of which waits only for the product that it needs.
  template <bool Careful>
  __device__ __forceinline__ void sweep() {
    KeyStrip<Mma> strips[L::kRows];
#pragma unroll
    for (int r = 0; r < L::kRows; ++r) {
      // A row past the end has no keys.
      strips[r].begin(p, piece, r, r < piece.rows ? c.strip_token() : p.keys);
    }
    // The quick loop leaves the mask out, since adding -0 is no operation, and applies it after.
    KeyStrip<Mma> unmasked{{-0.0f, -0.0f}};
    Fragment<L::kWidth> dk[L::kRows] = {}, dv[L::kRows] = {};
    Fragment<L::kTile> products, dweights, bias;
    OperandA<Mma, L::kTile> weights = {}, dlogits = {};
    Columns<L::kTile> shift, delta;
    ptx::pin(dk), ptx::pin(dv), ptx::pin(weights), ptx::pin(dlogits);
    const Steps steps{[&](u32 stage, int r) {
                        read_columns<Mma>(shift, c.vectors(stage, r) + kShift * L::kTile);
                      },
                      [&](int, u32 stage, int r) {
                        c.gemm_nt(products, 0, stage, r);
                        ptx::wgmma_commit();
                        c.gemm_nt(dweights, 1, stage, r);
                      },
                      [&](int, u32 stage, int r) {
                        KeyStrip<Mma>& strip = Careful ? strips[r] : unmasked;
                        const float* query_terms = c.vectors(stage, r);
                        ptx::wgmma_wait<1>();
                        ptx::pin(products), ptx::pin(weights);
                        read_columns<Mma>(delta, query_terms + kDelta * L::kTile);
                        strip.template weigh<Careful>(weights, products, bias, shift, query_terms,
                                                      p.scale_log2);
                        ptx::pin(weights);
                        c.issue([&] { c.gemm_nn(dv[r], weights, 1, stage, r); });
                        ptx::wgmma_wait<1>();
                        ptx::pin(dweights), ptx::pin(dlogits);
                        strip.template differentiate<Careful>(dlogits, products, dweights, delta);
                        ptx::pin(dlogits);
                      },
                      [&](int, u32 stage, int r) { c.gemm_nn(dk[r], dlogits, 0, stage, r); }};
    Walk<L>{c, bias}.template run<1>(p.keys, steps);
    ptx::pin(dk), ptx::pin(dv);

    // A failed quick attempt's results must not land after these.
    if (Careful) ptx::wait_for_stores();
    c.begin_results();
    bool failed = false;
#pragma unroll
    for (int r = 0; r < L::kRows; ++r) {
      const float (&mask)[2] = strips[r].mask;
      const bool kept[2] = {Careful || mask[0] == 0.0f, Careful || mask[1] == 0.0f};
      c.put_result(0, r, dk[r], {p.scale, p.scale}, kept);
      c.put_result(1, r, dv[r], {1.0f, 1.0f}, kept);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // A logit that could outweigh its mask has overflowed, and shows in every channel.
        const bool overflowed = !(fabsf(dv[r][0][2 * half]) < infinity());
        failed |= overflowed & !kept[half] & (mask[half] > kFalseKey) & (r < piece.rows);
      }
    }
    if (failed) c.have_piece_sent_again();
    c.template send_results<2>();
#pragma unroll
    for (int r = 0; r < L::kRows; ++r) {
      if (Careful && r < piece.rows) strips[r].save(p, piece, r, c.strip_token());
    }
  }
};

}  // namespace evo::attention::sm90
