// The small kernels that pack the weights for the fused ones, and finish their gradients. The
// builder compiles this once for each precision (EVO_TYPE).
#include "device/kernel.cuh"
#include "ops/fused/strip.cuh"

using namespace evo;
using namespace evo::fused;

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

// The column of a fragment that an operand has in this place.
__device__ __forceinline__ int column_of(int place) {
  return kIsTf32<T> ? place / 8 * 8 + place % 4 * 2 + place / 4 % 2 : place;
}

__device__ __forceinline__ u32 round_to_word(const float* values) {
  return kIsTf32<T> ? ptx::round_to_tf32(values[0])
                    : ptx::round_pair<T>(values[0], values[kChunk<T> / 8]);
}

// A thread writes one chunk of a panel's row. A slab's panels go through its outputs, then its
// terms.
__device__ __forceinline__ void pack_panel(const PackParams& p, int panel) {
  const int panels = slab_bytes(p.channels, sizeof(T)) / kPanelBytes, own = panel % panels;
  const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const Slab& slab = p.slabs[panel / panels];
  const bool accumulates = slab.kind & kAccumulates;
  const int output_panels = accumulates ? p.channels / 64 : 1;
  const int output = own % output_panels * 64 + channel_of(row);
  const int first_term = (own / output_panels * 8 + chunk) * kChunk<T>;
  const int half = (accumulates ? first_term : row) / 32;
  int channels[kChunk<T>], indices[kChunk<T>];
#pragma unroll
  for (int i = 0; i < kChunk<T>; ++i) {
    const int term = channel_of(column_of(first_term + i));
    const int line = slab.first[half] + (accumulates ? term : output) % 32;
    channels[i] = accumulates ? output : term;
    indices[i] =
        slab.kind & kByColumns ? channels[i] * p.columns + line : line * p.channels + channels[i];
  }
  float values[kChunk<T>], factors[kChunk<T>];
  gather(values, p.weights[slab.weight[half]], indices, 0.0f);
  gather(factors, slab.factor < 0 ? Weight{} : p.weights[slab.factor], channels, 1.0f);
  const float scale = slab.kind & (half ? kScalesGates : kScalesValues) ? kGateScale<T> : 1.0f;
#pragma unroll
  for (int i = 0; i < kChunk<T>; ++i) values[i] *= factors[i] * scale;
  u32 words[4];
#pragma unroll
  for (int w = 0; w < 4; ++w) words[w] = round_to_word(values + w * kChunk<T> / 4);
  char* const line = p.packed_slabs + panel * kPanelBytes + row * kPanelRowBytes;
  ptx::store_if(true, line + 16 * (chunk ^ row % 8), words);
}

// A lane has eight values for each 32 channels, which are its parts of the B operands of some mmas.
__device__ __forceinline__ u32 pair_bias_word(const PackParams& p, int word) {
  float values[kChunk<T> / 4];
#pragma unroll
  for (int i = 0; i < kChunk<T> / 4; ++i) {
    const int index = word * kChunk<T> / 4 + i;
    const int group = index / 256 * 32, g = index / 32 % 8, own = index / 8 % 4 * 2 + index % 2;
    const int head = p.is_backward ? own : g;
    const int channel = group + channel_of(index / 2 % 4 * 8 + (p.is_backward ? g : own));
    values[i] =
        head < p.heads ? read(p.weights[p.pair_bias_weight], head * p.channels + channel) : 0;
    if (p.is_backward) values[i] *= read(p.weights[0], channel, 1.0f);
  }
  return round_to_word(values);
}

__device__ __forceinline__ void pack_vector(const PackParams& p, int index) {
  if (index >= vector_bytes(p.channels, sizeof(T)) / 4) return;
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
  const int panels = p.slab_count * slab_bytes(p.channels, sizeof(T)) / kPanelBytes;
  if (blockIdx.x < panels) {
    pack_panel(p, blockIdx.x);
  } else {
    pack_vector(p, (blockIdx.x - panels) * kPackThreads + threadIdx.x);
  }
}

#ifdef EVO_WITH_BACKWARD
static __device__ __forceinline__ void write(const Weight& weight, int index, float value) {
  if (!weight.data) return;
  if (weight.type == Type::f32) static_cast<float*>(weight.data)[index] = value;
  if (weight.type == Type::bf16) static_cast<bf16*>(weight.data)[index] = round_to<bf16>(value);
  if (weight.type == Type::f16) static_cast<f16*>(weight.data)[index] = round_to<f16>(value);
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

  const float* const own_sums = p.sums + line * (p.channels + kOnes);
  const float dbias = own_sums[p.channels];
  int channels[kMost], indices[kMost];
  float sums[kMost], weights[kMost], norm_weights[kMost], norm_biases[kMost];
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    channels[i] = (32 * i + lane) % p.channels, indices[i] = row * p.channels + channels[i];
    sums[i] = own_sums[channels[i]];
  }
  gather(weights, is_present ? p.weights[linear.weight] : Weight{}, indices, 0.0f);
  gather(norm_weights, p.weights[linear.norm], channels, 1.0f);
  gather(norm_biases, p.weights[linear.norm + 1], channels, 0.0f);
  if (is_present && lane == 0 && linear.bias >= 0) write(p.gradients[linear.bias], row, dbias);

  float* const shares = reinterpret_cast<float*>(ptx::dynamic_shared());
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (32 * i >= p.channels) break;
    if (is_present) {
      write(p.gradients[linear.weight], indices[i],
            fmaf(sums[i], norm_weights[i], dbias * norm_biases[i]));
    }
    shares[2 * warp * p.channels + channels[i]] = sums[i] * weights[i];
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
  sum = tokenwise::sum_over_lanes(sum, 1, 32);
  if (threadIdx.x % 32 == 0) {
    write(p.gradients[p.norms[norm] + index / p.channels], index % p.channels, sum);
  }
}
#endif
