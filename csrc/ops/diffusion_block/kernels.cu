// All that lies between the matrix products of a diffusion transformer's block. Each kernel ends
// the product before it, and writes the Operand of the next.
#include "device/kernel.cuh"
#include "ops/diffusion_block/line.cuh"

using namespace evo;
using namespace evo::diffusion_block;

namespace {

__device__ __forceinline__ Vector operator*(Vector a, const Vector& b) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) a[i] *= b[i];
  return a;
}

__device__ __forceinline__ Vector sigmoids(Vector x) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) x[i] = sigmoid(x[i]);
  return x;
}

__device__ __forceinline__ Vector own_x(const Params& p, int channel) {
  return read(p.x, i64{blockIdx.x} * p.channels + channel);
}

// This block's line in a tensor that so many samples share.
__device__ __forceinline__ int shared_line(const Params& p, int samples) {
  return blockIdx.x / (p.tokens * samples) * p.tokens + blockIdx.x % p.tokens;
}

}  // namespace

#ifdef EVO_SPLITS
// x is a weight. The result, which starts as zeros, becomes an Operand's balance.
EVO_KERNEL(measure_weight, kShape, const Params p) {
  const int first = blockIdx.x * kLinesToMeasure;
  for (int c = threadIdx.x * kWidth; c < p.channels; c += kThreads * kWidth) {
    const Vector gain = p.gain ? read(p.gain, c) : tokenwise::filled<kWidth>(1.0f);
    Vector largest{};
#pragma unroll
    for (int line = first; line < first + kLinesToMeasure; ++line) {
      const i64 offset = i64{line} * p.channels + c;
      const Vector weight = tokenwise::load<float, kWidth>(p.x, offset, line < p.lines).floats();
#pragma unroll
      for (int i = 0; i < kWidth; ++i) largest[i] = fmaxf(largest[i], fabsf(weight[i] * gain[i]));
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      atomicMax(reinterpret_cast<u32*>(p.result) + c + i, __float_as_uint(largest[i]));
    }
  }
}
#endif

// x is a weight, whose inputs the gain scales. The scales are the first row of a Product's columns.
EVO_KERNEL(stage_weight, kShape, const Params p) {
  Line weight(p.channels,
              [&](int c) { return p.gain ? own_x(p, c) * read(p.gain, c) : own_x(p, c); });
  const float sum = weight.sum();
  weight.write(p.operand, blockIdx.x, true);
  if (threadIdx.x == 0) {
    p.operand.scales[p.product.pitch + blockIdx.x] = p.bias ? p.bias[blockIdx.x] : 0.0f;
    p.operand.scales[2 * p.product.pitch + blockIdx.x] = sum;
  }
}

// The norm of the condition. The output gates project the condition itself, which is
// deviation * norm + mean, so one product serves for both. Two more rows of scales keep those.
EVO_KERNEL(condition, kShape, const Params p) {
  Line condition(p.channels, [&](int c) { return own_x(p, c); });
  const Moments moments = condition.standardise(p.eps);
  const float scale = condition.write(p.operand, blockIdx.x, false);
  if (threadIdx.x == 0) {
    p.operand.scales[p.lines + blockIdx.x] = scale * moments.deviation;
    p.operand.scales[2 * p.lines + blockIdx.x] = moments.mean;
  }
}

// With a product, adds it to x through the output gate. With an operand, then takes the
// conditioned norm.
EVO_KERNEL(add_and_normalise, kShape, const Params p) {
  const int condition = shared_line(p, p.condition_samples);
  const Projection conditioning(p.conditioning, condition);
  Line x(p.channels, [&](int c) { return own_x(p, c); });

  if (p.product.sums) {
    const Projection update(p.product, blockIdx.x);
    const int conditions = p.lines / p.condition_samples;
    Projection gates = conditioning;
    gates.scale = p.conditioning.line_scales[conditions + condition];
    const float mean = p.conditioning.line_scales[2 * conditions + condition];
    const float keep = p.update_mask ? p.update_mask[shared_line(p, p.mask_samples)] : 1.0f;
    x.each([&](Vector& vector, int c) {
      const Vector value = update.at(c), gate = gates.at(p.gate_column + c);
      const Vector sums = read(gates.columns, 2 * gates.pitch + p.gate_column + c);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        vector[i] = fmaf(sigmoid(fmaf(mean, sums[i], gate[i])) * keep, value[i], vector[i]);
      }
    });
    x.write(p.result, blockIdx.x);
  }
  if (!p.operand.lines) return;

  x.standardise(p.eps);
  x.each([&](Vector& vector, int c) {
    const Vector scale = sigmoids(conditioning.at(p.scale_column + c));
    const Vector shift = conditioning.at(p.scale_column + p.channels + c);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) vector[i] = fmaf(scale[i], vector[i], shift[i]);
  });
  x.write(p.operand, blockIdx.x, false);
}

// q, k and v, which are the product's first three parts, take their true scale where they lie.
EVO_KERNEL(unscale, kShape, const Params p) {
  const Projection projection(p.product, blockIdx.x);
  for (int c = threadIdx.x * kWidth; c < 3 * p.channels; c += kThreads * kWidth) {
    tokenwise::store<float>(p.result, i64{blockIdx.x} * p.product.pitch + c, projection.at(c));
  }
}

// x is attention's output, and the gate is the product's fourth part.
EVO_KERNEL(gate_attended, kShape, const Params p) {
  const Projection projection(p.product, blockIdx.x);
  Line gated(p.channels,
             [&](int c) { return own_x(p, c) * sigmoids(projection.at(3 * p.channels + c)); });
  gated.write(p.operand, blockIdx.x, false);
}

// SiLU of the product's first part, times each of its others.
EVO_KERNEL(activate, kShape, const Params p) {
  const Projection projection(p.product, blockIdx.x);
  Line hidden(p.channels, [&](int c) {
    const Vector gate = projection.at(c);
    const Vector value = gate * sigmoids(gate) * projection.at(p.channels + c);
    return p.product.pitch > 2 * p.channels ? value * projection.at(2 * p.channels + c) : value;
  });
  hidden.write(p.operand, blockIdx.x, false);
}
