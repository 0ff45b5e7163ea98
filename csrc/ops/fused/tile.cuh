// The loop over tiles, and the steps that the layers' kernels share.
//
// Slabs brings the packed weights through shared memory. Every warp of a block takes all the slabs
// in order, once for each tile, with one of these:
//
//   project(c, a)      starts c = a slab^T, for an operand a of all the channels
//   accumulate(c, a)   starts c += a slab, for a fragment c of all the channels
//   skip()             in a warp that has no tokens
//
// finish(c...) waits for the products, and names each one's result. Only the kernels that
// slabs_sm90.cuh names may leave two unfinished.
#pragma once

#include "device/kernel.cuh"
#include "ops/fused/inbox.cuh"
#include "ops/fused/norm.cuh"
#ifdef EVO_WGMMA_SLABS
#include "ops/fused/slabs_sm90.cuh"
#include "ops/fused/tray_sm90.cuh"
#else
#include "ops/fused/slabs_sm80.cuh"
#endif

namespace evo::fused {

// Only Hopper has one.
template <class T, int C, Kernel Which>
struct Tray;

struct Ignore {
  __device__ __forceinline__ void operator()(int, Pairs) const {}
};

// One warp's part of a tile.
template <class T, int C, Kernel Which>
struct Tile {
  static constexpr Shape kShape = shape_of(kFeatures, Which, C, sizeof(T));
  using OwnInbox = Inbox<T, C, kShape.has_inbox>;

  const Params& p;
  Slabs<T, C, Which>& slabs;
  int warp, index;
  u32 phase;  // the parity of the block's turn
  OwnInbox inbox = inbox_of(p, warp, index);
  Strip<T> strip = inbox.strip;

  static __device__ __forceinline__ float* vectors() {
    return reinterpret_cast<float*>(ptx::dynamic_shared() + kShape.vectors);
  }

  // A block is persistent. Its groups are far apart, so the last tiles are spread over all SMs.
  // Each tile finds its first input in the inbox, and requests that of the next.
  template <class Body>
  static __device__ __forceinline__ void for_each(const Params& p, Body body) {
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    const int tiles = ceil_div(p.tokens, kTileTokens), step = gridDim.x * kShape.groups;
    const bool is_adder = kShape.has_adder && warp / 4 == kShape.groups;
    const auto request = [&] {
      if (!is_adder) request_first<C>(inbox_of(p, warp, blockIdx.x + warp / 4 * gridDim.x), 0);
    };
    // What the previous kernel does not write is fetched while that still runs. Packing starts in
    // order, so all before it has ended.
    if (Which != Kernel::product) request();
    if (p.follows_packing) ptx::wait_for_previous_kernel();
    if constexpr (kShape.has_adder) Tray<T, C, Which>::init_all();
    Slabs<T, C, Which> slabs(p, ceil_div<int>(tiles - blockIdx.x, step));
#pragma unroll 1
    for (int i = threadIdx.x; i < vector_bytes(C, sizeof(T)) / 16; i += kShape.threads) {
      ptx::copy_async(vectors() + 4 * i, p.vectors + 4 * i, true);
    }
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    if (Which == Kernel::product) request();
    ptx::wait_for_copies();
    __syncthreads();
    u32 phase = 0;
#pragma unroll 1
    for (int first = blockIdx.x; first < tiles && !is_adder; first += step, phase ^= 1) {
      const int own = first + warp / 4 * gridDim.x;
      if (own < tiles) {
        body(Tile{p, slabs, warp, own, phase});
      } else {
#pragma unroll 1
        for (int i = 0; i < p.slab_count; ++i) slabs.skip();
      }
    }
    OwnInbox::await();
    // The others pass through with no tiles. NVRTC 12.1 would serialise the products of two
    // branches.
    if constexpr (kShape.has_adder) {
      Tray<T, C, Which>::add_up(p, __shfl_sync(kAllLanes, is_adder ? tiles : 0, 0));
    }
  }

  // The same tile. The compiler cannot see that, so it finds the addresses again and does not keep
  // them in registers.
  __device__ __forceinline__ Tile afresh() const {
    return {p, slabs, warp, __shfl_sync(kAllLanes, index, 0), phase};
  }

  __device__ __forceinline__ Tray<T, C, Which> tray() const { return {warp, phase}; }

  __device__ __forceinline__ Inbox<T, C, kShape.has_second_inbox> second_inbox() const {
    return {strip, inbox.room + 4 * kShape.groups * OwnInbox::kBytes};
  }

  __device__ __forceinline__ OwnInbox next() const {
    return inbox_of(p, warp, index + gridDim.x * kShape.groups);
  }

  template <int Width = C>
  __device__ __forceinline__ void request_next(int channel = 0) const {
    request_first<Width>(next(), channel);
  }

  // ---- Norms

  // Applies a norm's weight and bias.
  __device__ __forceinline__ void to_operand(Operand<T, C>& y, Fragment<C>& x, Vector norm) const {
#pragma unroll
    for (int part = 0; part < C; part += 32) {
      const auto weight = own_eight(norm * C + part), bias = own_eight((norm + 1) * C + part);
      const Values own = x + part / 8;
      for_each_value<32>([&](int j, int i) {
        own[j][i] = fmaf(own[j][i], weight[2 * j + i % 2], bias[2 * j + i % 2]);
      });
      round_to_pairs<T, 32>(y + part / kChunk<T>, own);
    }
  }

  // request() may refill the inbox, and keep(x) is given the standardised tokens.
  template <class Request, class Keep>
  __device__ __forceinline__ void standardise_x(float (&reciprocals)[2], Request request,
                                                Keep keep) const {
    Fragment<C> x;
    inbox.await();
    if (kIsTf32<T> || p.x.type == Type::f32) {
      strip.template read_as<float, C>(x, p.x, 0);
      request();
      centre<C>(x);
    } else {
      Operand<T, C> pairs;
      inbox.take(pairs, p.x);
      request();
      centre<T, C>(x, pairs);
    }
    standardise<C>(x, reciprocals, p.eps);
    keep(x);
  }

  __device__ __forceinline__ void write_standardised(const Matrix& matrix, Values x) const {
    if constexpr (!kIsTf32<T>) strip.template write<C>(matrix, 0, x), strip.write_ones(matrix, C);
  }

  // `copy` gets the standardised tokens, for the weights' gradients.
  template <class Request>
  __device__ __forceinline__ void normalise_x(Operand<T, C>& y, Request request,
                                              const Matrix& copy = {}) const {
    float reciprocals[2];
    standardise_x(reciprocals, request, [&](Fragment<C>& x) {
      if (copy.data) write_standardised(copy, x);
      to_operand(y, x, kNorm);
    });
  }

  // The multiplication's weights' gradients take them as planes.
  __device__ __forceinline__ void write_as_planes(Standardised<T, C>& x) const {
    if (!p.planes.data) return;
    strip.template write_planes<C>(p.planes, 0, x.values), strip.write_planes_of_ones(p.planes, C);
  }

  // For the end of a backward pass.
  template <class Request>
  __device__ __forceinline__ Standardised<T, C> standardised_x(Request request) const {
    Standardised<T, C> found;
    standardise_x(found.reciprocals, request,
                  [&](Values x) { round_to_pairs<T, C>(found.values, x); });
    if (Which != Kernel::transition_backward) write_as_planes(found);
    return found;
  }

  // ---- Projections

  template <int Width>
  __device__ __forceinline__ void add_bias(Values values, int start, float scale = 1.0f) const {
    if (!p.has_biases) return;
#pragma unroll
    for (int part = 0; part < Width; part += 32) {
      const auto bias = own_eight(start + part);
      for_each_value<32>(
          [&](int j, int i) { values[part / 8 + j][i] += scale * bias[2 * j + i % 2]; });
    }
  }

  // For 32 values and then their gates, whose biases lie `width` further on.
  __device__ __forceinline__ void add_gated_biases(Fragment<64>& both, int line, int width,
                                                   float gate_scale = 1.0f) const {
    if (!p.has_biases) return;
    add_bias<32>(both, kBiases * C + line);
    add_bias<32>(both + 4, kBiases * C + width + line, gate_scale);
  }

  // Adds the product of the next slabs with some columns of a matrix, whose first are in the inbox.
  // request(channel) refills each 64 channels of it after those, and keep(column, terms) is given
  // each 64 columns.
  template <class Request, class Keep = Ignore>
  __device__ __forceinline__ void accumulate_columns(Fragment<C>& sum, const Matrix& matrix,
                                                     int first, int end, Request request,
                                                     Keep keep = {}) const {
#pragma unroll 1
    for (int column = first; column < end; column += 64) {
      Operand<T, 64> terms;
      if (column % C == 0) inbox.await();
      inbox.template take<64>(terms, matrix, column);
      if (column + C < end) {
        inbox.template request<64>(matrix, column + C);
      } else {
        request(u32(column) % C);
      }
      slabs.accumulate(sum, terms);
      keep(column, terms);
      slabs.finish(sum);
    }
  }

  // ---- The two ends of a layer

  // Takes some channels of the residual out of the inbox, and gives their place to the next tile.
  template <int Width = C>
  __device__ __forceinline__ Held<T, Width> hold_residual(const Tensor& residual,
                                                          int channel = 0) const {
    if (channel == 0) inbox.await();
    const auto held = inbox.template hold<Width>(channel);
    request_next<Width>(channel);
    return held;
  }

  // Takes 64 channels of the update to the result, from `start` on in what is held of x.
  template <int Width>
  __device__ __forceinline__ void finish(Values update, const Held<T, Width>& x,
                                         int start = 0) const {
    apply_update_mask(update, x.first + start);
    add_residual_and_write(update, p.x, x, start);
  }

  // 64 channels of the update's gradient, which is zero in the padding.
  __device__ __forceinline__ void take_dupdate(Fragment<64>& dupdate, int channel) const {
    if (channel == 0) inbox.await();
    inbox.template take<64>(dupdate, p.dout, channel);
    apply_update_mask(dupdate, channel);
    const bool is_real[2] = {strip.places[0].is_real, strip.places[1].is_real};
    if (__all_sync(kAllLanes, is_real[0] && is_real[1])) return;
    for_each_value<64>(
        [&](int j, int i) { dupdate[j][i] = is_real[i / 2] ? dupdate[j][i] : 0.0f; });
  }

  __device__ __forceinline__ void take_dupdate(Operand<T, C>& dupdate) const {
#pragma unroll
    for (int channel = 0; channel < C; channel += 64) {
      Fragment<64> part;
      take_dupdate(part, channel);
      round_to_pairs<T, 64>(dupdate + channel / 8, part);
    }
    strip.template write<C>(p.dupdate, 0, dupdate);
  }

  // The slabs have already applied the norm's weight to `gradient`. dout has been requested.
  __device__ __forceinline__ void finish_backward(Fragment<C>& gradient,
                                                  const Standardised<T, C>& x) const {
    x.pass_back(gradient);
    const auto dout = hold_residual(p.dout);
#pragma unroll
    for (int channel = 0; channel < C; channel += 64) {
      add_residual_and_write(gradient + channel / 8, p.dout, dout, channel);
    }
  }

 private:
  static __device__ __forceinline__ OwnInbox inbox_of(const Params& p, int warp, int index) {
    return {{p, index * kTileTokens + warp % 4 * kStrip},
            ptx::dynamic_shared() + kShape.inboxes + warp * OwnInbox::kBytes};
  }

  template <int Width>
  static __device__ __forceinline__ void request_first(const OwnInbox& inbox, int channel) {
    if constexpr (Which == Kernel::product || Which == Kernel::product_backward) {
      inbox.template request_planes<Width>(inbox.strip.p.planes, channel);
    } else {
      inbox.template request<Width>(inbox.strip.p.x, channel);
    }
  }

  __device__ __forceinline__ tokenwise::Vector own_eight(int start) const {
    return load<float>(vectors(), start + 8 * strip.t).floats();
  }

  // Not only by multiplying, which would let an overflow through a zero as NaN.
  __device__ __forceinline__ void apply_update_mask(Values values, int channel) const {
    if (!p.update_mask.data) return;
    Fragment<64> mask;
    if (p.update_mask.channel) {
      strip.template read_as<float, 64>(mask, p.update_mask, channel);
    } else {
      const float own[2] = {*strip.template at<float>(p.update_mask, 0),
                            *strip.template at<float>(p.update_mask, 1)};
      for_each_value<64>([&](int j, int i) { mask[j][i] = own[i / 2]; });
    }
    for_each_value<64>([&](int j, int i) {
      values[j][i] = mask[j][i] == 0.0f ? 0.0f : values[j][i] * mask[j][i];
    });
  }

  template <int Width>
  __device__ __forceinline__ void add_residual_and_write(Values values, const Tensor& residual,
                                                         const Held<T, Width>& held,
                                                         int start) const {
    if (p.is_residual) {
      Fragment<64> passed_on;
      inbox.take(passed_on, residual, held, start);
      for_each_value<64>([&](int j, int i) { values[j][i] += passed_on[j][i]; });
    }
    strip.template write<64>(p.result, held.first + start, values);
  }
};

}  // namespace evo::fused

// Declares the kernel whose body is `run` for a tile of Kernel::NAME. The builder compiles an op's
// kernels once for each precision (EVO_TYPE) and number of channels (EVO_CHANNELS).
#define EVO_FUSED_KERNEL(NAME)                                                                    \
  EVO_KERNEL(NAME, shape_of(kFeatures, Kernel::NAME, EVO_CHANNELS, sizeof(UnitElement)),          \
             const __grid_constant__ Params p) {                                                  \
    Tile<UnitElement, EVO_CHANNELS, Kernel::NAME>::for_each(p,                                    \
                                                            [](const auto& tile) { run(tile); }); \
  }
