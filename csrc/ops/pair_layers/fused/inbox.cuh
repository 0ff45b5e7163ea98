// Brings a warp's next input into shared memory while it works on the last one.
//
// A plain load waits in line behind every other warp's misses, even if its own line is in cache. So
// a kernel requests each input a step early, calls await(), and takes it. The inbox has room for 16
// bits of each channel of a strip, and column c lies at c modulo the channels. Where a kernel has no
// inbox, and for a float32 stream, a request only prefetches, and the input is loaded when taken.
#pragma once

#include "ops/pair_layers/fused/strip.cuh"

namespace evo::fused_layers {

template <class T, int C, Kernel Which>
struct Inbox {
  static constexpr Shape kShape = shape_of(kFeatures, Which, C);

  Strip<T> strip;
  char* room;  // the warp's

  // ---- Streams

  template <int Width = C>
  __device__ __forceinline__ void request(const Stream& stream, int channel = 0) const {
    if (!holds(stream)) return strip.template prefetch<Width>(stream, channel);
    request_lines<Width>({strip.template at<T>(stream, 0), strip.template at<T>(stream, 1)}, channel);
  }

  // Part of a stream that has left the inbox, to make room, before there are registers to widen it.
  template <int Width>
  struct Held {
    Operand<Width> pairs;
    int first;  // channel
  };

  template <int Width = C>
  __device__ __forceinline__ Held<Width> hold(const Stream& stream, int channel = 0) const {
    Held<Width> held;
    held.first = channel;
    // For float32 too, since registers that may stay unwritten are never free for other work.
    if (kShape.has_inbox) take_lines<Width>(held.pairs, channel);
    return held;
  }

  // `Part` channels of it, from `start` on.
  template <int Part, int Width>
  __device__ __forceinline__ void widen(Values values, const Stream& stream,
                                        const Held<Width>& held, int start = 0) const {
    if (holds(stream)) {
      widen_all<T, Part>(values, held.pairs + start / 8);
    } else if (kShape.has_inbox) {
      strip.template read_as<float, Part>(values, stream, held.first + start);
    } else {
      strip.template read<Part>(values, stream, held.first + start);
    }
  }

  template <int Width = C>
  __device__ __forceinline__ void take(Values values, const Stream& stream, int channel = 0) const {
    widen<Width>(values, stream, hold<Width>(stream, channel));
  }

  // ---- Matrices

  template <int Width = C>
  __device__ __forceinline__ void request(const Matrix& matrix, int column = 0) const {
    if (!kShape.has_inbox) return strip.template prefetch<Width>(matrix, column);
    request_lines<Width>({strip.line(matrix, 0), strip.line(matrix, 1)}, column);
  }

  template <int Width = C>
  __device__ __forceinline__ void take(Pairs pairs, const Matrix& matrix, int column = 0) const {
    if (!kShape.has_inbox) return strip.template read<Width>(pairs, matrix, column);
    take_lines<Width>(pairs, column);
  }

  // ---- Planes. Two lanes copy a channel, so these are the only bytes that change lanes.

  template <int Width = C>
  __device__ __forceinline__ void request_planes(const Matrix& planes, int channel = 0) const {
    if (!kShape.has_inbox) return strip.template prefetch_planes<Width>(planes, channel);
    const int lane = threadIdx.x % 32;
    const T* own = strip.plane(planes, channel + channel_of(lane / 2)) + lane % 2 * 8;
    __syncwarp();
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      ptx::copy_async(piece(channel, n), own + channel_of(16 * n) * planes.pitch, is_wanted());
    }
  }

  template <int Width = C>
  __device__ __forceinline__ void take_planes(uint2 (&raw)[Width / 8], const Matrix& planes,
                                              int channel = 0) const {
    if (!kShape.has_inbox) return strip.template load_planes<Width>(raw, planes, channel);
    const auto* own = reinterpret_cast<const uint2*>(place(channel)) + threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < Width / 8; ++j) raw[j] = own[32 * j];
    __syncwarp();
  }

  // Waits for all that has been requested.
  static __device__ __forceinline__ void await() {
    if (!kShape.has_inbox) return;
    ptx::wait_for_copies();
    __syncwarp();
  }

 private:
  static __device__ __forceinline__ bool holds(const Stream& stream) {
    return kShape.has_inbox && stream.type != Type::f32;
  }

  // Strips past the end would all ask for the last token, and queue for it.
  __device__ __forceinline__ bool is_wanted() const { return strip.first < strip.p.tokens; }

  __device__ __forceinline__ char* place(u32 column) const {
    return room + column % C * kStrip * sizeof(T);
  }

  __device__ __forceinline__ char* piece(int column, int n) const {
    return place(column) + 16 * (32 * n + threadIdx.x % 32);
  }

  template <int Width>
  __device__ __forceinline__ void request_lines(const T* const (&lines)[2], int column) const {
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      const T* own = lines[n % 2] + column + 8 * strip.t;
      ptx::copy_async(piece(column, n), own + n / 2 * 32, is_wanted());
    }
  }

  template <int Width>
  __device__ __forceinline__ void take_lines(Pairs pairs, int column) const {
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      auto raw = load<T>(piece(column, n), 0);
#pragma unroll
      for (int w = 0; w < 4; ++w) pairs[n / 2 * 4 + w][n % 2] = raw.word(w);
    }
  }
};

}  // namespace evo::fused_layers
