// The small kernels that pack the weights for the fused ones, and finish their gradients. The
// builder compiles this once for each 16-bit type (EVO_TYPE).
#include "device/kernel.cuh"
#include "ops/pair_layers/fused/strip.cuh"

using namespace evo;
using namespace evo::fused_layers;

using T = UnitElement;

namespace {

template <class Element, int N>
__device__ __forceinline__ void gather_as(float (&out)[N], const Weight& weight,
                                          const int (&indices)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) out[i] = widen(static_cast<const Element*>(weight.data)[indices[i]]);
}

// Several at once, so that the loads are in flight together.
template <int N>
__device__ __forceinline__ void gather(float (&out)[N], const Weight& weight,
                                       const int (&indices)[N], float otherwise) {
  if (!weight.data) {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = otherwise;
  } else if (weight.type == Type::f32) {
    gather_as<float>(out, weight, indices);
  } else if (weight.type == Type::bf16) {
    gather_as<bf16>(out, weight, indices);
  } else {
    gather_as<f16>(out, weight, indices);
  }
}

__device__ __forceinline__ float read(const Weight& weight, int index, float otherwise = 0.0f) {
  float value[1];
  gather(value, weight, {index}, otherwise);
  return value[0];
}

__device__ __forceinline__ void write(const Weight& weight, int index, float value) {
  if (!weight.data) return;
  if (weight.type == Type::f32) static_cast<float*>(weight.data)[index] = value;
  if (weight.type == Type::bf16) static_cast<bf16*>(weight.data)[index] = round_to<bf16>(value);
  if (weight.type == Type::f16) static_cast<f16*>(weight.data)[index] = round_to<f16>(value);
}

// A thread writes 16 bytes of one row of a panel.
__device__ __forceinline__ void pack_panel(const PackParams& p, int panel) {
  const int panels = p.channels / 64, row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const Slab& slab = p.slabs[panel / panels];
  const bool accumulates = slab.kind & kAccumulates;
  const int half = (accumulates ? 8 * chunk : row) / 32;
  int channels[8], indices[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int output = channel_of(row), term = channel_of(8 * chunk + i);
    const int line = slab.first[half] + (accumulates ? term : output) % 32;
    channels[i] = panel % panels * 64 + (accumulates ? output : term);
    indices[i] =
        slab.kind & kByColumns ? channels[i] * p.columns + line : line * p.channels + channels[i];
  }
  pair_layers::Vector values;
  float factors[8];
  gather(values.at, p.weights[slab.weight[half]], indices, 0.0f);
  gather(factors, slab.factor < 0 ? Weight{} : p.weights[slab.factor], channels, 1.0f);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= factors[i];
  store<T>(p.packed_slabs + panel * kPanelBytes + row * kPanelRowBytes, 8 * (chunk ^ row % 8),
           values);
}

// Word w of a lane, for the 32 channels from `group` on, is part of the B operand of one mma.
__device__ __forceinline__ u32 pair_bias_word(const PackParams& p, int index) {
  const int group = index / 128 * 32, g = index / 16 % 8, t = index / 4 % 4, w = index % 4;
  float two[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int head = p.is_backward ? 2 * t + i : g;
    const int channel = group + channel_of(8 * w + (p.is_backward ? g : 2 * t + i));
    two[i] = head < p.heads ? read(p.weights[p.pair_bias_weight], head * p.channels + channel) : 0;
    if (p.is_backward) two[i] *= read(p.weights[0], channel, 1.0f);
  }
  return ptx::round_pair<T>(two[0], two[1]);
}

__device__ __forceinline__ void pack_vector(const PackParams& p, int index) {
  if (index >= kEnd * p.channels) return;
  const int word = index - kPairBiasWeight * p.channels;
  if (p.heads && word >= 0) {
    reinterpret_cast<u32*>(p.packed_vectors)[index] = pair_bias_word(p, word);
    return;
  }
  Segment own{};
  for (int i = 0; i < p.segment_count; ++i) {
    if (u32(index - p.segments[i].start) < p.segments[i].length) own = p.segments[i];
  }
  p.packed_vectors[index] =
      own.length ? read(p.weights[own.weight], index - own.start, own.is_factor) : 0.0f;
}

}  // namespace

EVO_KERNEL(pack, kPackShape, const __grid_constant__ PackParams p) {
  ptx::let_next_kernel_start();
  const int panels = p.slab_count * p.channels / 64;
  if (blockIdx.x < panels) {
    pack_panel(p, blockIdx.x);
  } else {
    pack_vector(p, (blockIdx.x - panels) * kPackThreads + threadIdx.x);
  }
}

// A linear layer after a norm gives (weight * norm_weight) x + (weight norm_bias + bias), for a
// standardised x. `sums` holds the gradients of both brackets, and a warp takes one line of it.
EVO_KERNEL(linear_gradients, kLinearGradientShape, const __grid_constant__ GradientParams p) {
  constexpr int kMost = 256 / 32;  // channels for a lane
  ptx::let_next_kernel_start();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int line = blockIdx.x * kGradientWarps + warp;
  LinearGradient linear = p.linears[0];
  for (int i = 1; i < p.linear_count; ++i) {
    if (line >= p.linears[i].first_line) linear = p.linears[i];
  }
  const int row = line - linear.first_line;
  const bool is_present = row < linear.lines;

  int channels[kMost], indices[kMost];
  float sums[kMost], weights[kMost], norm_weights[kMost], norm_biases[kMost], total = 0.0f;
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    channels[i] = (32 * i + lane) % p.channels, indices[i] = row * p.channels + channels[i];
    sums[i] = p.sums[line * p.channels + channels[i]];
    total += sums[i];
  }
  gather(weights, is_present ? p.weights[linear.weight] : Weight{}, indices, 0.0f);
  gather(norm_weights, p.weights[linear.norm], channels, 1.0f);
  gather(norm_biases, p.weights[linear.norm + 1], channels, 0.0f);
  const float mean = pair_layers::sum_over_lanes(total, 1, 32) / (32 * kMost);
  const float dbias = mean / kStoredMean;
  if (is_present && lane == 0 && linear.bias >= 0) write(p.gradients[linear.bias], row, dbias);

  float* const shares = reinterpret_cast<float*>(ptx::dynamic_shared());
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (32 * i >= p.channels) break;
    const float sum = sums[i] - mean;
    if (is_present) {
      write(p.gradients[linear.weight], indices[i],
            fmaf(sum, norm_weights[i], dbias * norm_biases[i]));
    }
    shares[2 * warp * p.channels + channels[i]] = sum * weights[i];
    shares[(2 * warp + 1) * p.channels + channels[i]] = dbias * weights[i];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * p.channels; i += 32 * kGradientWarps) {
    float partial = 0.0f;
#pragma unroll
    for (int other = 0; other < kGradientWarps; ++other)
      partial += shares[2 * other * p.channels + i];
    p.partials[i * p.blocks + blockIdx.x] = partial;
  }
}

// A warp adds up one channel of the gradient of a norm's weight or bias.
EVO_KERNEL(norm_gradients, kNormGradientShape, const __grid_constant__ GradientParams p) {
  ptx::wait_for_previous_kernel();
  const int warp = blockIdx.x * kGradientWarps + threadIdx.x / 32;
  const int norm = warp / (2 * p.channels), index = warp % (2 * p.channels);
  const int first = norm ? p.first_out_block : 0, end = norm ? p.blocks : p.first_out_block;
  float sum = 0.0f;
  for (int i = first + threadIdx.x % 32; i < end; i += 32) sum += p.partials[index * p.blocks + i];
  sum = pair_layers::sum_over_lanes(sum, 1, 32);
  if (threadIdx.x % 32 == 0) {
    write(p.gradients[p.norms[norm] + index / p.channels], index % p.channels, sum);
  }
}
