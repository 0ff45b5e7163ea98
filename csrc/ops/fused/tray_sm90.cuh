// Sums a block's share of a square weight's gradient: its outputs' gradients times its inputs.
//
// That takes a whole warpgroup's registers. So one group, the adder, has no tiles of its own, and
// each other group hands it both operands through a tray in shared memory, so no product has to
// read them back from global memory.
#pragma once

#include "device/mma/sm90.cuh"
#include "device/pipeline.cuh"
#include "ops/fused/norm.cuh"
#include "ops/fused/slabs_sm90.cuh"

namespace evo::fused {

template <class T, int C, Kernel Which>
struct Tray {
  static constexpr Shape kShape = shape_of(kFeatures, Which, C, sizeof(T));
  static constexpr int kSideBytes = kTileTokens * C * sizeof(T);
  static constexpr bool kHasHeads = kShape.added_lines > C;
  static_assert(kTileTokens * kPanelRowBytes == kPanelBytes, "a tile's tokens fill a panel");

  int warp;   // one that fills it
  u32 phase;  // the parity of its turn

  static __device__ __forceinline__ void init_all() {
    init_barriers(Tray{}.pipeline().barriers, kShape.groups, 4, 4);
    u32* const ones = reinterpret_cast<u32*>(ptx::dynamic_shared() + kShape.ones);
    if (threadIdx.x < (kShape.vectors - kShape.ones) / 4) {
      ones[threadIdx.x] = ptx::round_pair<T>(1.0f, 1.0f);
    }
  }

  __device__ __forceinline__ void wait_until_empty() const { pipeline().wait_until_empty(); }

  template <int Width>
  __device__ __forceinline__ void put(Side side, int channel, Pairs pairs) const {
#pragma unroll
    for (int n = 0; n < Width / 16; ++n) {
      const int j = n / 2 * 4, half = n % 2;
      *place(side, channel + 8 * j, half) =
          make_uint4(pairs[j][half], pairs[j + 1][half], pairs[j + 2][half], pairs[j + 3][half]);
    }
  }

  template <int Width>
  __device__ __forceinline__ void put(Side side, int channel, Values values) const {
#pragma unroll
    for (int part = 0; part < Width; part += 32) {
      Operand<T, 32> pairs;
      round_to_pairs<T, 32>(pairs, values + part / 8);
      put<32>(side, channel + part, pairs);
    }
  }

  // With standardised inputs.
  __device__ __forceinline__ void start(Values inputs) const {
    wait_until_empty();
    put<C>(kInputs, 0, inputs);
  }

  // For outputs' gradients that were read from a matrix, which repeats its last token.
  __device__ __forceinline__ void put_real(int channel, Pairs pairs, const Strip<T>& strip) const {
    Operand<T, 64> real;
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      real[n / 2][n % 2] = strip.token(n % 2) < strip.p.tokens ? pairs[n / 2][n % 2] : 0;
    }
    put<64>(kOutputs, channel, real);
  }

  // The gradients of the pair bias's heads 2t and 2t + 1. These have a row for each head.
  __device__ __forceinline__ void put_heads(int half, u32 pair) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = threadIdx.x % 4 * 2 + i, chunk = (warp % 4 * 2 + half) ^ head;
      reinterpret_cast<u16*>(memory() + 2 * kSideBytes + head * kPanelRowBytes +
                             16 * chunk)[own_row()] = pair >> 16 * i;
    }
  }

  // What this lane has put, which stays until it waits for the tray again.
  template <int Width>
  __device__ __forceinline__ void take_back(Pairs pairs, Side side, int channel) const {
    load_pairs<T, Width>(pairs,
                         [&](int part, int half) { return place(side, channel + part, half); });
  }

  // The inputs with which it was started.
  __device__ __forceinline__ void take_back(Standardised<T, C>& x) const {
    take_back<C>(x.values, kInputs, 0);
  }

  __device__ __forceinline__ void hand_over() const {
    ptx::fence_async_proxy();
    __syncwarp();
    ptx::barrier_arrive_once(pipeline().full_barrier().address);
  }

  // The adder's whole work.
  static __device__ __forceinline__ void add_up(const Params& p, int tiles) {
    Fragment<C> sums[C / 64] = {};
    // Each head's sums for these inputs, or else each line's sum.
    Fragment<8> narrow[C / 64] = {};
    const u32 ones = (ptx::shared_address(ptx::dynamic_shared()) + kShape.ones) / 16;
    ptx::pin(sums), ptx::pin(narrow);
#pragma unroll 1
    for (int tile = blockIdx.x, n = 0; tile < tiles; tile += gridDim.x, ++n) {
      const Tray tray{n % kShape.groups * 4, u32(n / kShape.groups % 2)};
      const u32 start = ptx::shared_address(tray.memory()) / 16;
      tray.pipeline().wait_until_full();
      issue_wgmmas([&] {
#pragma unroll
        for (int k = 0; k < kTileTokens; k += 16) {
#pragma unroll
          for (int panel = 0; panel < C / 64; ++panel) {
            ptx::wgmma_shared_tn<T, C>(sums[panel], descriptor(start, panel * kPanelBytes, k),
                                       descriptor(start, kSideBytes, k));
            ptx::wgmma_shared_tt<T, 8>(
                narrow[panel], descriptor(start, kHasHeads * kSideBytes + panel * kPanelBytes, k),
                kHasHeads ? descriptor(start, 2 * kSideBytes + 2 * k, 0) : descriptor(ones, 0, 0));
          }
        }
      });
      ptx::wgmma_wait<0>();
      ptx::pin(sums), ptx::pin(narrow);
      tray.pipeline().release();
    }
    if (p.shares && tiles) store_shares(p, sums, narrow);
  }

 private:
  __device__ __forceinline__ char* memory() const {
    return ptx::dynamic_shared() + kShape.trays +
           warp / 4 * kTileTokens * (C + kShape.added_lines) * sizeof(T);
  }

  __device__ __forceinline__ Pipeline<1> pipeline() const {
    const u32 barriers = ptx::shared_address(ptx::dynamic_shared()) + kShape.barriers;
    return {barriers + (kShape.stages + warp / 4) * kStageBarrierBytes, 0, phase};
  }

  // Of eight tokens, in an order that keeps neighbouring quads in different banks.
  static __device__ __forceinline__ int own_row() {
    return threadIdx.x / 4 % 2 * 4 + threadIdx.x % 32 / 8;
  }

  __device__ __forceinline__ uint4* place(Side side, int channel, int half) const {
    const int row = own_row();
    const int chunk = (channel % 64 / 8 + threadIdx.x % 4) ^ row;
    char* const panel = memory() + side * kSideBytes + channel / 64 * kPanelBytes;
    return reinterpret_cast<uint4*>(panel + (warp % 4 * kStrip + 8 * half + row) * kPanelRowBytes) +
           chunk;
  }

  static __device__ __forceinline__ u64 descriptor(u32 start, int offset, int token) {
    return ptx::matrix_descriptor<kPanelRowBytes>(start + (offset + token * kPanelRowBytes) / 16 +
                                                  (kPanelBytes / 16 << 16));
  }

  // The shares of blocks that were not launched are zero. So are the sums of k's lines and the pair
  // bias's, since a softmax ignores a constant.
  static __device__ __forceinline__ void store_shares(const Params& p, Fragment<C> (&sums)[C / 64],
                                                      Fragment<8> (&narrow)[C / 64]) {
    static_assert(C == 128 && kMaxHeads * kOnes == kWarpgroup);
    constexpr int kPitch = C + kOnes;
    const int row = threadIdx.x / 32 % 4 * kStrip + threadIdx.x % 32 / 4;
#pragma unroll 1
    for (int block = blockIdx.x; block < kShares; block += gridDim.x) {
      float* const share = p.shares + block * kShape.added_lines * kPitch;
      float2* const own = reinterpret_cast<float2*>(share + row * kPitch) + threadIdx.x % 4;
      if (kHasHeads) {
        share[(C + threadIdx.x % kWarpgroup / kOnes) * kPitch + C + threadIdx.x % kOnes] = 0.0f;
      }
#pragma unroll
      for (int n = 0; n < C / 32; ++n) {
        const float sum = kHasHeads ? 0.0f : narrow[n / 2][0][n % 2 * 2];
        float* const line = share + (n / 2 * 64 + n % 2 * 8 + row) * kPitch;
        reinterpret_cast<float4*>(line + C)[threadIdx.x % 4] = make_float4(sum, sum, sum, sum);
      }
#pragma unroll
      for (int n = 0; n < C / 16 && kHasHeads; ++n) {
        const int head = threadIdx.x % 4 * 2 + n % 2, channel = n / 4 * 64 + n / 2 % 2 * 8 + row;
        share[(C + head) * kPitch + channel] = narrow[n / 4][0][n % 4];
      }
      clear(narrow[0]), clear(narrow[1]);
#pragma unroll
      for (int n = 0; n < C / 64 * C / 4; ++n) {
        const int panel = n / (C / 4), j = n / 2 % (C / 8), half = n % 2;
        float* const two = sums[panel][j] + 2 * half;
        own[(64 * panel + 8 * half) * kPitch / 2 + 4 * j] = make_float2(two[0], two[1]);
        two[0] = two[1] = 0.0f;
      }
    }
  }
};

}  // namespace evo::fused
