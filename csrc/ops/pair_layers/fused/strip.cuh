// Moves a warp's 16 tokens between global memory and fragments.
//
// A product does not care in which order its terms or its outputs come, as long as the weights are
// packed to match. So they come in the order that gives each lane eight adjacent channels of a
// token, and four adjacent tokens of a plane.
#pragma once

#include "device/fragment.cuh"
#include "device/ptx/sm75.cuh"
#include "ops/pair_layers/access.cuh"
#include "ops/pair_layers/fused/params.h"

namespace evo::fused_layers {

using pair_layers::load;
using pair_layers::Raw;
using pair_layers::store;

// A fragment that is rounded to 16 bits, indexed [j][half].
template <int Width>
using Operand = u32[Width / 8][2];

// Some column groups of a fragment or of an operand.
using Values = float (*)[4];
using Pairs = u32 (*)[2];

// The channel that a fragment's column holds.
__device__ __forceinline__ int channel_of(int column) {
  return (column & ~30) | (column & 6) << 2 | (column & 24) >> 2;
}

template <class T, int Width>
__device__ __forceinline__ void round_to_pairs(Pairs pairs, const float (*values)[4],
                                               float addend = -0.0f) {
#pragma unroll
  for (int n = 0; n < Width / 4; ++n) {
    const float* two = values[n / 2] + n % 2 * 2;
    pairs[n / 2][n % 2] = ptx::round_pair<T>(two[0] + addend, two[1] + addend);
  }
}

template <class T>
__device__ __forceinline__ float widen_at(const u32 (*pairs)[2], int j, int i) {
  return widen_half<T>(pairs[j][i / 2], i % 2);
}

template <class T, int Width>
__device__ __forceinline__ void widen_all(Values values, const u32 (*pairs)[2]) {
#pragma unroll
  for (int n = 0; n < Width / 2; ++n) values[n / 4][n % 4] = widen_at<T>(pairs, n / 4, n % 4);
}

template <class T>
struct Strip {
  const Params& p;
  int first;  // token
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;

  __device__ __forceinline__ int token(int half) const {
    return first + g / 2 * 4 + 2 * half + g % 2;
  }

  // A token that is not real reads a real one, so that no load needs a predicate.
  struct Place {
    u32 batch, row, column;
    bool is_real;

    __device__ __forceinline__ i64 offset(const Stream& stream) const {
      return batch * stream.batch + row * stream.row + column * stream.column;
    }
  };

  const Place places[2] = {locate(0), locate(1)};

  __device__ __forceinline__ Place locate(int half) const {
    const auto by_columns = pair_layers::divide(min(token(half), p.tokens - 1), p.columns);
    const auto by_rows = pair_layers::divide(by_columns.quotient, p.rows);
    const u32 row = by_rows.remainder, column = by_columns.remainder;
    return {by_rows.quotient, min(row, p.stream_rows - 1), min(column, p.stream_columns - 1),
            token(half) < p.tokens && row < p.stream_rows && column < p.stream_columns};
  }

  // ---- Streams, which hold T or float

  template <class Element, int Width>
  __device__ __forceinline__ void read_as(Values values, const Stream& stream, int channel) const {
    Raw<Element> raw[Width / 32][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Element* own = at<Element>(stream, half) + channel + 8 * t;
#pragma unroll
      for (int q = 0; q < Width / 32; ++q) raw[q][half] = load<Element>(own, 32 * q);
    }
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      const auto eight = raw[n / 2][n % 2].floats();
#pragma unroll
      for (int e = 0; e < 8; ++e) values[n / 2 * 4 + e / 2][n % 2 * 2 + e % 2] = eight[e];
    }
  }

  template <int Width>
  __device__ __forceinline__ void read(Values values, const Stream& stream, int channel) const {
    if (stream.type == Type::f32) {
      read_as<float, Width>(values, stream, channel);
    } else {
      read_as<T, Width>(values, stream, channel);
    }
  }

  template <int Width>
  __device__ __forceinline__ void write(const Stream& stream, int channel, Values values) const {
    if (stream.type == Type::f32) {
      write_as<float, Width>(stream, channel, values);
    } else {
      write_as<T, Width>(stream, channel, values);
    }
  }

  template <int Width>
  __device__ __forceinline__ void prefetch(const Stream& stream, int channel) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (stream.type == Type::f32) {
        prefetch_sectors<4 * Width>(at<float>(stream, half) + channel);
      } else {
        prefetch_sectors<2 * Width>(at<T>(stream, half) + channel);
      }
    }
  }

  template <class Element>
  __device__ __forceinline__ Element* at(const Stream& stream, int half) const {
    return static_cast<Element*>(stream.data) + places[half].offset(stream);
  }

  // ---- Matrices with a line for each token. One that is null is not written.

  template <int Width>
  __device__ __forceinline__ void read(Pairs pairs, const Matrix& matrix, int column) const {
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      auto raw = load<T>(line(matrix, n % 2) + column + 8 * t, n / 2 * 32);
#pragma unroll
      for (int w = 0; w < 4; ++w) pairs[n / 2 * 4 + w][n % 2] = raw.word(w);
    }
  }

  template <int Width>
  __device__ __forceinline__ void write(const Matrix& matrix, int column, Pairs pairs) const {
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      const int j = n / 2 * 4, half = n % 2;
      const u32 words[4] = {pairs[j][half], pairs[j + 1][half], pairs[j + 2][half],
                            pairs[j + 3][half]};
      T* const own = line(matrix, half) + column + 8 * t;
      ptx::store_streaming_if(matrix.data && token(half) < p.tokens, own + 8 * j, words);
    }
  }

  template <int Width>
  __device__ __forceinline__ void write(const Matrix& matrix, int column, Values values,
                                        float addend = -0.0f) const {
#pragma unroll
    for (int part = 0; part < Width; part += 32) {
      Operand<32> pairs;
      round_to_pairs<T, 32>(pairs, values + part / 8, addend);
      write<32>(matrix, column + part, pairs);
    }
  }

  template <int Width>
  __device__ __forceinline__ void prefetch(const Matrix& matrix, int column) const {
    prefetch_sectors<2 * Width>(line(matrix, 0) + column);
    prefetch_sectors<2 * Width>(line(matrix, 1) + column);
  }

  __device__ __forceinline__ T* line(const Matrix& matrix, int half) const {
    return static_cast<T*>(matrix.data) + min(token(half), p.tokens - 1) * matrix.pitch;
  }

  // ---- Planes, which hold a whole number of strips

  template <int Width>
  __device__ __forceinline__ void load_planes(uint2 (&raw)[Width / 8], const Matrix& planes,
                                              int channel) const {
    const T* own = plane(planes, channel + channel_of(g)) + 4 * t;
#pragma unroll
    for (int j = 0; j < Width / 8; ++j) {
      raw[j] = *reinterpret_cast<const uint2*>(own + channel_of(8 * j) * planes.pitch);
    }
  }

  template <int J>
  static __device__ __forceinline__ void transpose(Values values, const uint2 (&raw)[J]) {
#pragma unroll
    for (int j = 0; j < J; ++j) {
      const u32 pairs[1][2] = {{ptx::transpose_matrix(raw[j].x), ptx::transpose_matrix(raw[j].y)}};
      widen_all<T, 8>(values + j, pairs);
    }
  }

  // Only the first `count`, which is a multiple of 8.
  template <int Width>
  __device__ __forceinline__ void write_planes(const Matrix& planes, int channel, Pairs pairs,
                                               int count = Width) const {
    T* const own = plane(planes, channel + channel_of(g));
    const bool is_wanted = count == Width || channel_of(g) < count;
#pragma unroll
    for (int j = 0; j < Width / 8; ++j) {
      write_transposed(own + channel_of(8 * j) * planes.pitch, pairs[j], is_wanted);
    }
  }

  __device__ __forceinline__ void write_transposed(T* line, const u32 (&pairs)[2],
                                                   bool is_wanted) const {
    const u32 words[2] = {ptx::transpose_matrix(pairs[0]), ptx::transpose_matrix(pairs[1])};
    ptx::store_if(is_wanted && first < p.tokens, line + 4 * t, words);
  }

  template <int Width>
  __device__ __forceinline__ void prefetch_planes(const Matrix& planes, int channel) const {
#pragma unroll
    for (int i = 0; i < Width; i += 32) {
      ptx::prefetch_line(plane(planes, channel + i + threadIdx.x % 32));
    }
  }

  __device__ __forceinline__ T* plane(const Matrix& planes, int channel) const {
    const int start = first < p.tokens ? first : 0;
    return static_cast<T*>(planes.data) + channel * planes.pitch + start;
  }

 private:
  template <class Element, int Width>
  __device__ __forceinline__ void write_as(const Stream& stream, int channel, Values values) const {
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      const int j = n / 2 * 4, half = n % 2;
      Element* const own = at<Element>(stream, half) + channel + 8 * t + 8 * j;
      const auto value = [&](int e) { return values[j + e / 2][2 * half + e % 2]; };
#ifdef X_PAIRS
      if constexpr (is_same<Element, float>) {
        const bool odd = t % 2;
        u32 a[4], b[4];
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const u32 low = __float_as_uint(value(w)), high = __float_as_uint(value(4 + w));
          const u32 got = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
          a[w] = odd ? got : low, b[w] = odd ? high : got;
        }
        ptx::store_if(places[half].is_real, own - 4 * odd, a);
        ptx::store_if(places[half].is_real, own - 4 * odd + 8, b);
        continue;
      }
#endif
#pragma unroll
      for (int e = 0; e < 8; e += 16 / sizeof(Element)) {
        u32 words[4];
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          words[w] = is_same<Element, float> ? __float_as_uint(value(e + w))
                                             : ptx::round_pair<T>(value(2 * w), value(2 * w + 1));
        }
        ptx::store_if(places[half].is_real, own + e, words);
      }
    }
  }

  // A quad shares out one token's sectors.
  template <int Bytes>
  __device__ __forceinline__ void prefetch_sectors(const void* row) const {
#pragma unroll
    for (int i = 0; i < Bytes; i += 128) {
      ptx::prefetch_line(static_cast<const char*>(row) + i + 32 * t % Bytes);
    }
  }
};

}  // namespace evo::fused_layers
