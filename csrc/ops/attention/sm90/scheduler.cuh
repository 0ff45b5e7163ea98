// The scheduler warp's part that all three kernels share: the order of the work tiles, and retries.
//
// It runs one task ahead of the consumers, so they never wait for it to read the masks' summaries.
#pragma once

#include "ops/attention/sm90/block.cuh"

namespace evo::attention::sm90 {

// The work tiles of one persistent block. In each round, every block of the grid takes one.
template <class L>
struct WorkTileOrder {
  const AttentionParams& p;
  u32 round = 0;

  // If the number of blocks is a multiple of the tiles in a sequence, a block would get the same
  // tile in every round, and those with the short last tile would finish early. So each round then
  // shifts the assignment by one block.
  __device__ __forceinline__ bool next(WorkTile& work) {
    const u32 shift = gridDim.x % p.grid.tiles == 0 ? round : 0;
    const u32 index = round * gridDim.x + (blockIdx.x + shift) % gridDim.x;
    if (index >= p.grid.work_tiles) return false;
    work = find_work_tile(p, index, L::kTokens);
    ++round;
    return true;
  }
};

template <class L>
struct Scheduler : Pipelines<L> {
  using Pipelines<L>::producer_tasks;
  using Pipelines<L>::tasks;

  // The dq kernel knows beforehand whether its quick loop will do.
  static constexpr bool kMayFail = L::kKernel != Kernel::dq;

  const HopperParams& params;
  const AttentionParams& p = params.attention;
  // Heads, modulo 32, in which each loop has failed. Their values are likely to stay large.
  u32 failed_quickly = 0, failed_steadily = 0;
  // After one failure, each other head must show in the steady loop that it suits the quick one.
  u32 seen_steadily = 0;

  __device__ __forceinline__ explicit Scheduler(const HopperParams& all) : params(all) {}

  // Sends out the block's tasks. For each work tile, `Plan` chooses the mode and the tiles.
  template <void Plan(const Scheduler&, Task&)>
  __device__ __forceinline__ void run() {
    WorkTileOrder<L> order{p};
    bool last_may_fail = false;
#pragma unroll 1
    for (int sent = 0;; ++sent) {
      tasks.wait_until_empty(), producer_tasks.wait_until_empty();
      Task task{};
      // The stage still holds the task before last, which has ended.
      const Task& ended = L::task(tasks.stage);
      if (kMayFail && sent >= L::kTaskStages) learn_from(ended);
      if (sent == 0) {
        task = warm_up_task();
      } else if (kMayFail && sent >= L::kTaskStages && ended.failed) {
        task.work = ended.work;
      } else if (!order.next(task.work)) {
        task.mode = last_may_fail ? Mode::idle : Mode::stop;
      }
      if (task.work.rows > 0) Plan(*this, task);
      send(task);
      if (task.mode == Mode::stop) return;
      last_may_fail = kMayFail && (task.mode == Mode::quick ||
                                   (task.mode == Mode::steady && L::kKernel == Kernel::forward));
    }
  }

  // Starts loading all the stationary tensors.
  __device__ __forceinline__ void load_stationary_tensors(const WorkTile& work) const {
    if (!ptx::elected()) return;
    tasks.full_barrier().expect(L::kTensors * L::kPanels * L::kStationaryBox);
#pragma unroll
    for (int tensor = 0; tensor < L::kTensors; ++tensor) {
      this->load_stationary(tensor, params.stationary[tensor], work, tasks.full_barrier());
    }
  }

  // A retry always gets a slower one, since its head has failed.
  __device__ __forceinline__ Mode fastest_mode(bool suits_quick, bool suits_steady,
                                               const WorkTile& work) const {
    const u32 head = 1u << work.head % 32;
    if (!suits_steady || (failed_steadily & head)) return Mode::careful;
    const bool is_trusted = !failed_quickly || (seen_steadily & ~failed_quickly & head);
    return suits_quick && is_trusted ? Mode::quick : Mode::steady;
  }

 private:
  __device__ __forceinline__ void learn_from(const Task& ended) {
    const u32 head = 1u << ended.work.head % 32;
    if (ended.failed || ended.is_wild) failed_quickly |= head;
    if (ended.mode != Mode::steady) return;
    seen_steadily |= head;
    if (ended.failed) failed_steadily |= head;
  }

  // Hands the task to the producer and the consumers.
  __device__ __forceinline__ void send(const Task& task) {
    __syncwarp();
    if (ptx::elected()) {
      L::task(tasks.stage) = task;
      producer_tasks.full_barrier().arrive();
    }
    tasks.full_barrier().arrive();
    tasks.advance(), producer_tasks.advance();
  }

  // A kernel's code has usually left L2 since its last launch, and is fetched a line at a time. So
  // while a block waits for its first inputs, it runs a work tile that has no rows. Its batch is
  // out of bounds, so TMA loads zeros. Its first token is the last of the sequence, so one
  // warpgroup fetches the main loop while the other skips ahead to the epilogue.
  __device__ __forceinline__ Task warm_up_task() const {
    Task task{};
    task.work.batch = p.batch;
    task.work.first_token = (L::kKernel == Kernel::dkv ? p.keys : p.queries) - 1;
    task.tiles = 1;
    return task;
  }
};

// The streamed tokens that a task has to visit, from the start of a tile.
template <class L>
struct StreamedRange {
  int begin, end;

  static __device__ __forceinline__ StreamedRange of(const KeyRange& keys) {
    const int begin = keys.begin / L::kTile * L::kTile;
    return {begin, keys.begin < keys.end ? keys.end : begin};
  }

  __device__ __forceinline__ void assign_to(Task& task) const {
    task.begin = begin;
    task.tiles = ceil_div(end - begin, L::kTile);
  }
};

}  // namespace evo::attention::sm90
