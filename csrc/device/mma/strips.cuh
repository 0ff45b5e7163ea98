// Several strips that multiply the same tiles. With ldmatrix they stay in registers, and each part
// of a tile is loaded once for all of them. See warp.cuh for the products.
#pragma once

#include "device/mma/warp.cuh"

namespace evo {

// They lie one below the other in shared memory. A product may take only the first `Used`.
template <class Mma, int Count>
class Strips {
 public:
  using T = typename Mma::Element;

  __device__ __forceinline__ explicit Strips(const T* first) : first_(first) {}

  template <int Used, int J>
  __device__ __forceinline__ void gemm_nt(float (&c)[Used][J][4], const T* b) const {
#pragma unroll
    for (int s = 0; s < Used; ++s) Mma::gemm_nt(c[s], first_ + s * kStrip * Mma::kRow, b);
  }

  template <int Used, class Sums, class Left>
  static __device__ __forceinline__ void gemm_nn(Sums* c, const Left* a, const T* b) {
#pragma unroll
    for (int s = 0; s < Used; ++s) Mma::gemm_nn(c[s], a[s], b);
  }

 private:
  const T* first_;
};

template <class Atom, int Width, int Count>
class Strips<LdmatrixMma<Atom, Width>, Count> {
 public:
  using T = typename Atom::Element;

  __device__ __forceinline__ explicit Strips(const T* first) {
    first += lane() % 16 * kRow + lane() / 16 * 8;
#pragma unroll
    for (int i = 0; i < Count * kSteps; ++i) {
      const int s = i / kSteps, k = i % kSteps;
      ptx::load_matrices(held_[s][k], first + s * kStrip * kRow + 16 * k);
    }
  }

  template <int Used, int J>
  __device__ __forceinline__ void gemm_nt(float (&c)[Used][J][4], const T* b) const {
#pragma unroll
    for (int s = 0; s < Used; ++s) clear(c[s]);
    b += (lane() % 8 + lane() / 16 * 8) * kRow + (lane() & 8);
#pragma unroll
    for (int i = 0; i < kSteps * J / 2; ++i) {
      const int k = i / (J / 2), j = i % (J / 2) * 2;
      u32 right[4];
      ptx::load_matrices(right, b + 8 * j * kRow + 16 * k);
#pragma unroll
      for (int s = 0; s < Used; ++s) {
        Atom::m16n8k16(c[s][j], held_[s][k], right[0], right[1]);
        Atom::m16n8k16(c[s][j + 1], held_[s][k], right[2], right[3]);
      }
    }
  }

  template <int Used, int J>
  static __device__ __forceinline__ void gemm_nn(Fragment<Width>* c, const u32 (*a)[J][2],
                                                 const T* b) {
    b += lane() % 16 * kRow + lane() / 16 * 8;
#pragma unroll
    for (int i = 0; i < J / 2 * kSteps; ++i) {
      const int j = i / kSteps * 2, n = i % kSteps * 2;
      u32 right[4];
      ptx::load_matrices_transposed(right, b + 8 * j * kRow + 8 * n);
#pragma unroll
      for (int s = 0; s < Used; ++s) {
        const u32 left[4] = {a[s][j][0], a[s][j][1], a[s][j + 1][0], a[s][j + 1][1]};
        Atom::m16n8k16(c[s][n], left, right[0], right[1]);
        Atom::m16n8k16(c[s][n + 1], left, right[2], right[3]);
      }
    }
  }

 private:
  static constexpr int kRow = kPitch<T, Width>, kSteps = Width / 16;

  static __device__ __forceinline__ int lane() { return PlainLanes::lane(); }

  u32 held_[Count][kSteps][4];
};

}  // namespace evo
