// What the backward needs to know about each query. Spare warps of the query pass find it a piece
// ahead, and leave it in shared memory for their consumers and in the workspace for the key pass.
#pragma once

#include "device/ptx/sm75.cuh"
#include "device/ptx/sm80.cuh"
#include "ops/attention/gradient.cuh"
#include "ops/attention/sm90/schedule.cuh"

namespace evo::attention::sm90 {

// The two places of one row's handover.
template <class L>
struct QueryTermRow {
  float *shared, *global;
  int step, room;

  __device__ __forceinline__ QueryTermRow(const AttentionParams& p, const WorkTile& piece,
                                          u32 buffer, int r)
      : shared(L::query_terms(buffer, r)),
        global(p.query_terms + piece.head_index(p, r) * kQueryTerms * p.padded_queries +
               piece.first_token),
        step(p.padded_queries),
        room(r < piece.rows ? p.padded_queries - piece.first_token : 0) {}

  __device__ __forceinline__ void put(QueryTerm what, int token, float value) const {
    shared[what * L::kTokens + token] = value;
    if (token < room) global[what * step + column_order(token)] = value;
  }
};

// Hands over each shift and residual, and says whether any query is unusual. Called by a warp.
template <class L>
__device__ __forceinline__ bool share_statistics(const AttentionParams& p, const WorkTile& piece,
                                                 u32 buffer) {
  const int lane = PlainLanes::lane();
  const int last = min(piece.first_token + lane % 8 * kStrip, p.queries - 1);
  ptx::prefetch_line(saved_statistics(p, piece, min(lane / 8, piece.rows - 1)) + last);
  bool any_needs_residual = false;
#pragma unroll 1
  for (int r = 0; r < L::kRows; ++r) {
    float2 saved[L::kTokens / 32];
#pragma unroll
    for (int i = 0; i < L::kTokens / 32; ++i) {
      saved[i] = read_statistics(p, piece, r, piece.first_token + 32 * i + lane);
    }
    const QueryTermRow<L> row(p, piece, buffer, r);
    bool needs_residual = false;
#pragma unroll
    for (int i = 0; i < L::kTokens / 32; ++i) {
      const Normaliser normaliser(saved[i], false);
      row.put(kShift, 32 * i + lane, normaliser.shift);
      row.put(kResidual, 32 * i + lane, normaliser.residual);
      needs_residual |= normaliser.needs_residual;
    }
    needs_residual = __any_sync(kAllLanes, needs_residual);
    if (lane < L::kStrips && lane * kStrip < row.room) {
      p.needs_residual[(piece.head_index(p, r) * p.padded_queries + piece.first_token) / kStrip +
                       lane] = needs_residual;
    }
    any_needs_residual |= needs_residual;
  }
  return any_needs_residual;
}

// The warp that finds each delta. `out` borrows the room of q, which is loaded afterwards.
template <class L>
struct DeltaFinder : Rings<L> {
  using Rings<L>::borrowed;
  using Rings<L>::pieces;

  const HopperParams& params;
  const AttentionParams& p = params.attention;

  __device__ __forceinline__ explicit DeltaFinder(const HopperParams& all) : params(all) {}

  __device__ __forceinline__ void run() {
    constexpr u32 kTensorBytes = L::kPanels * L::kStationaryBox;
    Schedule<L> schedule{p};
    // The rehearsal needs nothing.
    ptx::barrier_arrive(pieces.full()), pieces.advance();
#pragma unroll 1
    for (WorkTile piece; schedule.next(piece); pieces.advance(), borrowed.advance()) {
      pieces.wait_until_empty();
      if (ptx::elected()) {
        ptx::barrier_arrive_and_expect(borrowed.full(), 2 * kTensorBytes);
        this->load_stationary(0, params.results[1], piece, borrowed.full());
        this->load_stationary(1, params.stationary[1], piece, borrowed.full());
#pragma unroll
        for (int panel = 0; panel < L::kPanels; ++panel) {
          ptx::prefetch_box(&params.stationary[0], L::corner(piece, panel, piece.first_token));
        }
      }
      borrowed.wait_until_full();
#pragma unroll 1
      for (int r = 0; r < L::kRows; ++r) {
        const QueryTermRow<L> row(p, piece, pieces.slot, r);
#pragma unroll 2
        for (int token = 0; token < L::kTokens; token += kStrip) find_deltas(row, r, token);
      }
      ptx::fence_async_proxy();
      __syncwarp();
      if (ptx::elected()) {
        ptx::barrier_expect(pieces.full(), kTensorBytes);
        this->load_stationary(0, params.stationary[0], piece, pieces.full());
      }
      ptx::barrier_arrive(pieces.full());
    }
    // For the scout's last Work, which stops the consumers.
    pieces.wait_until_empty();
    ptx::barrier_arrive(pieces.full());
  }

 private:
  // The diagonal of dout out^T for one strip.
  __device__ __forceinline__ void find_deltas(const QueryTermRow<L>& row, int r, int first) const {
    const int lane = PlainLanes::lane(), g = lane / 4;
    float products[2][4] = {};
#pragma unroll
    for (int j = 0; j < L::kWidth / 8; j += 2) {
      u32 out[4], dout[4];
      ptx::load_matrices(out, ptx::dynamic_shared() + L::strip_chunk(pieces.slot, 0, r, first, j));
      ptx::load_matrices(dout, ptx::dynamic_shared() + L::strip_chunk(pieces.slot, 1, r, first, j));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::mma_m16n8k16<typename L::T>(products[half], dout, out[half], out[half + 2]);
      }
    }
    if (lane % 4 != g / 2) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row.put(kDelta, first + g + 8 * half,
              g % 2 ? products[half][2 * half + 1] : products[half][2 * half]);
    }
  }
};

}  // namespace evo::attention::sm90
