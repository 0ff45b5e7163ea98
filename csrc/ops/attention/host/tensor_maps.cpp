#include "ops/attention/host/tensor_maps.h"

namespace evo {
namespace {

// Innermost first, in elements. The innermost stride is 1.
struct Axis {
  i64 size, stride;
  int box;
};

// `swizzled` tensors have 16-bit elements, and the others floats. Whatever a box holds beyond the
// tensor is read as zeros.
int encode(TensorMap* map, void* data, bool swizzled, const Axis (&axes)[5], evo_error* error) {
  u64 sizes[5], strides[5];
  u32 box[5];
  for (int i = 0; i < 5; ++i) {
    sizes[i] = axes[i].size, box[i] = axes[i].box;
    // An axis of one element can have any stride in torch, but not here.
    strides[i] = axes[i].size == 1 ? 16 : axes[i].stride * (swizzled ? 2 : 4);
  }
  const u32 steps[] = {1, 1, 1, 1, 1};
  constexpr int kUint16 = 1, kUint32 = 2, kNotInterleaved = 0, kPromoteTo128Bytes = 2, kZeros = 0;
  const int swizzle = !swizzled ? 0 : box[0] == 16 ? 1 : box[0] == 32 ? 2 : 3;  // 32 to 128 bytes
  return check(driver.cuTensorMapEncodeTiled(map, swizzled ? kUint16 : kUint32, 5, data, sizes,
                                             strides + 1, box, steps, kNotInterleaved, swizzle,
                                             kPromoteTo128Bytes, kZeros),
               "describing a tensor to the copy engine", error);
}

int encode_staged(const Tiling& tiling, Pass pass, HopperParams* params, evo_error* error) {
  const AttentionParams& p = params->attention;
  const bool of_keys = pass == Pass::keys;
  const i64 down = of_keys ? p.padded_keys : p.padded_queries;
  const i64 across = of_keys ? p.padded_queries : p.padded_keys;
  // An absent bias is one strip of zeros, and lies out of bounds for every other.
  const auto extent = [&](i64 size) { return p.bias.strip ? size : 1; };
  const int words = 16 * kStrip >> p.bias.packed;  // of a strip's sixteen columns
  EVO_TRY(encode(&params->bias, p.bias.data, false,
                 {{words, 1, words},
                  {across / 16, words, tiling.tile / 16},
                  {extent(down / kStrip), p.bias.strip, tiling.strips},
                  {extent(p.heads), p.bias.head, 1},
                  {extent(p.batch), p.bias.batch, 1}},
                 error));
  const i64 vectors = of_keys ? int{kHandovers} : kMaskForms;
  const i64 heads = of_keys ? p.heads : 1, row = heads * vectors * across;
  return encode(&params->vectors, of_keys ? p.handover : p.mask, false,
                {{across, 1, tiling.tile},
                 {vectors, across, streamed_vectors(pass)},
                 {heads, vectors * across, 1},
                 {p.rows, row, tiling.rows},
                 {p.batch, p.rows * row, 1}},
                error);
}

}  // namespace

int encode_tensor_maps(const Variant& variant, Pass pass, HopperParams* params, evo_error* error) {
  const AttentionParams& p = params->attention;
  const Tiling tiling = variant.tiling(pass);
  const bool of_keys = pass == Pass::keys;
  const Tensor* const query_side[] = {&p.q, &p.dout};
  const Tensor* const key_side[] = {&p.k, &p.v};
  const int stationary = of_keys ? p.keys : p.queries, streamed = of_keys ? p.queries : p.keys;

  const auto describe = [&](TensorMap* map, const Tensor& t, int tokens, int box_tokens,
                            int box_rows) {
    return encode(map, t.data, true,
                  {{p.width, 1, panel_width(variant.width)},
                   {tokens, t.token, box_tokens},
                   {p.heads, t.head, 1},
                   {p.rows, t.row, box_rows},
                   {p.batch, t.batch, 1}},
                  error);
  };
  const auto by_piece = [&](TensorMap* map, const Tensor& t) {
    return describe(map, t, stationary, tiling.tokens(), tiling.rows);
  };
  const auto by_warpgroup = [&](TensorMap* map, const Tensor& t) {
    return describe(map, t, stationary, 4 * kStrip, 1);
  };
  for (int i = 0; i < stationary_tensors(pass); ++i) {
    EVO_TRY(by_piece(&params->stationary[i], *(of_keys ? key_side : query_side)[i]));
  }
  for (int i = 0; i < 2; ++i) {
    EVO_TRY(describe(&params->streamed[i], *(of_keys ? query_side : key_side)[i], streamed,
                     tiling.tile, tiling.rows));
  }
  EVO_TRY(encode_staged(tiling, pass, params, error));
  if (pass == Pass::forward) return by_warpgroup(&params->results[0], p.out);
  EVO_TRY(by_warpgroup(&params->results[0], of_keys ? p.dk : p.dq));
  if (of_keys) return by_warpgroup(&params->results[1], p.dv);
  return by_piece(&params->results[1], p.out);
}

}  // namespace evo
