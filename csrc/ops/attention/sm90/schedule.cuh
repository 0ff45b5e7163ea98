// The pieces that fall to one persistent block.
#pragma once

#include "ops/attention/sm90/layout.cuh"

namespace evo::attention::sm90 {

template <class L>
struct Schedule {
  const AttentionParams& p;
  u32 round = 0;

  // Where the tiles divide the blocks, a block would meet the same tile in every round, and those
  // with the short last tile would finish early. So each round deals its pieces one block further.
  __device__ __forceinline__ bool next(WorkTile& piece) {
    const u32 turn = gridDim.x % p.grid.tiles == 0 ? round : 0;
    const u32 index = round * gridDim.x + (blockIdx.x + turn) % gridDim.x;
    if (index >= p.grid.work_tiles) return false;
    piece = find_work_tile(p, index, L::kTokens);
    ++round;
    return true;
  }

  // A kernel's code has usually left L2, and comes back a line at a time. So while a block waits
  // for its first piece, it runs one that has no rows, in a batch that does not exist. The first
  // warpgroup takes a tile of zeros, and the second goes straight to its results.
  __device__ __forceinline__ Work rehearsal() const {
    Work work{};
    work.piece.batch = p.batch;
    work.piece.first_token = (L::kKernel == Kernel::dkv ? p.keys : p.queries) - 1;
    work.tiles = 1;
    return work;
  }
};

}  // namespace evo::attention::sm90
