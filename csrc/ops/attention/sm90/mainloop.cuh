// The software pipeline in which a consumer warpgroup goes through each row of each streamed tile.
#pragma once

#include "ops/attention/sm90/consumer.cuh"

namespace evo::attention::sm90 {

// What happens to row r of the tile in `stage`, in four steps. A kernel gives a lambda for each,
// whose first parameter names the step. `set` picks one of the kernel's sets of registers.
struct LoadVectors {};  // (stage, r): reads from shared memory what Compute needs first
struct FirstGemms {};   // (set, stage, r): issues the products of stationary and streamed tensors
struct Compute {};      // (set, stage, r): turns those into the A operand of the last product
struct LastGemm {};     // (set, stage, r): issues the product that adds to the results
// In a loop with two kinds of steps, (): whether the second takes over. Asked after each tile of
// the first, and the whole warpgroup must agree.
struct HandsOver {};

// The lambdas as overloads of one call, so their order does not matter.
template <class... Lambdas>
struct Steps : Lambdas... {
  using Lambdas::operator()...;
};
template <class... Lambdas>
Steps(Lambdas...) -> Steps<Lambdas...>;

// A row's LastGemm is issued together with a later row's FirstGemms. The very first has no row
// behind it and must add nothing, so the A operands must start as zeros.
template <class L>
struct Mainloop {
  using Tiles = Pipeline<L::kTileStages>;
  static constexpr int kLastRow = L::kRows - 1;

  Consumer<L>& c;
  // The warp's strip of the current tile's bias, which serves every row.
  Fragment<L::kTile>& bias;
  Tiles& tiles = c.tiles;
  Pipeline<L::kBiasStages>& biases = c.biases;

  template <int Sets, class AllSteps, class... LaterSteps>
  __device__ __forceinline__ void run(int stationary_tokens, AllSteps steps, LaterSteps... later) {
    static_assert(Sets == 1 || Sets == 2, "there are two schedules");
    static_assert(L::kRows % Sets == 0, "a row must use the same set in every tile");
    if (c.task.tiles == 0 ||
        c.task.work.first_token + c.warpgroup() * kWarpgroupRows >= stationary_tokens) {
      return skip_tiles();
    }
    Tiles previous = tiles;
    if constexpr (Sets == 1) {
      run_with_one_set(previous, steps, later...);
    } else {
      run_with_two_sets(previous, steps, later...);
    }
    issue_wgmmas([&] { steps(LastGemm{}, kLastRow % Sets, previous.stage, kLastRow); });
    ptx::wgmma_wait<0>();
    previous.release();
  }

 private:
  template <class Body, class AllSteps, class... LaterSteps>
  __device__ __forceinline__ void for_each_tile(int i, Body body, AllSteps& steps,
                                                LaterSteps&... later) {
#pragma unroll 1
    for (; i < c.task.tiles; ++i) {
      body(i, steps);
      if constexpr (sizeof...(later) > 0) {
        if (steps(HandsOver{})) return for_each_tile(i + 1, body, later...);
      }
    }
  }

  // Products and arithmetic take turns. Compute must wait for the products itself, which lets it
  // start on one while another still runs.
  template <class... Kinds>
  __device__ __forceinline__ void run_with_one_set(Tiles& previous, Kinds&... kinds) {
    // With one row, a tile ahead would have to be there before the one behind is released.
    constexpr bool kLoadsAhead = L::kRows > 1;
    bool arrived = false;
    if (kLoadsAhead) tiles.wait_until_full(), load_bias(L::bias(biases.stage, c.strip));
    const auto body = [&](int i, auto& steps) {
      if constexpr (!kLoadsAhead) {
        if (!arrived) tiles.wait_until_full();
        load_bias(L::bias(biases.stage, c.strip));
      }
      const bool more = i + 1 < c.task.tiles;
      Tiles next = tiles;
      next.advance();
#pragma unroll
      for (int r = 0; r <= kLastRow; ++r) {
        steps(LoadVectors{}, tiles.stage, r);
        issue_wgmmas([&] {
          steps(FirstGemms{}, 0, tiles.stage, r);
          steps(LastGemm{}, 0, r > 0 ? tiles.stage : previous.stage, r > 0 ? r - 1 : kLastRow);
        });
        if (r == kLastRow - kLoadsAhead) arrived = next.is_full();
        if (kLoadsAhead && r == kLastRow && more && !arrived) next.wait_until_full();
        steps(Compute{}, 0, tiles.stage, r);
        if (kLoadsAhead && r == kLastRow) load_next_bias(more);
        if (r == 0) release_bias(), release_previous(previous, i);
      }
      previous = tiles;
      tiles = next;
    };
    for_each_tile(0, body, kinds...);
  }

  // While row r is computed in one set, the tensor cores use the other for the first products of
  // row r + 1 and the last product of row r - 1.
  template <class AllSteps, class... LaterSteps>
  __device__ __forceinline__ void run_with_two_sets(Tiles& previous, AllSteps& first,
                                                    LaterSteps&... later) {
    // Releasing the bias stalls until its loads have finished, so it is best done a row later. But
    // a single stage has to be released at once, or its refill would come too late.
    constexpr bool kReleaseAtOnce = L::kBiasStages == 1;
    tiles.wait_until_full();
    load_bias(L::bias(biases.stage, c.strip));
    first(LoadVectors{}, tiles.stage, 0);
    issue_wgmmas([&] { first(FirstGemms{}, 0, tiles.stage, 0); });
    if (kReleaseAtOnce) release_bias();
    ptx::wgmma_wait<0>();

    const auto body = [&](int i, auto& steps) {
      // The last tile has no next one to work ahead on, so it uses its own stage again and drops
      // the results. A branch would stop the compiler from interleaving that work with Compute.
      const bool more = i + 1 < c.task.tiles;
      Tiles next = tiles;
      if (more) next.advance();
      bool arrived = false;
#pragma unroll
      for (int r = 0; r <= kLastRow; ++r) {
        const u32 stage_ahead = r < kLastRow ? tiles.stage : next.stage;
        const int row_ahead = r < kLastRow ? r + 1 : 0;
        if (r == kLastRow && !arrived) next.wait_until_full();
        issue_wgmmas([&] {
          steps(FirstGemms{}, (r + 1) % 2, stage_ahead, row_ahead);
          steps(LastGemm{}, (r + 1) % 2, r > 0 ? tiles.stage : previous.stage,
                r > 0 ? r - 1 : kLastRow);
        });
        steps(Compute{}, r % 2, tiles.stage, r);
        steps(LoadVectors{}, stage_ahead, row_ahead);
        if (r == kLastRow - 1) arrived = next.is_full();
        if (r == kLastRow) load_next_bias(more);
        ptx::wgmma_wait<0>();
        if (kReleaseAtOnce ? r == kLastRow && more : r == 0) release_bias();
        if (r == 0) release_previous(previous, i);
      }
      previous = tiles;
      tiles.advance();
    };
    for_each_tile(0, body, first, later...);
  }

  // A warpgroup with nothing to compute must still release every stage, or the producer would hang.
  __device__ __forceinline__ void skip_tiles() {
    c.release_previous_task();
#pragma unroll 1
    for (int i = 0; i < c.task.tiles; ++i, tiles.advance(), biases.advance()) {
      tiles.wait_until_full();
      tiles.release();
      biases.release();
    }
  }

  // Called after a tile's first row, when the last product of the tile before it has finished.
  __device__ __forceinline__ void release_previous(const Tiles& previous, int tile) const {
    tile > 0 ? previous.release() : c.release_previous_task();
  }

  __device__ __forceinline__ void load_bias(u32 offset) {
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

  // After the last tile it reads memory that is not being refilled, which spares a branch.
  __device__ __forceinline__ void load_next_bias(bool exists) {
    load_bias(exists ? L::bias(biases.stage, c.strip) : L::streamed(tiles.stage, 0, 0, 0));
  }

  // An arrival does not wait for earlier loads, and loads can queue behind wgmma's reads for so
  // long that TMA refills the stage first. So the barrier's address is made to depend on every
  // load, through a hidden zero. A fence would be slower, since it would also
  // wait for the bias gradient's atomic adds.
  __device__ __forceinline__ void release_bias() {
    u32 bits = 0;
#pragma unroll
    for (int j = 0; j < L::kTile / 8; j += 1 + L::kPackedBias) bits |= __float_as_uint(bias[j][0]);
    __syncwarp();
    ptx::barrier_arrive_once(biases.empty_barrier().address + (bits & c.hidden_zero()));
    biases.advance();
  }
};

}  // namespace evo::attention::sm90
