// The orders in which a consumer warpgroup takes each row of each tile through a pass's steps.
//
// A pass supplies them as a type whose functions take a set of registers, a stage and a row:
//   look(stage, r)         reads what `weigh` needs first from shared memory
//   dots(set, stage, r)    starts the first products
//   weigh(set, stage, r)   does the arithmetic, with the tile's bias in `bias`
//   mixes(set, stage, r)   starts the second products. The weights must start as zeros
#pragma once

#include "ops/attention/sm90/consumer.cuh"

namespace evo::attention::sm90 {

template <class Look, class Dots, class Weigh, class Mixes>
struct Steps {
  Look look;
  Dots dots;
  Weigh weigh;
  Mixes mixes;
};
template <class... Step>
Steps(Step...) -> Steps<Step...>;

template <class L>
struct Walk {
  static constexpr int kLast = L::kRows - 1;

  Consumer<L>& c;
  Fragment<L::kTile>& bias;
  decltype(c.tiles)& tiles = c.tiles;
  decltype(c.biases)& biases = c.biases;

  // `length` is that of the stationary side.
  template <int Sets, class AllSteps>
  __device__ __forceinline__ void run(int length, AllSteps steps) {
    static_assert(L::kRows % Sets == 0, "a row must use the same registers in every tile");
    if (c.work.tiles == 0 || c.work.piece.first_token + c.strip / 4 * 64 >= length) {
      return pass_over();
    }
    auto previous = tiles;
    if constexpr (Sets == 1) {
      in_turn(steps, previous);
    } else {
      overlapped(steps, previous);
    }
    c.issue([&] { steps.mixes(kLast % Sets, previous.slot, kLast); });
    ptx::wgmma_wait<0>();
    previous.release();
  }

 private:
  // With one set of registers, `weigh` does its own waiting, and so can start on the first of the
  // products while the rest run.
  template <class AllSteps, class Tiles>
  __device__ __forceinline__ void in_turn(AllSteps& steps, Tiles& previous) {
    bool arrived = false;
#pragma unroll 1
    for (int i = 0; i < c.work.tiles; ++i) {
      if (!arrived) tiles.wait_until_full();
      read_bias(L::bias(biases.slot, c.strip));
      auto next = tiles;
      next.advance();
#pragma unroll
      for (int r = 0; r <= kLast; ++r) {
        steps.look(tiles.slot, r);
        c.issue([&] {
          steps.dots(0, tiles.slot, r);
          steps.mixes(0, r > 0 ? tiles.slot : previous.slot, r > 0 ? r - 1 : kLast);
        });
        if (r == kLast) arrived = next.is_full();
        steps.weigh(0, tiles.slot, r);
        if (r == 0) release_bias(), release_previous(previous, i);
      }
      previous = tiles;
      tiles = next;
    }
  }

  // With two, a row's arithmetic runs while the tensor cores serve its neighbours.
  template <class AllSteps, class Tiles>
  __device__ __forceinline__ void overlapped(AllSteps& steps, Tiles& previous) {
    // A single buffer cannot wait for its refill. With more, the wait for the reads is put off.
    constexpr bool kEager = L::kBiasStages == 1;
    tiles.wait_until_full();
    read_bias(L::bias(biases.slot, c.strip));
    steps.look(tiles.slot, 0);
    c.issue([&] { steps.dots(0, tiles.slot, 0); });
    if (kEager) release_bias();
    ptx::wgmma_wait<0>();

#pragma unroll 1
    for (int i = 0; i < c.work.tiles; ++i) {
      // After the last tile, the dots and the reads that run ahead take it again, and are dropped:
      // a branch would keep them from mingling with the arithmetic.
      const bool more = i + 1 < c.work.tiles;
      auto next = tiles;
      if (more) next.advance();
      bool arrived = false;
#pragma unroll
      for (int r = 0; r <= kLast; ++r) {
        const u32 stage_ahead = r < kLast ? tiles.slot : next.slot;
        const int row_ahead = r < kLast ? r + 1 : 0;
        if (r == kLast && !arrived) next.wait_until_full();
        c.issue([&] {
          steps.dots((r + 1) % 2, stage_ahead, row_ahead);
          steps.mixes((r + 1) % 2, r > 0 ? tiles.slot : previous.slot, r > 0 ? r - 1 : kLast);
        });
        steps.weigh(r % 2, tiles.slot, r);
        steps.look(stage_ahead, row_ahead);
        if (r == kLast - 1) arrived = next.is_full();
        if (r == kLast) {
          read_bias(more ? L::bias(biases.slot, c.strip) : L::streamed(tiles.slot, 0, 0, 0));
        }
        ptx::wgmma_wait<0>();
        if (kEager ? r == kLast && more : r == 0) release_bias();
        if (r == 0) release_previous(previous, i);
      }
      previous = tiles;
      tiles.advance();
    }
  }

  template <class Tiles>
  __device__ __forceinline__ void release_previous(const Tiles& previous, int tile) const {
    tile > 0 ? previous.release() : c.release_previous_piece();
  }

  __device__ __forceinline__ void read_bias(u32 offset) const {
    const float* own =
        reinterpret_cast<const float*>(ptx::dynamic_shared() + offset) + 4 * PlainLanes::lane();
    if constexpr (L::kPackedBias) {
      Fragment<L::kTile / 2> packed;
#pragma unroll
      for (int j = 0; j < L::kTile / 16; ++j) read_floats(packed[j], own + 128 * j);
      unpack_bias<typename L::T>(bias, packed);
    } else {
#pragma unroll
      for (int j = 0; j < L::kTile / 8; ++j) read_floats(bias[j], own + 128 * j);
    }
  }

  // Reads can queue behind the tensor cores' for longer than a refill takes, and an arrival does
  // not wait for them. So its address depends on each of them, through a zero that the compiler
  // cannot see. A fence would wait for the reductions too.
  __device__ __forceinline__ void release_bias() {
    u32 bits = 0;
#pragma unroll
    for (int j = 0; j < L::kTile / 8; j += 1 + L::kPackedBias) bits |= __float_as_uint(bias[j][0]);
    const u32 zero = c.params.attention.rows >> 31;
    __syncwarp();
    ptx::barrier_arrive_once(biases.empty() + (bits & zero));
    biases.advance();
  }

  // For a warpgroup with nothing to compute, which still has to keep the rings turning.
  __device__ __forceinline__ void pass_over() {
    c.release_previous_piece();
#pragma unroll 1
    for (int i = 0; i < c.work.tiles; ++i, tiles.advance(), biases.advance()) {
      tiles.wait_until_full();
      tiles.release();
      biases.release();
    }
  }
};

}  // namespace evo::attention::sm90
