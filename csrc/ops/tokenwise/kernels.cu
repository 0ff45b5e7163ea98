// The kernels that lie between a layer's matrix products, for every family. The builder compiles
// this once for each type of matrix (EVO_TYPE).
#include "device/kernel.cuh"
#include "ops/tokenwise/centre.cuh"
#include "ops/tokenwise/gate.cuh"
#include "ops/tokenwise/norm.cuh"
#include "ops/tokenwise/plane_norm.cuh"

using namespace evo;
using namespace evo::tokenwise;

using T = UnitElement;

EVO_KERNEL(gate, kElementwiseShape, const Params p) { gate<T>(p); }
EVO_KERNEL(gate_backward, kElementwiseShape, const Params p) { gate_backward<T>(p); }
EVO_KERNEL(plane_norm, kPlaneNormShape, const Params p) { plane_norm<T>(p); }
EVO_KERNEL(plane_norm_backward, kPlaneNormBackwardShape, const Params p) {
  plane_norm_backward<T>(p);
}
EVO_KERNEL(centre, kCentreShape, const Params p) { centre<T>(p); }
EVO_KERNEL(sum_partials, kElementwiseShape, const Params p) { sum_partials(p); }

EVO_KERNEL(norm, kNormShape, const Params p) { norm<T, T>(p); }
EVO_KERNEL(norm_backward, kNormBackwardShape, const Params p) { norm_backward<T, T>(p); }
EVO_KERNEL(finish, kElementwiseShape, const Params p) { finish<T, T>(p); }
EVO_KERNEL(finish_backward, kElementwiseShape, const Params p) { finish_backward<T, T>(p); }

// For float32 tensors around 16-bit matrices, as under autocast.
#ifdef EVO_MIXED
EVO_KERNEL(mixed_norm, kNormShape, const Params p) { norm<T, float>(p); }
EVO_KERNEL(mixed_norm_backward, kNormBackwardShape, const Params p) { norm_backward<T, float>(p); }
EVO_KERNEL(mixed_finish, kElementwiseShape, const Params p) { finish<T, float>(p); }
EVO_KERNEL(mixed_finish_backward, kElementwiseShape, const Params p) {
  finish_backward<T, float>(p);
}
#endif
