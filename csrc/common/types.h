// The types of tensors in memory, and of the arithmetic on them.
#pragma once

#include "common/features.h"

namespace evo {

// Of a caller's tensor.
enum class Type : int { absent, f16, bf16, f32, f64, boolean, i32 };

// What a unit computes in. tf32 is stored as float.
enum class Precision : int { f16, bf16, f32, tf32 };

constexpr int element_bytes(Precision precision) {
  return precision == Precision::f16 || precision == Precision::bf16 ? 2 : 4;
}

constexpr bool uses_tensor_cores(Features features, Precision precision) {
  if (precision == Precision::f32) return false;
  if (precision == Precision::tf32) return features.has(kMmaTf32);
  if (features.has(kMmaM16N8K16)) return true;
  return precision == Precision::f16 && (features.has(kMmaM8N8K4) || features.has(kMmaM16N8K8));
}

// A CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace evo
