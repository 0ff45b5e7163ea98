// One thread for each element.
#include "device/kernel.cuh"
#include "device/numbers.cuh"
#include "ops/squares/params.h"

using namespace evo;
using namespace evo::squares;

EVO_KERNEL(forward, kShape, const Params p) {
  const i64 i = i64{blockIdx.x} * kShape.threads + threadIdx.x;
  if (i >= p.count) return;
  const float x = widen(static_cast<const UnitElement*>(p.x)[i]);
  static_cast<UnitElement*>(p.result)[i] = round_to<UnitElement>(x * x);
}

EVO_KERNEL(backward, kShape, const Params p) {
  const i64 i = i64{blockIdx.x} * kShape.threads + threadIdx.x;
  if (i >= p.count) return;
  const float x = widen(static_cast<const UnitElement*>(p.x)[i]);
  const float dout = widen(static_cast<const UnitElement*>(p.dout)[i]);
  static_cast<UnitElement*>(p.result)[i] = round_to<UnitElement>(2 * x * dout);
}
