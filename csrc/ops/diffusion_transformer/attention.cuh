// Gated attention, from one product's sums to the next one's operand. A block takes some queries
// of one head, a strip for each warp, over all the tokens or over one window's keys.
#pragma once

#include "device/copy.cuh"
#include "device/mma/strips.cuh"
#include "ops/diffusion_transformer/query_strip.cuh"

namespace evo::diffusion {

using KeyElement = Either<kIsExact && !kSplits, float, f16>;
template <int Width>
using KeyMma =
    WarpMma<is_same<KeyElement, f16> ? Precision::f16 : Precision::f32, KeyElement, Width>;

template <int Width, int Warps>
class Attention : QueryStrip<KeyMma<Width>, Width> {
 public:
  __device__ __forceinline__ explicit Attention(const AttentionParams& params)
      : Strip(params, kQueries, blockIdx.x) {
    const auto [complex, sample, head, block] = this->place_;
    keys_ = static_cast<const T*>(p.keys) + this->first_line_ * p.keys_pitch + head * Width;
    const i64 blocks = ceil_div(p.tokens, kQueries);
    indices_ = p.indices ? p.indices + (complex * blocks + block) * p.key_count : nullptr;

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
    typename Strip::Gates gates;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      this->read_gates(gates[half], projection_of(half, hidden_));
    this->finish(gates);
  }

 private:
  using T = KeyElement;
  using Mma = KeyMma<Width>;
  using Strip = QueryStrip<Mma, Width>;
  using Strip::p, Strip::first_query_, Strip::hidden_, Strip::column_, Strip::scales_, Strip::tops_,
      Strip::sums_, Strip::out_;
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

  // The lane's first column of the queries, or of what lies so far past them.
  __device__ __forceinline__ Projection<> projection_of(int half, int offset) const {
    Projection<> projection(p.queries, this->first_line_ + min(this->query_of(half), p.tokens - 1));
    projection.sums += offset + column_, projection.columns += offset + column_;
    return projection;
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
      Floats<2> q[Width / 8];
      this->read_queries(q, half, projection_of(half, 0), p.key_units + column_);
      T* const own = strip + (8 * half + Mma::lane() / 4) * kRow + Mma::lane() % 4 * 2;
#pragma unroll
      for (int j = 0; j < Width / 8; ++j) {
        if constexpr (kSplits) {
          split(q[j][0], q[j][1], *reinterpret_cast<u32*>(own + 8 * j),
                *reinterpret_cast<u32*>(own + kStrip * kRow + 8 * j));
        } else {
          this->store_two(own + 8 * j, q[j][0], q[j][1]);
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
    const Floats<2> largest = this->largest_of(logits);
    if (__any_sync(kAllLanes, fmaxf(largest[0] - tops_[0], largest[1] - tops_[1]) > kSlack)) {
      this->scale_out(this->raise_tops(largest));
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

  const T* keys_;
  const int* indices_;
  const Sum* bias_;
};

}  // namespace evo::diffusion
