// Finds a thread's elements in tensors and matrices, and moves them as floats.
#pragma once

#include "device/numbers.cuh"
#include "device/ptx/sm80.cuh"
#include "ops/tokenwise/params.h"

namespace evo::tokenwise {

template <int N>
struct Floats {
  float at[N];

  __device__ __forceinline__ float& operator[](int i) { return at[i]; }
  __device__ __forceinline__ float operator[](int i) const { return at[i]; }
};

using Vector = Floats<kVector>;

template <int N>
__device__ __forceinline__ Floats<N> filled(float value) {
  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = value;
  return result;
}

// N elements as they lie in memory. Reading several before widening any keeps the loads in flight
// together.
template <class T, int N = kVector>
struct Raw {
  static constexpr int kWords = N * sizeof(T) / 4;
  static constexpr int kStep = kWords < 4 ? kWords : 4;  // addresses are aligned to 16 bytes only
  using Piece = Packet<u32, kStep>;

  Piece pieces[kWords / kStep];

  __device__ __forceinline__ u32& word(int i) { return pieces[i / kStep].at[i % kStep]; }

  __device__ __forceinline__ Floats<N> floats() {
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (is_same<T, float>) {
        result[i] = __uint_as_float(word(i));
      } else {
        result[i] = widen_half<T>(word(i / 2), i % 2);
      }
    }
    return result;
  }
};

// Gives zeros, and reads nothing, unless `present`.
template <class T, int N = kVector>
__device__ __forceinline__ Raw<T, N> load(const void* data, i64 offset, bool present = true) {
  using Piece = typename Raw<T, N>::Piece;
  Raw<T, N> raw{};
  if (present) {
    const auto* source = reinterpret_cast<const Piece*>(static_cast<const T*>(data) + offset);
#pragma unroll
    for (int i = 0; i < sizeof raw / sizeof(Piece); ++i) raw.pieces[i] = source[i];
  }
  return raw;
}

template <class T, int N>
__device__ __forceinline__ void store(void* data, i64 offset, const Floats<N>& values) {
  Raw<T, N> raw;
#pragma unroll
  for (int i = 0; i < raw.kWords; ++i) {
    if constexpr (is_same<T, float>) {
      raw.word(i) = __float_as_uint(values[i]);
    } else if constexpr (kFeatures.has(kMmaM16N8K16)) {  // these GPUs round two at once
      raw.word(i) = ptx::round_pair<T>(values[2 * i], values[2 * i + 1]);
    } else {
      raw.word(i) = round_to<T>(values[2 * i]).bits | u32{round_to<T>(values[2 * i + 1]).bits}
                                                          << 16;
    }
  }
  // As CUDA's own vector types, since the compiler may split the store of a plain structure.
  T* const destination = static_cast<T*>(data) + offset;
  if constexpr (raw.kStep == 2) {
    *reinterpret_cast<uint2*>(destination) = make_uint2(raw.word(0), raw.word(1));
  } else {
#pragma unroll
    for (int i = 0; i < raw.kWords; i += 4) {
      reinterpret_cast<uint4*>(destination)[i / 4] =
          make_uint4(raw.word(i), raw.word(i + 1), raw.word(i + 2), raw.word(i + 3));
    }
  }
}

struct Division {
  u32 quotient, remainder;
};

__device__ __forceinline__ Division divide(u64 dividend, const Divisor& divisor) {
  const u32 quotient = __umul64hi(dividend + 1, divisor.reciprocal);
  return {quotient, static_cast<u32>(dividend) - quotient * divisor.value};
}

// Where a matrix's line lies in the tensors.
struct Token {
  u32 batch, row, column;
  bool is_real;  // and not the grid's padding, or past its end

  __device__ __forceinline__ Token(const Params& p, int line) {
    const Division by_columns = divide(line, p.columns);
    const Division by_rows = divide(by_columns.quotient, p.rows);
    batch = by_rows.quotient, row = by_rows.remainder, column = by_columns.remainder;
    is_real = line < p.lines && row < p.real_rows && column < p.real_columns;
  }

  __device__ __forceinline__ i64 offset(const Tensor& tensor) const {
    return batch * tensor.batch + row * tensor.row + column * tensor.column;
  }
};

// The sum over the lanes whose numbers differ only in the bits from `first` up to below `end`.
__device__ __forceinline__ float sum_over_lanes(float value, int first, int end) {
#pragma unroll 1
  for (int bit = first; bit < end; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

// The same for several values, whose shuffles overlap.
template <int N>
__device__ __forceinline__ Floats<N> sum_over_lanes(Floats<N> values, int first, int end) {
#pragma unroll 1
  for (int bit = first; bit < end; bit *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(kAllLanes, values[i], bit);
  }
  return values;
}

}  // namespace evo::tokenwise
