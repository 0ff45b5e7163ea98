// The warp that runs a whole piece ahead of the consumers. It chooses each piece, finds out how to
// treat it, and starts to load its stationary tensors.
#pragma once

#include "ops/attention/sm90/layout.cuh"
#include "ops/attention/sm90/queries.cuh"
#include "ops/attention/sm90/schedule.cuh"

namespace evo::attention::sm90 {

template <class L, class Mma>
struct Scout : Rings<L> {
  using Rings<L>::orders;
  using Rings<L>::pieces;

  const HopperParams& params;
  const AttentionParams& p = params.attention;
  static constexpr bool kMayFail = L::kKernel != Kernel::dq;
  // Heads, modulo 32, in which a quick loop has failed. Their logits are likely to stay large.
  u32 failed_heads = 0;

  __device__ __forceinline__ explicit Scout(const HopperParams& all) : params(all) {}

  __device__ __forceinline__ void run() {
    Schedule<L> schedule{p};
    bool verdict_due = false;
#pragma unroll 1
    for (int sent = 0;; ++sent) {
      pieces.wait_until_empty(), orders.wait_until_empty();
      Work work{};
      if (sent == 0) {
        work = schedule.rehearsal();
      } else if (kMayFail && sent >= L::kBuffers && L::work(pieces.slot).failed) {
        work.piece = L::work(pieces.slot).piece;
        failed_heads |= 1u << work.piece.head % 32;
      } else if (!schedule.next(work.piece)) {
        work.mode = verdict_due ? Mode::pause : Mode::stop;
      }
      if (work.piece.rows > 0) survey(work);
      send(work);
      if (work.mode == Mode::stop) return;
      verdict_due = kMayFail && work.mode == Mode::quick;
    }
  }

 private:
  __device__ __forceinline__ void send(const Work& work) {
    __syncwarp();
    if (ptx::elected()) {
      L::work(pieces.slot) = work;
      ptx::barrier_arrive(orders.full());
    }
    ptx::barrier_arrive(pieces.full());
    pieces.advance(), orders.advance();
  }

  // Chooses the mode and the range of tiles.
  __device__ __forceinline__ void survey(Work& work) const {
    const WorkTile& piece = work.piece;
    if constexpr (L::kKernel == Kernel::dq) {
      if (share_statistics<L>(p, piece, pieces.slot)) work.mode = Mode::careful;
    } else if (ptx::elected()) {
      ptx::barrier_expect(pieces.full(), L::kTensors * L::kPanels * L::kStationaryBox);
#pragma unroll
      for (int tensor = 0; tensor < L::kTensors; ++tensor) {
        this->load_stationary(tensor, params.stationary[tensor], piece, pieces.full());
      }
    }
    // All else that is read, and all that the consumers write, comes after this.
    ptx::wait_for_previous_kernel();

    int end;
    if constexpr (L::kKernel == Kernel::dkv) {
      work.mode =
          quick_if(masks_are_binary<L::kRows>(p, piece) && !keys_need_care<Mma>(p, piece), piece);
      end = keys_are_masked_out<L::kRows>(p, piece, L::kTokens) ? 0 : p.queries;
    } else {
      const KeyRange keys = find_keys<L::kRows>(p, piece, L::kTokens);
      work.begin = keys.begin / L::kTile * L::kTile;
      end = keys.begin < keys.end ? keys.end : work.begin;
      if constexpr (L::kKernel == Kernel::forward) {
        work.mode =
            keys.fully_masked ? Mode::fully_masked : quick_if(keys.suit_quick_softmax, piece);
      }
    }
    work.tiles = ceil_div(end - work.begin, L::kTile);
  }

  __device__ __forceinline__ Mode quick_if(bool suitable, const WorkTile& piece) const {
    return suitable && !(failed_heads >> piece.head % 32 & 1) ? Mode::quick : Mode::careful;
  }
};

}  // namespace evo::attention::sm90
