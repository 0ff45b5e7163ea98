// The portable backward, in two passes so that only the bias gradient is summed across blocks.
#pragma once

#include "ops/attention/gradient.cuh"
#include "ops/attention/warp_mma/block.cuh"
#include "ops/attention/warp_mma/delta.cuh"

namespace evo {

// Queries stay and keys stream past: dq and dbias.
template <class Unit>
struct BackwardQueries : Block<Unit, Pass::queries> {
  using B = Block<Unit, Pass::queries>;
  using Engine = typename Unit::Engine;
  using B::B, B::p, B::piece, B::kRows, B::kTile, B::kWidth;

  QueryStrip<Engine> strips[kRows];
  Fragment<kWidth> dq[kRows] = {};

  __device__ __forceinline__ void run() {
    B::load_stationary(0, p.q, p.queries);
    B::load_stationary(1, p.dout, p.queries);
    const KeyRange keys = find_keys<kRows>(p, piece, B::kTokens);
    const bool unusual =
        QueryStrip<Engine>::begin(strips, p, piece, B::strip_token(), [&] { find_deltas(); });
    kAlwaysCareful<Engine> || __syncthreads_or(unusual) ? sweep<true>(keys) : sweep<false>(keys);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r < piece.rows) B::store(p.dq, 0, r, p.queries, dq[r], p.scale, p.scale);
    }
    if (Unit::kSingle) clear_skipped_dbias(keys);
  }

  // All loads come first, so that their latencies overlap.
  __device__ __forceinline__ void find_deltas() {
    float shares[kRows][2];
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const int r = i / 2, query = B::strip_token() + Engine::lane() / 4 + 8 * (i % 2);
      const float share = share_of_delta<Engine, kWidth>(p, piece, min(r, piece.rows - 1),
                                                         min(query, p.queries - 1));
      shares[r][i % 2] = query < p.queries && r < piece.rows ? share : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      strips[i / 2].delta[i % 2] = quad_sum<Engine>(shares[i / 2][i % 2]);
    }
  }

  __device__ __forceinline__ void write_dbias(const Fragment<kTile>& dbias, int first_key) const {
    const Tensor& target = p.direct_dbias;
    if (target.data == nullptr) return;
    const int query = B::strip_token() + Engine::lane() / 4;
    const int key = first_key + Engine::lane() % 4 * 2;
    auto* own =
        piece.template origin<typename B::T>(target, 0) + query * target.token + key * target.last;
    write_fragment(own, target, p.queries - query, p.keys - key, dbias);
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
  __device__ __forceinline__ void sweep(const KeyRange& keys) {
    float* sums = staged_strip(p.dbias, piece, B::strip_token(), p.padded_queries) +
                  piece.group * p.dbias_copy + Engine::lane();
    const auto source = B::key_source(kAddends);
    Fragment<kTile> bias;
    B::stream(keys.begin, keys.end, p.queries, source, bias,
              [&](const typename B::Stage& stage, int key) {
                Fragment<kTile> dbias;
                begin_sum(dbias);
#pragma unroll
                for (int r = 0; r < kRows; ++r) {
                  if (r > 0 && r >= piece.rows) break;
                  Fragment<kTile> products, dweights;
                  Weights<Engine, kTile> dlogits;
                  Engine::dot(products, B::strip(0, r), stage.tensor[0][r][0]);
                  Engine::dot(dweights, B::strip(1, r), stage.tensor[1][r][0]);
                  Columns<kTile> mask;
                  read_columns<Engine>(mask, stage.vectors[r]);
                  strips[r].template step<Careful>(dlogits, dbias, products, dweights, bias, mask,
                                                   p.scale_log2);
                  Engine::mix(dq[r], dlogits, stage.tensor[0][r][0]);
                }
                if (Unit::kSingle) return write_dbias(dbias, key);
                if (p.dbias.data == nullptr) return;
#pragma unroll
                for (int i = 0; i < kTile / 2; ++i) {
                  ptx::add_to_global(sums + key * kStrip + 32 * i, dbias[i / 4][i % 4]);
                }
              });
  }
};

// Keys stay and queries stream past, so every fragment is transposed: dk, dv and dmask.
template <class Unit>
struct BackwardKeys : Block<Unit, Pass::keys> {
  using B = Block<Unit, Pass::keys>;
  using Engine = typename Unit::Engine;
  using B::B, B::p, B::piece, B::kRows, B::kTile, B::kWidth;

  KeyStrip<Engine> strips[kRows];
  Fragment<kWidth> dk[kRows] = {}, dv[kRows] = {};

  __device__ __forceinline__ void run() {
    B::load_stationary(0, p.k, p.keys);
    B::load_stationary(1, p.v, p.keys);
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      strips[r].begin(p, piece, min(r, piece.rows - 1), B::strip_token());
    const int end = keys_are_buried<kRows>(p, piece, B::kTokens) ? 0 : p.queries;
    keys_need_care<Engine>(p, piece) ? sweep<true>(end) : sweep<false>(end);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r >= piece.rows) break;
      B::store(p.dk, 0, r, p.keys, dk[r], p.scale, p.scale);
      B::store(p.dv, 1, r, p.keys, dv[r], 1.0f, 1.0f);
    }
  }

  template <bool Careful>
  __device__ __forceinline__ void sweep(int end) {
    const auto source = B::query_source();
    Fragment<kTile> bias;
    B::stream(0, end, p.keys, source, bias, [&](const typename B::Stage& stage, int) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r > 0 && r >= piece.rows) break;
        Fragment<kTile> products, dweights;
        Weights<Engine, kTile> weights, dlogits;
        Engine::dot(products, B::strip(0, r), stage.tensor[0][r][0]);
        Engine::dot(dweights, B::strip(1, r), stage.tensor[1][r][0]);
        Columns<kTile> shift, delta;
        read_columns<Engine>(shift, stage.vectors[r] + kShift * kTile);
        strips[r].template weigh<Careful>(weights, products, bias, shift, stage.vectors[r],
                                          p.scale_log2);
        read_columns<Engine>(delta, stage.vectors[r] + kDelta * kTile);
        strips[r].template differentiate<Careful>(dlogits, products, dweights, delta);
        Engine::mix(dv[r], weights, stage.tensor[1][r][0]);
        Engine::mix(dk[r], dlogits, stage.tensor[0][r][0]);
      }
    });
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (Careful && r < piece.rows) strips[r].save(p, piece, r, B::strip_token());
    }
  }
};

}  // namespace evo
