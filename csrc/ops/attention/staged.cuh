// What staging and gathering share: how warps divide a matrix that they convert between the
// caller's layout and the staged one. Gathering is here because two units run it.
#pragma once

#include "ops/attention/biases.cuh"

namespace evo::attention {

constexpr int kStageWarps = kStageThreads / 32;
// A warp takes one strip of half a tile's columns.
constexpr int kWarpColumns = kStagedTile * (kStagedTile / kStrip) / kStageWarps;

// Calls `body` with a value of the C++ type that a floating `type` names.
template <class Body>
__device__ __forceinline__ void with_float_type(Type type, Body body) {
  if (type == Type::bf16) body(bf16{});
  if (type == Type::f16) body(f16{});
  if (type == Type::f32) body(float{});
  if (type == Type::f64) body(double{});
}

// A warp's share of one 64x64 tile of one plane. Heads change fastest from block to block, because
// callers' biases often have them innermost.
struct TileShare {
  i64 batch, row, head;
  int tile_down, tile_across, first_down, first_across;

  __device__ __forceinline__ TileShare(u32 block, u32 warp, u32 heads, u32 tiles_across,
                                       u32 tiles_down, u32 rows, bool down_first = false) {
    head = block % heads, block /= heads;
    const u32 tile = block % (tiles_down * tiles_across),
              inner = down_first ? tiles_down : tiles_across;
    block /= tiles_down * tiles_across;
    tile_down = down_first ? tile % inner : tile / inner;
    tile_across = down_first ? tile / inner : tile % inner;
    row = block % rows, batch = block / rows;
    constexpr int kWarpsAcross = kStagedTile / kWarpColumns;
    first_down = tile_down * kStagedTile + warp / kWarpsAcross * kStrip;
    first_across = tile_across * kStagedTile + warp % kWarpsAcross * kWarpColumns;
  }

  template <class Planes>
  __device__ __forceinline__ i64 plane(const Planes& planes) const {
    return batch * planes.batch + row * planes.row + head * planes.head;
  }

  __device__ __forceinline__ float* staged(const StagedMatrix& matrix) const {
    return matrix.data + plane(matrix) + first_down / kStrip * matrix.strip +
           (first_across * kStrip >> matrix.packed);
  }

  // The row and column of the lane's first element.
  __device__ __forceinline__ int y() const { return first_down + threadIdx.x % 32 / 4; }
  __device__ __forceinline__ int x() const { return first_across + threadIdx.x % 4 * 2; }

  template <class T>
  __device__ __forceinline__ T* own(const Tensor& tensor) const {
    return static_cast<T*>(tensor.data) + plane(tensor) + y() * tensor.token + x() * tensor.last;
  }
};

// Gathers one warp's share of the bias gradient: sums its copies in order, and writes the result in
// the caller's type and strides.
__device__ __forceinline__ void gather_dbias(const GatherParams& p, u32 block, u32 warp) {
  const TileShare share(block, warp, p.plane_heads, p.tiles_across, p.tiles_down, p.plane_rows);
  const int lane_step = p.lane_major ? 4 : 1, value_step = p.lane_major ? 1 : 32;
  const float* staged = share.staged(p.staged) + threadIdx.x % 32 * lane_step;
  Fragment<kWarpColumns> sums = {};
  for (int copy = 0; copy < p.copies; ++copy, staged += p.copy) {
#pragma unroll
    for (int n = 0; n < kWarpColumns / 2; ++n) {
      sums[n / 4][n % 4] += staged[n / 4 * 128 + n % 4 * value_step];
    }
  }
  with_float_type(p.type, [&](auto type) {
    using T = decltype(type);
    write_fragment(share.own<T>(p.dbias), p.dbias.token, p.dbias.last, p.queries - share.y(),
                   p.keys - share.x(), sums);
  });
}

}  // namespace evo::attention
