// The multiplication's kernels, on either side of the batched product.
#include "ops/fused/gradient_of_x.cuh"
#include "ops/tokenwise/shrinkage.cuh"

namespace evo::fused {

using tokenwise::Shrinkage;

// A lane's two tokens of the mask. They are converted later, so that nothing waits for the loads.
template <class T>
struct MaskBits {
  u32 bits[2] = {};
  Shrinkage<T> shrinkage;

  __device__ __forceinline__ explicit MaskBits(const Strip<T>& strip)
      : shrinkage(strip.p.shrinkage) {
    const Tensor& mask = strip.p.mask;
    if (!mask.data) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bits[half] = mask.type == Type::boolean ? *strip.template at<u8>(mask, half)
                   : mask.type == Type::f32   ? *strip.template at<u32>(mask, half)
                                              : *strip.template at<u16>(mask, half);
    }
  }

  // What multiplies the tokens' edges, which is zero in the padding. A token that is not kept
  // loses its y as well, since an overflow would come through a zero as NaN.
  template <int J>
  __device__ __forceinline__ void to_factors(float (&keep)[2], const Strip<T>& strip,
                                             u32 (&y)[J][2]) const {
    const Tensor& mask = strip.p.mask;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float value = !mask.data                   ? 1.0f
                          : mask.type == Type::boolean ? bits[half] != 0
                          : mask.type == Type::f32
                              ? __uint_as_float(bits[half])
                              : widen_half<Either<kIsTf32<T>, f16, T>>(bits[half], false);
      keep[half] = strip.places[half].is_real ? value * shrinkage.factor : 0.0f;
    }
    if (__all_sync(kAllLanes, keep[0] != 0.0f && keep[1] != 0.0f)) return;
#pragma unroll
    for (int n = 0; n < 2 * J; ++n) y[n / 2][n % 2] &= keep[n % 2] == 0.0f ? 0 : ~0u;
  }
};

// x -> planes of the edges, from `first_line` on.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::edges>& tile) {
  const Params& p = tile.p;
  const MaskBits<T> mask(tile.strip);
  Operand<T, C> y;
  float keep[2];
  tile.normalise_x(y, [&] { tile.request_next(); });
  mask.to_factors(keep, tile.strip, y);
  Operand<T, 32> edges = {};
  const auto write = [&](int line, int count) {
    tile.strip.template write_planes<32>(p.planes, line, edges, count);
  };
  int line = 0;
#pragma unroll 1
  for (; line < p.lines; line += 32) {
    Fragment<64> both;
    tile.slabs.project(both, y);
    // Each slab's edges leave while the next one's product runs.
    if (line > 0) write(line - 32, 32);
    tile.slabs.finish(both);
    tile.add_gated_biases(both, p.first_line + line, 2 * C, kGateScale<T>);
    for_each_value<32>([&](int j, int i) {
      both[j][i] *= scaled_sigmoid<T>(both[4 + j][i], kGateScale<T> * keep[i / 2]);
    });
    round_to_pairs<T, 32>(edges, both);
  }
  write(line - 32, p.lines + 32 - line);
}

// The edges' gradients -> those of their projections, and on to x's where registers allow. The
// output gate's gradient is already in the last columns of dprojections. An adder takes the first C
// columns.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::edges_backward>& tile) {
  constexpr bool kHasTray = Tile<T, C, Kernel::edges_backward>::kShape.has_adder;
  const Params& p = tile.p;
  const auto& inbox = tile.inbox;
  const MaskBits<T> mask(tile.strip);
  Operand<T, C> y;
  float keep[2];
  Standardised<T, C> x;
  const auto request_dedges = [&] { inbox.request_planes(p.dplanes); };
  if constexpr (kHasTray) {
    tile.standardise_x(x.reciprocals, request_dedges, [&](Fragment<C>& values) {
      tile.tray().start(values), tile.to_operand(y, values, kNorm);
    });
  } else {
    tile.normalise_x(y, request_dedges);
  }
  mask.to_factors(keep, tile.strip, y);
  Fragment<C> gradient = {};
#pragma unroll 1
  for (int line = 0; line < 2 * C; line += 32) {
    Fragment<64> both;
    tile.slabs.project(both, y);
    uint2 raw[4];
    if (line % C == 0) inbox.await();
    inbox.template take_planes<32>(raw, p.dplanes, line);
    if (line < C) {
      inbox.template request_planes<32>(p.dplanes, C + line);
    } else if (reaches_x(C)) {
      inbox.template request<32>(p.dprojections, 3 * C + line);
    } else {
      tile.template request_next<32>(line - C);
    }
    tile.slabs.finish(both);
    tile.add_gated_biases(both, line, 2 * C);
    Operand<T, 32> dedges;
    Strip<T>::by_tokens(dedges, raw);
    for_each_value<32>([&](int j, int i) {
      const float open = sigmoid<T>(both[4 + j][i]);
      const float dvalue =
          keep[i / 2] == 0.0f ? 0.0f : widen_at<T>(dedges, j, i) * keep[i / 2] * open;
      both[4 + j][i] = dvalue * both[j][i] * (1.0f - open);
      both[j][i] = dvalue;
    });
    Operand<T, 64> dboth;
    round_to_pairs<T, 64>(dboth, both);
    if (reaches_x(C)) tile.slabs.accumulate(gradient, dboth);
    if constexpr (kHasTray) {
      if (line < C) tile.tray().template put<32>(kOutputs, line, dboth);
    }
    if (!kHasTray || line >= C) tile.strip.template write<32>(p.dprojections, line, dboth);
    tile.strip.template write<32>(p.dprojections, 2 * C + line, dboth + 4);
    if (reaches_x(C)) tile.slabs.finish(gradient);
  }
  if constexpr (kHasTray) {
    const auto late = tile.afresh();
    late.tray().hand_over();
    late.accumulate_columns(gradient, p.dprojections, 4 * C, 5 * C,
                            [&](int channel) { late.inbox.template request<64>(p.dout, channel); });
    late.tray().take_back(x);
    late.write_as_planes(x);
    late.afresh().finish_backward(gradient, x);
  } else if constexpr (reaches_x(C)) {
    tile.accumulate_columns(gradient, p.dprojections, 4 * C, 5 * C,
                            [&](int channel) { inbox.template request<64>(p.x, channel); });
    tile.finish_backward(gradient, tile.standardised_x([&] { inbox.request(p.dout); }));
  }
}

template <class T, int C, Kernel Which, class Request>
__device__ __forceinline__ void standardise_product(const Tile<T, C, Which>& tile,
                                                    Fragment<C>& product, float (&reciprocals)[2],
                                                    Request request) {
  const Params& p = tile.p;
  uint2 raw[C / kChunk<T>];
  tile.inbox.await();
  tile.inbox.take_planes(raw, p.planes);
  request();
  Operand<T, C> pairs;
  Strip<T>::by_tokens(pairs, raw);
  centre<T, C>(product, pairs);
  standardise<C>(product, reciprocals, p.eps, Shrinkage<T>(p.shrinkage).product_scale());
}

// The product's planes and x -> the result.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::product>& tile) {
  const Params& p = tile.p;
  Operand<T, C> normalised, y;
  {
    Fragment<C> product;
    float reciprocals[2];
    standardise_product(tile, product, reciprocals, [&] { tile.inbox.request(p.x); });
    tile.to_operand(normalised, product, kOutNorm);
  }
  tile.normalise_x(y, [] {});
#pragma unroll 1
  for (int channel = 0; channel < C; channel += 64) {
    Fragment<64> value, gate;
    tile.slabs.project(gate, y);
    const auto x = tile.afresh().template hold_residual<64>(p.x, channel);
    tile.slabs.finish(gate);
    tile.slabs.project(value, normalised);
    tile.template add_bias<64>(gate, (kBiases + 4) * C + channel, kGateScale<T>);
    for_each_value<64>([&](int j, int i) { gate[j][i] = opening<T>(gate[j][i]); });
    tile.slabs.finish(value);
    tile.template add_bias<64>(value, kOutBias * C + channel, kGateScale<T>);
    for_each_value<64>(
        [&](int j, int i) { value[j][i] = let_through<T>(gate[j][i], value[j][i]); });
    tile.afresh().finish(value, x);
  }
}

// dout -> the gradients of the output's value and gate, and planes of the product's.
//
// Registers cannot hold everything, so the product and the value's gradient come back for the last
// step: from the tray if there is one, or else from the cache.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::product_backward>& tile) {
  constexpr bool kHasTray = Tile<T, C, Kernel::product_backward>::kShape.has_adder;
  const Params& p = tile.p;
  const auto& inbox = tile.inbox;
  Operand<T, C> normalised, y;
  Fragment<C> product;
  Standardised<T, C> standardised;
  standardise_product(tile, product, standardised.reciprocals, [&] { inbox.request(p.x); });
  if constexpr (kHasTray) {
    tile.tray().start(product);
  } else {
    tile.write_standardised(p.hidden, product);
  }
  tile.to_operand(normalised, product, kOutNorm);
  tile.afresh().normalise_x(y, [&] { tile.afresh().inbox.request(p.dout); });
#pragma unroll 1
  for (int channel = 0; channel < C; channel += 64) {
    Fragment<64> gate, dvalue, value;
    tile.slabs.project(gate, y), tile.slabs.finish(gate);
    tile.template add_bias<64>(gate, (kBiases + 4) * C + channel);
    tile.afresh().take_dupdate(dvalue, channel);
    kHasTray ? tile.afresh().template request_next<64>(channel)
             : inbox.template request_planes<64>(p.planes, channel);
    for_each_value<64>([&](int j, int i) {
      const float open = sigmoid<T>(gate[j][i]);
      dvalue[j][i] *= open;
      gate[j][i] = dvalue[j][i] * (1.0f - open);
    });
    if constexpr (kHasTray) {
      tile.tray().template put<64>(kOutputs, channel, dvalue);
    } else {
      tile.strip.template write<64>(p.dvalue, channel, dvalue);
    }
    tile.slabs.project(value, normalised), tile.slabs.finish(value);
    tile.template add_bias<64>(value, kOutBias * C + channel);
    for_each_value<64>([&](int j, int i) { gate[j][i] *= value[j][i]; });
    tile.afresh().strip.template write<64>(p.dprojections, 4 * C + channel, gate);
  }

  Fragment<C> gradient;
  if constexpr (kHasTray) {
    tile.tray().hand_over();
    clear(gradient);
#pragma unroll 1
    for (int line = 0; line < C; line += 64) {
      Operand<T, 64> dvalue;
      tile.tray().template take_back<64>(dvalue, kOutputs, line);
      tile.slabs.accumulate(gradient, dvalue), tile.slabs.finish(gradient);
    }
    tile.tray().take_back(standardised);
  } else {
    standardise_product(tile, product, standardised.reciprocals, [&] { inbox.request(p.dvalue); });
    round_to_pairs<T, C>(standardised.values, product);
    clear(gradient);
    tile.accumulate_columns(gradient, p.dvalue, 0, C,
                            [&](int channel) { tile.template request_next<64>(channel); });
  }
  standardised.pass_back(gradient);
  const Shrinkage<T> shrinkage(p.shrinkage);
  for_each_value<C>([&](int j, int i) {
    gradient[j][i] =
        shrinkage.stored_gradient(gradient[j][i], standardised.reciprocals[i / 2], p.eps);
  });
  Operand<T, C> dproduct;
  round_to_pairs<T, C>(dproduct, gradient);
  tile.afresh().strip.template write_planes<C>(p.dplanes, 0, dproduct);
}

}  // namespace evo::fused

using namespace evo;
using namespace evo::fused;

EVO_FUSED_KERNEL(edges)
EVO_FUSED_KERNEL(product)
#ifdef EVO_WITH_BACKWARD
EVO_FUSED_KERNEL(edges_backward)
EVO_FUSED_KERNEL(product_backward)
#ifdef EVO_WITH_GRADIENT_OF_X
EVO_FUSED_KERNEL(gradient_of_x)
#endif
#endif
