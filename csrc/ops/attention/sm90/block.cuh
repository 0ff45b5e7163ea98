// What the warps of a Hopper block share: their roles, their shared memory and their pipelines.
#pragma once

#include "device/mma/sm90.cuh"
#include "device/pipeline.cuh"
#include "ops/attention/sm90/tiling.h"
#include "ops/attention/work_tile.cuh"

namespace evo::attention::sm90 {

// ---- Roles

// The first two warpgroups are the consumers, with a strip for each warp. The third has the rest.
constexpr int kConsumerWarps = 8;
constexpr int kProducerWarp = 8, kSchedulerWarp = 9, kFirstSpareWarp = 10, kSpareWarps = 2;

// The third warpgroup needs few registers, and gives the others to the consumers.
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
static_assert((kProducerRegisters + 2 * kConsumerRegisters) * kWarpgroup <= 65536,
              "an SM has 64K registers");

// ---- Tasks

enum class Mode : int {
  quick,
  steady,  // for any mask and any size of logit, but with few of the careful loop's steps
  careful,
  fully_masked,  // every row is, so only v is streamed
  idle,          // no work is left, but the previous task may still fail and come back
  stop,
};

// A work tile, and how the scheduler warp wants it computed.
struct Task {
  WorkTile work;
  int begin, tiles;  // the first streamed token, and the number of tiles from there
  Mode mode;
  int failed;   // set by a consumer whose loop failed, to have the work tile sent again
  int is_wild;  // set by one whose steady loop met logits that the quick loop could not take
};

// ---- Shared memory

template <class Element, int Width, Kernel K, bool PackedBias>
struct Layout {
  using T = Element;
  using Mma = WarpgroupMma<T, Width>;
  static constexpr Kernel kKernel = K;
  static constexpr HopperTiling kTiling = hopper_tiling(Width, K);
  static constexpr int kWidth = Width, kRows = kTiling.rows, kTile = kTiling.tile;
  static constexpr int kTokens = kTiling.tokens(), kSets = kTiling.register_sets;
  static constexpr int kTensors = stationary_tensors(K), kVectors = streamed_vectors(K);
  static constexpr int kPanels = Mma::kPanels, kRowBytes = Mma::kRowBytes;
  static constexpr bool kPackedBias = PackedBias;
  static_assert(kTiling.strips == kConsumerWarps, "each consumer warp holds one strip");
  static_assert(kTiling.threads == 32 * (kFirstSpareWarp + kSpareWarps), "each warp has a role");

  // With two task stages, the next task's stationary tensors arrive while this one's are in use.
  static constexpr int kTaskStages = 2, kTileStages = kTiling.stages;
  static constexpr int kBiasStages = kTiling.bias_stages << PackedBias;
  static constexpr int kAllStages = 2 * kTaskStages + kTileStages + kBiasStages + 1;

  // Sizes in bytes. A box is what one TMA instruction moves: one panel of a tensor, for all rows.
  static constexpr u32 kStationaryBox = kRows * kTokens * kRowBytes;
  static constexpr u32 kStreamedBox = kRows * kTile * kRowBytes;
  static constexpr u32 kVectorBytes = 4 * kTile, kBiasStripBytes = 4 * kStrip * kTile >> PackedBias;
  static constexpr u32 kOnesBytes = 16 * kRowBytes;
  static_assert(kTile * kRowBytes % 1024 == 0 && kWarpgroupRows * kRowBytes % 1024 == 0,
                "each operand of a wgmma must start a swizzle pattern");

  // Where each area starts, in bytes. The stationary tensors come first.
  static constexpr u32 kStreamed = kTaskStages * kTensors * kPanels * kStationaryBox;
  static constexpr u32 kBias = kStreamed + kTileStages * 2 * kPanels * kStreamedBox;
  static constexpr u32 kOnes = kBias + kBiasStages * kConsumerWarps * kBiasStripBytes;
  static_assert(kOnes > kStreamed && kOnes % 1024 == 0, "the ones act as one more panel of v");
  static constexpr u32 kVectorArea = kOnes + kOnesBytes;
  static_assert(kBias % 128 == 0 && kVectorArea % 128 == 0 && kVectorBytes % 128 == 0,
                "TMA writes to multiples of 128 bytes");
  static constexpr u32 kQueryTermArea = kVectorArea + kTileStages * kRows * kVectors * kVectorBytes;
  static constexpr u32 kBarriers = kQueryTermArea + kTiling.query_term_bytes;
  static_assert(kBarriers % 8 == 0, "an mbarrier is an aligned 64-bit word");
  static constexpr u32 kTasks = kBarriers + kStageBarrierBytes * kAllStages;
  static_assert(kTasks + kTaskStages * sizeof(Task) <= kTiling.shared_bytes,
                "hopper_tiling() reserves too little");

  // Offsets into the areas. `r` counts the rows of a work tile.
  static __device__ __forceinline__ u32 stationary(u32 stage, int tensor, int panel, int r) {
    return ((stage * kTensors + tensor) * kPanels + panel) * kStationaryBox +
           r * kTokens * kRowBytes;
  }
  static __device__ __forceinline__ u32 streamed(u32 stage, int tensor, int panel, int r) {
    return kStreamed + ((stage * 2 + tensor) * kPanels + panel) * kStreamedBox +
           r * kTile * kRowBytes;
  }
  static __device__ __forceinline__ u32 bias(u32 stage, int strip) {
    return kBias + (stage * kConsumerWarps + strip) * kBiasStripBytes;
  }
  static __device__ __forceinline__ u32 vectors(u32 stage, int r) {
    return kVectorArea + (stage * kRows + r) * kVectors * kVectorBytes;
  }

  // The lane's offset for ldmatrix or stmatrix on column groups j and j + 1 of a stationary strip.
  static __device__ __forceinline__ u32 strip_chunk(u32 stage, int tensor, int r, int first_token,
                                                    int j) {
    return Mma::lane_address(
        stationary(stage, tensor, 8 * j / Mma::kPanelWidth, r) + first_token * kRowBytes, j);
  }

  static __device__ __forceinline__ float* query_terms(u32 stage, int r) {
    return reinterpret_cast<float*>(ptx::dynamic_shared() + kQueryTermArea) +
           (stage * kRows + r) * kQueryTerms * kTokens;
  }
  static __device__ __forceinline__ Task& task(u32 stage) {
    return reinterpret_cast<Task*>(ptx::dynamic_shared() + kTasks)[stage];
  }

  // Where a box of q, k, v or the like starts in its tensor map.
  static __device__ __forceinline__ ptx::Coordinates box(const WorkTile& work, int panel,
                                                         int token) {
    return {panel * Mma::kPanelWidth, token, work.head, work.first_row, work.batch};
  }
};

// ---- Pipelines

// A warp's position in each of the block's pipelines. Every role derives from this.
template <class L>
struct Pipelines {
  const u32 base = ptx::shared_address(ptx::dynamic_shared());
  // Scheduler to consumers: a Task and its stationary tensors.
  Pipeline<L::kTaskStages> tasks{base + L::kBarriers};
  // Scheduler to producer: the same Task, without the wait for those tensors.
  Pipeline<L::kTaskStages> producer_tasks{tasks.barriers_end()};
  // Producer to consumers: a tile of both streamed tensors, and its vectors.
  Pipeline<L::kTileStages> tiles{producer_tasks.barriers_end()};
  // The tile's bias. It is large, so it has stages of its own, which consumers release as soon as
  // it is in their registers. Its bytes count towards the tile's full barrier.
  Pipeline<L::kBiasStages> biases{tiles.barriers_end()};
  // In the dq kernel, TMA to the delta warp: `out` and `dout`.
  Pipeline<1> delta_inputs{biases.barriers_end()};

  // Each thread initialises one stage's barriers. The block must then fence and synchronise.
  __device__ __forceinline__ void init_barriers() const {
    static_assert(L::kAllStages <= L::kTiling.threads, "a thread for each stage");
    if (threadIdx.x >= L::kAllStages) return;
    const Pipeline<1> own{tasks.barriers + kStageBarrierBytes * threadIdx.x};
    const bool in_tasks = own.barriers < producer_tasks.barriers;
    const bool holds_task = own.barriers < tiles.barriers;
    // A task is full once each lane of the scheduler warp, and of any delta warp, has arrived.
    own.full_barrier().init(!in_tasks ? 1 : L::kKernel == Kernel::dq ? 64 : 32);
    // Each thread that reads a Task releases it. The other stages are released by whole warps.
    own.empty_barrier().init(in_tasks ? 32 * kConsumerWarps : holds_task ? 32 : kConsumerWarps);
  }

  // Starts loading a work tile of `map` as the current task stage's stationary tensor `tensor`.
  // Called by one thread.
  __device__ __forceinline__ void load_stationary(int tensor, const TensorMap& map,
                                                  const WorkTile& work, Barrier barrier) const {
#pragma unroll
    for (int panel = 0; panel < L::kPanels; ++panel) {
      ptx::load_box(base + L::stationary(tasks.stage, tensor, panel, 0), &map,
                    L::box(work, panel, work.first_token), barrier.address);
    }
  }
};

// Brings the producer's tensor maps into cache while the block sets up.
__device__ __forceinline__ void prefetch_tensor_maps(const HopperParams& params) {
  if (threadIdx.x == 0) {
    ptx::prefetch_map(&params.streamed[0]), ptx::prefetch_map(&params.streamed[1]);
    ptx::prefetch_map(&params.vectors), ptx::prefetch_map(&params.bias);
  }
}

}  // namespace evo::attention::sm90
