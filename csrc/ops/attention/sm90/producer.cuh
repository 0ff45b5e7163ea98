// The producer warp, which loads each task's streamed tiles with TMA.
#pragma once

#include "ops/attention/sm90/block.cuh"

namespace evo::attention::sm90 {

template <class L>
struct Producer : Pipelines<L> {
  using Pipelines<L>::base;
  using Pipelines<L>::biases;
  using Pipelines<L>::producer_tasks;
  using Pipelines<L>::tiles;

  const HopperParams& params;

  __device__ __forceinline__ explicit Producer(const HopperParams& all) : params(all) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (;; producer_tasks.advance()) {
      producer_tasks.wait_until_full();
      const Task task = L::task(producer_tasks.stage);
      producer_tasks.empty_barrier().arrive();
      if (task.mode == Mode::stop) return;
      load_tiles(task);
    }
  }

 private:
  // Loads each tile as a stage comes free: both streamed tensors, the vectors and the bias.
  __device__ __forceinline__ void load_tiles(const Task& task) {
    constexpr u32 kTensorBytes = L::kPanels * L::kStreamedBox;
    constexpr u32 kStageBytes = 2 * kTensorBytes + L::kRows * L::kVectors * L::kVectorBytes +
                                kConsumerWarps * L::kBiasStripBytes;
    const WorkTile& work = task.work;
    const bool only_v = task.mode == Mode::fully_masked;
    // The forward kernel's quick loop multiplies by the mask, where the other loops add it.
    const bool as_factors = L::kKernel == Kernel::forward && task.mode == Mode::quick;
#pragma unroll 1
    for (int i = 0, token = task.begin; i < task.tiles; ++i, token += L::kTile, tiles.advance()) {
      tiles.wait_until_empty();
      if (ptx::elected()) {
        tiles.full_barrier().arrive_and_expect(only_v ? kTensorBytes : kStageBytes);
#pragma unroll
        for (int box = 0; box < 2 * L::kPanels; ++box) {
          const int tensor = box / L::kPanels, panel = box % L::kPanels;
          if (tensor == 0 && only_v) continue;
          ptx::load_box(base + L::streamed(tiles.stage, tensor, panel, 0), &params.streamed[tensor],
                        L::box(work, panel, token), tiles.full_barrier().address);
        }
        if (!only_v) {
          // Query terms differ from head to head, and masks do not.
          const int head = L::kKernel == Kernel::dkv ? work.head : 0;
          ptx::load_box(base + L::vectors(tiles.stage, 0), &params.vectors,
                        {token, as_factors ? kFactors : 0, head, work.first_row, work.batch},
                        tiles.full_barrier().address);
        }
      }
      if (only_v) continue;
      biases.wait_until_empty();
      if (ptx::elected()) {
        ptx::load_box(base + L::bias(biases.stage, 0), &params.bias,
                      {0, token / 16, work.first_token / kStrip, work.head, work.batch},
                      tiles.full_barrier().address);
      }
      biases.advance();
    }
  }
};

}  // namespace evo::attention::sm90
