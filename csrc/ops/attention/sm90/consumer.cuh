// The consumer warpgroups' part that all three kernels share: taking tasks, issuing products on the
// tensors in shared memory, and the epilogue.
#pragma once

#include "ops/attention/sm90/block.cuh"

namespace evo::attention::sm90 {

template <class L>
struct Consumer : Pipelines<L> {
  using Mma = typename L::Mma;
  using Pipelines<L>::base;
  using Pipelines<L>::tasks;

  const HopperParams& params;
  const int strip = uniform_warp_index();
  // Descriptors count in 16 bytes. Dividing only once leaves each of them a sum with a constant.
  const u32 base16 = base / 16;
  Task task;
  bool holds_previous_task = false;

  __device__ __forceinline__ explicit Consumer(const HopperParams& all) : params(all) {}

  // The first stationary token of this warp's strip.
  __device__ __forceinline__ int strip_token() const {
    return task.work.first_token + strip * kStrip;
  }

  __device__ __forceinline__ int warpgroup() const { return strip / 4; }

  // Named barrier 0 belongs to __syncthreads().
  __device__ __forceinline__ bool any_in_warpgroup(bool condition) const {
    return ptx::sync_threads_or(1 + warpgroup(), kWarpgroup, condition);
  }

  // ---- Tasks

  // Calls `body()` for each task, with `task` set and its stationary tensors loaded.
  template <class Body>
  __device__ __forceinline__ void for_each_task(Body body) {
#pragma unroll 1
    for (;; tasks.advance(), holds_previous_task = true) {
      tasks.wait_until_full();
      task = L::task(tasks.stage);
      // The shuffles show the compiler that branches on these are uniform.
      task.tiles = __shfl_sync(kAllLanes, task.tiles, 0);
      task.mode = static_cast<Mode>(__shfl_sync(kAllLanes, static_cast<int>(task.mode), 0));
      if (task.mode == Mode::stop) break;
      if (task.mode == Mode::idle) {
        release_previous_task();
      } else {
        body();
      }
    }
    // Shared memory must outlive the last stores.
    ptx::wait_for_store_reads();
  }

  // A task's results leave from its own stage, which is free only once TMA has read them. So each
  // task releases the one before, by which time there is nothing to wait for.
  __device__ __forceinline__ void release_previous_task() const {
    static_assert(L::kTaskStages == 2, "the previous stage is the other one");
    if (!holds_previous_task) return;
    ptx::wait_for_store_reads();
    auto previous = tasks;
    previous.stage ^= 1;
    previous.empty_barrier().arrive();
  }

  // For a loop that failed its check. The work tile comes back in the next slower mode.
  __device__ __forceinline__ void request_retry() const { L::task(tasks.stage).failed = true; }

  __device__ __forceinline__ void report_wild_logits() const {
    L::task(tasks.stage).is_wild = true;
  }

  // ---- Operands and products, for row r of the streamed tile in `stage`

  __device__ __forceinline__ const float* vectors(u32 stage, int r) const {
    return reinterpret_cast<const float*>(ptx::dynamic_shared() + L::vectors(stage, r));
  }

  // Issues c = a b^T, where a is the warpgroup's part of stationary tensor `a_tensor`, and b is
  // streamed tensor `b_tensor`.
  __device__ __forceinline__ void gemm_nt(Fragment<L::kTile>& c, int a_tensor, int b_tensor,
                                          u32 stage, int r) const {
    const u32 origin = base16 + tasks.stage * (L::stationary(1, 0, 0, 0) / 16) +
                       warpgroup() * (kWarpgroupRows * L::kRowBytes / 16);
    const SwizzledMatrix a{origin, L::stationary(0, a_tensor, 0, r), L::kStationaryBox};
    Mma::gemm_nt(c, a, streamed(stage, b_tensor, r));
  }

  // Issues c += a b, where b is streamed tensor `b_tensor`. If c has eight more columns than b,
  // they add up a's rows.
  template <int J>
  __device__ __forceinline__ void gemm_nn(float (&c)[J][4], const OperandA<Mma, L::kTile>& a,
                                          int b_tensor, u32 stage, int r) const {
    Mma::gemm_nn(c, a, streamed(stage, b_tensor, r), base16 + L::kOnes / 16);
  }

  // A zero that the compiler cannot see, with which a value is made to wait for another.
  __device__ __forceinline__ u32 hidden_zero() const { return u32(params.attention.rows) >> 31; }

  // ---- Epilogue: begin_epilogue(), write_result() for each row, then store_results()

  // Results overwrite the stationary tensors, so the whole warpgroup must have finished with those.
  __device__ __forceinline__ void begin_epilogue() const { sync_warpgroup(); }

  // Writes c over the warp's strip of stationary tensor `tensor`. Each of the lane's two rows is
  // scaled by its factor, or becomes zeros if it is not kept, even where it holds NaN.
  __device__ __forceinline__ void write_result(int tensor, int r, const float (*c)[4],
                                               const float (&factor)[2],
                                               const bool (&kept)[2] = {true, true}) const {
    const auto word = [&](int j, int half) {
      const u32 pair = Mma::pair(c[j][2 * half] * factor[half], c[j][2 * half + 1] * factor[half]);
      return kept[half] ? pair : 0;
    };
#pragma unroll
    for (int j = 0; j < L::kWidth / 8; j += 2) {
      ptx::store_matrices(base + L::strip_chunk(tasks.stage, tensor, r, strip * kStrip, j),
                          word(j, 0), word(j, 1), word(j + 1, 0), word(j + 1, 1));
    }
  }

  // Starts the TMA stores. They drop tokens and channels that are out of bounds.
  template <int Tensors>
  __device__ __forceinline__ void store_results() const {
    static_assert(Tensors <= L::kTensors, "each result replaces a stationary tensor");
    ptx::fence_async_proxy();
    sync_warpgroup();
    const WorkTile& work = task.work;
    if (!ptx::elected()) return;
    // Each of the four warps takes every fourth box.
#pragma unroll
    for (int first = 0; first < L::kRows * Tensors * L::kPanels; first += 4) {
      const int box = first + strip % 4, r = box / (Tensors * L::kPanels);
      const int tensor = box / L::kPanels % Tensors, panel = box % L::kPanels;
      const int token = warpgroup() * kWarpgroupRows;
      if (r >= work.rows) break;
      ptx::store_box(&params.results[tensor],
                     {panel * Mma::kPanelWidth, work.first_token + token, work.head,
                      work.first_row + r, work.batch},
                     base + L::stationary(tasks.stage, tensor, panel, r) + token * L::kRowBytes);
    }
  }

 private:
  __device__ __forceinline__ void sync_warpgroup() const { any_in_warpgroup(false); }

  __device__ __forceinline__ SwizzledMatrix streamed(u32 stage, int tensor, int r) const {
    return {base16 + stage * ((L::streamed(1, 0, 0, 0) - L::kStreamed) / 16),
            L::streamed(0, tensor, 0, r), L::kStreamedBox};
  }
};

}  // namespace evo::attention::sm90
