// The warp that loads each piece's tiles.
#pragma once

#include "ops/attention/sm90/layout.cuh"

namespace evo::attention::sm90 {

template <class L>
struct Producer : Rings<L> {
  using Rings<L>::base;
  using Rings<L>::biases;
  using Rings<L>::orders;
  using Rings<L>::tiles;

  const HopperParams& params;

  __device__ __forceinline__ explicit Producer(const HopperParams& all) : params(all) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (;; orders.advance()) {
      orders.wait_until_full();
      const Work work = L::work(orders.slot);
      ptx::barrier_arrive(orders.empty());
      if (work.mode == Mode::stop) return;
      stream(work);
    }
  }

 private:
  static constexpr u32 kTensorBytes = L::kPanels * L::kStreamedBox;

  __device__ __forceinline__ void stream(const Work& work) {
    const WorkTile& piece = work.piece;
    const bool fully_masked = work.mode == Mode::fully_masked;
    const bool as_factors = L::kKernel == Kernel::forward && work.mode == Mode::quick;
    constexpr u32 kStageBytes = 2 * kTensorBytes + L::kRows * L::kVectors * L::kVectorBytes +
                                L::kStrips * L::kBiasStripBytes;
#pragma unroll 1
    for (int i = 0, token = work.begin; i < work.tiles; ++i, token += L::kTile, tiles.advance()) {
      tiles.wait_until_empty();
      if (ptx::elected()) {
        ptx::barrier_arrive_and_expect(tiles.full(), fully_masked ? kTensorBytes : kStageBytes);
#pragma unroll
        for (int box = 0; box < 2 * L::kPanels; ++box) {
          const int tensor = box / L::kPanels, panel = box % L::kPanels;
          if (tensor == 0 && fully_masked) continue;
          ptx::load_box(base + L::streamed(tiles.slot, tensor, panel, 0), &params.streamed[tensor],
                        L::corner(piece, panel, token), tiles.full());
        }
        if (!fully_masked) {
          const int head = L::kKernel == Kernel::dkv ? piece.head : 0;
          ptx::load_box(base + L::vectors(tiles.slot, 0), &params.vectors,
                        {token, as_factors ? kFactors : 0, head, piece.first_row, piece.batch},
                        tiles.full());
        }
      }
      if (fully_masked) continue;
      biases.wait_until_empty();
      if (ptx::elected()) {
        ptx::load_box(base + L::bias(biases.slot, 0), &params.bias,
                      {0, token / 16, piece.first_token / kStrip, piece.head, piece.batch},
                      tiles.full());
      }
      biases.advance();
    }
  }
};

}  // namespace evo::attention::sm90
