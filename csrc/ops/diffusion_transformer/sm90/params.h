// What the host code and Hopper's kernels agree on. Every operand here is float16.
#pragma once

#include "ops/diffusion_transformer/params.h"

namespace evo::diffusion::sm90 {

constexpr int kRowBytes = 128, kStepChannels = 64;  // of an operand, in one stage
constexpr int kWarpgroupLines = 4 * kStrip;
constexpr int kBarrierBytes = 256;

struct ProductTiling {
  int warpgroups, columns, stages, resident;
  int cluster;
  bool multicasts;  // the operand that a cluster's blocks share
  int threads, shared_bytes;

  constexpr int lines() const { return warpgroups * kWarpgroupLines; }
  constexpr int stage_bytes() const { return (lines() + columns) * kRowBytes; }
  // Where the epilogue's part of shared memory starts.
  constexpr int mainloop_bytes() const { return stages * stage_bytes() + kBarrierBytes; }
};

// ---- A projection of a norm. A cluster's tiles lie one below the other.

// A warp's results leave through shared memory, half a tile's columns at a time. The pitch is an
// odd number of 16 bytes, which puts a fragment's rows in different banks.
constexpr int outbox_pitch(int columns) { return columns | 16; }

constexpr ProductTiling projection_tiling(int warpgroups, int columns, int stages, int resident,
                                          int cluster) {
  ProductTiling t{warpgroups, columns, stages, resident, cluster, cluster > 1};
  t.threads = warpgroups * kWarpgroup;
  t.shared_bytes = t.mainloop_bytes() + 2 * 16 * columns + t.lines() * outbox_pitch(columns);
  return t;
}

constexpr ProductTiling kProjectionTilings[] = {
    projection_tiling(1, 96, 5, 2, 1),  projection_tiling(2, 96, 3, 2, 1),
    projection_tiling(2, 192, 4, 1, 1), projection_tiling(2, 192, 4, 1, 2),
    projection_tiling(2, 240, 4, 1, 1), projection_tiling(2, 240, 4, 1, 2),
    projection_tiling(2, 128, 2, 2, 1), projection_tiling(2, 96, 7, 1, 1)};

enum Epilogue { kInUnits, kConditioning, kHiddenUnits };

// The squares of an operand's line are summed in so many parts.
constexpr int kLengthParts = 8;

struct ProjectionParams {
  TensorMap operand, weights;
  f16* result;
  float* result_scales;  // of hidden units' lines
  const float* columns;
  const float* line_terms;  // the conditioning's moments, or the parts of the lines' squares
  int epilogue, planes, lines, steps;
  int factors, width;  // the result has `width` columns, and the weights `factors` times as many
  int columns_pitch;
  // The conditioning is runs of `channels` columns, which repeat after `runs`. These have a bit
  // for each run. The others are the norms' scales.
  int channels, runs, shift_runs, gate_runs;
};

// ---- An update of x, and its next norm. A cluster's tiles lie side by side, and span the lines.

constexpr ProductTiling update_tiling(int warpgroups, int columns, int stages, int resident,
                                      int cluster, bool multicasts) {
  ProductTiling t{warpgroups, columns, stages, resident, cluster, multicasts};
  t.threads = warpgroups * kWarpgroup;
  t.shared_bytes = t.mainloop_bytes() + 3 * 4 * columns + cluster * t.lines() * 8;
  return t;
}

constexpr ProductTiling kUpdateTilings[] = {
    update_tiling(1, 96, 5, 2, 8, false),  update_tiling(1, 96, 5, 2, 8, true),
    update_tiling(1, 192, 3, 2, 4, false), update_tiling(2, 192, 5, 1, 4, false),
    update_tiling(2, 192, 5, 1, 4, true),  update_tiling(2, 96, 7, 1, 8, true),
    update_tiling(1, 192, 6, 1, 4, true),  update_tiling(1, 128, 4, 2, 1, false)};

struct UpdateParams {
  TensorMap operand, weights;
  const float *x, *line_scales, *column_scales, *update_mask;
  const f16 *gates, *norms;  // a gate or a norm's scale is in units of 1 / kRange
  const float *norm_units, *bounds;
  float* result;
  f16* normalised;  // and then the keys' norm
  float* squares;   // [lines, kLengthParts]
  int lines, steps, samples, tokens, conditions, gates_pitch, norms_pitch, key_norm;
  float eps;
};

// ---- Attention over all the tokens, with wide heads

constexpr int kStageKeys = kPaddedKeys;
constexpr int kKeysBytes = kStageKeys * kRowBytes, kBiasBytes = kWarpgroupLines * kStageKeys * 2;

struct AttentionShape {
  int warpgroups, stages, resident, threads, shared_bytes;

  constexpr int queries() const { return warpgroups * kWarpgroupLines; }
  constexpr int stage_bytes() const { return 2 * kKeysBytes + warpgroups * kBiasBytes; }
};

constexpr AttentionShape attention_shape(int warpgroups, int stages, int resident) {
  AttentionShape shape{warpgroups, stages, resident, warpgroups * kWarpgroup};
  shape.shared_bytes = stages * shape.stage_bytes() + kBarrierBytes;
  return shape;
}

constexpr AttentionShape kAttentionShapes[] = {attention_shape(1, 4, 2), attention_shape(1, 3, 3),
                                               attention_shape(2, 3, 2), attention_shape(3, 5, 1),
                                               attention_shape(4, 4, 1), attention_shape(2, 6, 1)};

struct HopperAttentionParams {
  TensorMap keys, bias;
  AttentionParams attention;
};

}  // namespace evo::diffusion::sm90
