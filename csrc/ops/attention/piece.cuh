// The piece of the problem that a block works on, and what its masks let it leave out.
#pragma once

#include "device/fragment.cuh"

namespace evo {

// One tile of stationary tokens, in one head, for each row of one group.
struct Piece {
  int batch, head, first_row, rows, first_token;
  int group;  // within this launch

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

// Fastest first: the groups of a band, which share a bias tile; tiles, which share k and v; heads.
__device__ __forceinline__ Piece find_piece(const AttentionParams& p, u32 index, int tokens) {
  const Grid& grid = p.grid;
  const u32 per_band = grid.band * grid.tiles * p.heads;
  const u32 band_start = index / per_band * grid.band;
  const u32 band_size = min(grid.band, p.batch * grid.groups - band_start);
  const u32 in_band = index % per_band;
  const u32 group = band_start + in_band % band_size;
  const u32 head_and_tile = in_band / band_size;

  Piece piece;
  piece.batch = group / grid.groups;
  piece.group = group % grid.groups;
  piece.head = head_and_tile / grid.tiles;
  piece.first_token = head_and_tile % grid.tiles * tokens;
  piece.first_row = (grid.first_group + piece.group) * grid.group_rows;
  piece.rows = min(static_cast<int>(grid.group_rows), p.rows - piece.first_row);
  return piece;
}

// The strip that starts at `token`. Strips past the padding reuse the last, and write nothing.
__device__ __forceinline__ float* staged_strip(const StagedMatrix& matrix, const Piece& piece,
                                               int token, int padded_tokens) {
  return piece.plane(matrix) + min(token, padded_tokens - kStrip) / kStrip * matrix.strip;
}

// Called by a whole warp.
__device__ __forceinline__ bool any_flag(const u32* flags, i64 count) {
  u32 seen = 0;
#pragma unroll 2
  for (i64 i = threadIdx.x % 32; i < count; i += 32) seen |= flags[i];
  return __any_sync(kAllLanes, seen);
}

// The keys that a piece of queries has to visit.
struct KeyRange {
  int begin, end;
  bool flat;                // every row's output is the mean of its v
  bool suit_quick_softmax;  // every mask is binary, and no maximum is wanted
};

// Called by a whole warp.
template <int Rows>
__device__ __forceinline__ KeyRange find_keys(const AttentionParams& p, const Piece& piece,
                                              int tokens) {
  KeyRange range{p.keys, 0, true, !p.exact_maximum};
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    const MaskSummary row = p.summaries[piece.row_index(p, min(r, piece.rows - 1))];
    range.begin = min(range.begin, row.begin);
    range.end = max(range.end, row.end);
    range.flat &= row.flat;
    range.suit_quick_softmax &= row.binary;
  }
  const int first = piece.first_token / kStagedTile;
  const int last = (min(piece.first_token + tokens, p.padded_queries) - 1) / kStagedTile;
  const bool wild =
      any_flag(piece.plane(p.wild) + first * p.wild.tile_row, (last - first + 1) * p.wild.tile_row);
  return wild ? KeyRange{0, p.keys, false, range.suit_quick_softmax} : range;
}

template <int Rows>
__device__ __forceinline__ bool masks_are_binary(const AttentionParams& p, const Piece& piece) {
  bool binary = true;
#pragma unroll
  for (int r = 0; r < Rows; ++r)
    binary &= p.summaries[piece.row_index(p, min(r, piece.rows - 1))].binary != 0;
  return binary;
}

// Whether no query gives any weight to a piece of keys. Called by a whole warp.
template <int Rows>
__device__ __forceinline__ bool keys_are_buried(const AttentionParams& p, const Piece& piece,
                                                int tokens) {
  bool buried = true;
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    const MaskSummary row = p.summaries[piece.row_index(p, min(r, piece.rows - 1))];
    buried &= row.end <= piece.first_token || row.begin >= piece.first_token + tokens;
  }
  return buried && !any_flag(piece.plane(p.wild), p.padded_keys / kStagedTile * p.wild.tile_row);
}

}  // namespace evo
