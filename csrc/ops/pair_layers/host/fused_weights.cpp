#include "ops/pair_layers/host/fused_weights.h"

#include <initializer_list>

namespace evo::fused_layers {
namespace {

// The weights' places among each layer's arguments. A bias, if there is one, follows its weight.
constexpr int kNormWeight = 0, kNone = -1;
constexpr int kPIn = 2, kGIn = 4, kOutNormWeight = 6, kPOut = 8, kGOut = 10;
constexpr int kQ = 2, kK = 3, kV = 4, kPairBias = 5, kGate = 6, kOut = 8;
constexpr int kUp = 2, kUpGate = 4, kDown = 6;

bool multiplies(const Problem& p) { return p.stage == EVO_EDGES || p.stage == EVO_PRODUCT; }
bool attends(const Problem& p) { return p.stage == EVO_QKV || p.stage == EVO_ATTENDED; }

struct SlabList {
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
};

void add_transition(const Problem& p, const SlabList& list) {
  for (int line = 0; line < p.lines; line += kSlabLines) {
    if (p.flags & EVO_GATED) {
      for (const int part : {line, line + 32}) list.add_gated(kScalesGates, kUp, kUpGate, part);
    } else {
      list.add(kProjects, kUp, line);
    }
    list.add(kAccumulates | kByColumns, kDown, line);
  }
}

void add_transition_backward(const Problem& p, const SlabList& list) {
  for (int line = 0; line < p.lines; line += kSlabLines) {
    list.add(kProjects | kByColumns, kDown, line);
    if (p.flags & EVO_GATED) {
      for (const int part : {line, line + 32}) list.add_gated(kProjects, kUp, kUpGate, part);
      if (!reaches_x(p.channels)) continue;
      for (const int part : {line, line + 32}) {
        list.add_gated(kAccumulates, kUp, kUpGate, part, kNormWeight);
      }
    } else {
      list.add(kProjects, kUp, line);
      if (reaches_x(p.channels)) list.add(kAccumulates, kUp, line, kNormWeight);
    }
  }
}

void add_gradient_of_x(const Problem& p, const SlabList& list) {
  if (multiplies(p)) {
    for (const int weight : {kPIn, kGIn}) list.add_backward(weight, 2 * p.channels);
    list.add_backward(kGOut, p.channels);
  } else if (attends(p)) {
    for (const int weight : {kGate, kQ, kV, kK}) list.add_backward(weight, p.channels);
  } else {
    list.add_backward(kUp, p.lines);
    if (p.flags & EVO_GATED) list.add_backward(kUpGate, p.lines);
  }
}

}  // namespace

void add_slabs(const Problem& p, Kernel kernel, PackParams* pack) {
  const SlabList list{*pack};
  const int c = p.channels;
  switch (kernel) {
    case Kernel::edges:
      for (int line = 0; line < p.lines; line += 32) {
        list.add_gated(kScalesGates, kPIn, kGIn, p.first_line + line);
      }
      return;
    case Kernel::edges_backward:
      for (int line = 0; line < 2 * c; line += 32) {
        list.add_gated(kProjects, kPIn, kGIn, line);
        if (reaches_x(c)) list.add_gated(kAccumulates, kPIn, kGIn, line, kNormWeight);
      }
      if (reaches_x(c)) list.add_backward(kGOut, c);
      return;
    case Kernel::product:
    case Kernel::product_backward:
      for (int line = 0; line < c; line += kSlabLines) {
        for (const int weight : {kGOut, kPOut})
          list.add(kernel == Kernel::product ? kScalesAll : kProjects, weight, line);
      }
      if (kernel == Kernel::product_backward) list.add_backward(kPOut, c, kOutNormWeight);
      return;
    case Kernel::qkv:
      for (int line = 0; line < p.lines; line += kSlabLines) {
        list.add(kProjects, kQ + line / c, line % c);
      }
      return;
    case Kernel::attended:
      for (const int weight : {kGate, kOut}) {
        for (int line = 0; line < c; line += kSlabLines) list.add(kScalesAll, weight, line);
      }
      return;
    case Kernel::attended_backward:
      for (int line = 0; line < c; line += kSlabLines) {
        list.add(kProjects, kGate, line), list.add(kProjects | kByColumns, kOut, line);
      }
      return;
    case Kernel::transition:
      return add_transition(p, list);
    case Kernel::transition_backward:
      return add_transition_backward(p, list);
    case Kernel::gradient_of_x:
      return add_gradient_of_x(p, list);
  }
}

void add_vectors(const Problem& p, PackParams* pack) {
  const int c = p.channels;
  const auto add = [&](int start, int length, int weight, bool is_factor = false) {
    pack->segments[pack->segment_count++] = {u16(start), u16(length), u8(weight), is_factor};
  };
  const auto add_norm = [&](Vector place, int weight) {
    add(place * c, c, weight, true), add((place + 1) * c, c, weight + 1);
  };
  add_norm(kNorm, kNormWeight);
  pack->columns = c;
  if (multiplies(p)) {
    add_norm(kOutNorm, kOutNormWeight);
    add(kOutBias * c, c, kPOut + 1);
    add(kBiases * c, 2 * c, kPIn + 1), add((kBiases + 2) * c, 2 * c, kGIn + 1);
    add((kBiases + 4) * c, c, kGOut + 1);
  } else if (attends(p)) {
    add(kOutBias * c, c, kOut + 1), add((kBiases + 3) * c, c, kGate + 1);
    pack->pair_bias_weight = kPairBias, pack->heads = p.stage == EVO_QKV ? p.heads : 0;
  } else {
    add(kOutBias * c, c, kDown + 1);
    add(kBiases * c, p.lines, kUp + 1), add(kBiases * c + p.lines, p.lines, kUpGate + 1);
    pack->columns = p.lines;
  }
}

void add_linears(const Problem& p, GradientParams* gradients) {
  const auto add = [&](int lines, int weight, int bias, int norm = kNormWeight) {
    const int first_line = gradients->blocks * kGradientWarps;
    gradients->linears[gradients->linear_count++] = {first_line, lines, weight, bias, norm};
    gradients->blocks += ceil_div(lines, kGradientWarps);
    if (norm == kNormWeight) gradients->first_out_block = gradients->blocks;
  };
  const int c = p.channels;
  gradients->norms[0] = kNormWeight, gradients->norms[1] = kOutNormWeight;
  if (multiplies(p)) {
    add(2 * c, kPIn, kPIn + 1), add(2 * c, kGIn, kGIn + 1), add(c, kGOut, kGOut + 1);
    add(c, kPOut, kPOut + 1, kOutNormWeight);
  } else if (attends(p)) {
    add(c, kGate, kGate + 1);
    for (const int weight : {kQ, kV, kK}) add(c, weight, kNone);
    add(p.heads, kPairBias, kNone);
  } else {
    add(p.lines, kUp, kUp + 1);
    if (p.flags & EVO_GATED) add(p.lines, kUpGate, kUpGate + 1);
  }
}

}  // namespace evo::fused_layers
