// Stages the pair bias. Each block converts one 64x64 tile.
#pragma once

#include "ops/attention/staged.cuh"

namespace evo::attention {

// Packs two floats as 16-bit values. They were widened from T, so nothing is lost.
template <class T>
__device__ __forceinline__ u32 pack(float low, float high) {
  if (is_same<T, f16>) return round_f16_pair(low, high);
  return __float_as_uint(low) >> 16 | (__float_as_uint(high) & 0xffff0000u);
}

// Writes the lane's part of one staged strip. Returns whether it holds an outlier.
template <class T, int J>
__device__ __forceinline__ bool write_staged(float* strip, bool packed,
                                             const float (&values)[J][4]) {
  float* own = strip + 4 * (threadIdx.x % 32);
  if (sizeof(T) == 2 && packed) {
#pragma unroll
    for (int j = 0; j < J; j += 2) {
      Packet<u32, 4> packet;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = values[j + i / 2] + i % 2 * 2;
        packet.at[i] = pack<T>(pair[0], pair[1]);
      }
      reinterpret_cast<Packet<u32, 4>*>(own)[16 * j] = packet;
    }
  } else {
#pragma unroll
    for (int j = 0; j < J; ++j) {
      Packet<float, 4> packet;
#pragma unroll
      for (int i = 0; i < 4; ++i) packet.at[i] = values[j][i] * kLog2e;
      reinterpret_cast<Packet<float, 4>*>(own)[32 * j] = packet;
    }
  }
  bool outliers = false;
#pragma unroll
  for (int n = 0; n < 4 * J; ++n) outliers |= !(fabsf(values[n / 4][n % 4]) < kOutlier / kLog2e);
  return outliers;
}

// One element of the bias for each of Heads adjacent heads. 16-bit values stay two to a word until
// they are used, which halves the registers.
template <class T, int Heads>
struct HeadValues {
  static constexpr bool kPaired = sizeof(T) == 2 && Heads > 1;
  Packet<Either<kPaired, u32, T>, (Heads >> kPaired)> words;

  __device__ __forceinline__ float of(int head) const {
    if constexpr (kPaired) {
      return widen_half<T>(words.at[head / 2], head % 2);
    } else {
      return widen(words.at[head]);
    }
  }
};

// Stages one tile of Heads heads, which are adjacent in the caller's memory if there are several.
// AtOnce is a template parameter because a Fragment sized by a local constant crashes NVRTC 12.8
// and older.
template <class T, int Heads, int AtOnce = Heads == 1 ? kWarpColumns : 16>
__device__ __forceinline__ void stage_tile(const BiasStaging& bias, TileShare share) {
  const Tensor& source = bias.source;
  share.head *= Heads;
  u32 outlier_heads = 0;
#pragma unroll 1
  for (int done = 0; done < kWarpColumns; done += AtOnce, share.first_across += AtOnce) {
    HeadValues<T, Heads> raw[AtOnce / 2] = {};
    const T* own = share.own<const T>(source);
#pragma unroll
    for (int n = 0; n < AtOnce / 2; ++n) {
      const int dy = n % 4 / 2 * 8, dx = n / 4 * 8 + n % 2;
      if (share.y() + dy < bias.down && share.x() + dx < bias.across) {
        raw[n] = *reinterpret_cast<const HeadValues<T, Heads>*>(own + dy * source.token +
                                                                dx * source.last);
      }
    }
#pragma unroll
    for (int h = 0; h < Heads; ++h) {
      Fragment<AtOnce> values;
#pragma unroll
      for (int n = 0; n < AtOnce / 2; ++n) values[n / 4][n % 4] = clamped(raw[n].of(h));
      float* strip = share.staged(bias.staged) + h * bias.staged.head;
      outlier_heads |= u32{write_staged<T>(strip, bias.staged.packed, values)} << h;
    }
  }
  u32* flags = bias.outliers.data + share.plane(bias.outliers) +
               share.tile_down * bias.outliers.tile_row + share.tile_across;
#pragma unroll
  for (int h = 0; h < Heads; ++h) {
    const bool outliers = __syncthreads_or(outlier_heads >> h & 1);
    if (threadIdx.x == 0) flags[h * bias.outliers.head] = outliers;
  }
}

// `side` is 1 for the transposed bias. Both sides' blocks of the same number read the same tile.
__device__ __forceinline__ void stage_bias(const StageParams& p, u32 side, u32 block) {
  const BiasStaging& bias = p.bias[side];
  if (block >= bias.blocks) return;
  const TileShare share(block, threadIdx.x / 32, p.head_groups, bias.tiles_across, bias.tiles_down,
                        p.plane_rows, side);
  // An absent bias is one strip of zeros, which every strip reads.
  if (__builtin_expect(p.bias_type == Type::absent, false) && share.first_down == 0) {
    const Fragment<kWarpColumns> zeros = {};
    write_staged<float>(share.staged(bias.staged), false, zeros);
  }
  with_float_type(p.bias_type, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) < 8) {
      if (__builtin_expect(p.heads_together, false))
        return stage_tile<T, 16 / sizeof(T)>(bias, share);
    }
    stage_tile<T, 1>(bias, share);
  });
}

}  // namespace evo::attention
