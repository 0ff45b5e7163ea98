// A fragment is a strip of 16 matrix rows in a warp's registers. Every family uses the same layout,
// that of the mma.m16n8 accumulator, so arithmetic on fragments is written once.
//
// Columns come in groups of eight, numbered j. In each group, lane 4g + t holds columns 2t and 2t +
// 1 of row g (values 0 and 1) and of row g + 8 (values 2 and 3). `half` selects one of those two
// rows. The four lanes with the same g are a quad.
#pragma once

#include "common/shapes.h"
#include "device/numbers.cuh"

namespace evo {

template <int Count>
using Fragment = float[Count / 8][4];

// The lane's part of a vector that has one value for each column of a fragment.
template <int Count>
using Columns = float[Count / 8][2];

// A fragment rounded to be the A operand of a product, indexed [j][half].
template <class Mma, int Count>
using OperandA = typename Mma::Pair[Count / 8][2];

// padded_row_bytes() in elements.
template <class T, int Width>
constexpr int kPitch = Width + 16 / sizeof(T);

// For every Mma but Volta's, a thread's lane in the layout is its lane ID.
struct PlainLanes {
  static constexpr int kQuadBit =
      1;  // the lanes of a quad differ in this bit of their ID and the next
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

// The sums of the lane's two rows, for an OperandA that is held as floats.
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

// Starts a sum. x + -0 is x for every x, unlike x + 0, so the compiler drops the first addition.
template <int J>
__device__ __forceinline__ void begin_sum(float (&fragment)[J][4]) {
#pragma unroll
  for (int i = 0; i < 4 * J; ++i) fragment[i / 4][i % 4] = -0.0f;
}

// Where a column's value is stored in a vector that is in column order. A lane's four values of
// each 16 columns are then adjacent, and take one load.
__device__ __forceinline__ int column_order(int column) {
  return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2;
}

// Loads the lane's values of column groups j and j + 1, for even j, from a vector in column order.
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

// Writes a fragment to a strided matrix. `own` points at the lane's first element, from which the
// matrix has `down` rows and `across` columns left.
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
