// Gated attention, from one product's sums to the next one's operand. A block takes some queries
// of one head, a strip for each warp, over all the tokens or over one window's keys.
//
// Keys and values are read in their units, as they lie. The keys' units go into the queries, which
// each get a scale of their own, and the values' are in the next product's weights.
#pragma once

#include "device/copy.cuh"
#include "device/mma/strips.cuh"
#include "ops/diffusion_transformer/line.cuh"

namespace evo::diffusion {

template <int Width, int Warps>
class Attention {
 public:
  __device__ __forceinline__ explicit Attention(const AttentionParams& params) : p(params) {
    // A query's samples are neighbours, so that they share its bias in L2.
    const u32 blocks = ceil_div(p.tokens, kQueries), sample = blockIdx.x % p.samples;
    const u32 block = blockIdx.x / p.samples % blocks, plane = blockIdx.x / p.samples / blocks;
    const u32 complex = plane / p.heads, head = plane % p.heads;
    first_line_ = i64{complex * p.samples + sample} * p.tokens;
    first_query_ = block * kQueries + threadIdx.x / 32 * kStrip;
    column_ = head * Width + Mma::lane() % 4 * 2, hidden_ = p.heads * Width;
    keys_ = static_cast<const T*>(p.keys) + first_line_ * p.keys_pitch + head * Width;
    indices_ = p.indices ? p.indices + (i64{complex} * blocks + block) * p.key_count : nullptr;

    const int windows = ceil_div(p.tokens, kWindow);
    const i64 window = i64{head} * windows + min(first_query_ / kWindow, windows - 1);
    const int tiles = round_up(p.key_count, kPaddedKeys) / kTileKeys;
    bias_ = static_cast<const Sum*>(p.bias) + complex * p.bias_batch +
            window * tiles * kTileValues + first_query_ % kWindow * kTileKeys + 8 * Mma::lane();
  }

  __device__ __forceinline__ void run() {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    load_keys(0);
    Bias bias[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) load_bias(bias[t], t);
    const Queries queries(stage_queries());

    const int stages = ceil_div(p.key_count, kKeys);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      SharedCopy::wait();
      __syncthreads();
      if (stage + 1 < stages) load_keys(stage + 1), bias_ += kTiles * kTileValues;
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        const T* const keys = shared_keys(stage) + t * kTileKeys * kRow;
        Fragment<kTileKeys> logits;
        find_logits(logits, queries, keys, bias[t]);
        load_bias(bias[t], t);
        weigh(logits);
        add_values(logits, keys + kMatrix);
      }
    }
    finish();
  }

 private:
  using T = Either<kIsExact && !kSplits, float, f16>;
  using Mma = WarpMma<is_same<T, f16> ? Precision::f16 : Precision::f32, T, Width>;
  static constexpr int kParts = kSplits ? 2 : 1;
  using Queries = Strips<Mma, kParts>;
  using Bias = tokenwise::Raw<Sum, 8>[2];  // of the lane's two rows of a tile

  static constexpr int kQueries = Warps * kStrip, kThreads = 32 * Warps;
  static constexpr int kKeys = stage_keys(kIsExact), kTiles = kKeys / kTileKeys;
  static constexpr int kRow = kPitch<T, Width>, kMatrix = kKeys * kRow;
  // A row's maximum is found again only when a logit passes it by this much.
  static constexpr float kSlack = kIsExact ? 2.0f : 8.0f;

  // Two stages, each of keys, values, and then their low parts. The queries follow them.
  static __device__ __forceinline__ T* shared_keys(int stage) {
    return reinterpret_cast<T*>(ptx::dynamic_shared()) + stage % 2 * 2 * kParts * kMatrix;
  }

  __device__ __forceinline__ void load_keys(int stage) const {
    constexpr int kChunk = 16 / sizeof(T), kChunks = Width / kChunk;
#pragma unroll
    for (int first = 0; first < kKeys * kChunks; first += kThreads) {
      const u32 index = first + threadIdx.x;
      if (first + kThreads > kKeys * kChunks && index >= kKeys * kChunks) break;
      const int row = index / kChunks, column = index % kChunks * kChunk;
      int key = stage * kKeys + row;
      if (kQueries == kWindow && indices_) key = key < p.key_count ? indices_[key] : -1;
      const bool present = u32(key) < u32(p.tokens);
      const T* const source = keys_ + (present ? u32(key * p.keys_pitch + column) : 0);
#pragma unroll
      for (int m = 0; m < 2 * kParts; ++m) {
        T* const place = shared_keys(stage) + m * kMatrix + row * kRow + column;
        SharedCopy::copy(place, source + m * hidden_, present);
      }
    }
  }

  // The tile counts from the stage that bias_ is at.
  __device__ __forceinline__ void load_bias(Bias& bias, int tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bias[half] = tokenwise::load<Sum, 8>(bias_, tile * kTileValues + 8 * half * kTileKeys);
    }
  }

  __device__ __forceinline__ int query_of(int half) const {
    return first_query_ + 8 * half + Mma::lane() / 4;
  }

  __device__ __forceinline__ Projection<> projection_of(int half, int column) const {
    Projection<> projection(p.queries, first_line_ + min(query_of(half), p.tokens - 1));
    projection.sums += column, projection.columns += column;
    return projection;
  }

  template <class Element>
  static __device__ __forceinline__ void store_two(Element* place, float x, float y) {
    if constexpr (is_same<Element, float>) {
      *reinterpret_cast<float2*>(place) = make_float2(x, y);
    } else {
      *reinterpret_cast<u32*>(place) = Mma::pair(x, y);
    }
  }

  // A pair of float16s, and the scaled pair of what they leave over.
  static __device__ __forceinline__ void split(float x, float y, u32& high, u32& low) {
    high = Mma::pair(x, y);
    low = Mma::pair((x - widen_half<f16>(high, false)) * kLowScale,
                    (y - widen_half<f16>(high, true)) * kLowScale);
  }

  // Returns the warp's strip in shared memory, which any low part follows.
  __device__ __forceinline__ const T* stage_queries() {
    T* const strip = shared_keys(0) + kParts * (4 * kMatrix + threadIdx.x / 32 * kStrip * kRow);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Projection<> projection = projection_of(half, column_);
      Floats<2> q[Width / 8];
      float largest = 0.0f;
#pragma unroll
      for (int j = 0; j < Width / 8; ++j) {
        q[j] = projection.template at<2>(8 * j) * read<2>(p.key_units + column_, 8 * j);
        largest = fmaxf(largest, fmaxf(fabsf(q[j][0]), fabsf(q[j][1])));
      }
      const float unit = power_above(quad_max<Mma>(largest)) * (1.0f / kRange);
      const float factor = inverse_of_power(unit);
      scales_[half] = unit * p.scale_log2;
      T* const own = strip + (8 * half + Mma::lane() / 4) * kRow + Mma::lane() % 4 * 2;
#pragma unroll
      for (int j = 0; j < Width / 8; ++j) {
        if constexpr (kSplits) {
          split(q[j][0] * factor, q[j][1] * factor, *reinterpret_cast<u32*>(own + 8 * j),
                *reinterpret_cast<u32*>(own + kStrip * kRow + 8 * j));
        } else {
          store_two(own + 8 * j, q[j][0] * factor, q[j][1] * factor);
        }
      }
    }
    __syncwarp();
    return strip;
  }

  __device__ __forceinline__ void find_logits(Fragment<kTileKeys>& logits, const Queries& queries,
                                              const T* keys, Bias& bias) {
    [[maybe_unused]] Fragment<kTileKeys> by_high[kParts], by_low[1];
    queries.gemm_nt(by_high, keys);
    if constexpr (kSplits) queries.gemm_nt(by_low, keys + 2 * kMatrix);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Floats<8> addends = bias[half].floats();
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int j = n / 2, i = 2 * half + n % 2;
        float product = by_high[0][j][i];
        if constexpr (kSplits) {
          product = fmaf(by_high[1][j][i] + by_low[0][j][i], 1.0f / kLowScale, product);
        }
        logits[j][i] = fmaf(product, scales_[half], addends[n]);
      }
    }
  }

  // Turns logits into weights.
  __device__ __forceinline__ void weigh(Fragment<kTileKeys>& logits) {
    float largest[2] = {logits[0][0], logits[0][2]};
#pragma unroll
    for (int n = 0; n < kTileKeys / 2; ++n) {
      largest[n / 2 % 2] = fmaxf(largest[n / 2 % 2], logits[n / 4][n % 4]);
    }
    if (__any_sync(kAllLanes, fmaxf(largest[0] - tops_[0], largest[1] - tops_[1]) > kSlack)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float top = fmaxf(tops_[half], quad_max<Mma>(largest[half]));
        const float factor = ptx::exp2(tops_[half] - top);
        tops_[half] = top, sums_[half] *= factor;
#pragma unroll
        for (int n = 0; n < kParts * Width / 4; ++n) {
          out_[n / (Width / 4)][n % (Width / 4) / 2][2 * half + n % 2] *= factor;
        }
      }
    }
    float sums[2] = {-0.0f, -0.0f};
#pragma unroll
    for (int n = 0; n < kTileKeys / 2; ++n) {
      float& weight = logits[n / 4][n % 4];
      sums[n / 2 % 2] += weight = ptx::exp2(weight - tops_[n / 2 % 2]);
    }
    sums_[0] += sums[0], sums_[1] += sums[1];
  }

  __device__ __forceinline__ void add_values(const Fragment<kTileKeys>& weights, const T* values) {
    OperandA<Mma, kTileKeys> left[kParts];
#pragma unroll
    for (int n = 0; n < kTileKeys / 4; ++n) {
      const int j = n / 2, half = n % 2;
      const float x = weights[j][2 * half], y = weights[j][2 * half + 1];
      if constexpr (kSplits) {
        split(x, y, left[0][j][half], left[1][j][half]);
      } else {
        left[0][j][half] = Mma::pair(x, y);
      }
    }
    if constexpr (!kIsExact) {
      Queries::template gemm_nn<1>(out_, left, values);
    } else {
      // Tensor cores truncate their sums, so a tile's share is added outside them.
      Fragment<Width> before;
#pragma unroll
      for (int i = 0; i < Width / 2; ++i) before[i / 4][i % 4] = out_[0][i / 4][i % 4];
      clear(out_[0]);
      Queries::template gemm_nn<kParts>(out_, left, values);
      if constexpr (kSplits) Queries::template gemm_nn<1>(out_ + 1, left, values + 2 * kMatrix);
#pragma unroll
      for (int i = 0; i < Width / 2; ++i) out_[0][i / 4][i % 4] += before[i / 4][i % 4];
    }
  }

  __device__ __forceinline__ void finish() const {
    // The loads come before any store, which they could not pass.
    Floats<2> gates[2][Width / 8];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Projection<> projection = projection_of(half, hidden_ + column_);
#pragma unroll
      for (int j = 0; j < Width / 8; ++j) gates[half][j] = projection.template unbiased<2>(8 * j);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = ptx::reciprocal(quad_sum<Mma>(sums_[half]));
      Sum* const result = static_cast<Sum*>(p.result) + (first_line_ + query_of(half)) * hidden_;
#pragma unroll
      for (int j = 0; j < Width / 8; ++j) {
        Floats<2> value = sigmoids(gates[half][j]);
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
  const T* keys_;
  const int* indices_;
  const Sum* bias_;
  i64 first_line_;
  int first_query_, hidden_;
  int column_;  // the lane's first
  float scales_[2], tops_[2] = {-3e38f, -3e38f};
  float sums_[2] = {};                // of the lane's own weights
  Fragment<Width> out_[kParts] = {};  // the second is of the low products
};

}  // namespace evo::diffusion
