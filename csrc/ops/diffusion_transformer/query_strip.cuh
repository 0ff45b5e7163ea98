// A warp's part of attention, but for the two products: its queries, their softmax and their gate.
//
// Keys and values are read in their units, as they lie. The keys' units go into the queries, which
// each get a scale of their own, and the values' are in the next product's weights.
#pragma once

#include "device/fragment.cuh"
#include "ops/diffusion_transformer/line.cuh"

namespace evo::diffusion {

constexpr int kParts = kSplits ? 2 : 1;

template <class Mma, int Width>
class QueryStrip {
 protected:
  // A task has so many queries.
  __device__ __forceinline__ QueryStrip(const AttentionParams& params, int queries, u32 task)
      : p(params) {
    // A query's samples are neighbours, so that they share its bias in L2.
    const u32 blocks = ceil_div(p.tokens, queries), sample = task % p.samples;
    const u32 block = task / p.samples % blocks, plane = task / p.samples / blocks;
    place_ = {plane / p.heads, sample, plane % p.heads, block};
    first_line_ = i64{place_.complex * p.samples + sample} * p.tokens;
    first_query_ = block * queries + threadIdx.x / 32 * kStrip;
    column_ = place_.head * Width + Mma::lane() % 4 * 2, hidden_ = p.heads * Width;
  }

  __device__ __forceinline__ int query_of(int half) const {
    return first_query_ + 8 * half + Mma::lane() / 4;
  }

  template <class Element>
  static __device__ __forceinline__ void store_two(Element* place, float x, float y) {
    if constexpr (is_same<Element, float>) {
      *reinterpret_cast<float2*>(place) = make_float2(x, y);
    } else {
      *reinterpret_cast<u32*>(place) = Mma::pair(x, y);
    }
  }

  // The lane's pairs of one row, scaled to fill float16's range.
  __device__ __forceinline__ void read_queries(Floats<2> (&q)[Width / 8], int half,
                                               const Projection<>& projection,
                                               const float* key_units) {
    float largest = 0.0f;
#pragma unroll
    for (int j = 0; j < Width / 8; ++j) {
      q[j] = projection.template at<2>(8 * j) * read<2>(key_units, 8 * j);
      largest = fmaxf(largest, fmaxf(fabsf(q[j][0]), fabsf(q[j][1])));
    }
    const float unit = power_above(quad_max<Mma>(largest)) * (1.0f / kRange);
    scales_[half] = unit * p.scale_log2;
#pragma unroll
    for (int j = 0; j < Width / 8; ++j) q[j] = q[j] * tokenwise::filled<2>(inverse_of_power(unit));
  }

  static __device__ __forceinline__ void read_gates(Floats<2> (&gates)[Width / 8],
                                                    const Projection<>& projection) {
#pragma unroll
    for (int j = 0; j < Width / 8; ++j) gates[j] = sigmoids(projection.template unbiased<2>(8 * j));
  }

  // Of the lane's own part of each row.
  template <int J>
  static __device__ __forceinline__ Floats<2> largest_of(const float (&logits)[J][4]) {
    Floats<2> largest{logits[0][0], logits[0][2]};
#pragma unroll
    for (int n = 0; n < 4 * J; ++n) {
      largest[n / 2 % 2] = fmaxf(largest[n / 2 % 2], logits[n / 4][n % 4]);
    }
    return largest;
  }

  // Returns the factors that scale_out() must then be given.
  __device__ __forceinline__ Floats<2> raise_tops(Floats<2> largest) {
    Floats<2> factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = fmaxf(tops_[half], quad_max<Mma>(largest[half]));
      factors[half] = ptx::exp2(tops_[half] - top);
      tops_[half] = top, sums_[half] *= factors[half];
    }
    return factors;
  }

  __device__ __forceinline__ void scale_out(Floats<2> factors) {
#pragma unroll
    for (int n = 0; n < kParts * Width / 2; ++n) {
      out_[n / (Width / 2)][n % (Width / 2) / 4][n % 4] *= factors[n / 2 % 2];
    }
  }

  using Gates = Floats<2>[2][Width / 8];

  __device__ __forceinline__ void finish(const Gates& gates) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = ptx::reciprocal(quad_sum<Mma>(sums_[half]));
      Sum* const result = static_cast<Sum*>(p.result) + (first_line_ + query_of(half)) * hidden_;
#pragma unroll
      for (int j = 0; j < Width / 8; ++j) {
        Floats<2> value = gates[half][j];
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          float total = out_[0][j][2 * half + n];
          if constexpr (kSplits) total = fmaf(out_[1][j][2 * half + n], 1.0f / kLowScale, total);
          value[n] *= total * share;
        }
        if (query_of(half) < p.tokens) store_two(result + column_ + 8 * j, value[0], value[1]);
      }
    }
  }

  const AttentionParams& p;
  struct {
    u32 complex, sample, head, block;
  } place_;
  i64 first_line_;
  int first_query_, hidden_;
  int column_;  // the lane's first
  float scales_[2], tops_[2] = {-3e38f, -3e38f};
  float sums_[2] = {};                // of the lane's own weights
  Fragment<Width> out_[kParts] = {};  // the second is of the low products
};

}  // namespace evo::diffusion
