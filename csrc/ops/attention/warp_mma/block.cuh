// What the three warp MMA kernels share: a block's shared memory, and the copies into and out of
// it. A block computes one work tile, with a strip for each warp. All its warps both load and
// compute.
#pragma once

#include "device/copy.cuh"
#include "ops/attention/tiling.h"
#include "ops/attention/work_tile.cuh"

namespace evo::attention {

template <class Config, Kernel kKernel>
struct Block {
  using Mma = typename Config::Mma;
  using T = typename Mma::Element;

  static constexpr int kWidth = Config::kWidth;
  static constexpr bool kIsTf32 = Mma::kTensorCores && is_same<T, float>;
  static constexpr Tiling kTiling =
      warp_mma_tiling(kFeatures, Config::kPrecision, kWidth, kKernel, Config::kSingle);
  static constexpr int kRows = kTiling.rows, kTile = kTiling.tile, kStages = kTiling.stages;
  static constexpr int kTokens = kTiling.tokens(), kThreads = kTiling.threads;
  static constexpr int kVectors = streamed_vectors(kKernel);
  static constexpr int kChunk = 16 / sizeof(T), kChunks = kWidth / kChunk;
  static constexpr int kTokenPitch = kPitch<T, kWidth>;

  struct Stage {
    T tensor[2][kRows][kTile][kTokenPitch];
    float vectors[kRows][kVectors * kTile];
  };
  struct Shared {
    T stationary[stationary_tensors(kKernel)][kRows][kTokens][kTokenPitch];
    Stage stages[kStages];
  };
  static_assert(sizeof(Shared) == kTiling.shared_bytes, "the launcher reserves another size");
  static_assert(kStagedTile % kTile == 0 && kTile % 16 == 0, "tiles must stay inside the padding");

  const AttentionParams& p;
  const WorkTile work;
  Shared& shared;

  __device__ __forceinline__ explicit Block(const AttentionParams& params)
      : p(params),
        work(find_work_tile(params, blockIdx.x, kTokens)),
        shared(*reinterpret_cast<Shared*>(ptx::dynamic_shared())) {}

  // The first token of this warp's strip.
  __device__ __forceinline__ int strip_token() const {
    return work.first_token + threadIdx.x / 32 * kStrip;
  }

  __device__ __forceinline__ T* strip(int tensor, int r) const {
    return shared.stationary[tensor][r][threadIdx.x / 32 * kStrip];
  }

  // A function that gives each row's strip, as an operand of many products.
  __device__ __forceinline__ auto lasting_strips(int tensor) const {
    if constexpr (kTiling.holds_strips) {
      static_assert(kRows == 1, "the registers hold one row");
      await_loads(shared.stationary[tensor]);
      return [held = Mma::hold(strip(tensor, 0))](int) { return held; };
    } else {
      return [this, tensor](int r) { return strip(tensor, r); };
    }
  }

  // A thread's address in a tensor. It copies the same channels of every token that it copies, so
  // the address is worked out once.
  struct Cursor {
    const Tensor& tensor;
    const T* chunk;
  };

  // What is streamed: two tensors and their length, the vectors, and the warp's strip of the bias.
  // The pointers are to this thread's part.
  struct Source {
    Cursor tensors[2];
    int length;
    const float *vectors, *bias;
  };

  __device__ __forceinline__ Cursor cursor(const Tensor& tensor) const {
    return {tensor, work.origin<T>(tensor, 0) + own_token() * tensor.token + own_channel()};
  }

  __device__ __forceinline__ Source key_source(MaskForm form) const {
    const float* mask = work.mask(p, vector_row(), form);
    return {
        {cursor(p.k), cursor(p.v)}, p.keys, mask + vector_column(), bias_strip(p.padded_queries)};
  }

  __device__ __forceinline__ Source query_source() const {
    const i64 vector =
        work.head_index(p, vector_row()) * kQueryTerms + threadIdx.x / (kTile / 4) % kQueryTerms;
    return {{cursor(p.q), cursor(p.dout)},
            p.queries,
            p.query_terms + vector * p.padded_queries + vector_column(),
            bias_strip(p.padded_keys)};
  }

  __device__ __forceinline__ void load_stationary(int tensor, const Tensor& source,
                                                  int length) const {
    load(shared.stationary[tensor], cursor(source), work.first_token, length);
  }

  // Starts copying Tokens tokens of every row. Tokens and channels past the end become zeros.
  template <int Tokens>
  __device__ __forceinline__ void load(T (&tiles)[kRows][Tokens][kTokenPitch], const Cursor& from,
                                       int first, int length) const {
    const Tensor& source = from.tensor;
    if (__builtin_expect(!p.vectorised, false)) {
      const T* origin = from.chunk - own_token() * source.token - own_channel();
#pragma unroll 1
      for (int i = threadIdx.x; i < work.rows * Tokens * kWidth; i += kThreads) {
        const int r = i / (Tokens * kWidth), token = i / kWidth % Tokens, channel = i % kWidth;
        T x{};
        if (first + token < length && channel < p.width) {
          x = origin[r * source.row + (first + token) * source.token + channel * source.last];
        }
        if constexpr (kIsTf32) x = Mma::pair(x, x).x;
        tiles[r][token][channel] = x;
      }
      return;
    }
    constexpr int kAtOnce = kThreads / kChunks;
    if (Tokens < kAtOnce && own_token() >= Tokens) return;
#pragma unroll
    for (int step = 0; step < Tokens; step += kAtOnce) {
      const bool present = first + step + own_token() < length && own_channel() < p.width;
      const T* chunk = from.chunk + (first + step) * source.token;
#pragma unroll
      for (int r = 0; r < kRows; ++r, chunk += source.row) {
        SharedCopy::copy(&tiles[r][step + own_token()][own_channel()], chunk,
                         present && r < work.rows);
      }
    }
  }

  // Takes the tiles that are to be multiplied.
  template <class... Tiles>
  __device__ __forceinline__ void await_loads(Tiles&... tiles) const {
    SharedCopy::wait();
    (round_own_chunks(tiles), ...);
    __syncthreads();
  }

  // The main loop. Calls use(stage, token) for each tile that overlaps [begin, end), with that
  // tile's bias in `bias`. A warp whose strip lies past `stationary_length` only helps to load.
  template <class Use>
  __device__ __forceinline__ void stream(int begin, int end, int stationary_length,
                                         const Source& source, Fragment<kTile>& bias,
                                         Use use) const {
    if (begin >= end) return await_loads();
    begin = begin / kTile * kTile;
    if (kStages == 2) fill(shared.stages[0], source, begin);
    if constexpr (kIsTf32 && !kTiling.holds_strips) {
      SharedCopy::wait();
#pragma unroll
      for (auto& tiles : shared.stationary) round_own_chunks(tiles);
    }
    Fragment<kTile / 2> packed;
    if (Config::kSingle) read_staged(packed, source.bias + begin * (kStrip / 2));
#pragma unroll 1
    for (int token = begin, stage = 0; token < end; token += kTile, stage ^= kStages - 1) {
      if (!Config::kSingle) read_staged(bias, source.bias + token * kStrip);
      if (kStages == 1) fill(shared.stages[0], source, token);
      await_loads(shared.stages[stage].tensor[0], shared.stages[stage].tensor[1]);
      if (kStages == 2 && token + kTile < end)
        fill(shared.stages[stage ^ 1], source, token + kTile);
      if constexpr (Config::kSingle) {
        unpack_bias<T>(bias, packed);
        if (token + kTile < end) read_staged(packed, source.bias + (token + kTile) * (kStrip / 2));
      }
      if (strip_token() < stationary_length) use(shared.stages[stage], token);
      if (kStages == 1) __syncthreads();
    }
  }

  // Stores a result, with the lane's two rows scaled by factor0 and factor1. It goes through the
  // warp's strip of a stationary tensor, no longer needed, so that the global stores are coalesced.
  __device__ __forceinline__ void store(const Tensor& target, int tensor, int r, int length,
                                        const Fragment<kWidth>& fragment, float factor0,
                                        float factor1) const {
    T* staging = strip(tensor, r);
    __syncwarp();
    const int lane = Mma::lane();
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const int j = i / 2, half = i % 2;
      const float factor = half ? factor1 : factor0;
      const float x = fragment[j][2 * half] * factor, y = fragment[j][2 * half + 1] * factor;
      T* const token = staging + (lane / 4 + 8 * half) * kTokenPitch;
      void* two = token + 8 * j + lane % 4 * 2;
      if constexpr (kIsTf32) {
        token[Mma::column_of(j, lane % 4 * 2)] = x, token[Mma::column_of(j, lane % 4 * 2 + 1)] = y;
      } else if constexpr (is_same<typename Mma::Pair, u32>) {
        *static_cast<u32*>(two) = Mma::pair(x, y);
      } else {
        *static_cast<Packet<T, 2>*>(two) = {{round_to<T>(x), round_to<T>(y)}};
      }
    }
    __syncwarp();

    T* origin = work.origin<T>(target, r) + strip_token() * target.token;
    const int tokens = length - strip_token();
    if (p.vectorised) {
#pragma unroll
      for (int step = 0; step < kStrip * kChunks; step += 32) {
        const int i = step + threadIdx.x % 32, token = i / kChunks, channel = i % kChunks * kChunk;
        if (token < tokens && channel < p.width) {
          *reinterpret_cast<uint4*>(origin + token * target.token + channel) =
              *reinterpret_cast<const uint4*>(staging + token * kTokenPitch + channel);
        }
      }
    } else {
#pragma unroll 1
      for (int i = threadIdx.x % 32; i < kStrip * kWidth; i += 32) {
        const int token = i / kWidth, channel = i % kWidth;
        if (token < tokens && channel < p.width) {
          origin[token * target.token + channel * target.last] =
              staging[token * kTokenPitch + channel];
        }
      }
    }
  }

 private:
  static constexpr int kVectorChunks = kVectors * kTile / 4;
  static_assert(kRows * kVectorChunks <= kThreads && kThreads % kChunks == 0,
                "each thread has one fixed chunk to copy");

  static __device__ __forceinline__ int own_token() { return threadIdx.x / kChunks; }
  static __device__ __forceinline__ int own_channel() { return threadIdx.x % kChunks * kChunk; }
  static __device__ __forceinline__ int vector_row() { return threadIdx.x / kVectorChunks; }
  static __device__ __forceinline__ int vector_column() { return threadIdx.x % (kTile / 4) * 4; }

  // TF32 is rounded once, by the thread that copied it, and not by each warp that reads it.
  template <int Tokens>
  __device__ __forceinline__ void round_own_chunks(T (&tiles)[kRows][Tokens][kTokenPitch]) const {
    if constexpr (kIsTf32) {
      constexpr int kAtOnce = kThreads / kChunks;
      if (!p.vectorised || (Tokens < kAtOnce && own_token() >= Tokens)) return;
#pragma unroll
      for (int step = 0; step < Tokens; step += kAtOnce) {
#pragma unroll
        for (auto& tile : tiles) {
          auto& chunk = reinterpret_cast<float4&>(tile[step + own_token()][own_channel()]);
          const float4 x = chunk;
          const float2 low = Mma::pair(x.x, x.y), high = Mma::pair(x.z, x.w);
          chunk = make_float4(low.x, low.y, high.x, high.y);
        }
      }
    }
  }

  __device__ __forceinline__ const float* bias_strip(int padded_tokens) const {
    return staged_strip(p.bias, work, strip_token(), padded_tokens) + 4 * Mma::lane();
  }

  __device__ __forceinline__ void fill(Stage& stage, const Source& source, int first) const {
    load(stage.tensor[0], source.tensors[0], first, source.length);
    load(stage.tensor[1], source.tensors[1], first, source.length);
    if (vector_row() < work.rows) {
      SharedCopy::copy(&stage.vectors[vector_row()][threadIdx.x % kVectorChunks * 4],
                       source.vectors + first, true);
    }
  }
};

}  // namespace evo::attention
