// Turns one call into its kernel launches.
#pragma once

#include "launcher/queue.h"
#include "ops/attention/host/plan.h"

namespace evo::attention {

int run(const Plan& plan, const Operands& operands, const Queue& queue);

}  // namespace evo::attention
