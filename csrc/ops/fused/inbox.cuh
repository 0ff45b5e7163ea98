// Brings a warp's next input into shared memory while it works on the last one.
//
// A plain load waits in line behind every other warp's misses, even if its own line is in cache. So
// a kernel requests each input a step early, calls await(), and takes it. The inbox has room for 16
// bits of each channel of a strip, and a matrix's columns go round those places. Where a kernel has
// no inbox, and for a float32 tensor, a request only prefetches, and taking it loads it.
#pragma once

#include "ops/fused/strip.cuh"

namespace evo::fused {

// Part of a tensor that has left the inbox, to make room, before there are registers to widen it.
template <class T, int Width>
struct Held {
  Operand<T, Width> pairs;
  int first;  // channel
};

template <class T, int C, bool kExists>
struct Inbox {
  static constexpr int kBytes = kStrip * C * sizeof(T);

  Strip<T> strip;
  char* room;  // the warp's
  const int lane = threadIdx.x % 32;

  // Waits for all that has been requested.
  static __device__ __forceinline__ void await() {
    if (kExists) ptx::wait_for_copies(), __syncwarp();
  }

  // ---- Tensors

  template <int Width = C>
  __device__ __forceinline__ void request(const Tensor& tensor, int channel = 0) const {
    if (!holds(tensor)) return strip.template prefetch<Width>(tensor, channel);
    request_lines<Width>({strip.template own_channels<T>(tensor, 0, channel),
                          strip.template own_channels<T>(tensor, 1, channel)},
                         channel);
  }

  template <int Width = C>
  __device__ __forceinline__ void take(Values values, const Tensor& tensor, int channel = 0) const {
    if (!holds(tensor)) return read<Width>(values, tensor, channel);
    Operand<T, Width> pairs;
    take_lines<Width>(pairs, channel);
    widen_all<T, Width>(values, pairs);
  }

  // For a tensor that holds T.
  template <int Width = C>
  __device__ __forceinline__ void take(Pairs pairs, const Tensor& tensor, int first = 0) const {
    if (kExists) return take_lines<Width>(pairs, first);
    load_pairs<T, Width>(pairs, [&](int channel, int half) {
      return strip.template own_channels<T>(tensor, half, first) + channel;
    });
  }

  template <int Width>
  __device__ __forceinline__ Held<T, Width> hold(int channel) const {
    Held<T, Width> held;
    held.first = channel;
    // For float32 too, since the compiler never frees a register that may be left as it was.
    if (kExists) take_lines<Width>(held.pairs, channel);
    return held;
  }

  // 64 channels, from `start` on in what is held.
  template <int Width>
  __device__ __forceinline__ void take(Values values, const Tensor& tensor,
                                       const Held<T, Width>& held, int start) const {
    if (!holds(tensor)) return read<64>(values, tensor, held.first + start);
    widen_all<T, 64>(values, held.pairs + start / 8);
  }

  // ---- Matrices

  template <int Width = C>
  __device__ __forceinline__ void request(const Matrix& matrix, int column = 0) const {
    if (!kExists) return strip.template prefetch<Width>(matrix, column);
    request_lines<Width>(
        {strip.own_columns(matrix, 0, column), strip.own_columns(matrix, 1, column)}, column);
  }

  template <int Width = C>
  __device__ __forceinline__ void take(Pairs pairs, const Matrix& matrix, int column = 0) const {
    if (!kExists) return strip.template read<Width>(pairs, matrix, column);
    take_lines<Width>(pairs, column);
  }

  // ---- Planes. Two lanes copy each channel.

  template <int Width = C>
  __device__ __forceinline__ void request_planes(const Matrix& planes, int channel = 0) const {
    if (!kExists) return strip.template prefetch_planes<Width>(planes, channel);
    const T* own =
        ptx::global_base(strip.plane(planes, channel + channel_of(lane / 2)) + lane % 2 * 8);
    __syncwarp();
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      copy(place(channel, 16) + n * kPass, own + channel_of(16 * n) * planes.pitch);
    }
  }

  template <int Width = C>
  __device__ __forceinline__ void take_planes(uint2 (&raw)[Width / kChunk<T>], const Matrix& planes,
                                              int channel = 0) const {
    if constexpr (!kExists) {
      strip.template load_planes<Width>(raw, planes, channel);
    } else {
#pragma unroll
      for (int j = 0; j < Width / 8; ++j) {
        raw[j] = reinterpret_cast<const uint2*>(place(channel, 8))[32 * j];
      }
    }
  }

 private:
  static constexpr int kPass = 32 * 16;  // the bytes that a warp moves in one instruction

  static __device__ __forceinline__ bool holds(const Tensor& tensor) {
    return kExists && tensor.type != Type::f32;
  }

  // The lane's first, if it moves this many bytes at a time. Each 16 channels take one pass.
  __device__ __forceinline__ char* place(u32 column, int bytes) const {
    return ptx::shared_base(ptx::shared_base(room + bytes * lane) +
                            column % C * kStrip * sizeof(T));
  }

  // Strips past the end would all ask for the last token, and queue for it.
  __device__ __forceinline__ void copy(char* destination, const void* source) const {
    ptx::copy_async_ahead(destination, source, strip.first < strip.p.tokens);
  }

  template <int Width>
  __device__ __forceinline__ void request_lines(const T* const (&own)[2], int column) const {
    __syncwarp();
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      copy(place(column, 16) + n * kPass, own[n % 2] + n / 2 * 32);
    }
  }

  template <int Width>
  __device__ __forceinline__ void take_lines(Pairs pairs, int column) const {
    load_pairs<T, Width>(pairs, [&](int channel, int half) {
      return place(column, 16) + (channel / 16 + half) * kPass;
    });
  }

  template <int Width>
  __device__ __forceinline__ void read(Values values, const Tensor& tensor, int channel) const {
    if constexpr (kExists) {
      strip.template read_as<float, Width>(values, tensor, channel);
    } else {
      strip.template read<Width>(values, tensor, channel);
    }
  }
};

}  // namespace evo::fused
