// Where the attention layer's operands go, and the order in which its fused kernels take the
// weights.
#include "ops/fused/host/plan.h"
#include "ops/self_attention/host/problem.h"

namespace evo::self_attention {

using namespace fused;

namespace {

// Places among the weights.
constexpr int kQ = 2, kK = 3, kV = 4, kPairBias = 5, kGate = 6, kOut = 8;

template <class T>
Slots<T> slots_of(Kernel kernel, const Named<T>& at) {
  Slots<T> slots = common_slots(at);
  slots.means = at.means, slots.dbias = at.dbias, slots.projections = at.qkv;
  slots.planes = at.bias, slots.attended = at.attended, slots.hidden = at.gated;
  slots.dvalue = kernel == Kernel::gradient_of_x ? at.dbias_lines : at.dattended;
  slots.standardised = at.standardised_x, slots.dupdate = at.dupdate, slots.packed = at.packed;
  set_weights(slots, at.norm_weight, at.out_bias);
  return slots;
}

bool takes(const Settings& s, Kernel kernel) {
  return s.heads >= 0 && s.heads <= kMaxHeads && s.first_line == 0 && s.lines % kSlabLines == 0 &&
         s.lines <= 3 * s.channels &&
         (kernel == Kernel::qkv || kernel == Kernel::attended ||
          kernel == Kernel::attended_backward || kernel == Kernel::gradient_of_x);
}

void add_slabs(const Settings& s, Kernel kernel, const Packing& list) {
  const int c = s.channels;
  if (kernel == Kernel::qkv) {
    for (int line = 0; line < s.lines; line += kSlabLines) {
      list.add(kProjects, kQ + line / c, line % c);
    }
  } else if (kernel == Kernel::attended) {
    for (int line = 0; line < c; line += kSlabLines) list.add(kScalesAll, kGate, line);
    for (int line = 0; line < c; line += kSlabLines) list.add(kScalesAll, kOut, line);
  } else if (kernel == Kernel::attended_backward) {
    for (int line = 0; line < c; line += kSlabLines) {
      list.add(kProjects, kGate, line), list.add(kProjects | kByColumns, kOut, line);
    }
  } else {
    list.add_backward(kGate, c), list.add_backward(kQ, c);
    list.add_backward(kV, c), list.add_backward(kK, c);
  }
}

void add_vectors(const Settings& s, const Packing& list) {
  const int c = s.channels;
  const Kernel kernel = Kernel(s.kernel);
  list.add_vector(kOutBias * c, c, kOut + 1), list.add_vector((kBiases + 3) * c, c, kGate + 1);
  list.pack.pair_bias_weight = kPairBias;
  list.pack.heads = kernel == Kernel::qkv || kernel == Kernel::gradient_of_x ? s.heads : 0;
}

void add_linears(const Settings& s, const Linears& list) {
  const int c = s.channels;
  list.add(c, kGate, kGate + 1);
  list.add(c, kQ, kNone), list.add(c, kV, kNone), list.add(c, kK, kNone);
  list.add(s.heads, kPairBias, kNone);
}

constexpr Layer kLayer{"self_attention", Kernel::attended, takes,
                       add_slabs,        add_vectors,      add_linears};

}  // namespace

EVO_FUSED_PLAN_AND_RUN

const evo_fact kFacts[] = {EVO_KERNEL_FACT(QKV, qkv), EVO_KERNEL_FACT(ATTENDED, attended),
                           EVO_KERNEL_FACT(ATTENDED_BACKWARD, attended_backward),
                           EVO_KERNEL_FACT(GRADIENT_OF_X, gradient_of_x), EVO_FUSED_FACTS};

}  // namespace evo::self_attention

EVO_DEFINE_STEP(self_attention)
