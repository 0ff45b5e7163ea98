// A product of short lines, whose epilogue adds it to x through its gate, and takes the next
// conditioned norm.
//
// All that is large moves by TMA: beside the stages, L1 is too small to keep plain loads in flight.
// TMA also reorders each 32 lines of the weights, so that a lane's sums are of 8 adjacent channels.
#pragma once

#include "ops/diffusion_transformer/line.cuh"
#include "ops/diffusion_transformer/sm90/mainloop.cuh"

namespace evo::diffusion::sm90 {

class UpdateKernel {
 public:
  static constexpr ProductTiling tiling = kUpdateTiling;

  __device__ __forceinline__ explicit UpdateKernel(const UpdateParams& params) : p(params) {
    const u32 down = ceil_div(p.tokens, p.patch.tokens),
              deep = ceil_div(p.samples, p.patch.samples);
    const u32 tile = blockIdx.x;
    token_ = tile % down * p.patch.tokens, sample_ = tile / down % deep * p.patch.samples;
    complex_ = tile / down / deep;
  }

  __device__ __forceinline__ Boxes boxes(int) const {
    return {{0, token_, sample_, complex_, 0}, {0, 0, 0, 0, 0}};
  }

  __device__ __forceinline__ int operand_lines() const { return p.patch.lines(); }

  __device__ __forceinline__ void take(int stage) const {
    const int run = p.patch.tokens * kLineBytes, norms = norm_runs(p.key_norm) * run;
    const auto is_last_for = [&](int end) { return (end - 1) / tiling.stage_bytes() == stage; };
    const auto load = [&](int offset, const TensorMap& map, ptx::Coordinates at, int bytes,
                          Barrier to) {
      to.arrive_and_expect(bytes);
      ptx::load_box(ptx::shared_address(shared(offset)), &map, at, to.address);
    };
    if (is_last_for(kGatesOffset)) {
      load(0, p.x, x_box(), p.patch.lines() * kColumns * 4, barrier(kOfX));
    }
    if (p.steps && is_last_for(kNormsOffset)) {
      load(kGatesOffset, p.gates, conditioning_box(), run, barrier(kOfGates));
    }
    if (p.bounds && is_last_for(kNormsOffset + norms)) {
      load(kNormsOffset, p.norms, conditioning_box(), norms, barrier(kOfNorms));
    }
  }

  __device__ __forceinline__ void run() {
    if (threadIdx.x <= kOfNorms) barrier(threadIdx.x).init(1);
    Mainloop<UpdateKernel> mainloop(p, *this, 1);
    mainloop.start(blockIdx.x, gridDim.x);
    __syncthreads();
    const Terms terms = read_terms();
    if (threadIdx.x == 64) prefetch();
    __syncwarp();
    Fragment<kColumns> x;
    mainloop.multiply(x);
    share(terms);

    add_to_x(x, terms);
    if (p.steps) send_box(p.result, x_box(), 0);
    if (p.bounds) write_norms(x, terms);
    ptx::wait_for_store_reads();
  }

 private:
  static constexpr int kColumns = tiling.columns, kGroups = kColumns / 32;
  static_assert(kColumns == tiling.threads, "each thread reads one column's terms");
  enum { kOfX, kOfGates, kOfNorms };

  // What is too small for TMA. It arrives during the product.
  struct Terms {
    float units[3];  // of the update, of the shift and of the keys' shift
    float line_scales[2], keeps[2], bounds[2];
  };

  // One of a lane's two.
  struct Row {
    int index, token;  // in the tile
    i64 line, line_of_a_sample;
    bool is_real;
  };

  static __device__ __forceinline__ int in_quad() { return PlainLanes::lane() % 4; }
  static __device__ __forceinline__ char* shared(int offset) {
    return ptx::dynamic_shared() + offset;
  }

  static __device__ __forceinline__ Barrier barrier(int index) {
    return {ptx::shared_address(shared(tiling.shared_bytes - 8 - 8 * index))};
  }

  static __device__ __forceinline__ float* shared_units(int kind) {
    return reinterpret_cast<float*>(shared(tiling.stages_bytes())) + kind * kColumns;
  }

  static __device__ __forceinline__ int index_of(int half) {
    return threadIdx.x / 32 * kStrip + 8 * half + PlainLanes::lane() / 4;
  }

  __device__ __forceinline__ Row row_of(int half) const {
    const int index = index_of(half), depth = u32(index) / p.patch.tokens;
    const int own = index - depth * p.patch.tokens, token = token_ + own, sample = sample_ + depth;
    return {index, own, (i64{complex_} * p.samples + sample) * p.tokens + token,
            i64{complex_} * p.tokens + token,
            depth < p.patch.samples && sample < p.samples && token < p.tokens};
  }

  __device__ __forceinline__ ptx::Coordinates x_box() const {
    return {0, token_, sample_, 0, complex_};
  }

  __device__ __forceinline__ ptx::Coordinates conditioning_box() const {
    return {0, token_, 0, p.shares_conditioning ? 0 : sample_, complex_};
  }

  __device__ __forceinline__ void prefetch() const {
    ptx::prefetch_box(&p.x, x_box());
    if (p.steps) ptx::prefetch_box(&p.gates, conditioning_box()), ptx::prefetch_map(&p.result);
    if (p.bounds) ptx::prefetch_box(&p.norms, conditioning_box()), ptx::prefetch_map(&p.normalised);
  }

  __device__ __forceinline__ Terms read_terms() const {
    Terms terms;
    const bool has_key_norm = p.key_norm != kNoKeyNorm;
    terms.units[0] = p.steps ? p.column_scales[threadIdx.x] : 0.0f;
    terms.units[1] = p.bounds ? p.norm_units[kColumns + threadIdx.x] : 0.0f;
    terms.units[2] = has_key_norm ? p.norm_units[3 * kColumns + threadIdx.x] : 0.0f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = row_of(half);
      terms.line_scales[half] = p.line_scales && row.is_real ? p.line_scales[row.line] : 1.0f;
      terms.keeps[half] = p.update_mask && row.is_real ? p.update_mask[row.line_of_a_sample] : 1.0f;
    }
    terms.bounds[0] = p.bounds ? p.bounds[0] : 1.0f;
    terms.bounds[1] = has_key_norm ? p.bounds[1] : 1.0f;
    return terms;
  }

  static __device__ __forceinline__ void share(const Terms& terms) {
#pragma unroll
    for (int kind = 0; kind < 3; ++kind) shared_units(kind)[threadIdx.x] = terms.units[kind];
    __syncthreads();
  }

  // Channel n of the lane's eight in group g.
  static __device__ __forceinline__ float& at(Fragment<kColumns>& values, int half, int g, int n) {
    return values[4 * g + n / 2][2 * half + n % 2];
  }

  template <class T>
  static __device__ __forceinline__ Floats<8> read_group(const void* row, int g) {
    return read<8>(static_cast<const T*>(row), 32 * g + 8 * in_quad());
  }

  // The sums become the new x, which also takes the old one's place in shared memory.
  __device__ __forceinline__ void add_to_x(Fragment<kColumns>& sums, const Terms& terms) const {
    barrier(kOfX).wait(0);
    if (p.steps) barrier(kOfGates).wait(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = row_of(half);
      const float factor = terms.line_scales[half] * terms.keeps[half] * (1.0f / kRange);
      // Each group of x is a swizzled matrix of its own.
      const auto place = [&](int g, int part) {
        const u32 line = g * p.patch.lines() + row.index;
        return reinterpret_cast<float*>(
            shared(line * kRowBytes + 16 * ((2 * in_quad() + part) ^ line % 8)));
      };
      Vector x[kGroups][2];
#pragma unroll
      for (int n = 0; n < 2 * kGroups; ++n) {
        x[n / 2][n % 2] = row.index < p.patch.lines() ? read(place(n / 2, n % 2), 0) : Vector{};
      }
      if (p.steps) {
#pragma unroll
        for (int g = 0; g < kGroups; ++g) {
          const Floats<8> gates = read_group<f16>(shared(kGatesOffset + row.token * kLineBytes), g);
          const Floats<8> units = read_group<float>(shared_units(0), g);
#pragma unroll
          for (int n = 0; n < 8; ++n) {
            x[g][n / 4][n % 4] += at(sums, half, g, n) * units[n] * factor * gates[n];
          }
        }
#pragma unroll
        for (int n = 0; n < 2 * kGroups; ++n) {
          if (row.index < p.patch.lines()) {
            tokenwise::store<float>(place(n / 2, n % 2), 0, x[n / 2][n % 2]);
          }
        }
      }
#pragma unroll
      for (int n = 0; n < 8 * kGroups; ++n) {
        at(sums, half, n / 8, n % 8) = x[n / 8][n / 4 % 2][n % 4];
      }
    }
  }

  // Once every warp has written its part.
  static __device__ __forceinline__ void send_box(const TensorMap& map, ptx::Coordinates box,
                                                  int offset) {
    ptx::fence_async_proxy();
    __syncthreads();
    const u32 source = ptx::shared_address(shared(offset));
    if (threadIdx.x == 0) ptx::store_box(&map, box, source);
    __syncwarp();
  }

  template <class Term>
  static __device__ __forceinline__ float sum_of(const Fragment<kColumns>& values, int half,
                                                 Term term) {
    float totals[4] = {-0.0f, -0.0f, -0.0f, -0.0f};
#pragma unroll
    for (int n = 0; n < kColumns / 4; ++n) totals[n % 4] += term(values[n / 2][2 * half + n % 2]);
    return quad_sum<PlainLanes>(totals[0] + totals[1] + (totals[2] + totals[3]));
  }

  // The mean and the variance.
  static __device__ __forceinline__ void find_moments(float2 (&moments)[2],
                                                      const Fragment<kColumns>& x) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float mean = sum_of(x, half, [](float v) { return v; }) * (1.0f / kColumns);
      const float squares = sum_of(x, half, [&](float v) { return (v - mean) * (v - mean); });
      moments[half] = make_float2(mean, squares * (1.0f / kColumns));
    }
  }

  // Norm is 0, or 1 for the keys'. Where that is a norm of the first, x becomes the first.
  template <int Norm>
  __device__ __forceinline__ void write_norm(Fragment<kColumns>& x, const float2 (&moments)[2],
                                             const Terms& terms) const {
    const int run = p.patch.tokens * kLineBytes, offset = Norm ? 0 : kGatesOffset;
    const float factor = kRange / terms.bounds[Norm];
    float squares[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float inverse = rsqrtf(moments[half].y + p.eps) * (1.0f / kRange);
      const char* const own =
          shared(kNormsOffset + 2 * Norm * run + row_of(half).token * kLineBytes);
      Floats<8> y[kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        const Floats<8> scales = read_group<f16>(own, g);
        const Floats<8> shifts =
            read_group<f16>(own + run, g) * read_group<float>(shared_units(1 + Norm), g);
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const float value =
              fmaf((at(x, half, g, n) - moments[half].x) * inverse, scales[n], shifts[n]);
          if (p.key_norm == kKeyNormOfQueries) at(x, half, g, n) = value;
          y[g][n] = value * factor, squares[half] = fmaf(y[g][n], y[g][n], squares[half]);
        }
      }
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        tokenwise::store<f16>(shared(offset + index_of(half) * kLineBytes), 32 * g + 8 * in_quad(),
                              y[g]);
      }
    }
    send_box(p.normalised, {0, token_, sample_, complex_, Norm}, offset);
#pragma unroll
    for (int half = 0; half < 2 && !Norm && p.squares; ++half) {
      const Row row = row_of(half);
      const float sum = quad_sum<PlainLanes>(squares[half]);
      if (row.is_real && in_quad() == 0) p.squares[row.line] = sum;
    }
  }

  __device__ __forceinline__ void write_norms(Fragment<kColumns>& x, const Terms& terms) const {
    float2 moments[2];
    find_moments(moments, x);
    barrier(kOfNorms).wait(0);
    const bool has_key_norm = p.key_norm != kNoKeyNorm;
    if (has_key_norm) ptx::wait_for_store_reads();  // of x, whose place that norm takes
    write_norm<0>(x, moments, terms);
    if (!has_key_norm) return;
    if (p.key_norm == kKeyNormOfQueries) find_moments(moments, x);
    write_norm<1>(x, moments, terms);
  }

  const UpdateParams& p;
  int token_, sample_, complex_;  // the tile's first
};

}  // namespace evo::diffusion::sm90
