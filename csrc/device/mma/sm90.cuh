// Hopper: 16-bit products on wgmma. A warpgroup computes 64 rows, of which each warp holds a strip.
//
// The products are asynchronous. Call them inside issue_wgmmas(), and leave their registers alone
// until ptx::wgmma_wait().
#pragma once

#include "device/mma/sm80.cuh"
#include "device/ptx/wgmma.cuh"

namespace evo {

constexpr int kWarpgroupRows = kWarpgroup / 32 * kStrip;

// The warp's index in its block. The shuffle shows the compiler that all lanes agree, so it can
// keep what follows from it in uniform registers, where wgmma needs its descriptors.
__device__ __forceinline__ int uniform_warp_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
}

// Issues the products that `gemms()` calls, as one commit group.
template <class Gemms>
__device__ __forceinline__ void issue_wgmmas(Gemms gemms) {
  ptx::wgmma_fence();
  gemms();
  ptx::wgmma_commit();
}

// A matrix in shared memory, as TMA writes it: swizzled, in panels of panel_width() columns.
// Descriptors count in 16 bytes. The address is in two parts so that one division serves all the
// matrices at constant offsets from the same origin.
struct SwizzledMatrix {
  u32 origin;               // an address, divided by 16
  u32 offset, panel_bytes;  // constants, in bytes

  __device__ __forceinline__ u32 at(int panel, u32 bytes) const {
    return origin + (offset + panel * panel_bytes + bytes) / 16;
  }
};

// For matrices of Width columns.
template <class T, int Width>
struct WarpgroupMma : PackedOperands<AmpereAtom<T>> {
  static constexpr int kPanelWidth = panel_width(Width), kPanels = Width / kPanelWidth;
  static constexpr int kRowBytes = kPanelWidth * sizeof(T);
  static_assert(sizeof(T) == 2 && Width % kPanelWidth == 0, "whole panels of 16-bit elements");

  // Issues c = a b^T.
  template <int J>
  static __device__ __forceinline__ void gemm_nt(float (&c)[J][4], SwizzledMatrix a,
                                                 SwizzledMatrix b) {
#pragma unroll
    for (int k = 0; k < Width; k += 16) {
      const int panel = k / kPanelWidth, bytes = k % kPanelWidth * sizeof(T);
      const u64 left = descriptor(a.at(panel, bytes)), right = descriptor(b.at(panel, bytes));
      if (k == 0) {
        ptx::wgmma_shared<T, 8 * J, false>(c, left, right);
      } else {
        ptx::wgmma_shared<T, 8 * J, true>(c, left, right);
      }
    }
  }

  // Issues c += a b. If c has Width + 8 columns, each of the last eight adds up a's rows. `ones` is
  // then the address, divided by 16, of 16 rows of ones, which must lie after b.
  template <int J, int K>
  static __device__ __forceinline__ void gemm_nn(float (&c)[J][4], const u32 (&a)[K][2],
                                                 SwizzledMatrix b, u32 ones) {
    static_assert(8 * J == Width || 8 * J == Width + 8, "c has b's columns, or eight more");
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int k = 0; k < 8 * K; k += 16) {
        const u32 start = b.at(panel, k * kRowBytes);
        float (*part)[4] = c + panel * kPanelWidth / 8;
        if (8 * J > Width && panel == kPanels - 1) {
          // wgmma finds the columns past a panel at the descriptor's step. Aim that at the ones.
          // This is start + ((ones - start) << 16), with the constant apart from the rest.
          const u32 both = (ones << 16) + b.origin * 0xffff0001u + (start - b.origin) * 0xffff0001u;
          ptx::wgmma_registers<T, kPanelWidth + 8>(part, a + k / 8, descriptor(both));
        } else {
          ptx::wgmma_registers<T, kPanelWidth>(part, a + k / 8, descriptor(start));
        }
      }
    }
  }

  // The address that this lane gives to ldmatrix or stmatrix, to move a fragment's column groups j
  // and j + 1. `strip` is the strip's address in the panel that holds them.
  static __device__ __forceinline__ u32 lane_address(u32 strip, int j) {
    const u32 lane = PlainLanes::lane(), row = lane % 16 * kRowBytes;
    const u32 chunk = j % (kPanelWidth / 8) + lane / 16, swizzle = row / 128 % (kRowBytes / 16);
    return strip + row + 16 * (chunk ^ swizzle);
  }

 private:
  static __device__ __forceinline__ u64 descriptor(u32 start) {
    return ptx::matrix_descriptor<kRowBytes>(start);
  }
};

}  // namespace evo
