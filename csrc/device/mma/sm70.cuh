// Volta: fp16 on mma.m8n8k4. See warp.cuh.
#pragma once

#include "device/fragment.cuh"
#include "device/ptx/sm70.cuh"

namespace evo {

// One instruction computes four separate 8x8 products. Here they are the quarters of a 16x16 one:
// bit 3 of the lane ID picks the rows, and bit 2 the columns. The operands are assigned to lanes so
// that the accumulators come out in the common fragment layout, if lanes are numbered by lane().
template <int Width>
struct VoltaMma {
  using Element = f16;
  using Pair = u32;
  static constexpr bool kTensorCores = true;
  static constexpr int kQuadBit = 2;
  static constexpr int kRow = kPitch<f16, Width>;

  static __device__ __forceinline__ int bit(int i) { return threadIdx.x >> i & 1; }

  static __device__ __forceinline__ int lane() {
    return 4 * (bit(0) + 2 * bit(4) + 4 * bit(3)) + bit(1) + 2 * bit(2);
  }

  // The first of the four columns, in each 16, that this lane's quad supplies.
  static __device__ __forceinline__ int quad_column() { return 8 * bit(4) + 4 * bit(2); }

  static __device__ __forceinline__ Pair pair(float x, float y) { return round_f16_pair(x, y); }

  template <int J>
  static __device__ __forceinline__ void row_sums(float (&sums)[2], const Pair (&a)[J][2]) {
    float2 wide[J][2];
#pragma unroll
    for (int i = 0; i < 2 * J; ++i) {
      const u32 bits = a[i / 2][i % 2];
      wide[i / 2][i % 2] = make_float2(ptx::widen_f16(bits & 0xffff), ptx::widen_f16(bits >> 16));
    }
    sum_float_rows<VoltaMma>(sums, wide);
  }

  template <int J>
  static __device__ __forceinline__ void gemm_nt(float (&c)[J][4], const f16* a, const f16* b) {
    clear(c);
    a += (lane() / 4 + 8 * bit(1)) * kRow;
    b += (quad_column() + threadIdx.x % 4) * kRow;
#pragma unroll
    for (int k = 0; k < Width; k += 8) {
      const uint4 left = *reinterpret_cast<const uint4*>(a + k);
#pragma unroll
      for (int j = 0; j < J; j += 2) {
        const uint4 right = *reinterpret_cast<const uint4*>(b + 8 * j * kRow + k);
        ptx::mma_m8n8k4_row_col(c[j], c[j + 1], make_uint2(left.x, left.y),
                                make_uint2(right.x, right.y));
        ptx::mma_m8n8k4_row_col(c[j], c[j + 1], make_uint2(left.z, left.w),
                                make_uint2(right.z, right.w));
      }
    }
  }

  template <int J>
  static __device__ __forceinline__ void gemm_nn(Fragment<Width>& c, const Pair (&a)[J][2],
                                                 const f16* b) {
    b += threadIdx.x % 4 * kRow + quad_column();
#pragma unroll
    for (int j = 0; j < J; ++j) {
      // A lane holds two columns of two rows, but the instruction needs four columns of one row.
      const u32 traded = __shfl_xor_sync(kAllLanes, bit(1) ? a[j][0] : a[j][1], 2);
      uint2 left[2];
      left[0] = bit(1) ? make_uint2(traded, a[j][1]) : make_uint2(a[j][0], traded);
      left[1] = make_uint2(__shfl_xor_sync(kAllLanes, left[0].x, 4),
                           __shfl_xor_sync(kAllLanes, left[0].y, 4));
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const f16* rows = b + (8 * j + 4 * (bit(2) ^ step)) * kRow;
#pragma unroll
        for (int n = 0; n < Width / 8; n += 2) {
          ptx::mma_m8n8k4_row_row(c[n], c[n + 1], left[step],
                                  *reinterpret_cast<const uint2*>(rows + 8 * n));
        }
      }
    }
  }
};

}  // namespace evo
