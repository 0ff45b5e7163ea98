// Conversions between floating-point types that work on every GPU, and vector loads.
#pragma once

#include "device/ptx/math.cuh"

namespace evo {

constexpr u32 kAllLanes = 0xffffffffu;
constexpr float kLog2e = 1.44269504088896341f;

__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000u); }

__device__ __forceinline__ float widen(float x) { return x; }
__device__ __forceinline__ float widen(f16 x) { return ptx::widen_f16(x.bits); }
__device__ __forceinline__ float widen(bf16 x) { return __uint_as_float(u32{x.bits} << 16); }

__device__ __forceinline__ float widen(double x) {
  // A finite double must not turn into an infinite float.
  return x - x == 0.0 ? static_cast<float>(x < -1e38  ? -1e38
                                           : x > 1e38 ? 1e38
                                                      : x)
                      : static_cast<float>(x);
}

// The low or the high value of a 16-bit pair.
template <class T>
__device__ __forceinline__ float widen_half(u32 pair, bool high) {
  if (is_same<T, bf16> && high) return __uint_as_float(pair & 0xffff0000u);
  return widen(T{static_cast<u16>(high ? pair >> 16 : pair)});
}

template <class T>
__device__ __forceinline__ T round_to(float x) {
  if constexpr (is_same<T, f16>) {
    return {ptx::round_to_f16(x)};
  } else if constexpr (is_same<T, bf16>) {
    const u32 bits = __float_as_uint(x);
    const u32 nearest_even = (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    return {static_cast<u16>(x != x ? 0x7fffu : nearest_even)};
  } else {
    return x;
  }
}

__device__ __forceinline__ u32 round_f16_pair(float low, float high) {
  return ptx::round_to_f16(low) | u32{ptx::round_to_f16(high)} << 16;
}

// N adjacent elements that move in one instruction.
template <class T, int N>
struct alignas(N * sizeof(T)) Packet {
  T at[N];
};

template <int N, class T>
__device__ __forceinline__ void read_floats(float (&out)[N], const T* source) {
  const auto packet = *reinterpret_cast<const Packet<T, N>*>(source);
#pragma unroll
  for (int i = 0; i < N; ++i) out[i] = widen(packet.at[i]);
}

}  // namespace evo
