// The elementwise kernels: (value + bias) * activation(gate + gate_bias) * keep, and its gradient.
//
// A thread takes one vector, and reads all its inputs before it writes. So a result may take the
// place of any input.
#pragma once

#include "ops/tokenwise/access.cuh"
#include "ops/tokenwise/shrinkage.cuh"

namespace evo::tokenwise {

// A thread's vector.
struct Cell {
  int line, column;

  __device__ __forceinline__ explicit Cell(const Params& p) {
    const Division place = divide(u64{blockIdx.x} * kThreads + threadIdx.x, p.vectors);
    line = place.quotient, column = place.remainder * kVector;
  }

  __device__ __forceinline__ i64 offset(const Matrix& matrix) const {
    return line * matrix.pitch + column;
  }
};

template <class T>
struct Gated {
  // The result is value * factor, and `slope` is the factor's derivative by the gate.
  Vector value, factor, slope;

  __device__ __forceinline__ Gated(const Params& p, const Cell& cell) {
    auto raw_value = load<T>(p.value.data, cell.offset(p.value), p.value.data);
    auto raw_gate = load<T>(p.gate.data, cell.offset(p.gate), p.gate.data);
    value = with_bias(raw_value.floats(), p.bias, p, cell);
    if (p.means) {
      const i64 row = divide(cell.line, p.columns).quotient;
      value = plus(value, load<T>(p.means, row * p.channels + cell.column).floats());
    }

    factor = filled<kVector>(1.0f), slope = filled<kVector>(0.0f);
    if (p.activation == Activation::relu) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) drop(i, value[i] <= 0.0f);
    } else if (p.activation != Activation::none) {
      activate(with_bias(raw_gate.floats(), p.gate_bias, p, cell), p.activation);
    }
  }

  __device__ __forceinline__ void apply_mask(const Vector& keep) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      factor[i] *= keep[i], slope[i] *= keep[i];
      drop(i, keep[i] == 0.0f);
    }
  }

  __device__ __forceinline__ void store_result(const Params& p, const Cell& cell) const {
    Vector result = times(value, factor);
    if (is_same<T, f16>) result = times(result, filled<kVector>(Shrinkage<T>(p.shrinkage).factor));
    store<T>(p.y.data, cell.offset(p.y), result);
  }

  __device__ __forceinline__ void store_gradients(const Params& p, const Cell& cell,
                                                  const Vector& dresult) const {
    store<T>(p.dvalue.data, cell.offset(p.dvalue), times(dresult, factor));
    if (p.dgate.data) {
      store<T>(p.dgate.data, cell.offset(p.dgate), times(dresult, times(value, slope)));
    }
  }

 private:
  static __device__ __forceinline__ Vector plus(Vector a, const Vector& b) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) a[i] += b[i];
    return a;
  }

  static __device__ __forceinline__ Vector times(Vector a, const Vector& b) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) a[i] *= b[i];
    return a;
  }

  static __device__ __forceinline__ Vector with_bias(Vector values, const float* bias,
                                                     const Params& p, const Cell& cell) {
    if (!bias) return values;
    const Vector terms =
        p.is_planar ? filled<kVector>(bias[cell.line]) : load<float>(bias, cell.column).floats();
    return plus(values, terms);
  }

  __device__ __forceinline__ void activate(const Vector& gate, Activation activation) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      factor[i] = ptx::reciprocal(1.0f + ptx::exp2(-kLog2e * gate[i]));
      slope[i] = factor[i] * (1.0f - factor[i]);
      if (activation == Activation::silu) {
        slope[i] = fmaf(gate[i], slope[i], factor[i]);
        factor[i] *= gate[i];
      }
    }
  }

  // Not by multiplying with zero, which would let an overflow through as NaN.
  __device__ __forceinline__ void drop(int i, bool is_dropped) {
    if (is_dropped) value[i] = factor[i] = slope[i] = 0.0f;
  }
};

template <class T>
__device__ __forceinline__ void gate(const Params& p) {
  const Cell cell(p);
  if (cell.line >= p.lines) return;
  auto keep = load<T>(p.keep, cell.column, p.keep);
  Gated<T> gated(p, cell);
  if (p.keep) gated.apply_mask(keep.floats());
  gated.store_result(p, cell);
}

// Gives y again if it is wanted, since the next product's weight needs it for its gradient.
template <class T>
__device__ __forceinline__ void gate_backward(const Params& p) {
  const Cell cell(p);
  if (cell.line >= p.lines) return;
  auto dy = load<T>(p.dy.data, cell.offset(p.dy));
  auto keep = load<T>(p.keep, cell.column, p.keep);
  Gated<T> gated(p, cell);
  Vector dresult = dy.floats();
  if (p.keep) {
    const Vector kept = keep.floats();
    gated.apply_mask(kept);
    // A masked edge's gradient may have overflowed.
#pragma unroll
    for (int i = 0; i < kVector; ++i) dresult[i] = kept[i] == 0.0f ? 0.0f : dresult[i];
  }
  gated.store_gradients(p, cell, dresult);
  if (p.y.data) gated.store_result(p, cell);
}

// Dropout's mask, or that of the tokens. It is small, so it comes from the cache.
__device__ __forceinline__ Vector update_mask(const Params& p, const Token& token,
                                              const Cell& cell) {
  const i64 offset = token.offset(p.update_mask);
  if (p.masks_channels) return load<float>(p.update_mask.data, offset + cell.column).floats();
  return filled<kVector>(static_cast<const float*>(p.update_mask.data)[offset]);
}

// A layer's last kernel, which also adds x and leaves the grid for the caller's layout.
template <class T, class TensorElement>
__device__ __forceinline__ void finish(const Params& p) {
  const Cell cell(p);
  const Token token(p, cell.line);
  if (!token.is_real) return;
  auto x = load<TensorElement>(p.x.data, token.offset(p.x) + cell.column, p.x.data);
  Gated<T> gated(p, cell);
  if (p.update_mask.data) gated.apply_mask(update_mask(p, token, cell));
  Vector sum = x.floats();
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum[i] = fmaf(gated.value[i], gated.factor[i], sum[i]);
  store<TensorElement>(p.result.data, token.offset(p.result) + cell.column, sum);
}

// The padding's gradients are zero, so that sums over the whole grid are right.
template <class T, class TensorElement>
__device__ __forceinline__ void finish_backward(const Params& p) {
  const Cell cell(p);
  if (cell.line >= p.lines) return;
  const Token token(p, cell.line);
  auto dout = load<TensorElement>(p.dout.data, token.offset(p.dout) + cell.column, token.is_real);
  Gated<T> gated(p, cell);
  if (p.update_mask.data && token.is_real) gated.apply_mask(update_mask(p, token, cell));
  gated.store_gradients(p, cell, dout.floats());
}

}  // namespace evo::tokenwise
