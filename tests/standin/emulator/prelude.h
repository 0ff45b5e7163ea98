// The CUDA built-ins that the kernels use. Included ahead of each kernel source.
#pragma once

#include "block.h"
#include "floats.h"
#include "memory.h"
#include "warp.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(BYTES) alignas(BYTES)

#define EMULATOR_VECTORS(NAME, T)                            \
  struct alignas(2 * sizeof(T)) NAME##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) NAME##4 { T x, y, z, w; };   \
  inline NAME##2 make_##NAME##2(T x, T y) { return {x, y}; } \
  inline NAME##4 make_##NAME##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
#undef EMULATOR_VECTORS

// ---- Threads

struct uint3 {
  unsigned x, y, z;
};

#define threadIdx (uint3{emulator::position().thread, 0, 0})
#define blockIdx (uint3{emulator::position().block, 0, 0})
#define blockDim (uint3{emulator::position().threads, 1, 1})
#define gridDim (uint3{emulator::position().blocks, 1, 1})

inline void __syncthreads() { emulator::barrier(false); }
inline int __syncthreads_or(int vote) { return emulator::barrier(vote); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::warp::synchronize(mask); }
inline int __any_sync(unsigned mask, int vote) { return emulator::warp::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return !__any_sync(mask, !vote); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = emulator::kLanes) {
  unsigned long long bits = 0;
  static_assert(sizeof value <= sizeof bits);
  const int first = threadIdx.x % emulator::kLanes & -width;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulator::warp::shuffle(mask, bits, first + (source & (width - 1)));
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip);
}

// ---- Scalars

template <class T>
T __ldg(const T* pointer) {
  return *pointer;
}

inline unsigned __float_as_uint(float value) { return emulator::bits_of(value); }
inline int __float_as_int(float value) { return emulator::bits_of(value); }
inline float __uint_as_float(unsigned bits) { return emulator::from_bits(bits); }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

template <class A, class B>
auto min(A a, B b) {
  return b < a || a != a ? b : a;
}

template <class A, class B>
auto max(A a, B b) {
  return b > a || a != a ? b : a;
}

inline float fminf(float a, float b) { return min(a, b); }
inline float fmaxf(float a, float b) { return max(a, b); }
inline float rsqrtf(float x) { return 1.0f / __builtin_sqrtf(x); }
inline float sqrtf(float x) { return __builtin_sqrtf(x); }
inline float rintf(float x) { return __builtin_rintf(x); }
inline void atomicMax(unsigned* address, unsigned value) { *address = max(*address, value); }
inline float fabsf(float x) { return __builtin_fabsf(x); }
extern "C" float fmaf(float, float, float) noexcept;
extern "C" float log2f(float) noexcept;
