// Kernel arguments. The launcher fills them and the kernels read them; docs/architecture.md
// describes the staged layouts.
#pragma once

#include "common/shapes.h"

namespace evo::attention {

// Staged lengths are padded to a multiple of this, which every streamed tile divides.
constexpr int kStagedTile = 64;
constexpr int kStageThreads = 256;
// float4s that one block of the staging kernel clears.
constexpr int kClearedPerBlock = 8 * kStageThreads;

// Strides are in elements.
struct Tensor {
  void* data;
  i64 batch, row, head, token, last;
};

// A bias or its gradient in accumulator order: for each plane, strip and eight columns, the four
// values of each lane. Strides are in floats.
struct StagedMatrix {
  float* data;
  i64 batch, row, head, strip;
  // The caller's 16-bit values, not yet in units of log2: a lane's eight of each sixteen columns.
  int packed = 0;
};

// One flag for each 64x64 tile of a staged bias, set where a value is so large that it could
// outweigh a mask. Strides are in flags.
struct OutlierFlags {
  u32* data;
  i64 batch, row, head, tile_row;
};

// What one row's mask allows a block to leave out, unless the bias is wild.
struct alignas(16) MaskSummary {
  int begin, end;      // no key outside has any weight
  short fully_masked;  // every key is masked alike, so the output is the mean of v
  short binary;        // every key is kept as it is or masked far down, and some key is kept
  float level;         // the largest value, which is a flat row's logit
};

// The two forms of a staged mask: floats to add, and, for the quick softmax, 16-bit zeros and ones
// to multiply by. Of each 32 floats' room the factors fill the first half, a lane's eight together.
enum MaskForm { kAddends, kFactors, kMaskForms };

// Which piece of the problem each block takes. A group is the rows that share a block.
struct Grid {
  u32 tiles;        // of the stationary tokens
  u32 groups;       // of each batch, in this launch
  u32 first_group;  // of each batch, in this launch
  u32 group_rows;
  u32 band;        // consecutive groups that run together, to share a bias that overflows L2
  u32 work_tiles;  // batch * groups * heads * tiles
};

// What the query pass of the backward leaves for the key pass, for each query.
enum QueryTerm { kShift, kDelta, kResidual, kQueryTerms };

struct AttentionParams {
  Tensor q, k, v, out, dout, dq, dk, dv;
  StagedMatrix bias;  // transposed for the key pass
  OutlierFlags outliers;
  StagedMatrix dbias;   // data is null when it is not wanted
  Tensor direct_dbias;  // in its place, for a bias that no two rows share
  i64 dbias_copy;       // floats between the private copies of consecutive groups, or 0
  float* mask;          // [batch, rows, kMaskForms, padded_keys]
  MaskSummary* summaries;
  float* statistics;
  float* query_terms;   // [batch, rows, heads, kQueryTerms, padded_queries], in column order
  u32* needs_residual;  // [batch, rows, heads, strips]: the strip needs both statistics
  float* dmask;
  Grid grid;
  int batch, rows, heads, queries, keys, width, padded_queries, padded_keys;
  float scale, scale_log2;
  int vectorised;     // every tensor can be moved in aligned 16-byte pieces
  int exact_maximum;  // the softmax's reference must be the maximum
};

// One orientation of the pair bias: `source.token` steps down and `source.last` across.
struct BiasStaging {
  Tensor source;
  StagedMatrix staged;
  OutlierFlags outliers;
  int down, across;
  u32 tiles_down, tiles_across, blocks;
};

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

struct GatherParams {
  StagedMatrix staged;
  i64 copy;
  int copies;
  int lane_major;  // each lane's four values are adjacent, as vector reductions leave them
  Tensor dbias;
  Type type;
  int queries, keys;
  u32 plane_rows, plane_heads, tiles_down, tiles_across, blocks;
};

}  // namespace evo::attention
