// What the three passes' consumer warpgroups have in common: the walk over pieces, the products
// and the way out to memory.
#pragma once

#include "device/mma/sm80.cuh"
#include "device/ptx/wgmma.cuh"
#include "ops/attention/sm90/layout.cuh"

namespace evo::attention::sm90 {

template <class L>
struct Consumer : Rings<L> {
  using T = typename L::T;
  using Mma = PackedOperands<AmpereAtom<T>>;
  using Rings<L>::base;
  using Rings<L>::biases;
  using Rings<L>::pieces;
  using Rings<L>::tiles;

  const HopperParams& params;
  // The shuffle tells the compiler that this is uniform, as descriptors must be.
  const int strip = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  Work work;
  bool holds_previous = false;

  __device__ __forceinline__ explicit Consumer(const HopperParams& all) : params(all) {}

  // Calls `body` for each of the block's pieces, with `work` set and its stationary tensors loaded.
  template <class Body>
  __device__ __forceinline__ void for_each_piece(Body body) {
#pragma unroll 1
    for (;; pieces.advance(), holds_previous = true) {
      pieces.wait_until_full();
      work = L::work(pieces.slot);
      work.tiles = __shfl_sync(kAllLanes, work.tiles, 0);
      work.mode = static_cast<Mode>(__shfl_sync(kAllLanes, static_cast<int>(work.mode), 0));
      if (work.mode == Mode::stop) break;
      if (work.mode == Mode::pause) {
        release_previous_piece();
      } else {
        body();
      }
    }
    ptx::wait_for_store_reads();
  }

  __device__ __forceinline__ int strip_token() const {
    return work.piece.first_token + strip * kStrip;
  }

  __device__ __forceinline__ const float* vectors(u32 stage, int r) const {
    return reinterpret_cast<const float*>(ptx::dynamic_shared() + L::vectors(stage, r));
  }

  __device__ __forceinline__ bool any_in_warpgroup(bool condition) const {
    return ptx::sync_threads_or(1 + strip / 4, kWarpgroup, condition);
  }

  // Starts c = (the warpgroup's part of a stationary tensor) (the same-numbered streamed one)^T.
  __device__ __forceinline__ void gemm_nt(Fragment<L::kTile>& c, int tensor, u32 stage,
                                          int r) const {
    const u32 left =
        (base + L::stationary(pieces.slot, 0, 0, 0) + strip / 4 * 64 * L::kRowBytes) / 16;
#pragma unroll
    for (int channel = 0; channel < L::kWidth; channel += 16) {
      const int panel = channel / L::kPanelWidth, within = channel % L::kPanelWidth * sizeof(T);
      const u64 a = descriptor(left + (L::stationary(0, tensor, panel, r) + within) / 16);
      const u64 b = descriptor(streamed(stage, tensor, panel, r, within));
      if (channel == 0) {
        ptx::wgmma_shared<T, L::kTile, false>(c, a, b);
      } else {
        ptx::wgmma_shared<T, L::kTile, true>(c, a, b);
      }
    }
  }

  // Starts c += weights (a streamed tensor). Eight more columns in c receive the weights' sums.
  template <int J>
  __device__ __forceinline__ void gemm_nn(float (&c)[J][4], const OperandA<Mma, L::kTile>& weights,
                                          int tensor, u32 stage, int r) const {
#pragma unroll
    for (int panel = 0; panel < L::kPanels; ++panel) {
#pragma unroll
      for (int token = 0; token < L::kTile; token += 16) {
        const u32 start = streamed(stage, tensor, panel, r, token * L::kRowBytes);
        float (*part)[4] = c + panel * L::kPanelWidth / 8;
        if (8 * J > L::kWidth && panel == L::kPanels - 1) {
          // The descriptor's step to the columns past a panel leads to the ones.
          const u32 step = (base + L::kOnes) / 16 - start;
          ptx::wgmma_registers<T, L::kPanelWidth + 8>(part, weights + token / 8,
                                                      descriptor(start + step * 0x10000));
        } else {
          ptx::wgmma_registers<T, L::kPanelWidth>(part, weights + token / 8, descriptor(start));
        }
      }
    }
  }

  template <class Products>
  static __device__ __forceinline__ void issue(Products products) {
    ptx::wgmma_fence();
    products();
    ptx::wgmma_commit();
  }

  // Put off until now, so that the wait for its results to leave costs nothing.
  __device__ __forceinline__ void release_previous_piece() const {
    static_assert(L::kBuffers == 2, "the previous buffer is the other one");
    if (!holds_previous) return;
    ptx::wait_for_store_reads();
    auto previous = pieces;
    previous.slot ^= 1;
    ptx::barrier_arrive(previous.empty());
  }

  // The walk of a flat piece, which has no dots and no bias.
  template <class Mixes>
  __device__ __forceinline__ void stream_flat(Mixes mixes) {
    release_previous_piece();
#pragma unroll 1
    for (int i = 0; i < work.tiles; ++i, tiles.advance()) {
      tiles.wait_until_full();
      issue([&] { mixes(tiles.slot); });
      ptx::wgmma_wait<0>();
      tiles.release();
    }
  }

  // For a quick loop whose check has failed. The piece comes back as a careful one.
  __device__ __forceinline__ void have_piece_sent_again() const {
    L::work(pieces.slot).failed = true;
  }

  // Results leave through the stationary tensors' memory, once the warpgroup is done with it.
  __device__ __forceinline__ void begin_results() const { any_in_warpgroup(false); }

  // Each half of the strip has a factor. One that is not kept becomes zeros, whatever it held.
  __device__ __forceinline__ void put_result(int tensor, int r, const float (*c)[4],
                                             const float (&factor)[2],
                                             const bool (&kept)[2] = {true, true}) const {
    const auto word = [&](int j, int half) {
      const u32 pair = Mma::pair(c[j][2 * half] * factor[half], c[j][2 * half + 1] * factor[half]);
      return kept[half] ? pair : 0;
    };
#pragma unroll
    for (int j = 0; j < L::kWidth / 8; j += 2) {
      ptx::store_matrices(base + L::strip_chunk(pieces.slot, tensor, r, strip * kStrip, j),
                          word(j, 0), word(j, 1), word(j + 1, 0), word(j + 1, 1));
    }
  }

  // The copy engine drops what lies outside the tensor.
  template <int Tensors>
  __device__ __forceinline__ void send_results() const {
    ptx::fence_async_proxy();
    any_in_warpgroup(false);
    const WorkTile& piece = work.piece;
    if (!ptx::elected()) return;
    // Each warp takes every fourth box.
#pragma unroll
    for (int first = 0; first < L::kRows * Tensors * L::kPanels; first += 4) {
      const int box = first + strip % 4, r = box / (Tensors * L::kPanels);
      const int tensor = box / L::kPanels % Tensors, panel = box % L::kPanels,
                token = strip / 4 * 64;
      if (r >= piece.rows) break;
      ptx::store_box(&params.results[tensor],
                     {panel * L::kPanelWidth, piece.first_token + token, piece.head,
                      piece.first_row + r, piece.batch},
                     base + L::stationary(pieces.slot, tensor, panel, r) + token * L::kRowBytes);
    }
  }

 private:
  static __device__ __forceinline__ u64 descriptor(u32 low) {
    return ptx::matrix_descriptor<L::kRowBytes>(low);
  }

  // In units of 16 bytes, with all but the stage folded into one constant.
  __device__ __forceinline__ u32 streamed(u32 stage, int tensor, int panel, int r,
                                          u32 bytes) const {
    return (base + L::streamed(stage, 0, 0, 0)) / 16 +
           (L::streamed(0, tensor, panel, r) - L::kStreamed + bytes) / 16;
  }
};

}  // namespace evo::attention::sm90
