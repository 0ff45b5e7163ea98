// Moves a warp's 16 tokens between global memory and fragments.
#pragma once

#include "device/ptx/sm75.cuh"
#include "ops/fused/operand.cuh"
#include "ops/fused/params.h"
#include "ops/tokenwise/access.cuh"

namespace evo::fused {

using tokenwise::load;
using tokenwise::Raw;

// address(channel, half) gives the lane's share of the 32 channels that start there, for one token.
template <class T, int Width, class Address>
__device__ __forceinline__ void load_pairs(Pairs pairs, Address address) {
#pragma unroll
  for (int n = 0; n < Width / 16; ++n) {
    auto raw = load<T>(address(n / 2 * 32, n % 2), 0);
#pragma unroll
    for (int w = 0; w < raw.kWords; ++w) pairs[n / 2 * raw.kWords + w][n % 2] = raw.word(w);
  }
}

template <class T>
struct Strip {
  const Params& p;
  int first;  // token
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;

  // In the order that puts a lane's share of a plane side by side.
  __device__ __forceinline__ int token(int half) const {
    return first + (kIsTf32<T> ? 2 * g + half : g / 2 * 4 + 2 * half + g % 2);
  }

  // A token that is not real reads a real one, so that no load needs a predicate.
  struct Place {
    u32 batch, row, column;
    bool is_real;

    __device__ __forceinline__ i64 offset(const Tensor& tensor) const {
      return batch * tensor.batch + row * tensor.row + column * tensor.column;
    }
  };

  const Place places[2] = {locate(0), locate(1)};

  __device__ __forceinline__ Place locate(int half) const {
    const auto by_columns = tokenwise::divide(min(token(half), p.tokens - 1), p.columns);
    const auto by_rows = tokenwise::divide(by_columns.quotient, p.rows);
    const u32 row = by_rows.remainder, column = by_columns.remainder;
    return {by_rows.quotient, min(row, p.real_rows - 1), min(column, p.real_columns - 1),
            token(half) < p.tokens && row < p.real_rows && column < p.real_columns};
  }

  // ---- Tensors, which hold T or float

  template <class Element, int Width>
  __device__ __forceinline__ void read_as(Values values, const Tensor& tensor, int channel) const {
    Raw<Element> raw[Width / 32][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Element* own = own_channels<Element>(tensor, half, channel);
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
  __device__ __forceinline__ void read(Values values, const Tensor& tensor, int channel) const {
    if (tensor.type == Type::f32) {
      read_as<float, Width>(values, tensor, channel);
    } else {
      read_as<T, Width>(values, tensor, channel);
    }
  }

  template <int Width>
  __device__ __forceinline__ void write(const Tensor& tensor, int channel, Values values) const {
    if (tensor.type == Type::f32) {
      write_as<float, Width>(tensor, channel, values);
    } else {
      write_as<T, Width>(tensor, channel, values);
    }
  }

  template <int Width>
  __device__ __forceinline__ void prefetch(const Tensor& tensor, int channel) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (tensor.type == Type::f32) {
        prefetch_sectors<4 * Width>(at<float>(tensor, half) + channel);
      } else {
        prefetch_sectors<2 * Width>(at<T>(tensor, half) + channel);
      }
    }
  }

  template <class Element>
  __device__ __forceinline__ Element* at(const Tensor& tensor, int half) const {
    return static_cast<Element*>(tensor.data) + places[half].offset(tensor);
  }

  // The lane's eight of the 32 channels that start at `channel`.
  template <class Element>
  __device__ __forceinline__ Element* own_channels(const Tensor& tensor, int half,
                                                   int channel = 0) const {
    return ptx::global_base(ptx::global_base(at<Element>(tensor, half) + 8 * t) + channel);
  }

  // ---- Matrices with a line for each token. One that is null is not written.

  template <int Width>
  __device__ __forceinline__ void read(Pairs pairs, const Matrix& matrix, int column) const {
    load_pairs<T, Width>(
        pairs, [&](int channel, int half) { return own_columns(matrix, half, column) + channel; });
  }

  template <int Width>
  __device__ __forceinline__ void write(const Matrix& matrix, int column, Pairs pairs) const {
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      const int j = n / 2 * 4, half = n % 2;
      const u32 words[4] = {pairs[j][half], pairs[j + 1][half], pairs[j + 2][half],
                            pairs[j + 3][half]};
      T* const own = own_columns(matrix, half, column);
      ptx::store_streaming_if(matrix.data && token(half) < p.tokens, own + 8 * j, words);
    }
  }

  template <int Width>
  __device__ __forceinline__ void write(const Matrix& matrix, int column, Values values) const {
#pragma unroll
    for (int part = 0; part < Width; part += 32) {
      if constexpr (kIsTf32<T>) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          write_eight(token(half) < p.tokens, own_columns(matrix, half, column) + part,
                      values + part / 8, half);
        }
      } else {
        Operand<T, 32> pairs;
        round_to_pairs<T, 32>(pairs, values + part / 8);
        write<32>(matrix, column + part, pairs);
      }
    }
  }

  // A standardised token's ones, from `column` on.
  __device__ __forceinline__ void write_ones(const Matrix& matrix, int column) const {
    const u32 two = ptx::round_pair<T>(1.0f, 1.0f), ones[kOnes / 8] = {two, two};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::store_if(matrix.data && token(half) < p.tokens,
                    line(matrix, half) + column + kOnes / 4 * t, ones);
    }
  }

  template <int Width>
  __device__ __forceinline__ void prefetch(const Matrix& matrix, int column) const {
    prefetch_sectors<sizeof(T) * Width>(line(matrix, 0) + column);
    prefetch_sectors<sizeof(T) * Width>(line(matrix, 1) + column);
  }

  __device__ __forceinline__ T* line(const Matrix& matrix, int half) const {
    return static_cast<T*>(matrix.data) + min(token(half), p.tokens - 1) * matrix.pitch;
  }

  __device__ __forceinline__ T* own_columns(const Matrix& matrix, int half, int column) const {
    return ptx::global_base(ptx::global_base(line(matrix, half) + 8 * t) + column);
  }

  // ---- Planes, which hold a whole number of strips. A lane moves 8 bytes of a plane at a time:
  // two tokens of its own in TF32, and otherwise four, which the warp transposes.

  template <int Width>
  __device__ __forceinline__ void load_planes(uint2 (&raw)[Width / kChunk<T>], const Matrix& planes,
                                              int channel) const {
    const T* own = own_tokens(planes, channel + own_plane());
#pragma unroll
    for (int j = 0; j < Width / kChunk<T>; ++j) {
      raw[j] = *reinterpret_cast<const uint2*>(own + plane_of_chunk(j) * planes.pitch);
    }
  }

  template <int Chunks>
  static __device__ __forceinline__ void by_tokens(Pairs pairs, const uint2 (&raw)[Chunks]) {
#pragma unroll
    for (int j = 0; j < Chunks; ++j) {
      pairs[j][0] = exchange(raw[j].x), pairs[j][1] = exchange(raw[j].y);
    }
  }

  // Only the first `count`, which is a multiple of 8.
  template <int Width>
  __device__ __forceinline__ void write_planes(const Matrix& planes, int channel, Pairs pairs,
                                               int count = Width) const {
    T* const own = own_tokens(planes, channel + own_plane());
    const bool is_wanted = count == Width || own_plane() < count;
#pragma unroll
    for (int j = 0; j < Width / kChunk<T>; ++j) {
      write_chunk(own + plane_of_chunk(j) * planes.pitch, pairs[j], is_wanted);
    }
  }

  // The same as write_ones, for planes.
  __device__ __forceinline__ void write_planes_of_ones(const Matrix& planes, int channel) const {
    const u32 two = ptx::round_pair<T>(1.0f, 1.0f), ones[2] = {two, two};
#pragma unroll
    for (int i = 0; i < kOnes; i += 8) {
      ptx::store_if(first < p.tokens, own_tokens(planes, channel + i + g), ones);
    }
  }

  // The first `count` of eight columns that are in their natural order.
  __device__ __forceinline__ void write_few_planes(const Matrix& planes, const Fragment<8>& values,
                                                   int count) const {
    if constexpr (kIsTf32<T>) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        write_chunk(own_tokens(planes, 2 * t + i),
                    {__float_as_uint(values[0][i]), __float_as_uint(values[0][2 + i])},
                    2 * t + i < count);
      }
    } else {
      Operand<T, 8> pairs;
      round_to_pairs<T, 8>(pairs, values);
      write_chunk(own_tokens(planes, g), pairs[0], g < count);
    }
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
  __device__ __forceinline__ T* own_tokens(const Matrix& planes, int channel) const {
    return ptx::global_base(plane(planes, channel) + (kIsTf32<T> ? 2 * g : 4 * t));
  }

  // The plane that a lane moves for an operand's chunk is the sum of these two.
  __device__ __forceinline__ int own_plane() const { return channel_of(kIsTf32<T> ? 2 * t : g); }
  static __device__ __forceinline__ int plane_of_chunk(int j) {
    return channel_of(kIsTf32<T> ? j / 2 * 8 + j % 2 : 8 * j);
  }

  static __device__ __forceinline__ u32 exchange(u32 word) {
    return kIsTf32<T> ? word : ptx::transpose_matrix(word);
  }

  __device__ __forceinline__ void write_chunk(T* destination, const u32 (&chunk)[2],
                                              bool is_wanted) const {
    const u32 words[2] = {exchange(chunk[0]), exchange(chunk[1])};
    ptx::store_if(is_wanted && first < p.tokens, destination, words);
  }

  template <class Element, int Width>
  __device__ __forceinline__ void write_as(const Tensor& tensor, int channel, Values values) const {
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      const int j = n / 2 * 4, half = n % 2;
      write_eight(places[half].is_real, own_channels<Element>(tensor, half, channel) + 8 * j,
                  values + j, half);
    }
  }

  // The lane's share of 32 channels of one token.
  template <class Element>
  __device__ __forceinline__ void write_eight(bool is_wanted, Element* own, Values values,
                                              int half) const {
    const auto value = [&](int e) { return values[e / 2][2 * half + e % 2]; };
    u32 words[8 / kChunk<Element>][4];
    if constexpr (is_same<Element, float>) {
      // Neighbours trade four floats, so that each instruction stores whole sectors.
      const bool is_odd = t % 2;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const u32 low = __float_as_uint(value(w)), high = __float_as_uint(value(4 + w));
        const u32 traded = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
        words[0][w] = is_odd ? traded : low, words[1][w] = is_odd ? high : traded;
      }
      ptx::store_if(is_wanted, own - 4 * is_odd, words[0]);
      ptx::store_if(is_wanted, own - 4 * is_odd + 8, words[1]);
    } else {
#pragma unroll
      for (int w = 0; w < 4; ++w) words[0][w] = ptx::round_pair<T>(value(2 * w), value(2 * w + 1));
      ptx::store_if(is_wanted, own, words[0]);
    }
  }

  // A quad shares out one token's sectors.
  template <int Bytes>
  __device__ __forceinline__ void prefetch_sectors(const void* row) const {
    const char* own = ptx::global_base(static_cast<const char*>(row) + 32 * t % Bytes);
#pragma unroll
    for (int i = 0; i < Bytes; i += 128) ptx::prefetch_line(own + i);
  }
};

}  // namespace evo::fused
