// Where the multiplication's operands go, and the order in which its fused kernels take the
// weights.
#include "ops/fused/host/plan.h"
#include "ops/multiplication/host/problem.h"

namespace evo::multiplication {

using namespace fused;

namespace {

// Places among the weights.
constexpr int kPIn = 2, kGIn = 4, kOutNormWeight = 6, kPOut = 8, kGOut = 10;

template <class T>
Slots<T> slots_of(Kernel kernel, const Named<T>& at) {
  const bool is_of_edges = kernel == Kernel::edges || kernel == Kernel::edges_backward;
  Slots<T> slots = common_slots(at);
  slots.planes = kernel == Kernel::edges ? at.edges : is_of_edges ? at.standardised_x : at.product;
  slots.dplanes = is_of_edges ? at.dedges : at.dproduct;
  slots.mask = at.mask, slots.dvalue = at.dvalue, slots.hidden = at.standardised_product;
  slots.shrinkage = at.shrinkage, slots.packed = at.packed;
  set_weights(slots, at.norm_in_weight, at.g_out_bias);
  return slots;
}

bool takes(const Settings& s, Kernel kernel) {
  // The edges may end in part of a slab, whose other lines are still projected.
  const bool has_lines =
      (s.first_line | s.lines) % 8 == 0 && s.first_line + round_up(s.lines, 32) <= 2 * s.channels;
  return has_lines && s.batch * s.rows * s.columns % kStrip == 0 &&
         (kernel == Kernel::edges || kernel == Kernel::edges_backward ||
          kernel == Kernel::product || kernel == Kernel::product_backward);
}

void add_slabs(const Settings& s, Kernel kernel, const Packing& list) {
  const int c = s.channels;
  if (kernel == Kernel::edges) {
    for (int line = 0; line < s.lines; line += 32) {
      list.add_gated(kScalesGates, kPIn, kGIn, s.first_line + line);
    }
  } else if (kernel == Kernel::edges_backward) {
    for (int line = 0; line < 2 * c; line += 32) {
      list.add_gated(kProjects, kPIn, kGIn, line);
      if (reaches_x(c)) list.add_gated(kAccumulates, kPIn, kGIn, line, kNormWeight);
    }
    if (reaches_x(c)) list.add_backward(kGOut, c);
  } else if (kernel == Kernel::gradient_of_x) {
    list.add_backward(kPIn, 2 * c), list.add_backward(kGIn, 2 * c), list.add_backward(kGOut, c);
  } else {
    const int kind = kernel == Kernel::product ? kScalesAll : kProjects;
    for (int line = 0; line < c; line += kSlabLines) {
      list.add(kind, kGOut, line), list.add(kind, kPOut, line);
    }
    if (kernel == Kernel::product_backward) list.add_backward(kPOut, c, kOutNormWeight);
  }
}

void add_vectors(const Settings& s, const Packing& list) {
  const int c = s.channels;
  list.add_norm(kOutNorm, kOutNormWeight);
  list.add_vector(kOutBias * c, c, kPOut + 1);
  list.add_vector(kBiases * c, 2 * c, kPIn + 1);
  list.add_vector((kBiases + 2) * c, 2 * c, kGIn + 1);
  list.add_vector((kBiases + 4) * c, c, kGOut + 1);
}

void add_linears(const Settings& s, const Linears& list) {
  const int c = s.channels;
  list.add(2 * c, kPIn, kPIn + 1), list.add(2 * c, kGIn, kGIn + 1), list.add(c, kGOut, kGOut + 1);
  list.add(c, kPOut, kPOut + 1, kOutNormWeight);
}

constexpr Layer kLayer{"multiplication", Kernel::product, takes,
                       add_slabs,        add_vectors,     add_linears};

}  // namespace

EVO_FUSED_PLAN_AND_RUN

const evo_fact kFacts[] = {EVO_KERNEL_FACT(EDGES, edges), EVO_KERNEL_FACT(PRODUCT, product),
                           EVO_KERNEL_FACT(EDGES_BACKWARD, edges_backward),
                           EVO_KERNEL_FACT(PRODUCT_BACKWARD, product_backward), EVO_FUSED_FACTS};

}  // namespace evo::multiplication

EVO_DEFINE_STEP(multiplication)
