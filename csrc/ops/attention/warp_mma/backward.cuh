// The warp MMA backward kernels. With one for dq and one for dk and dv, only the bias gradient has
// to be summed across blocks. gradient.cuh has the formulas.
#pragma once

#include "ops/attention/gradient.cuh"
#include "ops/attention/warp_mma/block.cuh"
#include "ops/attention/warp_mma/delta.cuh"

namespace evo::attention {

// Yields dq and dbias. Queries stay in shared memory, and keys stream past.
template <class Config>
struct BackwardDq : Block<Config, Kernel::dq> {
  using B = Block<Config, Kernel::dq>;
  using Mma = typename Config::Mma;
  using B::B, B::p, B::work, B::kRows, B::kTile, B::kWidth;

  QueryStrip<Mma> strips[kRows];
  Fragment<kWidth> dq[kRows] = {};

  __device__ __forceinline__ void run() {
    B::load_stationary(0, p.q, p.queries);
    B::load_stationary(1, p.dout, p.queries);
    const KeyRange keys = find_keys<kRows>(p, work, B::kTokens);
    const bool needs_residual =
        QueryStrip<Mma>::begin(strips, p, work, B::strip_token(), [&] { find_deltas(); });
    kAlwaysCareful<Mma> || __syncthreads_or(needs_residual) ? loop<true>(keys) : loop<false>(keys);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r < work.rows) B::store(p.dq, 0, r, p.queries, dq[r], p.scale, p.scale);
    }
    if (Config::kSingle) clear_skipped_dbias(keys);
  }

  // All loads come first, so that their latencies overlap.
  __device__ __forceinline__ void find_deltas() {
    float shares[kRows][2];
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const int r = i / 2, query = B::strip_token() + Mma::lane() / 4 + 8 * (i % 2);
      const float share =
          share_of_delta<Mma, kWidth>(p, work, min(r, work.rows - 1), min(query, p.queries - 1));
      shares[r][i % 2] = query < p.queries && r < work.rows ? share : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      strips[i / 2].delta[i % 2] = quad_sum<Mma>(shares[i / 2][i % 2]);
    }
  }

  // If no two rows share the bias, its gradient needs no sum and goes straight to the caller.
  __device__ __forceinline__ void write_dbias(const Fragment<kTile>& dbias, int first_key) const {
    const Tensor& target = p.direct_dbias;
    if (target.data == nullptr) return;
    const int query = B::strip_token() + Mma::lane() / 4;
    const int key = first_key + Mma::lane() % 4 * 2;
    auto* own =
        work.template origin<typename B::T>(target, 0) + query * target.token + key * target.last;
    write_fragment(own, target.token, target.last, p.queries - query, p.keys - key, dbias);
  }

  __device__ __forceinline__ void clear_skipped_dbias(const KeyRange& keys) const {
    const Fragment<kTile> zeros = {};
#pragma unroll 1
    for (int key = 0; key < p.keys; key += kTile) {
      if (key + kTile <= keys.begin || key >= keys.end) write_dbias(zeros, key);
    }
  }

  // The bias gradient is summed over the rows before it goes to memory.
  template <bool Careful>
  __device__ __forceinline__ void loop(const KeyRange& keys) {
    float* sums = staged_strip(p.dbias, work, B::strip_token(), p.padded_queries) +
                  work.group * p.dbias_copy + Mma::lane();
    const auto source = B::key_source(kAddends);
    Fragment<kTile> bias;
    B::stream(keys.begin, keys.end, p.queries, source, bias,
              [&](const typename B::Stage& stage, int key) {
                Fragment<kTile> dbias;
                begin_sum(dbias);
#pragma unroll
                for (int r = 0; r < kRows; ++r) {
                  if (r > 0 && r >= work.rows) break;
                  Fragment<kTile> products, dweights;
                  OperandA<Mma, kTile> dlogits;
                  Mma::gemm_nt(products, B::strip(0, r), stage.tensor[0][r][0]);
                  Mma::gemm_nt(dweights, B::strip(1, r), stage.tensor[1][r][0]);
                  Columns<kTile> mask;
                  read_columns<Mma>(mask, stage.vectors[r]);
                  strips[r].template differentiate<Careful>(dlogits, dbias, products, dweights,
                                                            bias, mask, p.scale_log2);
                  Mma::gemm_nn(dq[r], dlogits, stage.tensor[0][r][0]);
                }
                if (Config::kSingle) return write_dbias(dbias, key);
                if (p.dbias.data == nullptr) return;
#pragma unroll
                for (int i = 0; i < kTile / 2; ++i) {
                  ptx::add_to_global(sums + key * kStrip + 32 * i, dbias[i / 4][i % 4]);
                }
              });
  }
};

// Yields dk, dv and dmask. Keys stay in shared memory and queries stream past, so every fragment is
// transposed: its rows are keys, and its columns are queries.
template <class Config>
struct BackwardDkv : Block<Config, Kernel::dkv> {
  using B = Block<Config, Kernel::dkv>;
  using Mma = typename Config::Mma;
  using B::B, B::p, B::work, B::kRows, B::kTile, B::kWidth;

  KeyStrip<Mma> strips[kRows];
  Fragment<kWidth> dk[kRows] = {}, dv[kRows] = {};

  __device__ __forceinline__ void run() {
    B::load_stationary(0, p.k, p.keys);
    B::load_stationary(1, p.v, p.keys);
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      strips[r].load_mask(p, work, min(r, work.rows - 1), B::strip_token());
    const int end = keys_are_masked_out<kRows>(p, work, B::kTokens) ? 0 : p.queries;
    keys_need_care<Mma>(p, work) ? loop<true>(end) : loop<false>(end);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r >= work.rows) break;
      B::store(p.dk, 0, r, p.keys, dk[r], p.scale, p.scale);
      B::store(p.dv, 1, r, p.keys, dv[r], 1.0f, 1.0f);
    }
  }

  template <bool Careful>
  __device__ __forceinline__ void loop(int end) {
    const auto source = B::query_source();
    const auto k = B::lasting_strips(0), v = B::lasting_strips(1);
    Fragment<kTile> bias;
    B::stream(0, end, p.keys, source, bias, [&](const typename B::Stage& stage, int) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r > 0 && r >= work.rows) break;
        Fragment<kTile> products, dweights;
        OperandA<Mma, kTile> weights, dlogits;
        Mma::gemm_nt(products, k(r), stage.tensor[0][r][0]);
        Mma::gemm_nt(dweights, v(r), stage.tensor[1][r][0]);
        Columns<kTile> shift, delta;
        read_columns<Mma>(shift, stage.vectors[r] + kShift * kTile);
        strips[r].template weigh<Careful>(weights, products, bias, shift, stage.vectors[r],
                                          p.scale_log2);
        read_columns<Mma>(delta, stage.vectors[r] + kDelta * kTile);
        strips[r].template differentiate<Careful>(dlogits, products, dweights, delta);
        Mma::gemm_nn(dv[r], weights, stage.tensor[1][r][0]);
        Mma::gemm_nn(dk[r], dlogits, stage.tensor[0][r][0]);
      }
    });
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (Careful && r < work.rows) strips[r].store_dmask(p, work, r, B::strip_token());
    }
  }
};

}  // namespace evo::attention
