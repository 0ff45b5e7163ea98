// How the multiplication's sum over the tokens fits in float16.
//
// The edges are stored times a power of two, and so their product times its square. The product's
// gradient is stored over that power, so the edges' gradients come out at their true size.
#pragma once

#include "device/numbers.cuh"

namespace evo::tokenwise {

template <class T>
struct Shrinkage {
  static constexpr bool kApplies = is_same<T, f16>;
  static constexpr float kLargest = 65504.0f;

  float factor;

  __device__ __forceinline__ explicit Shrinkage(const float* stored)
      : factor(stored ? *stored : 1.0f) {}

  // Gives a stored product its true size.
  __device__ __forceinline__ float product_scale() const { return inverse() * inverse(); }

  // `reciprocal` is 1 / the token's deviation. A masked token has none, so its gradient is huge. It
  // meets only edges that are zero, and must stay finite to vanish there.
  __device__ __forceinline__ float stored_gradient(float gradient, float reciprocal,
                                                   float eps) const {
    if (!kApplies) return gradient;
    const float limit = reciprocal < rsqrtf(eps) ? infinity() : kLargest;
    return fminf(fmaxf(gradient * inverse(), -limit), limit);
  }

 private:
  __device__ __forceinline__ float inverse() const {
    return kApplies ? ptx::reciprocal(factor) : 1.0f;
  }
};

}  // namespace evo::tokenwise
