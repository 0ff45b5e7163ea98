// The host's version of csrc/device/ptx/sm80.cuh.
#pragma once

#include "device/ptx/memory.cuh"

namespace evo::ptx {

template <class T>
u32 round_pair(float low, float high) {
  constexpr auto round = is_same<T, f16> ? emulator::to_f16 : emulator::to_bf16;
  return round(low) | u32{round(high)} << 16;
}

template <class T>
u32 multiply_pairs(u32 x, u32 y) {
  constexpr auto widen = is_same<T, f16> ? emulator::from_f16 : emulator::from_bf16;
  return round_pair<T>(widen(x) * widen(y), widen(x >> 16) * widen(y >> 16));
}

template <class T>
u32 add_pairs(u32 x, u32 y) {
  constexpr auto widen = is_same<T, f16> ? emulator::from_f16 : emulator::from_bf16;
  return round_pair<T>(widen(x) + widen(y), widen(x >> 16) + widen(y >> 16));
}

inline float tanh(float x) { return __builtin_tanhf(x); }

inline u32 round_to_tf32(float x) { return emulator::to_tf32(x); }

template <class T>
void mma_m16n8k16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  using emulator::warp::Mma;
  constexpr Mma instruction = is_same<T, f16> ? Mma::kM16n8k16F16 : Mma::kM16n8k16Bf16;
  emulator::warp::mma(instruction, d, {{a[0], a[1], a[2], a[3]}, {b0, b1}, {}});
}

inline void mma_m16n8k8_tf32(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  using emulator::warp::Mma;
  emulator::warp::mma(Mma::kM16n8k8Tf32, d, {{a[0], a[1], a[2], a[3]}, {b0, b1}, {}});
}

inline void copy_async(void* shared, const void* global, bool present) {
  emulator::memory::start_copy(shared, present ? global : nullptr, 16);
}

inline void copy_async_ahead(void* shared, const void* global, bool present) {
  copy_async(shared, global, present);
}

inline void wait_for_copies() { emulator::memory::finish_copies(); }

}  // namespace evo::ptx
