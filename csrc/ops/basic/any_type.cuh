// Reads and writes an element whose type is known only at run time.
#pragma once

#include "common/types.h"
#include "device/numbers.cuh"

namespace evo::basic {

__device__ __forceinline__ float read_any(const void* data, Type type, i64 index) {
  if (type == Type::f32) return static_cast<const float*>(data)[index];
  if (type == Type::bf16) return widen(static_cast<const bf16*>(data)[index]);
  if (type == Type::f16) return widen(static_cast<const f16*>(data)[index]);
  if (type == Type::f64) return static_cast<const double*>(data)[index];
  if (type == Type::i32) return static_cast<const int*>(data)[index];
  return static_cast<const u8*>(data)[index] != 0;
}

__device__ __forceinline__ void write_any(void* data, Type type, i64 index, float value) {
  if (type == Type::f32) static_cast<float*>(data)[index] = value;
  if (type == Type::bf16) static_cast<bf16*>(data)[index] = round_to<bf16>(value);
  if (type == Type::f16) static_cast<f16*>(data)[index] = round_to<f16>(value);
  if (type == Type::f64) static_cast<double*>(data)[index] = value;
  if (type == Type::i32) static_cast<int*>(data)[index] = value;
  if (type == Type::boolean) static_cast<u8*>(data)[index] = value != 0.0f;
}

}  // namespace evo::basic
