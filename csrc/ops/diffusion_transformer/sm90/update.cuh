// A product whose epilogue adds it to x through its gate, and takes the next conditioned norm.
//
// TMA reorders each 32 lines of the weights, so that a lane's sums are of eight adjacent channels.
#pragma once

#include "ops/diffusion_transformer/line.cuh"
#include "ops/diffusion_transformer/sm90/mainloop.cuh"

namespace evo::diffusion::sm90 {

template <int Index>
class UpdateKernel {
 public:
  static constexpr ProductTiling tiling = kUpdateTilings[Index];

  __device__ __forceinline__ explicit UpdateKernel(const UpdateParams& params) : p(params) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      lines_[half] = min(first_line() + row(half), p.lines - 1);
      const u32 sample = u32(lines_[half]) / p.tokens;
      tokens_[half] = lines_[half] - (sample - sample / p.samples) * p.tokens;
    }
  }

  __device__ __forceinline__ Boxes boxes(int) const {
    return {{0, first_line(), 0, 0, 0}, {0, 0, 0, 0, rank() * kGroups}};
  }

  __device__ __forceinline__ void run() {
    Mainloop<UpdateKernel, Shared::operand> mainloop(p, *this, 1);
    mainloop.start(blockIdx.x / kCluster, gridDim.x / kCluster);

    Values x;
    Halves gates, scales, shifts;
    float factors[2];
    each([&](int half, int g) { x[half][g] = read<8>(p.x, offset(half, g)); });
    if (kHasRoom && p.steps) read_conditioning(gates, p.gates, p.gates_pitch);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] = (p.line_scales ? p.line_scales[lines_[half]] : 1.0f) *
                      (p.update_mask ? p.update_mask[tokens_[half]] : 1.0f);
    }
    share_columns();

    Fragment<kColumns> sums;
    mainloop.multiply(sums);
    if (p.steps) {
      if (!kHasRoom) read_conditioning(gates, p.gates, p.gates_pitch);
      each([&](int half, int g) {
        const Floats<8> gate = gates[half][g].floats(), units = read_columns(0, g);
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const float update = sums[4 * g + n / 2][2 * half + n % 2] * units[n] * factors[half];
          x[half][g][n] = fmaf(update, gate[n], x[half][g][n]);
        }
      });
    }

    if (p.normalised) {
      read_conditioning(scales, p.norms, p.norms_pitch);
      read_conditioning(shifts, p.norms + kChannels, p.norms_pitch);
    }
    float2 moments[2];
    find_moments(moments, x);
    if constexpr (kCluster > 1) send(moments);
    if (p.steps) store<float>(p.result, x, 1.0f);
    if constexpr (kCluster > 1) receive(moments);
    if (!p.normalised) return;

    standardise(x, moments);
    if (kCluster == 1 && p.key_norm != kNoKeyNorm) return write_both_norms(x, scales, shifts);
    scale_and_shift(x, x, scales, shifts, 1);
    write_squares(x, store<f16>(p.normalised, x, kRange / p.bounds[0]));
  }

 private:
  static constexpr int kColumns = tiling.columns, kCluster = tiling.cluster;
  static constexpr int kChannels = kColumns * kCluster, kGroups = kColumns / 32;
  // For the gates, beside x and the sums.
  static constexpr bool kHasRoom = kColumns <= 128;

  using Values = Floats<8>[2][kGroups];
  using Halves = tokenwise::Raw<f16, 8>[2][kGroups];

  static __device__ __forceinline__ int rank() { return blockIdx.x % kCluster; }
  static __device__ __forceinline__ int first_line() {
    return blockIdx.x / kCluster * tiling.lines();
  }
  static __device__ __forceinline__ int in_quad() { return PlainLanes::lane() % 4; }

  static __device__ __forceinline__ int row(int half) {
    return threadIdx.x / 32 * kStrip + 8 * half + PlainLanes::lane() / 4;
  }

  static __device__ __forceinline__ int channel(int g) {
    return rank() * kColumns + 32 * g + 8 * in_quad();
  }

  __device__ __forceinline__ i64 offset(int half, int g) const {
    return i64{lines_[half]} * kChannels + channel(0) + 32 * g;
  }

  __device__ __forceinline__ bool is_real(int half) const {
    return first_line() + row(half) < p.lines;
  }

  template <class Work>
  static __device__ __forceinline__ void each(Work work) {
#pragma unroll
    for (int n = 0; n < 2 * kGroups; ++n) work(n % 2, n / 2);
  }

  // The units of the update, of the shift and of the keys' shift. Each block's moments follow.
  static __device__ __forceinline__ float* shared_columns() {
    return reinterpret_cast<float*>(ptx::dynamic_shared() + tiling.mainloop_bytes());
  }

  static __device__ __forceinline__ float2* shared_moments(int half, int block) {
    return reinterpret_cast<float2*>(shared_columns() + 3 * kColumns) + row(half) * kCluster +
           block;
  }

  static __device__ __forceinline__ Floats<8> read_columns(int kind, int g) {
    return read<8>(shared_columns(), kind * kColumns + 32 * g + 8 * in_quad());
  }

  __device__ __forceinline__ void share_columns() const {
#pragma unroll
    for (int first = 0; first < kColumns; first += tiling.threads) {
      const int own = min(first + threadIdx.x, kColumns - 1), c = rank() * kColumns + own;
      const float units[] = {p.steps ? p.column_scales[c] * (1.0f / kRange) : 0.0f,
                             p.normalised ? p.norm_units[kChannels + c] : 0.0f,
                             p.key_norm ? p.norm_units[3 * kChannels + c] : 0.0f};
      if (first + threadIdx.x >= kColumns) continue;
#pragma unroll
      for (int kind = 0; kind < 3; ++kind) shared_columns()[kind * kColumns + own] = units[kind];
    }
    __syncthreads();
  }

  __device__ __forceinline__ void read_conditioning(Halves& values, const f16* data,
                                                    int pitch) const {
    each([&](int half, int g) {
      const i64 line = p.conditions == p.lines ? lines_[half] : tokens_[half];
      values[half][g] = tokenwise::load<f16, 8>(data + line * pitch + channel(0), 32 * g);
    });
  }

  template <class Term>
  static __device__ __forceinline__ float sum_of(const Floats<8> (&line)[kGroups], Term term) {
    float totals[2] = {-0.0f, -0.0f};
#pragma unroll
    for (int n = 0; n < 8 * kGroups; ++n) totals[n % 2] += term(line[n / 8][n % 8]);
    return quad_sum<PlainLanes>(totals[0] + totals[1]);
  }

  // The mean and the variance of the block's own channels.
  static __device__ __forceinline__ void find_moments(float2 (&moments)[2], const Values& x) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float mean = sum_of(x[half], [](float v) { return v; }) * (1.0f / kColumns);
      const float squares = sum_of(x[half], [&](float v) { return (v - mean) * (v - mean); });
      moments[half] = make_float2(mean, squares * (1.0f / kColumns));
    }
  }

  static __device__ __forceinline__ void send(const float2 (&moments)[2]) {
#pragma unroll
    for (int n = 0; n < 2 * kCluster / 4; ++n) {
      const u32 place = ptx::shared_address(shared_moments(n % 2, rank()));
      ptx::store_in_cluster(ptx::address_in_block(place, n / 2 * 4 + in_quad()), moments[n % 2].x,
                            moments[n % 2].y);
    }
    ptx::cluster_arrive();
  }

  // Makes them the whole line's.
  static __device__ __forceinline__ void receive(float2 (&moments)[2]) {
    ptx::cluster_wait();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // In a cluster of four, a lane's two are the same.
      const float2 a = *shared_moments(half, in_quad());
      const float2 b = *shared_moments(half, kCluster - 4 + in_quad());
      const float mean = quad_sum<PlainLanes>(a.x + b.x) * 0.125f;
      const float between = (a.x - mean) * (a.x - mean) + (b.x - mean) * (b.x - mean);
      moments[half] = make_float2(mean, quad_sum<PlainLanes>(a.y + b.y + between) * 0.125f);
    }
  }

  // To (x - mean) / deviation, in units of kRange.
  __device__ __forceinline__ void standardise(Values& x, const float2 (&moments)[2]) const {
    const float inverses[] = {rsqrtf(moments[0].y + p.eps) * (1.0f / kRange),
                              rsqrtf(moments[1].y + p.eps) * (1.0f / kRange)};
    each([&](int half, int g) {
#pragma unroll
      for (int n = 0; n < 8; ++n)
        x[half][g][n] = (x[half][g][n] - moments[half].x) * inverses[half];
    });
  }

  static __device__ __forceinline__ void scale_and_shift(Values& y, const Values& x, Halves& scales,
                                                         Halves& shifts, int kind) {
    each([&](int half, int g) {
      const Floats<8> scale = scales[half][g].floats();
      const Floats<8> shift = shifts[half][g].floats() * read_columns(kind, g);
#pragma unroll
      for (int n = 0; n < 8; ++n) y[half][g][n] = fmaf(scale[n], x[half][g][n], shift[n]);
    });
  }

  __device__ __forceinline__ void write_both_norms(Values& x, Halves& scales,
                                                   Halves& shifts) const {
    Values y;
    scale_and_shift(y, x, scales, shifts, 1);
    read_conditioning(scales, p.norms + 2 * kChannels, p.norms_pitch);
    read_conditioning(shifts, p.norms + 3 * kChannels, p.norms_pitch);
    const float factors[] = {kRange / p.bounds[0], kRange / p.bounds[1]};
    store<f16>(p.normalised, y, factors[0]);
    if (p.key_norm == kKeyNormOfQueries) {
      float2 moments[2];
      find_moments(moments, y);
      standardise(y, moments);
      each([&](int half, int g) { x[half][g] = y[half][g]; });
    }
    scale_and_shift(x, x, scales, shifts, 2);
    store<f16>(p.normalised + i64{p.lines} * kChannels, x, factors[1]);
  }

  // Returns the factor.
  template <class T>
  __device__ __forceinline__ float store(T* matrix, const Values& values, float factor) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!is_real(half)) continue;
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        tokenwise::store<T>(matrix, offset(half, g),
                            values[half][g] * tokenwise::filled<8>(factor));
      }
    }
    return factor;
  }

  // The block's share of them is spread evenly over its parts.
  __device__ __forceinline__ void write_squares(const Values& y, float factor) const {
    constexpr int kOwn = kLengthParts / kCluster;
    if (!p.squares) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_of(y[half], [&](float v) { return v * factor * (v * factor); });
      float* const parts = p.squares + i64{lines_[half]} * kLengthParts + rank() * kOwn;
#pragma unroll
      for (int first = 0; first < kOwn; first += 4) {
        if (is_real(half) && in_quad() < kOwn) parts[first + in_quad()] = sum * (1.0f / kOwn);
      }
    }
  }

  const UpdateParams& p;
  int lines_[2];   // the lane's two, or the last one where they are past the end
  int tokens_[2];  // the same, among one sample's of each complex
};

}  // namespace evo::diffusion::sm90
