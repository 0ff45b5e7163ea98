// The softmax of one strip of queries, whose weights are 2^(logit - reference).
//
// Any reference gives the same result, as long as the weights neither overflow nor underflow. The
// quick softmax keeps it at zero, so it needs no maximum, rescaling or branch, and checks the range
// at the end. The careful one is the usual online softmax, whose reference is the running maximum.
// It runs when that check fails, or when the quick one does not apply. Between them is the steady
// one, which keeps the reference that a careful tile left for as long as the weights fit.
#pragma once

#include "ops/attention/work_tile.cuh"

namespace evo::attention {

// Of the lane's part of one query's output.
template <int Width>
__device__ __forceinline__ float size_of(const float (*out)[4], int half) {
  float size = 0.0f;
#pragma unroll
  for (int j = 0; j < Width / 8; ++j) size += fabsf(out[j][2 * half]) + fabsf(out[j][2 * half + 1]);
  return size;
}

// The scale for each of a tile's J column groups. Left alone, the compiler puts a tile's FMAs
// first, while the special function unit waits. So given a zero that it cannot see, each pair of
// groups is made to depend on an exponential from Lag groups before.
template <int J, int Lag>
struct PacedScales {
  float scale;
  u32 zero;
  float at[J + Lag] = {};

  __device__ __forceinline__ float operator[](int j) const { return j < Lag ? scale : at[j]; }

  __device__ __forceinline__ void follow(int j, float weight) {
    if (j % 2 == 1) return;
    at[j + Lag] = at[j + Lag + 1] =
        __uint_as_float(__float_as_uint(scale) | (__float_as_uint(weight) & zero));
  }
};

template <class Mma>
struct Softmax {
  static constexpr bool kIsNarrow = is_same<typename Mma::Element, f16>;
  // Of the quick softmax.
  static constexpr float kSmallestSum = kIsNarrow ? 1.0f : 0x1p-90f, kLargestSum = 0x1p120f;

  float reference[2] = {0.0f, 0.0f};
  // The sum is of the weights after rounding, so that a dominant weight's rounding error cancels.
  float sum[2] = {0.0f, 0.0f};

  // Turns one tile of q k^T into weights, which the caller must add to `sum`. The mask is applied
  // last, as a factor, to two keys in one instruction. A masked weight that overflowed becomes NaN,
  // and so fails the range check.
  template <int J>
  static __device__ __forceinline__ void weigh_quickly(u32 (&weights)[J][2],
                                                       const float (&products)[J][4],
                                                       const float (&bias)[J][4],
                                                       const float* factors, float scale,
                                                       u32 zero = 0) {
    PacedScales<J, 3> scales{scale, zero};
    static_assert(J % 4 == 0, "factors come 32 columns at a time");
    const auto* own = reinterpret_cast<const Packet<u32, 4>*>(factors) + Mma::lane() % 4;
    Packet<u32, 4> keep;
#pragma unroll
    for (int j = 0; j < J; ++j) {
      if (j % 4 == 0) keep = own[2 * j];
      float x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] = ptx::exp2(fmaf(products[j][i], scales[j], bias[j][i]));
      scales.follow(j, x[0]);
      weights[j][0] = Mma::multiply(Mma::pair(x[0], x[1]), keep.at[j % 4]);
      weights[j][1] = Mma::multiply(Mma::pair(x[2], x[3]), keep.at[j % 4]);
    }
  }

  // The same for weights that stay floats, to which it is as cheap to add the mask.
  template <int J>
  static __device__ __forceinline__ void weigh_quickly(float2 (&weights)[J][2],
                                                       const float (&products)[J][4],
                                                       const float (&bias)[J][4], const float* mask,
                                                       float scale) {
    Columns<8 * J> keys;
    read_columns<Mma>(keys, mask);
#pragma unroll
    for (int j = 0; j < J; ++j) {
      float x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[i] = ptx::exp2(fmaf(products[j][i], scale, bias[j][i]) + keys[j][i % 2]);
      }
      weights[j][0] = Mma::pair(x[0], x[1]), weights[j][1] = Mma::pair(x[2], x[3]);
    }
  }

  // The quick softmax's range check. A sum must not overflow. Nor may it be so small that `out`,
  // which is not yet divided by it, has underflowed. In fp16 the weights can underflow too, so the
  // sum must be at least 1: each weight is then no smaller than it would be when normalised.
  template <int Width>
  __device__ __forceinline__ bool stayed_in_range(const float (*out)[4]) const {
    bool in_range = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float size = size_of<Width>(out, half);
      in_range &= (sum[half] >= kSmallestSum) & (sum[half] <= kLargestSum) & (size < infinity()) &
                  ((sum[half] >= 0x1p-4f) | (size >= 0x1p-100f));
    }
    return in_range;
  }

  // A guess, from the sums of another softmax, at whether the quick one would have stayed in range.
  __device__ __forceinline__ bool looks_tame() const {
    bool is_tame = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = sum[half] * ptx::exp2(reference[half]);
      is_tame &= (total >= kSmallestSum) & (total <= (kIsNarrow ? 0x1p16f : kLargestSum));
    }
    return is_tame;
  }

  // Whether the warp may take a steady step. Each reference is then a logit of its query's own, so
  // the sum is at least 1 and no weight that matters underflows. It is also so far above a False
  // key's logit that such a key needs no replacing.
  __device__ __forceinline__ bool is_settled() const {
    return __all_sync(kAllLanes, (sum[0] > 0.0f) & (sum[1] > 0.0f) &
                                     (fminf(reference[0], reference[1]) > kMaskedOut));
  }

  // Turns one tile of q k^T into logits and their weights. If any of those is too large, the caller
  // must weigh the logits again. Gives the bits of the largest exponent from group First on, or 0.
  template <int First = 0, int J>
  __device__ __forceinline__ int weigh_steadily(u32 (&weights)[J][2], float (&logits)[J][4],
                                                const float (&bias)[J][4], const float* mask,
                                                float scale, u32 zero = 0) const {
    PacedScales<J, 2> scales{scale, zero};
    int top = 0;
    float keys[4];
#pragma unroll
    for (int j = 0; j < J; ++j) {
      if (j % 2 == 0) read_columns<Mma>(keys, mask, j);
      float x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        logits[j][i] = fmaf(logits[j][i], scales[j], bias[j][i]) + keys[j % 2 * 2 + i % 2];
        x[i] = logits[j][i] - reference[i / 2];
        if (j >= First) top = max(top, __float_as_int(x[i]));
        x[i] = ptx::exp2(x[i]);
      }
      scales.follow(j, x[0]);
      weights[j][0] = Mma::pair(x[0], x[1]), weights[j][1] = Mma::pair(x[2], x[3]);
    }
    return top;
  }

  // Turns one tile of q k^T into weights, which the caller must add to `sum`, and rescales `out`.
  // Gives whether the lane's queries are then settled.
  template <int J, int OutJ>
  __device__ __forceinline__ bool weigh_carefully(typename Mma::Pair (&weights)[J][2],
                                                  float (&logits)[J][4], const float (&bias)[J][4],
                                                  const float* mask, float scale,
                                                  float (&out)[OutJ][4]) {
    add_biases(logits, bias, mask, scale);
    return weigh_logits(weights, logits, out);
  }

  // The same for logits that have their biases.
  template <int J, int OutJ>
  __device__ __forceinline__ bool weigh_logits(typename Mma::Pair (&weights)[J][2],
                                               const float (&logits)[J][4], float (&out)[OutJ][4]) {
    const bool has_references = follow_maximum(logits, out);
    exponentiate(weights, logits);
    return has_references;
  }

  template <int J>
  __device__ __forceinline__ void add_to_sums(const typename Mma::Pair (&weights)[J][2]) {
    float tile_sum[2];
    Mma::row_sums(tile_sum, weights);
    sum[0] += tile_sum[0], sum[1] += tile_sum[1];
  }

  // The same, unless one of the warp's weights has overflowed.
  template <int J>
  __device__ __forceinline__ bool adds_finite_sums(const u32 (&weights)[J][2]) {
    float tile_sum[2];
    Mma::row_sums(tile_sum, weights);
    if (!__all_sync(kAllLanes, tile_sum[0] + tile_sum[1] < infinity())) return false;
    sum[0] += tile_sum[0], sum[1] += tile_sum[1];
    return true;
  }

  // Sets the state that a fully masked row ends in, with every weight equal to one.
  __device__ __forceinline__ void set_fully_masked(const AttentionParams& p, const WorkTile& work,
                                                   int r) {
    reference[0] = reference[1] = p.summaries[work.row_index(p, r)].level;
    sum[0] = sum[1] = p.keys;
  }

  __device__ __forceinline__ float normaliser(int half) const {
    return sum[half] == 0.0f ? 0.0f : ptx::reciprocal(sum[half]);
  }

  // Saves the statistics for the backward pass. All lanes of a quad hold the same values, so lane t
  // writes those of the work tile's row t.
  template <int Rows>
  static __device__ __forceinline__ void save(const Softmax (&rows)[Rows], const AttentionParams& p,
                                              const WorkTile& work, int first_query) {
    static_assert(Rows <= 4, "a quad has four lanes");
    const int own = Mma::lane() % 4;
    if (p.statistics == nullptr || own >= work.rows) return;
    float2* saved = reinterpret_cast<float2*>(p.statistics) + work.head_index(p, own) * p.queries;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float shift = rows[0].reference[half], total = rows[0].sum[half];
#pragma unroll
      for (int r = 1; r < Rows; ++r) {
        if (own == r) shift = rows[r].reference[half], total = rows[r].sum[half];
      }
      const int query = first_query + Mma::lane() / 4 + 8 * half;
      if (query >= p.queries) break;
      saved[query] =
          total == 0.0f ? make_float2(0.0f, infinity()) : make_float2(shift, log2f(total));
    }
  }

 private:
  template <int J>
  __device__ __forceinline__ void exponentiate(typename Mma::Pair (&weights)[J][2],
                                               const float (&logits)[J][4]) const {
#pragma unroll
    for (int i = 0; i < 2 * J; ++i) {
      const int j = i / 2, half = i % 2;
      weights[j][half] = Mma::pair(ptx::exp2(logits[j][2 * half] - reference[half]),
                                   ptx::exp2(logits[j][2 * half + 1] - reference[half]));
    }
  }

  template <int J>
  static __device__ __forceinline__ void add_biases(float (&logits)[J][4],
                                                    const float (&bias)[J][4], const float* mask,
                                                    float scale) {
#pragma unroll
    for (int j = 0; j < J; j += 2) {
      float keys[4];
      read_columns<Mma>(keys, mask, j);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& logit = logits[j + i / 4][i % 4];
        const float key = keys[i / 4 * 2 + i % 2];
        logit = fmaf(logit, scale, bias[j + i / 4][i % 4]) + key;
        if (key == kFalseKey) logit = kFalseKeyLogit;
      }
    }
  }

  template <int J, int OutJ>
  __device__ __forceinline__ bool follow_maximum(const float (&logits)[J][4],
                                                 float (&out)[OutJ][4]) {
    bool has_references = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool empty = sum[half] == 0.0f;
      float top = empty ? -infinity() : reference[half];
#pragma unroll
      for (int j = 0; j < J; ++j) {
        top = fmaxf(top, fmaxf(logits[j][2 * half], logits[j][2 * half + 1]));
      }
      top = quad_max<Mma>(top);
      has_references &= top > kMaskedOut;
      if (top == -infinity()) top = 0.0f;
      const float factor = empty ? 1.0f : ptx::exp2(reference[half] - top);
      reference[half] = top;
      sum[half] *= factor;
#pragma unroll
      for (int j = 0; j < OutJ; ++j) {
        out[j][2 * half] *= factor;
        out[j][2 * half + 1] *= factor;
      }
    }
    return has_references;
  }
};

template <class Mma, int J>
__device__ __forceinline__ void fill_with_ones(typename Mma::Pair (&weights)[J][2]) {
#pragma unroll
  for (int j = 0; j < J; ++j) weights[j][0] = weights[j][1] = Mma::pair(1.0f, 1.0f);
}

}  // namespace evo::attention
