// Plans and launches an op's fused kernel: the packing of its weights, and then the kernel.
#pragma once

#include "launcher/step.h"
#include "ops/fused/host/problem.h"

namespace evo::fused {

// Where an op's operands go in the kernels' arguments: their layouts, or their addresses.
template <class T>
struct Slots {
  T x, dout, result, update_mask, mask, dbias, means;
  T planes, dplanes, projections, dprojections, attended, hidden, dvalue, standardised, dupdate;
  T shrinkage, packed, sums;
  // The first two are the norm's of x. A bias follows its weight.
  T weights[kMaxWeights], gradients[kMaxWeights];
};

template <class Operands, class T = decltype(Operands::x)>
Slots<T> common_slots(const Operands& at) {
  Slots<T> slots{};
  slots.x = at.x, slots.dout = at.dout, slots.result = at.result;
  slots.update_mask = at.update_mask, slots.dprojections = at.dprojections, slots.sums = at.sums;
  return slots;
}

// For an op that names its weights in a row, from `first` to `last`, and then their gradients.
template <class T>
void set_weights(Slots<T>& slots, const T& first, const T& last) {
  const char* const start = reinterpret_cast<const char*>(&first);
  const size_t bytes = reinterpret_cast<const char*>(&last + 1) - start;
  memcpy(slots.weights, start, bytes), memcpy(slots.gradients, start + bytes, bytes);
}

constexpr int kNormWeight = 0, kNone = -1;

// Lists what packing does: the slabs, in the order in which a kernel takes them, and the vectors.
struct Packing {
  PackParams& pack;

  void add(int kind, int weight, int line, int factor = kNone) const {
    append({{u16(line), u16(line + 32)}, {u8(weight), u8(weight)}, u8(kind), (signed char)factor});
  }

  // 32 values and their gates.
  void add_gated(int kind, int value, int gate, int line, int factor = kNone) const {
    append({{u16(line), u16(line)}, {u8(value), u8(gate)}, u8(kind), (signed char)factor});
  }

  // For the gradient of a standardised input, from those of all the weight's outputs.
  void add_backward(int weight, int lines, int norm = kNormWeight) const {
    for (int line = 0; line < lines; line += kSlabLines) add(kAccumulates, weight, line, norm);
  }

  void append(const Slab& slab) const { pack.slabs[pack.slab_count++] = slab; }

  void add_vector(int start, int length, int weight, bool is_factor = false) const {
    pack.segments[pack.segment_count++] = {u16(start), u16(length), u8(weight), is_factor};
  }

  void add_norm(Vector place, int weight) const {
    add_vector(place * pack.channels, pack.channels, weight, true);
    add_vector((place + 1) * pack.channels, pack.channels, weight + 1);
  }
};

// Lists the linear layers that follow a norm, in the order of the lines of `sums`.
struct Linears {
  GradientParams& p;

  void add(int lines, int weight, int bias, int norm = kNormWeight) const {
    p.linears[p.linear_count++] = {p.blocks * kGradientWarps, lines, weight, bias, norm};
    p.blocks += ceil_div(lines, kGradientWarps);
    p.norms[norm != kNormWeight] = norm;
    if (norm == kNormWeight) p.first_out_block = p.blocks;
  }
};

// What is an op's own.
struct Layer {
  const char* name;  // that its units start with
  Kernel last;       // of the forward pass
  bool (*takes)(const Settings&, Kernel);
  void (*add_slabs)(const Settings&, Kernel, const Packing&);
  void (*add_vectors)(const Settings&, const Packing&);
  void (*add_linears)(const Settings&, const Linears&);
};

struct Launch {
  int threads, first_slab, slab_count;
};

// All but the addresses.
struct Plan {
  Kernel kernel;
  bool gives_weight_gradients, is_packed;
  Params params;
  union {
    PackParams pack;
    GradientParams gradients;
  };
  Launch launches[2];
  int launch_count, slab_bytes, vector_bytes;
};

int plan_layer(const Layer& layer, const Settings& settings, const Slots<Layout>& layouts,
               Planner& planner, Plan* plan);

int run_layer(const Plan& plan, const Slots<void*>& at, const Queue& queue);

}  // namespace evo::fused

// What EVO_DEFINE_STEP needs, for an op that has a kLayer and a slots_of.
#define EVO_FUSED_PLAN_AND_RUN                                                                \
  int make_plan(const Problem& problem, Planner& planner, Plan* plan) {                       \
    const Slots<Layout> layouts = slots_of(Kernel(problem.settings.kernel), problem.layouts); \
    return plan_layer(kLayer, problem.settings, layouts, planner, plan);                      \
  }                                                                                           \
  int run(const Plan& plan, const Operands& at, const Queue& queue) {                         \
    return run_layer(plan, slots_of(plan.kernel, at), queue);                                 \
  }
