// What lies between the matrix products. Each ends the product before it, and starts the next.
#pragma once

#include "ops/diffusion_transformer/line.cuh"

namespace evo::diffusion {

// Whether this warp has a line, once the kernel before has ended.
__device__ __forceinline__ bool begin_line(const LineParams& p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  return warp_index() < p.lines;
}

// A token's samples go to neighbouring warps, so that they share its conditioning in L1.
struct LinePlace {
  i64 token, line, condition;

  __device__ __forceinline__ explicit LinePlace(const LineParams& p) {
    const u32 own = u32(warp_index()) / p.samples, sample = u32(warp_index()) % p.samples;
    const u32 complex = own / p.tokens;
    token = own, line = own + i64{complex * (p.samples - 1) + sample} * p.tokens;
    condition = p.conditions == p.lines ? line : token;
  }
};

// The models' lines fill the registers exactly. Where the compiler knows that, a line's vectors
// share one address, and no store needs a condition.
template <int Longest, class Kernel>
__device__ __forceinline__ void with_known_length(const LineParams& p, Kernel kernel) {
  if (p.channels != Longest) return kernel(p);
  LineParams known = p;
  known.channels = Longest;
  kernel(known);
}

// The output gates project the condition itself, which is deviation * norm + mean. So one product
// of its norm serves for all, and two more rows of scales keep the rest.
__device__ __forceinline__ void normalise_condition(const LineParams& p) {
  if (!begin_line(p)) return;
  const i64 line = warp_index();
  Line<kLongLine> condition(p.channels, [&](int c) { return read(p.x, line * p.channels + c); });
  const Moments moments = condition.standardise(p.eps);
  const float scale = condition.write(p.operand, line, kRange / sqrtf(p.channels));
  if (threadIdx.x % 32 == 0) {
    p.operand.scales[p.lines + line] = scale * moments.deviation;
    p.operand.scales[2 * p.lines + line] = moments.mean;
  }
}

// `first` is the column of the scales, which the shifts follow.
template <int Longest>
__device__ __forceinline__ void scale_and_shift(Line<Longest>& x, const Projection<>& norms,
                                                int first, int channels) {
  x.each([&](Vector& vector, int c) {
    const Vector scale = sigmoids(norms.at(first + c));
    const Vector shift = norms.unbiased(first + channels + c);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) vector[i] = fmaf(scale[i], vector[i], shift[i]);
  });
}

// With a product, adds it to x through the output gate. With an operand, then takes the
// conditioned norm.
template <int Longest>
__device__ __forceinline__ void add_and_normalise(const LineParams& p) {
  if (!begin_line(p)) return;
  const LinePlace at(p);
  const i64 token = at.token, line = at.line, condition = at.condition;
  const auto read_x = [&](int c) { return read(p.x, line * p.channels + c); };
  Line<Longest> x(p.channels, read_x);

  if (p.product.sums) {
    const Projection<float> update(p.product, line);
    Projection<> gates(p.gates, condition);
    gates.scale = p.gates.line_scales[p.conditions + condition];
    const float mean = p.gates.line_scales[2 * p.conditions + condition];
    const float keep = p.update_mask ? p.update_mask[token] : 1.0f;
    x.each([&](Vector& vector, int c) {
      const Vector value = update.unbiased(c), sums = gates.of_columns(kWeightSums, c);
      Vector gate = gates.at(c);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) gate[i] = fmaf(mean, sums[i], gate[i]);
      gate = sigmoids(gate);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) vector[i] = fmaf(gate[i] * keep, value[i], vector[i]);
    });
  }

  // The loads come before any store, which they could not pass.
  if (p.operand.lines) {
    const Projection<> norms(p.norms, condition);
    const float factor = kRange / p.bounds[0];
    Line<Longest> standardised = x;
    if (p.is_parallel) standardised = Line<Longest>(p.channels, read_x);
    standardised.standardise(p.eps);
    Line<Longest> y = standardised;
    scale_and_shift(y, norms, 0, p.channels);
    if (Longest == kShortLine && p.key_norm != kNoKeyNorm) {
      if (p.key_norm == kKeyNormOfQueries) (standardised = y).standardise(p.eps);
      scale_and_shift(standardised, norms, 2 * p.channels, p.channels);
      standardised.write(p.operand, p.lines + line, kRange / p.bounds[1]);
    }
    y.write(p.operand, line, factor);
  }
  if (p.product.sums) x.template store<float>(p.result, line);
}

// SiLU of the product's first part, times each of its others.
template <int Longest>
__device__ __forceinline__ void activate(const LineParams& p) {
  if (!begin_line(p)) return;
  const Projection<> projection(p.product, warp_index());
  Line<Longest> hidden(p.channels, [&](int c) {
    const Vector gate = projection.unbiased(c);
    return gate * sigmoids(gate) * projection.unbiased(p.channels + c);
  });
  if (p.product.pitch > 2 * p.channels) {
    hidden.each(
        [&](Vector& vector, int c) { vector = vector * projection.unbiased(2 * p.channels + c); });
  }
  hidden.write(p.operand, warp_index(), 0.0f);
}

// Layer norms over all the heads' queries and keys, in place. A warp takes one projection of a
// line. They then suit the columns of `norms`, with no line scales, so exact gates and values are
// rewritten too.
template <int Longest>
__device__ __forceinline__ void normalise_heads(const LineParams& p) {
  if (!begin_line(p)) return;
  const u32 parts = p.product.pitch / p.channels, part = u32(warp_index()) % parts;
  const bool has_norm = part % 2 == 0;
  if (!has_norm && !kIsExact) return;
  const Projection<> projection(p.product, u32(warp_index()) / parts), normed(p.norms, 0);
  const int first = part * p.channels;
  Line<Longest> heads(p.channels, [&](int c) { return projection.at(first + c); });
  if (has_norm) {
    heads.standardise(p.eps);
    heads.each([&](Vector& vector, int c) {
      const Vector gains = normed.of_columns(kGains, first + c);
      const Vector offsets = normed.of_columns(kOffsets, first + c);
      const Vector scales = normed.of_columns(kScales, first + c);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        vector[i] = fmaf(vector[i], gains[i], offsets[i]) * inverse_of_power(scales[i]);
      }
    });
  }
  heads.template store<Sum>(p.result, warp_index());
}

// Writes exact keys and values in their units, as a float16 product gives its own.
template <int Longest>
__device__ __forceinline__ void scale_keys(const LineParams& p) {
  if (!begin_line(p)) return;
  const i64 line = warp_index();
  const Projection<> projection(p.product, line);
  const Line<Longest> keys(p.channels, [&](int c) {
    Vector units = projection.of_columns(kUnits, c);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) units[i] = inverse_of_power(units[i]);
    return projection.unbiased(c) * units;
  });
  if constexpr (!kSplits) return keys.template store<float>(p.result, line);
  keys.each_real([&](const Vector& vector, int c) {
    Vector low;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      low[i] = (vector[i] - widen(round_to<f16>(vector[i]))) * kLowScale;
    }
    tokenwise::store<f16>(p.result, 2 * line * p.channels + c, vector);
    tokenwise::store<f16>(p.result, (2 * line + 1) * p.channels + c, low);
  });
}

// x, which is attention's output, in three parts.
__device__ __forceinline__ void split_lines(const LineParams& p) {
  if (!begin_line(p)) return;
  const i64 line = warp_index();
  const Line<kLongLine> x(p.channels, [&](int c) { return read(p.x, line * p.channels + c); });
  x.write(p.operand, line, 0.0f);
}

}  // namespace evo::diffusion
