// delta = dout . out for one query, read straight from global memory.
#pragma once

#include "ops/attention/work_tile.cuh"

namespace evo::attention {

// TF32 products round their inputs. delta is subtracted from such a product, so dout must be
// rounded alike, or the two would not cancel. `out` is a mean of values that were rounded already.
template <class Mma>
__device__ __forceinline__ float as_multiplied(float x) {
  if constexpr (is_same<typename Mma::Element, float>) return Mma::pair(x, x).x;
  return x;
}

// Each lane of a quad takes a quarter of the channels.
template <class Mma, int Width>
__device__ __forceinline__ float share_of_delta(const AttentionParams& p, const WorkTile& work,
                                                int r, int query) {
  using T = typename Mma::Element;
  const T* dout = work.origin<T>(p.dout, r) + query * p.dout.token;
  const T* out = work.origin<T>(p.out, r) + query * p.out.token;
  float dot = 0.0f;
  if (p.vectorised) {
    constexpr int kChunk = Width * sizeof(T) < 64 ? Width / 4 : 16 / sizeof(T);
#pragma unroll
    for (int step = 0; step < Width; step += 4 * kChunk) {
      const int channel = step + Mma::lane() % 4 * kChunk;
      float a[kChunk], b[kChunk], sum = dot;
      read_floats(a, dout + min(channel, p.width - kChunk));
      read_floats(b, out + min(channel, p.width - kChunk));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sum = fmaf(as_multiplied<Mma>(a[i]), b[i], sum);
      if (channel < p.width) dot = sum;
    }
  } else {
#pragma unroll 1
    for (int channel = Mma::lane() % 4; channel < p.width; channel += 4) {
      dot = fmaf(as_multiplied<Mma>(widen(dout[channel * p.dout.last])),
                 widen(out[channel * p.out.last]), dot);
    }
  }
  return dot;
}

}  // namespace evo::attention
