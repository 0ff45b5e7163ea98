// The steps that any pass can record. evoformer/_program/abi.py mirrors them.
#pragma once

#include "launcher/facts.h"
#include "ops/basic/params.h"

namespace evo::reduction {

// Beside EVO_ALIGNED.
enum { EVO_ADDS = 16 };  // to what the result holds

// Each element of the result is `initial` plus some terms of the source.
struct Problem {
  // Innermost first, and in elements.
  int64_t sizes[basic::kMaxAxes], source[basic::kMaxAxes], result[basic::kMaxAxes];
  int64_t terms, term_stride;
  int32_t rank, source_type, result_type, flags;
  double initial;
};

EVO_OPERANDS(source, result);

}  // namespace evo::reduction

namespace evo::copies {

// Contiguous ones that touch no element twice. One with no source writes zeros.
struct Problem {
  int32_t counts[basic::kMaxCopies];  // 0 for one that is unused
  int32_t source_types[basic::kMaxCopies], result_types[basic::kMaxCopies];
};

EVO_OPERANDS(source0, source1, source2, source3, source4, source5, source6, source7, result0,
             result1, result2, result3, result4, result5, result6, result7);

}  // namespace evo::copies

namespace evo::product {

// Beside EVO_ALLOW_TF32.
enum { EVO_ADDS = 16, EVO_A_BY_COLUMNS = 32, EVO_B_BY_COLUMNS = 64 };

// result = a b, for [rows, terms] by [terms, columns], summed in float32.
struct Problem {
  int64_t batch, rows, columns, terms;
  int64_t a_pitch, b_pitch, result_pitch;  // from one row to the next, or one column
  int64_t a_batch, b_batch, result_batch;
  int32_t type, result_type;  // the second is the first, or float32
  int32_t flags;
  int32_t halvings;  // of the sums, before they are rounded or added to the result
};

EVO_OPERANDS(a, b, result);

}  // namespace evo::product
