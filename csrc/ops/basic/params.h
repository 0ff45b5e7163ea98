// What the host code and the kernels that copy, cast, fill and sum agree on.
#pragma once

#include "common/types.h"

namespace evo::basic {

constexpr int kMaxAxes = 6;
constexpr int kThreadBits = 8, kThreads = 1 << kThreadBits;
constexpr int kVector = 8;

struct BlockShape {
  int threads, resident, shared_bytes;
};
constexpr BlockShape kShape{kThreads, 4, kThreads * kVector * sizeof(float)};

// In the vectorised kernel, the first axis counts vectors. Strides are in elements.
struct Axis {
  i64 size, source, result;
};

// Each result is `initial` plus its terms.
struct Params {
  const void* source;
  void* result;
  Type source_type, result_type;
  Axis axes[kMaxAxes];  // innermost first
  int rank;
  i64 count;  // the product of their sizes
  i64 terms, term_stride;
  int lane_bits;  // a block takes 2^lane_bits results, and its other threads share their terms
  // So many blocks share them too, each with a result of its own this far from the last.
  int parts;
  i64 part_stride;
  float initial;
  bool adds;  // to what the result holds
};

constexpr int kMaxCopies = 8, kCopiedPerThread = 4, kCopiedPerBlock = kCopiedPerThread * kThreads;
constexpr BlockShape kCopiesShape{kThreads, 4, 0};

// Of contiguous elements. With no source they are zeros.
struct Copy {
  const void* source;
  void* result;
  Type source_type, result_type;
  int count;
  int end_block;  // its blocks follow those of the copy before it
};

struct CopiesParams {
  Copy copies[kMaxCopies];
};

}  // namespace evo::basic
