#include "ops/attention/host/tensor_maps.h"

namespace evo::attention {
namespace {

int encode_staged(const Tiling& tiling, Kernel kernel, HopperParams* params, evo_error* error) {
  const AttentionParams& p = params->attention;
  const bool of_keys = kernel == Kernel::dkv;
  const i64 down = of_keys ? p.padded_keys : p.padded_queries;
  const i64 across = of_keys ? p.padded_queries : p.padded_keys;
  // An absent bias is one strip of zeros, and lies out of bounds for every other.
  const auto extent = [&](i64 size) { return p.bias.strip ? size : 1; };
  const int words = 16 * kStrip >> p.bias.packed;  // of a strip's sixteen columns
  EVO_TRY(encode_tensor_map(&params->bias, p.bias.data, 4, Swizzle::none,
                            {{words, 1, words},
                             {across / 16, words, tiling.tile / 16},
                             {extent(down / kStrip), p.bias.strip, tiling.strips},
                             {extent(p.heads), p.bias.head, 1},
                             {extent(p.batch), p.bias.batch, 1}},
                            error));
  const i64 vectors = of_keys ? int{kQueryTerms} : kMaskForms;
  const i64 heads = of_keys ? p.heads : 1, row = heads * vectors * across;
  return encode_tensor_map(&params->vectors, of_keys ? p.query_terms : p.mask, 4, Swizzle::none,
                           {{across, 1, tiling.tile},
                            {vectors, across, streamed_vectors(kernel)},
                            {heads, vectors * across, 1},
                            {p.rows, row, tiling.rows},
                            {p.batch, p.rows * row, 1}},
                           error);
}

}  // namespace

int encode_tensor_maps(const Variant& variant, Kernel kernel, HopperParams* params,
                       evo_error* error) {
  const AttentionParams& p = params->attention;
  const Tiling tiling = variant.tiling(kernel);
  const bool of_keys = kernel == Kernel::dkv;
  const Tensor* const query_side[] = {&p.q, &p.dout};
  const Tensor* const key_side[] = {&p.k, &p.v};
  const int stationary = of_keys ? p.keys : p.queries, streamed = of_keys ? p.queries : p.keys;

  const auto describe = [&](TensorMap* map, const Tensor& t, int tokens, int box_tokens,
                            int box_rows) {
    return encode_tensor_map(map, t.data, 2, Swizzle::by_row,
                             {{p.width, 1, panel_width(variant.width)},
                              {tokens, t.token, box_tokens},
                              {p.heads, t.head, 1},
                              {p.rows, t.row, box_rows},
                              {p.batch, t.batch, 1}},
                             error);
  };
  const auto by_work_tile = [&](TensorMap* map, const Tensor& t) {
    return describe(map, t, stationary, tiling.tokens(), tiling.rows);
  };
  const auto by_warpgroup = [&](TensorMap* map, const Tensor& t) {
    return describe(map, t, stationary, 4 * kStrip, 1);
  };
  for (int i = 0; i < stationary_tensors(kernel); ++i) {
    EVO_TRY(by_work_tile(&params->stationary[i], *(of_keys ? key_side : query_side)[i]));
  }
  for (int i = 0; i < 2; ++i) {
    EVO_TRY(describe(&params->streamed[i], *(of_keys ? query_side : key_side)[i], streamed,
                     tiling.tile, tiling.rows));
  }
  EVO_TRY(encode_staged(tiling, kernel, params, error));
  if (kernel == Kernel::forward) return by_warpgroup(&params->results[0], p.out);
  EVO_TRY(by_warpgroup(&params->results[0], of_keys ? p.dk : p.dq));
  if (of_keys) return by_warpgroup(&params->results[1], p.dv);
  return by_work_tile(&params->results[1], p.out);
}

}  // namespace evo::attention
