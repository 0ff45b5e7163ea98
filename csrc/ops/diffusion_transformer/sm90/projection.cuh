// A product of a norm, with what follows it in the epilogue. A block takes many tiles.
#pragma once

#include "ops/diffusion_transformer/line.cuh"
#include "ops/diffusion_transformer/sm90/mainloop.cuh"

namespace evo::diffusion::sm90 {

template <int Index>
class ProjectionKernel {
 public:
  static constexpr ProductTiling tiling = kProjectionTilings[Index];

  __device__ __forceinline__ explicit ProjectionKernel(const ProjectionParams& params) : p(params) {
    down_ = ceil_div(p.lines, tiling.lines());
    tile_width_ = kColumns / p.factors, across_ = ceil_div(p.width, tile_width_);
  }

  __device__ __forceinline__ Boxes boxes(int tile) const {
    const Place at = place_of(tile);
    return {{0, at.line, at.plane, 0, 0}, {0, at.column, 0, at.plane, 0}};
  }

  __device__ __forceinline__ int operand_lines() const { return tiling.lines(); }
  __device__ __forceinline__ void take(int) const {}

  __device__ __forceinline__ void run() {
    const int count = ceil_div<int>(p.planes * down_ * across_ - blockIdx.x, gridDim.x);
    Mainloop<ProjectionKernel> mainloop(p, *this, count);
    if (threadIdx.x == 64) ptx::prefetch_map(&p.result);
    mainloop.start(place_of(0).line / tiling.lines(), down_);
    __syncthreads();
#pragma unroll 1
    for (int tile = 0; tile < count; ++tile) {
      const Place at = place_of(tile);
      const Terms terms = read_terms(at);
      Fragment<kColumns> sums;
      mainloop.multiply(sums);
      if (p.epilogue == kInUnits) {
        write_halves(at, [&](int j, int i) { return sums[j][i] * (1.0f / kRange); });
        continue;
      }
      // Tiles alternate, so that one barrier is enough.
      float4* const columns =
          reinterpret_cast<float4*>(shared() + tiling.lines() * kColumns) + tile % 2 * kColumns;
#pragma unroll
      for (int n = 0; n < kOwnColumns; ++n) {
        const int column = threadIdx.x + n * tiling.threads;
        if (column < kColumns) columns[column] = terms.columns[n];
      }
      __syncthreads();
      const float4* const own = columns + PlainLanes::lane() % 4 * 2;
      if (p.epilogue == kConditioning) {
        write_conditioning(at, sums, terms, own);
      } else if (p.factors == 2) {
        write_hidden_units<2>(at, sums, terms, own);
      } else {
        write_hidden_units<3>(at, sums, terms, own);
      }
    }
    ptx::wait_for_store_reads();
  }

 private:
  static constexpr int kColumns = tiling.columns;
  static constexpr int kOwnColumns = ceil_div(kColumns, tiling.threads);
  static constexpr float kShift = 0.0f, kScale = 1.0f, kGate = 2.0f;

  struct Place {
    int plane, line, column;
  };

  // What an epilogue needs from global memory. It arrives during the product.
  struct Terms {
    float4 columns[kOwnColumns];  // a scale, a bias, a sum of weights, and a kind
    float2 lines[2];              // a deviation and a mean, or the sum of squares
  };

  static __device__ __forceinline__ char* shared() {
    return ptx::dynamic_shared() + tiling.stages_bytes();
  }

  static __device__ __forceinline__ int line_of(const Place& at, int half) {
    return at.line + threadIdx.x / 32 * kStrip + 8 * half + PlainLanes::lane() / 4;
  }

  // The shorter side goes faster, so that the longer one is read from memory once.
  __device__ __forceinline__ Place place_of(int tile) const {
    const u32 index = blockIdx.x + tile * gridDim.x, area = down_ * across_;
    const bool goes_down = down_ < across_;
    const u32 plane = index >= area, rest = index - plane * area,
              side = goes_down ? down_ : across_;
    const u32 slow = rest / side, fast = rest - slow * side;
    const u32 row = goes_down ? fast : slow;
    return {int(plane), int(row * tiling.lines()), int((goes_down ? slow : fast) * tile_width_)};
  }

  __device__ __forceinline__ Terms read_terms(const Place& at) const {
    Terms terms{};
    if (p.epilogue == kInUnits) return terms;
#pragma unroll
    for (int n = 0; n < kOwnColumns; ++n) {
      const u32 column = min(at.column + threadIdx.x + n * tiling.threads, p.width - 1);
      const auto row = [&](ColumnRow r) { return p.columns[r * p.columns_pitch + column]; };
      terms.columns[n].x = row(kScales);
      if (p.epilogue == kConditioning) {
        const int run = 1 << column / p.channels % p.runs;
        terms.columns[n].y = row(kBiases), terms.columns[n].z = row(kWeightSums);
        terms.columns[n].w = run & p.shift_runs ? kShift : run & p.gate_runs ? kGate : kScale;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 line = min(line_of(at, half), p.lines - 1);
      terms.lines[half] =
          p.epilogue == kConditioning
              ? make_float2(p.line_terms[p.lines + line], p.line_terms[2 * i64{p.lines} + line])
              : make_float2(p.line_terms[line], 0.0f);
    }
    return terms;
  }

  // Sigmoids are taken here, once for all the samples. Shifts stay in their units.
  __device__ __forceinline__ void write_conditioning(const Place& at, Fragment<kColumns>& sums,
                                                     const Terms& terms,
                                                     const float4* columns) const {
    write_halves(at, [&](int j, int i) {
      const float4 column = columns[8 * j + i % 2];
      const float2 line = column.w == kGate ? terms.lines[i / 2] : make_float2(1.0f, 0.0f);
      const float sum = sums[j][i] * (1.0f / kRange);
      const float logit = fmaf(sum * column.x, line.x, fmaf(line.y, column.z, column.y));
      return column.w == kShift ? sum : kRange * sigmoid(logit);
    });
  }

  // No sum is over kRange times its operand's length, which thus gives the line a scale. The
  // columns' units are in the next product's weights.
  template <int Factors>
  __device__ __forceinline__ void write_hidden_units(const Place& at, Fragment<kColumns>& sums,
                                                     const Terms& terms,
                                                     const float4* columns) const {
    constexpr int kGroups = kColumns / 8 / Factors;
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float length = sqrtf(terms.lines[half].x) + 1.0f / 1024;
      const float scale = length * length * (Factors == 3 ? length : 1.0f) * (1.0f / kRange);
      factors[half] = 1.0f / (scale * kRange * kRange * (Factors == 3 ? kRange : 1.0f));
      const int line = line_of(at, half);
      if (at.column == 0 && PlainLanes::lane() % 4 == 0 && line < p.lines) {
        p.result_scales[line] = scale;
      }
    }
    write<kGroups>(at, 0, [&](int j, int i) {
      const float swish = sums[j][i], unit = columns[8 * j + i % 2].x * (1.0f / kRange);
      const float others =
          sums[kGroups + j][i] * (Factors == 3 ? sums[(Factors - 1) * kGroups + j][i] : 1.0f);
      return swish * factors[i / 2] * others * sigmoid(swish * unit);
    });
  }

  template <class Value>
  __device__ __forceinline__ void write_halves(const Place& at, Value value) const {
    write<kColumns / 16>(at, 0, value);
    write<kColumns / 16>(at, kColumns / 16, value);
  }

  // So many column groups of the warp's strip, from the first. `value(j, i)` is of the fragment.
  template <int Groups, class Value>
  __device__ __forceinline__ void write(const Place& at, int first, Value value) const {
    u32 pairs[Groups][2];
#pragma unroll
    for (int n = 0; n < 2 * Groups; ++n) {
      const int j = first + n / 2, i = n % 2 * 2;
      pairs[n / 2][n % 2] = ptx::round_pair<f16>(value(j, i), value(j, i + 1));
    }
    const int lane = PlainLanes::lane(), top = uniform_warp_index() * kStrip;
    char* const outbox = shared() + top * kColumns;
    ptx::wait_for_store_reads();
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 2 * Groups; ++n) {
      const int row = n % 2 * 8 + lane / 4,
                group = swizzles_outbox(8 * Groups) ? n / 2 ^ lane / 4 : n / 2;
      reinterpret_cast<u32*>(outbox)[(row * Groups + group) * 4 + lane % 4] = pairs[n / 2][n % 2];
    }
    ptx::fence_async_proxy();
    __syncwarp();
    if (ptx::elected()) {
      ptx::store_box(&p.result, {at.column + 8 * first, at.line + top, at.plane, 0, 0},
                     ptx::shared_address(outbox));
    }
    __syncwarp();
  }

  const ProjectionParams& p;
  int down_, across_;  // in tiles
  int tile_width_;     // of the result
};

}  // namespace evo::diffusion::sm90
