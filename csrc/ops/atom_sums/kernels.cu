// Weighted sums of a few lines each, in a fixed order. A thread has some channels of one sum.
#include "device/kernel.cuh"
#include "ops/atom_sums/params.h"
#include "ops/tokenwise/access.cuh"

namespace evo::atom_sums {

constexpr int kTogether = 4;  // terms whose loads are in flight at once

template <class T>
__device__ __forceinline__ void add_terms(const Params& p) {
  const u32 index = blockIdx.x * kShape.threads + threadIdx.x, vectors = p.channels / kWidth;
  const u32 sum = index / vectors, channel = index % vectors * kWidth;
  if (sum >= p.sums) return;
  const i64 place = i64{index} * kWidth;
  auto total = tokenwise::load<float, kWidth>(p.addend, place, p.addend != nullptr).floats();
  const int end = min(p.starts[sum + 1], p.terms);
#pragma unroll 1
  for (int first = max(p.starts[sum], 0); first < end; first += kTogether) {
    tokenwise::Raw<T, kWidth> lines[kTogether];
    float weights[kTogether];
#pragma unroll
    for (int t = 0; t < kTogether; ++t) {
      const int term = min(first + t, end - 1), row = p.rows[term];
      const bool is_present = first + t < end && u32(row) < u32(p.lines);
      lines[t] = tokenwise::load<T, kWidth>(p.x, i64{row} * p.channels + channel, is_present);
      weights[t] = p.weights[term];
    }
#pragma unroll
    for (int t = 0; t < kTogether; ++t) {
      const auto values = lines[t].floats();
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        // Not fmaxf, which would hide a NaN.
        total[i] = fmaf(weights[t], p.is_rectified && values[i] < 0 ? 0.0f : values[i], total[i]);
      }
    }
  }
  tokenwise::store<float>(p.result, place, total);
}

}  // namespace evo::atom_sums

using namespace evo;
using namespace evo::atom_sums;

EVO_KERNEL(add, kShape, const Params p) { p.is_bf16 ? add_terms<bf16>(p) : add_terms<float>(p); }
