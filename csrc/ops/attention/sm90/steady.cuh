// The steady softmax's step. See softmax.cuh.
#pragma once

#include "device/ptx/sm90.cuh"
#include "ops/attention/softmax.cuh"

namespace evo::attention::sm90 {

// Turns one tile of q k^T into weights with no maximum or rescaling, unless the warp's queries need
// a careful step. Their references are logits of their own, so each sum is at least 1 and no weight
// that matters underflows. Far above a False key's logit, such a key needs no replacing.
template <class Mma, int J>
__device__ __forceinline__ bool weighs_steadily(const Softmax<Mma>& softmax, bool is_allowed,
                                                u32 (&weights)[J][2], const float (&products)[J][4],
                                                const float (&bias)[J][4], const float* mask,
                                                float scale) {
  const float (&reference)[2] = softmax.reference;
  const bool is_settled = is_allowed & (softmax.sum[0] > 0.0f) & (softmax.sum[1] > 0.0f) &
                          (fminf(reference[0], reference[1]) > kMaskedOut);
  if (!__all_sync(kAllLanes, is_settled)) return false;

  // No weight is negative, so their bits are in order, and those of NaN come last.
  u32 largest = 0;
#pragma unroll
  for (int j = 0; j < J; j += 2) {
    float keys[4];
    read_columns<Mma>(keys, mask, j);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int group = j + n / 2, half = n % 2;
      const auto weight = [&](int i) {
        const float logit = fmaf(products[group][2 * half + i], scale, bias[group][2 * half + i]);
        return ptx::exp2(logit + keys[n / 2 * 2 + i] - reference[half]);
      };
      weights[group][half] = Mma::pair(weight(0), weight(1));
      largest = ptx::larger_halves(largest, weights[group][half]);
    }
  }
  // Infinity in fp16, and 2^64 in bf16, which leaves room for v.
  constexpr u32 kTooLarge = is_same<typename Mma::Element, f16> ? 0x7c00 : 0x5f80;
  return __all_sync(kAllLanes, max(largest >> 16, largest & 0xffff) < kTooLarge);
}

}  // namespace evo::attention::sm90
