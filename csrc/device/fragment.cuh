// The register layout that all families share, which is that of the m16n8 accumulator.
//
// A warp holds a strip of 16 rows. For each j, lane 4g + t holds columns 8j + 2t and 8j + 2t + 1 of
// row g (values 0 and 1) and of row g + 8 (values 2 and 3). `half` names one of those two rows.
#pragma once

#include "common/shapes.h"
#include "device/numbers.cuh"

namespace evo {

template <int Count>
using Fragment = float[Count / 8][4];

// A vector's values for the lane's columns of a fragment.
template <int Count>
using Columns = float[Count / 8][2];

// A fragment rounded for use as the left factor of a product: [j][half].
template <class Mma, int Count>
using OperandA = typename Mma::Pair[Count / 8][2];

// padded_row_bytes() in elements.
template <class T, int Width>
constexpr int kPitch = Width + 16 / sizeof(T);

// Where the hardware's lanes are the layout's lanes.
struct PlainLanes {
  static constexpr int kQuadBit = 1;  // lanes that differ in this bit and the next share rows
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
};

template <class Mma>
__device__ __forceinline__ float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, Mma::kQuadBit);
  return x + __shfl_xor_sync(kAllLanes, x, 2 * Mma::kQuadBit);
}

template <class Mma>
__device__ __forceinline__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, Mma::kQuadBit));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2 * Mma::kQuadBit));
}

// The value in lane t of the quad.
template <class Mma>
__device__ __forceinline__ float quad_pick(float x, int t) {
  constexpr int kQuad = 3 * Mma::kQuadBit;
  return __shfl_sync(kAllLanes, x, (threadIdx.x % 32 & ~kQuad) | t * Mma::kQuadBit);
}

// For engines whose weights stay floats.
template <class Mma, int J>
__device__ __forceinline__ void sum_float_rows(float (&sums)[2], const float2 (&a)[J][2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sum = 0.0f;
#pragma unroll
    for (int j = 0; j < J; ++j) sum += a[j][half].x + a[j][half].y;
    sums[half] = quad_sum<Mma>(sum);
  }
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

// The lane's columns of j and j + 1, for even j, from a vector in column order.
template <class Mma>
__device__ __forceinline__ void read_columns(float (&out)[4], const float* vector, int j) {
  read_floats(out, vector + 8 * j + 4 * (Mma::lane() % 4));
}

template <class Mma, int J>
__device__ __forceinline__ void read_columns(float (&out)[J][2], const float* vector) {
#pragma unroll
  for (int j = 0; j < J; j += 2) {
    float four[4];
    read_columns<Mma>(four, vector, j);
#pragma unroll
    for (int i = 0; i < 4; ++i) out[j + i / 2][i % 2] = four[i];
  }
}

// Writes a fragment to a caller's matrix. `own` is the lane's first element, from which the matrix
// has `down` rows and `across` columns left.
template <class T, int J>
__device__ __forceinline__ void write_fragment(T* own, const i64& row_stride,
                                               const i64& column_stride, int down, int across,
                                               const float (&values)[J][4]) {
  using Two = Packet<T, 2>;
  if (column_stride == 1 && across % 2 == 0 && reinterpret_cast<u64>(own) % sizeof(Two) == 0) {
#pragma unroll
    for (int n = 0; n < 2 * J; ++n) {
      const int j = n / 2, half = n % 2;
      const Two two{{round_to<T>(values[j][2 * half]), round_to<T>(values[j][2 * half + 1])}};
      if (8 * half < down && 8 * j < across) {
        *reinterpret_cast<Two*>(own + 8 * half * row_stride + 8 * j) = two;
      }
    }
    return;
  }
#pragma unroll
  for (int n = 0; n < 4 * J; ++n) {
    const int j = n / 4, i = n % 4, dy = i / 2 * 8, dx = 8 * j + i % 2;
    if (dy < down && dx < across)
      own[dy * row_stride + dx * column_stride] = round_to<T>(values[j][i]);
  }
}

}  // namespace evo
