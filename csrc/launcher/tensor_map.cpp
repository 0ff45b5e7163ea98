#include "launcher/tensor_map.h"

namespace evo {

int encode_tensor_map(TensorMap* map, void* data, int element_bytes, Swizzle swizzle,
                      const MapAxis (&axes)[5], evo_error* error) {
  u64 sizes[5], strides[5];
  u32 box[5];
  for (int i = 0; i < 5; ++i) {
    sizes[i] = axes[i].size, box[i] = axes[i].box;
    // An axis of one element can have any stride in torch, but not here.
    strides[i] = axes[i].size == 1 ? 16 : axes[i].stride * element_bytes;
  }
  const u32 steps[] = {1, 1, 1, 1, 1};
  constexpr int kUint16 = 1, kUint32 = 2, kNotInterleaved = 0, kPromoteTo128Bytes = 2, kZeros = 0;
  const int row_bytes = box[0] * element_bytes;
  const int mode = swizzle == Swizzle::none ? 0 : row_bytes == 32 ? 1 : row_bytes == 64 ? 2 : 3;
  return check(driver.cuTensorMapEncodeTiled(map, element_bytes == 2 ? kUint16 : kUint32, 5, data,
                                             sizes, strides + 1, box, steps, kNotInterleaved, mode,
                                             kPromoteTo128Bytes, kZeros),
               "describing a tensor to TMA", error);
}

}  // namespace evo
