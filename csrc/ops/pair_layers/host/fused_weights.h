// Where each layer's weights go: into slabs, in the order in which its kernels take them.
#pragma once

#include "ops/pair_layers/fused/params.h"
#include "ops/pair_layers/host/fused_problem.h"

namespace evo::fused_layers {

// Appends the slabs of one of the problem's kernels.
void add_slabs(const Problem& problem, Kernel kernel, PackParams* pack);

void add_vectors(const Problem& problem, PackParams* pack);

void add_linears(const Problem& problem, GradientParams* gradients);

}  // namespace evo::fused_layers
