// delta = dout . out for one query, read straight from global memory.
#pragma once

#include "ops/attention/piece.cuh"

namespace evo {

// TF32 rounds the factors of dweights, and delta cancels against those only if it does the same.
template <class Engine>
__device__ __forceinline__ float as_multiplied(float x) {
  if constexpr (is_same<typename Engine::Element, float>) return Engine::pair(x, x).x;
  return x;
}

// Each lane of a quad takes a quarter of the channels.
template <class Engine, int Width>
__device__ __forceinline__ float share_of_delta(const AttentionParams& p, const Piece& piece, int r,
                                                int query) {
  using T = typename Engine::Element;
  const T* dout = piece.origin<T>(p.dout, r) + query * p.dout.token;
  const T* out = piece.origin<T>(p.out, r) + query * p.out.token;
  float dot = 0.0f;
  if (p.vectorised) {
    constexpr int kChunk = Width * sizeof(T) < 64 ? Width / 4 : 16 / sizeof(T);
#pragma unroll
    for (int step = 0; step < Width; step += 4 * kChunk) {
      const int channel = step + Engine::lane() % 4 * kChunk;
      float a[kChunk], b[kChunk], sum = dot;
      read_floats(a, dout + min(channel, p.width - kChunk));
      read_floats(b, out + min(channel, p.width - kChunk));
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        sum = fmaf(as_multiplied<Engine>(a[i]), as_multiplied<Engine>(b[i]), sum);
      if (channel < p.width) dot = sum;
    }
  } else {
#pragma unroll 1
    for (int channel = Engine::lane() % 4; channel < p.width; channel += 4) {
      dot = fmaf(as_multiplied<Engine>(widen(dout[channel * p.dout.last])),
                 as_multiplied<Engine>(widen(out[channel * p.out.last])), dot);
    }
  }
  return dot;
}

}  // namespace evo
