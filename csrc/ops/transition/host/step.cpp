// Where the transition's operands go, and the order in which its fused kernels take the weights.
#include "ops/fused/host/plan.h"
#include "ops/transition/host/problem.h"

namespace evo::transition {

using namespace fused;

namespace {

// Places among the weights.
constexpr int kUp = 2, kGate = 4, kDown = 6;

template <class T>
Slots<T> slots_of(Kernel, const Named<T>& at) {
  Slots<T> slots = common_slots(at);
  slots.hidden = at.hidden, slots.standardised = at.standardised_x, slots.dupdate = at.dupdate;
  set_weights(slots, at.norm_weight, at.down_bias);
  return slots;
}

bool takes(const Settings& s, Kernel kernel) {
  return s.first_line == 0 && s.lines % kSlabLines == 0 && s.lines <= kMaxFactor * s.channels &&
         (kernel == Kernel::transition || kernel == Kernel::transition_backward);
}

void add_slabs(const Settings& s, Kernel kernel, const Packing& list) {
  const bool is_gated = s.flags & EVO_GATED;
  if (kernel == Kernel::gradient_of_x) {
    list.add_backward(kUp, s.lines);
    if (is_gated) list.add_backward(kGate, s.lines);
    return;
  }
  for (int line = 0; line < s.lines; line += kSlabLines) {
    const auto add_up = [&](int kind, int gated_kind, int factor) {
      if (!is_gated) return list.add(kind, kUp, line, factor);
      list.add_gated(gated_kind, kUp, kGate, line, factor);
      list.add_gated(gated_kind, kUp, kGate, line + 32, factor);
    };
    if (kernel == Kernel::transition) {
      add_up(kProjects, kScalesGates, kNone);
      list.add(kAccumulates | kByColumns, kDown, line);
    } else {
      list.add(kProjects | kByColumns, kDown, line);
      add_up(kProjects, kProjects, kNone);
      if (reaches_x(s.channels)) add_up(kAccumulates, kAccumulates, kNormWeight);
    }
  }
}

void add_vectors(const Settings& s, const Packing& list) {
  const int c = s.channels;
  list.add_vector(kOutBias * c, c, kDown + 1);
  list.add_vector(kBiases * c, s.lines, kUp + 1);
  list.add_vector(kBiases * c + s.lines, s.lines, kGate + 1);
  list.pack.columns = s.lines;
}

void add_linears(const Settings& s, const Linears& list) {
  list.add(s.lines, kUp, kUp + 1);
  if (s.flags & EVO_GATED) list.add(s.lines, kGate, kGate + 1);
}

constexpr Layer kLayer{"transition", Kernel::transition, takes,
                       add_slabs,    add_vectors,        add_linears};

}  // namespace

EVO_FUSED_PLAN_AND_RUN

const evo_fact kFacts[] = {EVO_KERNEL_FACT(TRANSITION, transition),
                           EVO_KERNEL_FACT(TRANSITION_BACKWARD, transition_backward),
                           EVO_FUSED_FACTS};

}  // namespace evo::transition

EVO_DEFINE_STEP(transition)
