// The part of the problem that a block computes at a time, and what its masks let it skip.
#pragma once

#include "ops/attention/biases.cuh"

namespace evo::attention {

// One tile of stationary tokens, in one head, for each row of one group.
struct WorkTile {
  int batch, head, first_row, rows, first_token;
  int group;  // within this launch

  // Token 0 of the work tile's row r.
  template <class T>
  __device__ __forceinline__ T* origin(const Tensor& t, int r) const {
    return static_cast<T*>(t.data) + batch * t.batch + (first_row + r) * t.row + head * t.head;
  }

  template <class Planes>
  __device__ __forceinline__ auto* plane(const Planes& planes) const {
    return planes.data + batch * planes.batch + first_row * planes.row + head * planes.head;
  }

  __device__ __forceinline__ i64 row_index(const AttentionParams& p, int r) const {
    return i64{batch} * p.rows + first_row + r;
  }

  __device__ __forceinline__ const float* mask(const AttentionParams& p, int r,
                                               MaskForm form) const {
    return p.mask + (row_index(p, r) * kMaskForms + form) * p.padded_keys;
  }

  __device__ __forceinline__ i64 head_index(const AttentionParams& p, int r) const {
    return row_index(p, r) * p.heads + head;
  }
};

// Work tiles that run at the same time should share data in L2. So the groups of a band, which
// share a bias tile, change fastest. Then come the token tiles, which share the streamed tensors,
// and then the heads.
__device__ __forceinline__ WorkTile find_work_tile(const AttentionParams& p, u32 index,
                                                   int tokens) {
  const Grid& grid = p.grid;
  const u32 per_band = grid.band * grid.tiles * p.heads;
  const u32 band_start = index / per_band * grid.band;
  const u32 band_size = min(grid.band, p.batch * grid.groups - band_start);
  const u32 in_band = index % per_band;
  const u32 group = band_start + in_band % band_size;
  const u32 head_and_tile = in_band / band_size;

  WorkTile work;
  work.batch = group / grid.groups;
  work.group = group % grid.groups;
  work.head = head_and_tile / grid.tiles;
  work.first_token = head_and_tile % grid.tiles * tokens;
  work.first_row = (grid.first_group + work.group) * grid.group_rows;
  work.rows = min(static_cast<int>(grid.group_rows), p.rows - work.first_row);
  return work;
}

// A staged matrix's strip that starts at `token`. A warp whose strip is past the padding gets the
// last one, so that its loads are in bounds. It stores nothing.
__device__ __forceinline__ float* staged_strip(const StagedMatrix& matrix, const WorkTile& work,
                                               int token, int padded_tokens) {
  return work.plane(matrix) + min(token, padded_tokens - kStrip) / kStrip * matrix.strip;
}

// Called by a whole warp.
__device__ __forceinline__ bool any_flag(const u32* flags, i64 count) {
  u32 seen = 0;
#pragma unroll 2
  for (i64 i = threadIdx.x % 32; i < count; i += 32) seen |= flags[i];
  return __any_sync(kAllLanes, seen);
}

// The keys that a work tile of queries has to visit.
struct KeyRange {
  int begin, end;
  bool fully_masked;        // every row's output is the mean of its v
  bool suit_quick_softmax;  // every mask is binary, and no maximum is wanted
};

// Called by a whole warp.
template <int Rows>
__device__ __forceinline__ KeyRange find_keys(const AttentionParams& p, const WorkTile& work,
                                              int tokens) {
  KeyRange range{p.keys, 0, true, !p.exact_maximum};
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    const MaskSummary row = p.summaries[work.row_index(p, min(r, work.rows - 1))];
    range.begin = min(range.begin, row.begin);
    range.end = max(range.end, row.end);
    range.fully_masked &= row.fully_masked;
    range.suit_quick_softmax &= row.binary;
  }
  const int first = work.first_token / kStagedTile;
  const int last = (min(work.first_token + tokens, p.padded_queries) - 1) / kStagedTile;
  const bool outliers = any_flag(work.plane(p.outliers) + first * p.outliers.tile_row,
                                 (last - first + 1) * p.outliers.tile_row);
  return outliers ? KeyRange{0, p.keys, false, range.suit_quick_softmax} : range;
}

template <int Rows>
__device__ __forceinline__ bool masks_are_binary(const AttentionParams& p, const WorkTile& work) {
  bool binary = true;
#pragma unroll
  for (int r = 0; r < Rows; ++r)
    binary &= p.summaries[work.row_index(p, min(r, work.rows - 1))].binary != 0;
  return binary;
}

// Whether no query gives any weight to a work tile of keys. Called by a whole warp.
template <int Rows>
__device__ __forceinline__ bool keys_are_masked_out(const AttentionParams& p, const WorkTile& work,
                                                    int tokens) {
  bool masked_out = true;
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    const MaskSummary row = p.summaries[work.row_index(p, min(r, work.rows - 1))];
    masked_out &= row.end <= work.first_token || row.begin >= work.first_token + tokens;
  }
  return masked_out &&
         !any_flag(work.plane(p.outliers), p.padded_keys / kStagedTile * p.outliers.tile_row);
}

}  // namespace evo::attention
