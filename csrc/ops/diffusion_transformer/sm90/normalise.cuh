// The conditioned norm of long lines, whose conditioning is already past its sigmoids.
#pragma once

#include "ops/diffusion_transformer/between.cuh"
#include "ops/diffusion_transformer/sm90/params.h"

namespace evo::diffusion::sm90 {

// Adds a product whose sums are of type Update, unless that is void, to x through the gate. With an
// operand it then takes the norm, whose sums of squares go to any `scales`.
template <class Update>
__device__ __forceinline__ void add_and_normalise(const LineParams& p) {
  constexpr bool kAdds = !is_same<Update, void>;
  if (!begin_line(p)) return;
  const LinePlace at(p);
  const auto of_condition = [&](const Product& product) {
    return static_cast<const f16*>(product.sums) + at.condition * product.pitch;
  };
  Line<kLongLine> x(kLongLine, [&](int c) { return read(p.x + at.line * kLongLine, c); });

  // The norm's loads come before the store of x, which they could not pass.
  tokenwise::Raw<f16, kWidth> norms[kLongLine / (32 * kWidth)][2];
  float bound = 1.0f;
  if (p.operand.lines) {
    bound = p.bounds[0];
    x.each([&](Vector&, int c) {
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        norms[c / (32 * kWidth)][run] =
            tokenwise::load<f16, kWidth>(of_condition(p.norms), run * kLongLine + c);
      }
    });
  }
  if constexpr (kAdds) {
    Projection<Update> update(p.product, at.line);
    update.scale *= (p.update_mask ? p.update_mask[at.token] : 1.0f) * ((1 << p.halvings) / kRange);
    x.each([&](Vector& vector, int c) {
      const Vector value = update.unbiased(c), gate = read(of_condition(p.gates), c);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) vector[i] = fmaf(gate[i], value[i], vector[i]);
    });
  }
  if (!p.operand.lines) return x.template store<float>(p.result, at.line);
  const Line<kLongLine> units(kLongLine,
                              [&](int c) { return read(p.norms.columns + kLongLine, c); });
  if constexpr (kAdds) x.template store<float>(p.result, at.line);

  const float factor = kRange / bound;
  x.standardise(p.eps);
  x.each([&](Vector& vector, int c) {
    const int v = c / (32 * kWidth);
    const Vector scale = norms[v][0].floats(), shift = norms[v][1].floats() * units[v];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      vector[i] = fmaf(scale[i] * (1.0f / kRange), vector[i], shift[i]) * factor;
    }
  });
  x.template store<f16>(p.operand.lines, at.line);
  if (!p.operand.scales) return;
  const float squares = x.sums()[1];
  if (threadIdx.x % 32 == 0) p.operand.scales[at.line] = squares;
}

}  // namespace evo::diffusion::sm90
