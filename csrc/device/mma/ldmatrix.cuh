// 16-bit products whose operands come from ldmatrix. See warp.cuh. Turing and Ampere differ only in
// the Atom, which wraps one 16x8x16 product.
#pragma once

#include "device/fragment.cuh"
#include "device/ptx/sm75.cuh"

namespace evo {

// The part of an Mma that works on registers alone, with two 16-bit values in each.
template <class Atom>
struct PackedOperands : PlainLanes {
  using Element = typename Atom::Element;
  using Pair = u32;
  static constexpr bool kTensorCores = true;

  static __device__ __forceinline__ Pair pair(float x, float y) { return Atom::pair(x, y); }

  static __device__ __forceinline__ Pair multiply(Pair x, Pair y) { return Atom::multiply(x, y); }

  // Multiplying by a matrix of ones takes one instruction for each 16 columns, and no shuffle.
  template <int J>
  static __device__ __forceinline__ void row_sums(float (&sums)[2], const Pair (&a)[J][2]) {
    constexpr u32 kOnes = kOne<Element> * 0x10001u;
    float c[4] = {};
#pragma unroll
    for (int j = 0; j < J; j += 2) {
      const u32 left[4] = {a[j][0], a[j][1], a[j + 1][0], a[j + 1][1]};
      Atom::m16n8k16(c, left, kOnes, kOnes);
    }
    sums[0] = c[0], sums[1] = c[2];
  }
};

template <class Atom, int Width>
struct LdmatrixMma : PackedOperands<Atom> {
  using T = typename Atom::Element;
  static constexpr int kRow = kPitch<T, Width>;

  template <int J>
  static __device__ __forceinline__ void gemm_nt(float (&c)[J][4], const T* a, const T* b) {
    clear(c);
    const int lane = PlainLanes::lane();
    a += lane % 16 * kRow + lane / 16 * 8;
    b += (lane % 8 + lane / 16 * 8) * kRow + (lane & 8);
#pragma unroll
    for (int k = 0; k < Width; k += 16) {
      u32 left[4];
      ptx::load_matrices(left, a + k);
#pragma unroll
      for (int j = 0; j < J; j += 2) {
        u32 right[4];
        ptx::load_matrices(right, b + 8 * j * kRow + k);
        Atom::m16n8k16(c[j], left, right[0], right[1]);
        Atom::m16n8k16(c[j + 1], left, right[2], right[3]);
      }
    }
  }

  template <int J>
  static __device__ __forceinline__ void gemm_nn(Fragment<Width>& c, const u32 (&a)[J][2],
                                                 const T* b) {
    const int lane = PlainLanes::lane();
    b += lane % 16 * kRow + lane / 16 * 8;
#pragma unroll
    for (int j = 0; j < J; j += 2) {
      const u32 left[4] = {a[j][0], a[j][1], a[j + 1][0], a[j + 1][1]};
#pragma unroll
      for (int n = 0; n < Width / 8; n += 2) {
        u32 right[4];
        ptx::load_matrices_transposed(right, b + 8 * j * kRow + 8 * n);
        Atom::m16n8k16(c[n], left, right[0], right[1]);
        Atom::m16n8k16(c[n + 1], left, right[2], right[3]);
      }
    }
  }
};

}  // namespace evo
