// What a problem needs: a variant of the kernels, and a workspace. A pure function of the problem.
#pragma once

#include "launcher/unit.h"

namespace evo {

struct Plan {
  Variant variant;
  bool backward, per_row, vectorised;
  int padded_queries, padded_keys;
  i64 plane_rows;     // of the bias, in each batch
  i64 planes;         // of the bias; 0 when there is none
  int dbias_copies;   // 0 when the gradient is not wanted, or is direct
  bool direct_dbias;  // the query pass writes the caller's tensor itself
  bool packed_bias;
  bool ordered;  // each group of a launch sums into a copy of its own

  // Offsets into the workspace, in bytes. Index 1 is the transposed bias.
  i64 bias[2], wild[2], mask, summaries, dbias, handover, unusual;
  i64 workspace_bytes;

  i64 rows_sharing_a_bias(const evo_problem& problem) const { return per_row ? 1 : problem.rows; }
  i64 plane_floats() const { return i64{padded_queries} * padded_keys; }
};

int make_plan(Family family, const evo_problem& problem, Plan* plan, evo_error* error);

}  // namespace evo
