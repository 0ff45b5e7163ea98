// Finds the power of two, at most 1, at which the edges' product cannot overflow float16. It
// follows from the weights, and stays on the GPU, so the host waits for nothing.
#include "device/kernel.cuh"
#include "ops/basic/any_type.cuh"
#include "ops/multiplication/shrinkage.h"
#include "ops/tokenwise/access.cuh"

using namespace evo;
using namespace evo::shrinkage;

namespace {

constexpr float kLargestFloat16 = 65504.0f;
// In deviations above its mean: as far as a gate is taken to open for a whole row of tokens.
constexpr float kWidestGate = 4.0f;

__device__ __forceinline__ float read(const fused::Weight& weight, int index, float otherwise) {
  return weight.data ? basic::read_any(weight.data, weight.type, index) : otherwise;
}

// A warp finds how large the product of one channel's left and right edges can be.
__device__ __forceinline__ float largest_term(const Params& p, int channel) {
  // For standardised tokens that point any way: the variance and the mean of each side's value and
  // gate.
  auto sums = tokenwise::filled<8>(0.0f);
  for (int i = threadIdx.x % 32; i < p.channels; i += 32) {
    const float gain = read(p.norm.weight, i, 1.0f), offset = read(p.norm.bias, i, 0.0f);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int line = n / 2 * p.hidden + channel;
      const float weight = read(n % 2 ? p.gate.weight : p.value.weight, line * p.channels + i, 0);
      sums[2 * n] += weight * gain * (weight * gain), sums[2 * n + 1] += weight * offset;
    }
  }
  sums = tokenwise::sum_over_lanes(sums, 1, 32);
  float term = 1.0f;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int line = side * p.hidden + channel;
    // No standardised token is longer than the root of its number of channels.
    const float value = fabsf(sums[4 * side + 1] + read(p.value.bias, line, 0.0f)) +
                        sqrtf(sums[4 * side] * p.channels);
    const float gate = sums[4 * side + 3] + read(p.gate.bias, line, 0.0f) +
                       kWidestGate * sqrtf(sums[4 * side + 2]);
    term *= value / (1.0f + ptx::exp2(-kLog2e * gate));
  }
  return term;
}

}  // namespace

EVO_KERNEL(find, kShape, const Params p) {
  float* const by_warp = reinterpret_cast<float*>(ptx::dynamic_shared());
  float largest = 0.0f;
  for (int channel = threadIdx.x / 32; channel < p.hidden; channel += kWarps) {
    largest = fmaxf(largest, largest_term(p, channel));
  }
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kWarps; ++warp) largest = fmaxf(largest, by_warp[warp]);
  const float excess = fminf(largest * (p.side / kLargestFloat16), 0x1p40f);
  float factor = 1.0f;
  while (excess * factor * factor > 1.0f) factor *= 0.5f;
  *p.result = factor;
}
