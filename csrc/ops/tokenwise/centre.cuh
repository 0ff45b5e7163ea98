// Takes each row's mean over its keys out of attention's values, in place.
//
// Attention's backward pass subtracts dout . out from each dout . v. Where the values share a large
// part, rounding `out` loses the difference. The weights sum to one, so the part can go round.
#pragma once

#include "ops/tokenwise/access.cuh"

namespace evo::tokenwise {

// A thread's vector of some of a row's keys. Adjacent lanes take one key's vectors.
template <class T>
struct Keys {
  static constexpr int kLanes = kCentredChannels / kVector, kApart = kThreads / kLanes;
  static constexpr int kCount = 12 / sizeof(T), kOfBlock = kCount * kApart;

  T* values;
  i64 pitch;
  int end;  // 0 for a thread that has no channels
  Raw<T> raw[kCount];

  static __device__ __forceinline__ int key(int first, int i) {
    return first + i * kApart + threadIdx.x / kLanes;
  }

  __device__ __forceinline__ void read(int first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      raw[i] = load<T>(values, key(first, i) * pitch, key(first, i) < end);
    }
  }

  // Padding can be unlike the real keys, so it counts only in a row that has none.
  __device__ __forceinline__ Floats<kCount> weights(const Params& p, i64 row, int first) const {
    Floats<kCount> found = filled<kCount>(1.0f);
    const auto offset = [&](int i) {
      return row + min(key(first, i), int(p.columns.value) - 1) * p.mask.column;
    };
    if (p.mask.data && p.mask_is_bool) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        found[i] = static_cast<const u8*>(p.mask.data)[offset(i)] != 0;
    } else if (p.mask.data) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        found[i] = ptx::exp2(fminf(static_cast<const float*>(p.mask.data)[offset(i)], 0.0f));
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      found[i] = key(first, i) < end ? fmaxf(found[i], 0x1p-30f) : 0.0f;
    return found;
  }

  __device__ __forceinline__ void write_less(const Vector& mean, int first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Vector value = raw[i].floats();
#pragma unroll
      for (int c = 0; c < kVector; ++c) value[c] -= mean[c];
      if (key(first, i) < end) store<T>(values, key(first, i) * pitch, value);
    }
  }
};

// `sums` ends with the sum of the weights.
template <int Lanes>
__device__ __forceinline__ Vector mean_over_block(Floats<kVector + 1> sums) {
  auto* const shares = reinterpret_cast<Floats<kVector + 1>*>(ptx::dynamic_shared());
  sums = sum_over_lanes(sums, Lanes, 32);
  if (threadIdx.x % 32 < Lanes) shares[threadIdx.x / 32 * Lanes + threadIdx.x % 32] = sums;
  __syncthreads();
  static_assert(kWarps * Lanes == 32, "a lane for each share");
  sums = sum_over_lanes(shares[threadIdx.x % 32], Lanes, 32);
  Vector mean;
#pragma unroll
  for (int c = 0; c < kVector; ++c) mean[c] = sums[c] * ptx::reciprocal(sums[kVector]);
  return mean;
}

// The last rows come first, since they were written last and the first will be read next. A row's
// last keys stay in registers, and any others are read again from the cache.
template <class T>
__device__ __forceinline__ void centre(const Params& p) {
  constexpr int kLanes = Keys<T>::kLanes, kStep = Keys<T>::kOfBlock;
  const u32 slices = ceil_div(p.channels, kCentredChannels);
  const u32 block = gridDim.x - 1 - blockIdx.x, row = block / slices;
  const int count = p.columns.value, last = (count - 1) / kStep * kStep;
  const int channel = block % slices * kCentredChannels + threadIdx.x % kLanes * kVector;
  Keys<T> keys{static_cast<T*>(p.y.data) + i64{row} * count * p.y.pitch + channel, p.y.pitch,
               channel < p.channels ? count : 0};
  const i64 row_of_mask = Token(p, row * count).offset(p.mask);
  ptx::wait_for_previous_kernel();

  Floats<kVector + 1> sums{};
#pragma unroll 1
  for (int first = 0; first <= last; first += kStep) {
    keys.read(first);
    const auto weights = keys.weights(p, row_of_mask, first);
#pragma unroll
    for (int i = 0; i < keys.kCount; ++i) {
      const Vector value = keys.raw[i].floats();
#pragma unroll
      for (int c = 0; c < kVector; ++c) sums[c] = fmaf(weights[i], value[c], sums[c]);
      sums[kVector] += weights[i];
    }
  }
  const Vector mean = mean_over_block<kLanes>(sums);
  if (threadIdx.x < kLanes && keys.end) store<T>(p.means, i64{row} * p.channels + channel, mean);
#pragma unroll 1
  for (int first = last; first >= 0; first -= kStep) {
    if (first < last) keys.read(first);
    keys.write_less(mean, first);
  }
}

}  // namespace evo::tokenwise
