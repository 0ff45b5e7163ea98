// What the host code and Hopper's kernels agree on. Every operand here is float16.
#pragma once

#include "ops/diffusion_transformer/params.h"

namespace evo::diffusion::sm90 {

constexpr int kRowBytes = 128, kStepChannels = 64;  // of an operand, in one stage
constexpr int kWarpgroupLines = 4 * kStrip;
constexpr int kBarrierBytes = 256;

struct ProductTiling {
  int warpgroups, columns, stages, resident;
  int threads, shared_bytes;

  constexpr int lines() const { return warpgroups * kWarpgroupLines; }
  constexpr int stage_bytes() const { return (lines() + columns) * kRowBytes; }
  constexpr int stages_bytes() const { return stages * stage_bytes(); }
};

// ---- A projection of a norm

// A warp's results leave through its outbox, at most half a tile's columns at a time. Two tiles'
// terms for each column follow the outboxes, and then the barriers.
constexpr ProductTiling projection_tiling(int warpgroups, int columns, int stages, int resident) {
  ProductTiling t{warpgroups, columns, stages, resident, warpgroups * kWarpgroup};
  t.shared_bytes = t.stages_bytes() + (t.lines() + 2 * 16) * columns + kBarrierBytes;
  return t;
}

// Other widths spread a fragment's rows over the banks by themselves.
constexpr bool swizzles_outbox(int columns) { return 2 * columns == kRowBytes; }

// Two factors' or three factors' columns fit each, in whole groups of eight.
constexpr ProductTiling kProjectionTilings[] = {
    projection_tiling(1, 96, 5, 2), projection_tiling(2, 96, 3, 2), projection_tiling(2, 144, 5, 1),
    projection_tiling(2, 192, 4, 1), projection_tiling(2, 240, 4, 1)};

enum Epilogue { kInUnits, kConditioning, kHiddenUnits };

struct ProjectionParams {
  float* result_scales;  // of hidden units' lines
  const float* columns;
  const float* line_terms;  // the conditioning's moments, or the sums of the lines' squares
  int epilogue, planes, lines, steps;
  int factors, width;  // the result has `width` columns, and the weights `factors` times as many
  int columns_pitch;
  // The conditioning is runs of `channels` columns, which repeat after `runs`. These have a bit
  // for each run. The others are the norms' scales.
  int channels, runs, shift_runs, gate_runs;
  TensorMap operand, weights, result;
};

// ---- The norm of long lines

constexpr BlockShape kNormShape{kLineShape.threads, 5, 0},
    kAddingNormShape{kLineShape.threads, 4, 0};

// ---- An update of short lines, and their next norm

// Three terms for each column follow the stages, and then the barriers.
constexpr ProductTiling kUpdateTiling = [] {
  ProductTiling t{1, kShortLine, 4, 2, kWarpgroup};
  t.shared_bytes = t.stages_bytes() + 3 * 4 * kShortLine + kBarrierBytes;
  return t;
}();

// A tile's lines are some tokens of some samples, which share those tokens' conditioning.
struct Patch {
  int tokens, samples;

  constexpr int lines() const { return tokens * samples; }
};

// As the product ends, its stages take x, the gates and the norms' conditioning, in that order.
// The result replaces x, and the norm the gates.
constexpr int kLineBytes = 2 * kShortLine;  // in float16
constexpr int kGatesOffset = 2 * kWarpgroupLines * kLineBytes,
              kNormsOffset = 3 * kWarpgroupLines * kLineBytes;
constexpr int norm_runs(int key_norm) { return key_norm == kNoKeyNorm ? 2 : 4; }

struct UpdateParams {
  const float *line_scales, *column_scales, *update_mask;
  const float *norm_units, *bounds;  // null where no norm is taken
  float* squares;                    // of each line of the norm
  Patch patch;
  int steps, samples, tokens, key_norm;
  bool shares_conditioning;
  float eps;
  TensorMap operand, weights, x, result, normalised;
  TensorMap gates, norms;  // a gate or a norm's scale is in units of 1 / kRange
};

// ---- Attention over all the tokens, with wide heads

constexpr int kStageKeys = kPaddedKeys;
constexpr int kKeysBytes = kStageKeys * kRowBytes, kBiasBytes = kWarpgroupLines * kStageKeys * 2;
// Of a query or a gate in shared memory. TMA's zeros after it spread the rows over the banks.
constexpr int kQueryPitch = kWideHeads.width + 8, kTermsBytes = 4 * 4 * kWideHeads.width;

struct AttentionShape {
  int warpgroups, stages, resident, threads, shared_bytes;

  constexpr int queries() const { return warpgroups * kWarpgroupLines; }
  // A tile's keys, values and bias. Or the first keys, the queries, their gates and their columns.
  constexpr int tile_bytes() const { return 2 * kKeysBytes + warpgroups * kBiasBytes; }
  constexpr int opening_bytes() const {
    return kKeysBytes + 2 * 2 * queries() * kQueryPitch + kTermsBytes;
  }
  constexpr int stage_bytes() const {
    return round_up(tile_bytes() > opening_bytes() ? tile_bytes() : opening_bytes(), 1024);
  }
};

constexpr AttentionShape attention_shape(int warpgroups, int stages, int resident) {
  // Three need registers that the loading warp gives up, which only a whole warpgroup can.
  AttentionShape shape{warpgroups, stages, resident,
                       warpgroups * kWarpgroup + (warpgroups == 3 ? kWarpgroup : 32)};
  shape.shared_bytes = stages * shape.stage_bytes() + kBarrierBytes;
  return shape;
}

constexpr AttentionShape kAttentionShapes[] = {attention_shape(1, 4, 2), attention_shape(2, 4, 1),
                                               attention_shape(3, 4, 1)};

struct HopperAttentionParams {
  AttentionParams attention;
  int tasks;
  TensorMap queries, keys, bias;
};

}  // namespace evo::diffusion::sm90
