// The register layout that all families share, which is that of the m16n8 accumulator.
//
// A warp holds a strip of 16 rows. For each j, lane 4g + t holds columns 8j + 2t and 8j + 2t + 1 of
// row g (values 0 and 1) and of row g + 8 (values 2 and 3). `half` names one of those two rows.
#pragma once

#include "ops/attention/params.h"
#include "device/numbers.cuh"

namespace evo {

template <int Count>
using Fragment = float[Count / 8][4];

// A vector's values for the lane's columns of a fragment.
template <int Count>
using Columns = float[Count / 8][2];

// A fragment rounded for use as the left factor of a product: [j][half].
template <class Engine, int Count>
using Weights = typename Engine::Pair[Count / 8][2];

// Where the hardware's lanes are the layout's lanes.
struct PlainLanes {
  static constexpr int kQuadBit = 1;  // lanes that differ in this bit and the next share rows
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
};

template <class Engine>
__device__ __forceinline__ float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, Engine::kQuadBit);
  return x + __shfl_xor_sync(kAllLanes, x, 2 * Engine::kQuadBit);
}

template <class Engine>
__device__ __forceinline__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, Engine::kQuadBit));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2 * Engine::kQuadBit));
}

// The value in lane t of the quad.
template <class Engine>
__device__ __forceinline__ float quad_pick(float x, int t) {
  constexpr int kQuad = 3 * Engine::kQuadBit;
  return __shfl_sync(kAllLanes, x, (threadIdx.x % 32 & ~kQuad) | t * Engine::kQuadBit);
}

template <int J>
__device__ __forceinline__ void clear(float (&fragment)[J][4]) {
#pragma unroll
  for (int i = 0; i < 4 * J; ++i) fragment[i / 4][i % 4] = 0.0f;
}

// Adding to -0 changes no value, so the compiler drops the first addition.
template <int J>
__device__ __forceinline__ void begin_sum(float (&fragment)[J][4]) {
#pragma unroll
  for (int i = 0; i < 4 * J; ++i) fragment[i / 4][i % 4] = -0.0f;
}

// Column order: a vector with one float a column is stored so that a lane finds its four values of
// each 16 columns side by side.
__device__ __forceinline__ int column_order(int column) {
  return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2;
}

// The same for 16-bit factors: a lane's eight of each 32 columns, at the start of 32 floats' room.
__device__ __forceinline__ int factor_order(int column) {
  return (column & ~31) * 2 | (column & 6) << 2 | (column & 24) >> 2 | (column & 1);
}

// The lane's columns of j and j + 1, for even j, from a vector in column order.
template <class Engine>
__device__ __forceinline__ void read_columns(float (&out)[4], const float* vector, int j) {
  read_floats(out, vector + 8 * j + 4 * (Engine::lane() % 4));
}

template <class Engine, int J>
__device__ __forceinline__ void read_columns(float (&out)[J][2], const float* vector) {
#pragma unroll
  for (int j = 0; j < J; j += 2) {
    float four[4];
    read_columns<Engine>(four, vector, j);
#pragma unroll
    for (int i = 0; i < 4; ++i) out[j + i / 2][i % 2] = four[i];
  }
}

// `own` points at the lane's first value in a tile of a staged strip.
template <int J>
__device__ __forceinline__ void read_staged(float (&bias)[J][4], const float* own) {
#pragma unroll
  for (int j = 0; j < J; ++j) {
    const float4 x = __ldg(reinterpret_cast<const float4*>(own) + 32 * j);
    bias[j][0] = x.x, bias[j][1] = x.y, bias[j][2] = x.z, bias[j][3] = x.w;
  }
}

// `packed` was read as if it were a bias of half as many columns.
template <class T, int J>
__device__ __forceinline__ void unpack_bias(float (&bias)[J][4], const float (&packed)[J / 2][4]) {
#pragma unroll
  for (int i = 0; i < 4 * J; ++i) {
    bias[i / 4][i % 4] = widen_half<T>(__float_as_uint(packed[i / 8][i / 2 % 4]), i % 2) * kLog2e;
  }
}

// Writes a fragment to a caller's matrix. `own` is the lane's first element, from which the matrix
// has `down` rows and `across` columns left.
template <class T, int J>
__device__ __forceinline__ void write_fragment(T* own, const Tensor& matrix, int down, int across,
                                               const float (&values)[J][4]) {
  using Two = Packet<T, 2>;
  if (matrix.last == 1 && across % 2 == 0 && reinterpret_cast<u64>(own) % sizeof(Two) == 0) {
#pragma unroll
    for (int n = 0; n < 2 * J; ++n) {
      const int j = n / 2, half = n % 2;
      const Two two{{round_to<T>(values[j][2 * half]), round_to<T>(values[j][2 * half + 1])}};
      if (8 * half < down && 8 * j < across) {
        *reinterpret_cast<Two*>(own + 8 * half * matrix.token + 8 * j) = two;
      }
    }
    return;
  }
#pragma unroll
  for (int n = 0; n < 4 * J; ++n) {
    const int j = n / 4, i = n % 4, dy = i / 2 * 8, dx = 8 * j + i % 2;
    if (dy < down && dx < across)
      own[dy * matrix.token + dx * matrix.last] = round_to<T>(values[j][i]);
  }
}

}  // namespace evo
