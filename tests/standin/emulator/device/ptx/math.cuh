// The host's version of csrc/device/ptx/math.cuh.
#pragma once

#include "common/scalars.h"

namespace evo::ptx {

inline float exp2(float x) { return x < -126.0f ? 0.0f : __builtin_exp2f(x); }
inline float reciprocal(float x) { return 1.0f / x; }
inline float widen_f16(u16 bits) { return emulator::from_f16(bits); }
inline u16 round_to_f16(float x) { return emulator::to_f16(x); }

}  // namespace evo::ptx
