// The softmax's gradient for one strip, whose rows are queries or keys.
//
//   weight  = 2^(scale q . k + bias + mask - shift)
//   dweight = dout . v
//   dlogit  = weight (dweight - delta), where delta = dout . out
//   dq = scale dlogits k,  dk = scale dlogits^T q,  dv = weights^T dout
//
// The shift is the query's log-sum-exp: the forward pass's reference plus the log of its sum. With
// a huge reference, as when every key is at -1e9, one float would lose the second term. Such a
// query keeps it apart, as a residual, and needs the careful variant. Only that variant subtracts
// residuals and replaces False keys' logits, which matters to no other query.
#pragma once

#include "ops/attention/work_tile.cuh"

namespace evo::attention {

// Up to this reference, rounding the log-sum-exp to one float costs far less than rounding a weight
// to 16 bits. In bf16 it takes in a bias of -1e4.
template <class Mma>
constexpr float kLargestFoldedReference = is_same<typename Mma::Element, bf16> ? 16000.0f : 1024.0f;

// FMA does not round the weights to 16 bits, so nothing would hide the log-sum-exp's rounding.
template <class Mma>
constexpr bool kAlwaysCareful = !Mma::kTensorCores;

template <bool Careful>
__device__ __forceinline__ float rebuild_weight(float product, float scale, float bias, float mask,
                                                float shift, float residual) {
  const float logit = fmaf(product, scale, bias) + mask;
  if constexpr (!Careful) return ptx::exp2(logit - shift);
  const float exponent = ((mask == kFalseKey ? kFalseKeyLogit : logit) - shift) - residual;
  // The forward pass took a fully masked row's logits as equal. They may differ a little, so no
  // weight is allowed above one.
  return ptx::exp2(exponent > 0.0f ? 0.0f : exponent);
}

template <bool Careful>
__device__ __forceinline__ float logit_gradient(float weight, float dweight, float delta,
                                                float mask) {
  return Careful && mask == kFalseKey ? 0.0f : weight * (dweight - delta);
}

__device__ __forceinline__ const float2* saved_statistics(const AttentionParams& p,
                                                          const WorkTile& work, int r) {
  return reinterpret_cast<const float2*>(p.statistics) + work.head_index(p, r) * p.queries;
}

// Queries and rows past the end get no weight.
__device__ __forceinline__ float2 read_statistics(const AttentionParams& p, const WorkTile& work,
                                                  int r, int query) {
  if (r >= work.rows || query >= p.queries) return make_float2(0.0f, infinity());
  return __ldg(saved_statistics(p, work, r) + query);
}

// What is subtracted from a query's logits to rebuild its weights.
template <class Mma>
struct Normaliser {
  bool needs_residual;
  float shift, residual;

  __device__ __forceinline__ explicit Normaliser(float2 saved)
      : needs_residual(kAlwaysCareful<Mma> || !(fabsf(saved.x) <= kLargestFoldedReference<Mma>)),
        shift(needs_residual ? saved.x : saved.x + saved.y),
        residual(needs_residual ? saved.y : 0.0f) {}
};

// A strip of queries, in the dq kernel.
template <class Mma>
struct QueryStrip {
  float shift[2], residual[2], delta[2];

  // Finds the query terms of every row's strip, and saves them for the dk/dv kernel. Returns
  // whether any query needs a residual. `find_deltas()` sets each `delta`, and is called while the
  // statistics are being loaded. Lane t of each quad loads and stores for row t.
  template <int Rows, class FindDeltas>
  static __device__ __forceinline__ bool begin(QueryStrip (&strips)[Rows], const AttentionParams& p,
                                               const WorkTile& work, int first_query,
                                               FindDeltas find_deltas) {
    static_assert(Rows <= 4, "a quad has four lanes");
    const int row = Mma::lane() % 4, query = first_query + Mma::lane() / 4;
    const i64 head = work.head_index(p, row);
    float2 saved[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      saved[half] = read_statistics(p, work, row, query + 8 * half);
    }
    find_deltas();

    QueryStrip own;
    bool needs_residual = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Normaliser<Mma> normaliser(saved[half]);
      needs_residual |= normaliser.needs_residual;
      own.shift[half] = normaliser.shift, own.residual[half] = normaliser.residual;
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        strips[r].shift[half] = quad_pick<Mma>(own.shift[half], r);
        strips[r].residual[half] = quad_pick<Mma>(own.residual[half], r);
        if (r == 0 || r == row) own.delta[half] = strips[r].delta[half];
      }
    }
    needs_residual = __any_sync(kAllLanes, needs_residual);
    if (row < work.rows && first_query < p.padded_queries) {
      own.save_terms(p, head, first_query, needs_residual);
    }
    return needs_residual;
  }

  // Finds one tile's dlogits, and adds them to `dbias`.
  template <bool Careful, int J>
  __device__ __forceinline__ void differentiate(typename Mma::Pair (&dlogits)[J][2],
                                                float (&dbias)[J][4], const float (&products)[J][4],
                                                const float (&dweights)[J][4],
                                                const float (&bias)[J][4],
                                                const float (&mask)[J][2], float scale) const {
#pragma unroll
    for (int j = 0; j < J; ++j) {
      float gradient[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float key = mask[j][i % 2];
        const float weight = rebuild_weight<Careful>(products[j][i], scale, bias[j][i], key,
                                                     shift[i / 2], residual[i / 2]);
        gradient[i] = logit_gradient<Careful>(weight, dweights[j][i], delta[i / 2], key);
        dbias[j][i] += gradient[i];
      }
      dlogits[j][0] = Mma::pair(gradient[0], gradient[1]);
      dlogits[j][1] = Mma::pair(gradient[2], gradient[3]);
    }
  }

 private:
  __device__ __forceinline__ void save_terms(const AttentionParams& p, i64 head, int first_query,
                                             bool needs_residual) const {
    float* vectors = p.query_terms + head * kQueryTerms * p.padded_queries + first_query;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* own = vectors + column_order(Mma::lane() / 4 + 8 * half);
      own[kShift * p.padded_queries] = shift[half];
      own[kDelta * p.padded_queries] = delta[half];
      own[kResidual * p.padded_queries] = residual[half];
    }
    if (Mma::lane() < 4)
      p.needs_residual[(head * p.padded_queries + first_query) / kStrip] = needs_residual;
  }
};

// Whether a work tile of keys needs the careful variant. Called by a whole warp.
template <class Mma>
__device__ __forceinline__ bool keys_need_care(const AttentionParams& p, const WorkTile& work) {
  if (kAlwaysCareful<Mma> || p.dmask != nullptr) return true;
  const int strips = p.padded_queries / kStrip;
  u32 seen = 0;
  for (int i = threadIdx.x % 32; i < work.rows * strips; i += 32) {
    seen |= p.needs_residual[work.head_index(p, i / strips) * strips + i % strips];
  }
  return __any_sync(kAllLanes, seen);
}

// A strip of keys, in the dk/dv kernel. Only the careful variant sums dmask.
template <class Mma>
struct KeyStrip {
  float mask[2];
  float dmask[2] = {0.0f, 0.0f};

  __device__ __forceinline__ void load_mask(const AttentionParams& p, const WorkTile& work, int r,
                                            int first_key) {
    const float* row = work.mask(p, r, kAddends);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first_key + Mma::lane() / 4 + 8 * half;
      mask[half] = key < p.keys ? __ldg(row + column_order(key)) : -infinity();
    }
  }

  // Turns `products` into weights in place, and also rounds them. `query_terms` holds this tile's
  // shifts, deltas and residuals, one vector after another.
  template <bool Careful, int J>
  __device__ __forceinline__ void weigh(typename Mma::Pair (&rounded)[J][2],
                                        float (&products)[J][4], const float (&bias)[J][4],
                                        const float (&shift)[J][2], const float* query_terms,
                                        float scale) const {
    float residual[J][2] = {};
    if constexpr (Careful) read_columns<Mma>(residual, query_terms + kResidual * 8 * J);
#pragma unroll
    for (int j = 0; j < J; ++j) {
      float (&x)[4] = products[j];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[i] = rebuild_weight<Careful>(x[i], scale, bias[j][i], mask[i / 2], shift[j][i % 2],
                                       residual[j][i % 2]);
      }
      rounded[j][0] = Mma::pair(x[0], x[1]), rounded[j][1] = Mma::pair(x[2], x[3]);
    }
  }

  template <bool Careful, int J>
  __device__ __forceinline__ void differentiate(typename Mma::Pair (&dlogits)[J][2],
                                                const float (&weights)[J][4],
                                                const float (&dweights)[J][4],
                                                const float (&delta)[J][2]) {
#pragma unroll
    for (int j = 0; j < J; ++j) {
      float x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[i] = logit_gradient<Careful>(weights[j][i], dweights[j][i], delta[j][i % 2], mask[i / 2]);
        if constexpr (Careful) dmask[i / 2] += x[i];
      }
      dlogits[j][0] = Mma::pair(x[0], x[1]), dlogits[j][1] = Mma::pair(x[2], x[3]);
    }
  }

  __device__ __forceinline__ void store_dmask(const AttentionParams& p, const WorkTile& work, int r,
                                              int first_key) const {
    if (p.dmask == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = quad_sum<Mma>(dmask[half]);
      const int key = first_key + Mma::lane() / 4 + 8 * half;
      if (Mma::lane() % 4 == 0 && key < p.keys) {
        p.dmask[work.head_index(p, r) * p.keys + key] = total;
      }
    }
  }
};

}  // namespace evo::attention
