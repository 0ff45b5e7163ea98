// The kernels' arguments, which the host fills. docs/attention.md describes the staged layouts.
//
// q, k and v have the axes batch, row, head, token and channel. Each row is an attention problem of
// its own, with its own mask. A plane is one head's queries x keys matrix of the pair bias.
#pragma once

#include "common/shapes.h"

namespace evo::attention {

// Staged lengths are padded to a multiple of this, which every streamed tile divides.
constexpr int kStagedTile = 64;
constexpr int kStageThreads = 256;
// float4s that one block of the staging kernel clears.
constexpr int kClearedPerBlock = 8 * kStageThreads;

// One of the caller's tensors. Strides are in elements.
struct Tensor {
  void* data;
  i64 batch, row, head, token, last;
};

// A bias or its gradient, stored as fragments so that a warp's loads are contiguous: for each
// plane, strip and group of eight columns, the four values of each lane. Strides are in floats.
struct StagedMatrix {
  float* data;
  i64 batch, row, head, strip;
  // If 1, it holds the caller's 16-bit values, not yet in units of log2. The same 16 bytes are then
  // a lane's eight values of two column groups.
  int packed = 0;
};

// One flag for each 64x64 tile of a staged bias, set if the tile holds an outlier: a value so large
// that it could outweigh a mask. Strides are in flags.
struct OutlierFlags {
  u32* data;
  i64 batch, row, head, tile_row;
};

// What one row's mask lets a block skip, unless the bias has outliers.
struct alignas(16) MaskSummary {
  int begin, end;      // no key outside has any weight
  short fully_masked;  // every key is masked alike, so the output is the mean of v
  short binary;        // each key's mask is 0 or at most kNegligible, and some key's is 0
  float level;         // the largest value, which is a fully masked row's logit
};

// The two forms of a staged mask: floats to add to the logits, and 16-bit zeros and ones by which
// the quick softmax multiplies the weights. Both take the same space, so that one loader serves
// them: 32 factors fill the first half of the space of 32 floats.
enum MaskForm { kAddends, kFactors, kMaskForms };

// How one launch divides the problem into work tiles. A group is the rows of one work tile.
struct Grid {
  u32 tiles;        // work tiles along the stationary tokens
  u32 groups;       // of each batch, in this launch
  u32 first_group;  // of each batch, in this launch
  u32 group_rows;
  u32 band;        // consecutive groups that run together, to share a bias that overflows L2
  u32 work_tiles;  // batch * groups * heads * tiles
};

// The query terms: what the dq kernel leaves for the dk/dv kernel about each query. gradient.cuh
// explains them.
enum QueryTerm { kShift, kDelta, kResidual, kQueryTerms };

struct AttentionParams {
  Tensor q, k, v, out, dout, dq, dk, dv;
  StagedMatrix bias;  // transposed for the dk/dv kernel
  OutlierFlags outliers;
  StagedMatrix dbias;   // data is null when it is not wanted
  Tensor direct_dbias;  // used instead, if no two rows share the bias
  i64 dbias_copy;       // floats between the private copies of consecutive groups, or 0
  float* mask;          // [batch, rows, kMaskForms, padded_keys]
  MaskSummary* summaries;
  float* statistics;    // [batch, rows, heads, queries, 2]: the softmax's reference and log2(sum)
  float* query_terms;   // [batch, rows, heads, kQueryTerms, padded_queries], in column order
  u32* needs_residual;  // [batch, rows, heads, strips]: some query of the strip does
  float* dmask;
  Grid grid;
  int batch, rows, heads, queries, keys, width, padded_queries, padded_keys;
  float scale, scale_log2;
  int vectorised;     // every tensor can be moved in aligned 16-byte chunks
  int exact_maximum;  // the softmax's reference must be the maximum
};

// One orientation of the pair bias: as given, or transposed. `source.token` steps down the matrix,
// and `source.last` across it.
struct BiasStaging {
  Tensor source;
  StagedMatrix staged;
  OutlierFlags outliers;
  int down, across;
  u32 tiles_down, tiles_across, blocks;
};

// For the staging kernel, which also clears the sums of the bias gradient.
struct StageParams {
  BiasStaging bias[2];
  u32 bias_sides, bias_blocks;  // the orientations in use, and the most blocks that one has
  Type bias_type, mask_type;
  u32 plane_rows, head_groups;
  int heads_together;  // a block takes the heads that share 16 bytes, and not just one
  Tensor mask;
  float* staged_mask;
  MaskSummary* summaries;
  i64 mask_rows;  // batch * rows
  int rows, keys, padded_keys;
  u32 mask_blocks;
  u16 one;  // in the type of q
  float* cleared;
  i64 cleared_float4s;
};

// For converting the summed bias gradient to the caller's type and strides.
struct GatherParams {
  StagedMatrix staged;
  i64 copy;  // floats from one copy of the sums to the next
  int copies;
  int lane_major;  // each lane's four values are adjacent, as vector reductions leave them
  Tensor dbias;
  Type type;
  int queries, keys;
  u32 plane_rows, plane_heads, tiles_down, tiles_across, blocks;
};

}  // namespace evo::attention
