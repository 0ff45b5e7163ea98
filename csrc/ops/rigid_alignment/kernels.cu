// One block aligns a sample, in float64. The best rotation is the top eigenvector of a 4x4 matrix,
// read as a quaternion (Horn, 1987), and squaring that matrix finds it with no decision.
#include "device/kernel.cuh"
#include "device/ptx/memory.cuh"
#include "ops/rigid_alignment/params.h"

using namespace evo;
using namespace evo::rigid_alignment;

namespace {

// A power of 2^32 parts eigenvalues that differ by float32's rounding. Each round stays in range.
constexpr int kRounds = 4, kSquarings = 8;

using Matrix3 = double[3][3];
using Matrix4 = double[4][4];

__device__ __forceinline__ Moments moments_of_warp(const Params& p, i64 first) {
  Moments m{};
#pragma unroll 4
  for (i64 atom = first + threadIdx.x; atom < first + p.atoms; atom += kShape.threads) {
    const double weight = p.weights[atom];
    m.sums[m.kWeight] += weight;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const double moving = weight * p.moving[3 * atom + i];
      m.sums[m.kMoving + i] += moving;
      m.sums[m.kFixed + i] += weight * p.fixed[3 * atom + i];
#pragma unroll
      for (int j = 0; j < 3; ++j) m.sums[m.kProducts + 3 * i + j] += moving * p.fixed[3 * atom + j];
    }
  }
#pragma unroll
  for (double& sum : m.sums) {
#pragma unroll
    for (int flip = 1; flip < 32; flip *= 2) sum += __shfl_xor_sync(~0u, sum, flip);
  }
  return m;
}

// Horn's matrix, shifted so that no eigenvalue is negative, and not all are zero.
__device__ __forceinline__ void fill(Matrix4& horn, const Matrix3& covariance) {
  double shift = 0x1p-900;
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    const double entry = covariance[i / 3][i % 3];
    shift += entry < 0 ? -entry : entry;
  }
  const double trace = covariance[0][0] + covariance[1][1] + covariance[2][2];
  horn[0][0] = shift + trace;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const int j = (i + 1) % 3, k = (i + 2) % 3;
    horn[1 + i][1 + i] = shift + 2 * covariance[i][i] - trace;
    horn[0][1 + i] = horn[1 + i][0] = covariance[j][k] - covariance[k][j];
    horn[1 + j][1 + k] = horn[1 + k][1 + j] = covariance[j][k] + covariance[k][j];
  }
}

// Of a symmetric matrix.
__device__ __forceinline__ void square(Matrix4& a) {
  Matrix4 product;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const double *row = a[i / 4], *column = a[i % 4];
    product[i / 4][i % 4] = i / 4 > i % 4 ? product[i % 4][i / 4]
                                          : row[0] * column[0] + row[1] * column[1] +
                                                row[2] * column[2] + row[3] * column[3];
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = product[i / 4][i % 4];
}

__device__ __forceinline__ void scale_trace_to_one(Matrix4& a) {
  const double scale = 1 / (a[0][0] + a[1][1] + a[2][2] + a[3][3]);
#pragma unroll
  for (int i = 0; i < 16; ++i) a[i / 4][i % 4] *= scale;
}

// Of any length. It overwrites the matrix.
__device__ __forceinline__ void find_top_eigenvector(double (&vector)[4], Matrix4& a) {
  scale_trace_to_one(a);
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll 1
    for (int i = 0; i < kSquarings; ++i) square(a);
    scale_trace_to_one(a);
  }
  // Each row is now a multiple of it, and the longest is the most exact.
  double longest = 0;
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    if (row && !(a[row][row] > longest)) continue;
    longest = a[row][row];
#pragma unroll
    for (int i = 0; i < 4; ++i) vector[i] = a[row][i];
  }
}

__device__ __forceinline__ void rotation_of(Matrix3& rotation, const double (&quaternion)[4]) {
  const double real = quaternion[0], *axis = quaternion + 1;
  const double scale =
      2 / (real * real + axis[0] * axis[0] + axis[1] * axis[1] + axis[2] * axis[2]);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const int j = (i + 1) % 3, k = (i + 2) % 3;
    rotation[i][i] = 1 - scale * (axis[j] * axis[j] + axis[k] * axis[k]);
    rotation[j][k] = scale * (axis[j] * axis[k] + real * axis[i]);
    rotation[k][j] = scale * (axis[j] * axis[k] - real * axis[i]);
  }
}

__device__ __forceinline__ Motion best_motion(const Moments& m) {
  const double share = 1 / m.sums[m.kWeight];
  const double *moving = m.sums + m.kMoving, *fixed = m.sums + m.kFixed;
  Matrix3 covariance;
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    covariance[i / 3][i % 3] = m.sums[m.kProducts + i] - share * moving[i / 3] * fixed[i % 3];
  }
  Matrix4 horn;
  double quaternion[4];
  Motion motion;
  fill(horn, covariance);
  find_top_eigenvector(quaternion, horn);
  rotation_of(motion.rotation, quaternion);
#pragma unroll
  for (int j = 0; j < 3; ++j) {
    double gap = fixed[j];
#pragma unroll
    for (int i = 0; i < 3; ++i) gap -= moving[i] * motion.rotation[i][j];
    motion.shift[j] = share * gap;
  }
  return motion;
}

}  // namespace

EVO_KERNEL(align, kShape, const Params p) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const i64 first = blockIdx.x * p.atoms;
  const Moments own = moments_of_warp(p, first);
  if (threadIdx.x % 32 == 0) shared.by_warp[threadIdx.x / 32] = own;
  __syncthreads();
  if (threadIdx.x < Moments::kCount) {
    double total = 0;
    for (const Moments& warp : shared.by_warp) total += warp.sums[threadIdx.x];
    shared.total.sums[threadIdx.x] = total;
  }
  __syncthreads();
  if (threadIdx.x == 0) shared.motion = best_motion(shared.total);
  __syncthreads();

  const Motion motion = shared.motion;
#pragma unroll 4
  for (i64 atom = first + threadIdx.x; atom < first + p.atoms; atom += kShape.threads) {
    double moving[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) moving[i] = __ldg(p.moving + 3 * atom + i);
#pragma unroll
    for (int j = 0; j < 3; ++j) {
      double moved = motion.shift[j];
#pragma unroll
      for (int i = 0; i < 3; ++i) moved += moving[i] * motion.rotation[i][j];
      p.result[3 * atom + j] = static_cast<float>(moved);
    }
  }
}
