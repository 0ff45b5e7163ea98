// Stages the pair bias of every head of every layer, once for a whole prediction.
//
// It takes in the mask, is in base 2, and has each row's maximum at 0, where float16 is finest. A
// tile's row has its keys in the order that a quad holds them, so a lane's eight are one load.
#pragma once

#include "ops/diffusion_transformer/line.cuh"

namespace evo::diffusion {

// A thread takes one row of one plane. The planes are innermost, so a warp reads whole sectors.
template <class T>
__device__ __forceinline__ void stage_bias(const BiasParams& p) {
  const i64 index = i64{blockIdx.x} * kBiasShape.threads + threadIdx.x;
  const int row = index / p.planes, plane = index % p.planes;
  if (row >= round_up(p.rows, kWindow)) return;
  const int source = min(row, p.rows - 1), tiles = round_up(p.keys, kPaddedKeys) / kTileKeys;
  const T* const pair = static_cast<const T*>(p.pair) + i64{source} * p.keys * p.key_pitch + plane;
  const float* const mask = p.mask ? p.mask + source / p.window * p.keys : nullptr;
  const auto addend = [&](int key) {
    key = min(key, p.keys - 1);
    return widen(pair[i64{key} * p.key_pitch]) + (mask ? mask[key] : 0.0f);
  };

  float top = -infinity();
  for (int first = 0; first < p.keys; first += kTileKeys) {
#pragma unroll
    for (int key = 0; key < kTileKeys; ++key) top = fmaxf(top, addend(first + key));
  }
  const i64 start = plane * p.plane_pitch + i64{row / kWindow} * tiles * kTileValues;
  for (int tile = 0; tile < tiles; ++tile) {
    Floats<kTileKeys> values;
#pragma unroll
    for (int i = 0; i < kTileKeys; ++i) {
      const int key = tile * kTileKeys + (i & 6) * 4 + i / 8 * 2 + i % 2;
      const float value = (addend(key) - top) * kLog2e;
      values[i] = key < p.keys ? value : -infinity();
    }
    tokenwise::store<Sum>(p.result, start + tile * kTileValues + row % kWindow * kTileKeys, values);
  }
}

}  // namespace evo::diffusion
