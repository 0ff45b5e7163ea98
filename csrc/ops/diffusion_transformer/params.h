// What the host code and the kernels agree on. A line is a row of a matrix: a token, or one of a
// weight's outputs. docs/diffusion.md explains the scales.
#pragma once

#include "common/shapes.h"

namespace evo::diffusion {

struct BlockShape {
  int threads, resident, shared_bytes;
};

// Scaled values stay below this, which is half of float16's limit.
constexpr float kRange = 32768.0f;

// ---- The kernels between the products. A warp holds a line in its registers.

constexpr int kLinesInABlock = 4;
constexpr BlockShape kLineShape{32 * kLinesInABlock, 3, 0};
constexpr int kWidth = 4;  // of a lane's vectors
// The longest lines that each kernel has code for. A projection's outputs may be twice as long.
constexpr int kShortLine = 128, kLongLine = 768;
constexpr int kLinesToMeasure = 16;  // by one warp
constexpr int kMostFactors = 3;      // of a hidden unit

// One side of a product. In a float32 unit, it is either float32 or three float16 parts.
struct Operand {
  void* lines;
  float* scales;  // what undoes each line's own scale, if it has one
  // For three parts: the largest weight on each channel. It moves from the weights to the tokens,
  // so that a token's channels are as large as they matter. Null for any other operand.
  const float* balance;
};

// The rows of a Product's columns. Only normed heads have the last two.
enum ColumnRow { kScales, kBiases, kWeightSums, kUnits, kGains, kOffsets };

// cuBLAS's sums of two Operands, and what turns them into a projection.
struct Product {
  const void* sums;
  const float* line_scales;  // null where each is 1
  const float* columns;
  int pitch, columns_pitch;
};

// What the keys and the values are projected from, where that is not the queries' own input.
enum KeyNorm { kNoKeyNorm, kKeyNormOfX, kKeyNormOfQueries };

struct LineParams {
  const float* x;
  float* result;
  Operand operand;
  Product product;
  Product gates, norms;  // of the conditioning, whose line scales have two more rows
  const float* update_mask;
  const float* bounds;  // on the length of the operand's lines, and of the keys' after it
  int lines, channels, samples, tokens;
  int conditions;  // the number of their lines
  int key_norm;
  int halvings;      // of an update whose sums are float16
  bool is_parallel;  // the norm is of x as it was before the update
  float eps;
};

// For a stack of matrices, each of which becomes some lines of a layer's Operand.
struct WeightParams {
  const float *weight, *gain, *bias;
  const float* bounds;  // on the length of the lines that it multiplies, or else `bound`
  float* result;
  Operand operand;
  int layers, lines, channels;
  int gains;  // which lie side by side, and all multiply a weight
  int weight_step, gain_step, bounds_step, balance_step, lines_step;  // from layer to layer
  int columns_pitch;
  float bound;
};

// ---- Attention

constexpr int kWindow = 32;  // atoms that share their keys
// The staged bias is in tiles of a window's queries, and has an even number of them across.
constexpr int kTileKeys = 32, kTileValues = kWindow * kTileKeys, kPaddedKeys = 2 * kTileKeys;

constexpr BlockShape kBiasShape{128, 4, 0};

struct BiasParams {
  const void* pair;   // [rows, keys, planes]
  const float* mask;  // [windows, keys]
  void* result;
  i64 plane_pitch;
  int rows, keys, planes, window;
  int key_pitch;  // of `pair`
  bool is_bf16;
};

struct AttentionTiling {
  int width, warps;

  constexpr int queries() const { return warps * kStrip; }
};
constexpr AttentionTiling kNarrowHeads{32, kWindow / kStrip}, kWideHeads{48, 4};

// Exact operands are two float16 parts, or float32, so their stages hold half as many keys.
constexpr int stage_keys(bool is_exact) { return is_exact ? kTileKeys : 2 * kTileKeys; }

constexpr BlockShape attention_shape(AttentionTiling tiling, bool is_exact) {
  const int row_bytes = (1 + is_exact) * padded_row_bytes(Precision::f16, tiling.width);
  const int resident = tiling.warps == 2 ? 6 : is_exact ? 2 : 4;
  return {32 * tiling.warps, resident, (tiling.queries() + 4 * stage_keys(is_exact)) * row_bytes};
}

struct AttentionParams {
  Product queries;         // and then the gates
  const void* keys;        // and then the values, and then any low parts of both
  const float* key_units;  // the true size of a 1 in each channel of the keys
  const void* bias;
  const int* indices;  // [batch, windows, keys], where a negative one gives zeros; or null
  void* result;
  i64 bias_batch;
  int keys_pitch, samples, tokens, key_count, heads;
  float scale_log2;
};

}  // namespace evo::diffusion
