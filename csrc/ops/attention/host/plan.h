// What a problem needs: a variant of the kernels, and a workspace. A pure function of the problem.
#pragma once

#include "launcher/planner.h"
#include "ops/attention/host/problem.h"
#include "ops/attention/host/variant.h"

namespace evo::attention {

// The slots of a plan's kernels.
enum Slot { kStageSlot, kGatherSlot, kForwardSlot, kDqSlot, kDkvSlot };

constexpr int slot_of(Kernel kernel) { return kForwardSlot + static_cast<int>(kernel); }

// Each choice that changes what a unit's kernels do. A test holds the GPU suite's sweep to every
// combination that can occur, so a new choice belongs here.
struct PlanFlags {
  bool backward;
  bool has_bias;
  bool per_row;
  bool vectorised;
  bool exact_maximum;
  bool packed_bias;
  bool direct_dbias;       // the dq kernel writes the caller's tensor itself
  bool summed_dbias;       // it adds to the workspace, from which the gradient is gathered
  bool ordered;            // each group of a launch sums into a copy of its own
  bool dkv_gathers_dbias;  // the dk/dv kernel's spare warps gather, which saves a launch
};

struct Plan : PlanFlags {
  Problem problem;
  Variant variant;
  int padded_queries, padded_keys;
  i64 plane_rows;    // of the bias, in each batch
  i64 planes;        // of the bias; 0 when there is none
  int dbias_copies;  // 0 unless the gradient is summed

  // Offsets into the workspace, in bytes. Index 1 is the transposed bias.
  i64 bias[2], outliers[2], mask, summaries, dbias, query_terms, needs_residual;

  i64 plane_floats() const { return i64{padded_queries} * padded_keys; }
  bool launches_gather() const { return summed_dbias && !dkv_gathers_dbias; }
};

int make_plan(const Problem& problem, Planner& planner, Plan* plan);

}  // namespace evo::attention
