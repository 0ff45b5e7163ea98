// Stages and summarises the mask. Each warp takes one row.
#pragma once

#include "ops/attention/staged.cuh"

namespace evo::attention {

__device__ __forceinline__ float in_log2_units(float x) { return clamped(x) * kLog2e; }

// Stages one row's mask with one warp; `read` gives a key's staged value.
template <class Read>
__device__ __forceinline__ void stage_mask_row(const StageParams& p, i64 row, Read read) {
  float top = -infinity(), bottom = infinity();
  int begin = p.keys, end = 0;
  bool binary = true;
  float* addends = p.staged_mask + (row * kMaskForms + kAddends) * p.padded_keys;
  u16* factors =
      reinterpret_cast<u16*>(p.staged_mask + (row * kMaskForms + kFactors) * p.padded_keys);
  // Unrolling further is slower, since this code runs only once and so is never in cache.
  constexpr int kInFlight = 4;
  for (int first = threadIdx.x % 32; first < p.padded_keys; first += 32 * kInFlight) {
    float* own_addends = addends + column_order(first);
    u16* own_factors = factors + factor_order(first);
    float values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) values[i] = read(min(first + 32 * i, p.keys - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int key = first + 32 * i;
      if (key >= p.padded_keys) break;
      // In the padding, `values` repeats the last key, so `bottom` is not affected.
      const float x = key < p.keys ? values[i] : -infinity();
      own_addends[32 * i] = x;
      own_factors[64 * i] = x == 0.0f ? p.one : 0;
      binary &= (x == 0.0f) | (x <= kNegligible);
      // A NaN counts as a kept key, so that it reaches the output.
      top = fmaxf(top, x != x ? 0.0f : x);
      bottom = fminf(bottom, values[i]);
      if (!(x <= kMaskedOut)) begin = min(begin, key), end = key + 1;
    }
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance));
    bottom = fminf(bottom, __shfl_xor_sync(kAllLanes, bottom, distance));
    begin = min(begin, __shfl_xor_sync(kAllLanes, begin, distance));
    end = max(end, __shfl_xor_sync(kAllLanes, end, distance));
  }
  binary = __all_sync(kAllLanes, binary) && top == 0.0f;
  const bool ignored = top == -infinity();
  // Keys can only be skipped beside one whose mask is far above theirs.
  if (top < -kOutlier && !ignored) begin = 0, end = p.keys;
  const bool fully_masked = top == bottom && top <= kMaskedOut && !ignored;
  if (threadIdx.x % 32 == 0) {
    p.summaries[row] = {begin, end, fully_masked, binary, top == kFalseKey ? kFalseKeyLogit : top};
  }
}

__device__ __forceinline__ void stage_masks(const StageParams& p, u32 block) {
  const u32 row = block * kStageWarps + threadIdx.x / 32;
  if (row >= p.mask_rows) return;
  const i64 start = row / p.rows * p.mask.batch + row % p.rows * p.mask.row;
  if (p.mask_type == Type::boolean) {
    const u8* keep = static_cast<const u8*>(p.mask.data) + start;
    stage_mask_row(p, row, [&](int key) { return keep[key * p.mask.last] ? 0.0f : kFalseKey; });
  } else if (p.mask_type == Type::i32 || p.mask_type == Type::absent) {
    const int kept =
        p.mask_type == Type::absent ? p.keys : static_cast<const int*>(p.mask.data)[start];
    // A row that keeps no key gives zeros, where one that is all False gives the mean of v.
    const float dropped = kept > 0 ? kFalseKey : -infinity();
    stage_mask_row(p, row, [&](int key) { return key < kept ? 0.0f : dropped; });
  } else {
    with_float_type(p.mask_type, [&](auto type) {
      const auto* mask = static_cast<const decltype(type)*>(p.mask.data) + start;
      stage_mask_row(p, row,
                     [&](int key) { return in_log2_units(widen(mask[key * p.mask.last])); });
    });
  }
}

}  // namespace evo::attention
