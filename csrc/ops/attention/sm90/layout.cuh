// The shared memory of a Hopper block, and the rings through which its warps pass it on.
#pragma once

#include "device/ptx/sm90.cuh"
#include "ops/attention/sm90/tiling.h"
#include "ops/attention/work_tile.cuh"

namespace evo::attention::sm90 {

enum class Mode : int {
  quick,
  careful,
  fully_masked,  // every row is flat: only v is streamed
  pause,         // no piece: the scout is waiting to hear whether the last one failed
  stop,
};

// A piece, and what the scout found out about it.
struct Work {
  WorkTile piece;
  int begin, tiles;  // of the streamed tokens
  Mode mode;
  int failed;  // set by a consumer to have the piece sent again
};

// One side's place in a ring of Slots buffers. Each has a `full` and an `empty` barrier.
template <int Slots>
struct Ring {
  u32 barriers;
  u32 slot = 0, lap = 0;

  __device__ __forceinline__ u32 full() const { return barriers + 16 * slot; }
  __device__ __forceinline__ u32 empty() const { return full() + 8; }

  // Asked early, this hides the latency of a wait that would succeed.
  __device__ __forceinline__ bool is_full() const { return ptx::barrier_test(full(), lap); }

  __device__ __forceinline__ void wait_until_full() const { ptx::barrier_wait(full(), lap); }
  __device__ __forceinline__ void wait_until_empty() const { ptx::barrier_wait(empty(), lap ^ 1); }

  // Called by each consumer warp.
  __device__ __forceinline__ void release() const {
    __syncwarp();
    ptx::barrier_arrive_once(empty());
  }

  __device__ __forceinline__ void advance() {
    if (++slot == Slots) slot = 0, lap ^= 1;
  }
};

template <class Element, int Width, Kernel P, bool PackedBias>
struct Layout {
  using T = Element;
  static constexpr Kernel kKernel = P;
  static constexpr HopperTiling kTiling = hopper_tiling(Width, P);
  static constexpr int kWidth = Width, kRows = kTiling.rows, kTile = kTiling.tile;
  static constexpr int kStrips = kTiling.strips, kTokens = kTiling.tokens();
  static constexpr int kSets = kTiling.register_sets, kStages = kTiling.stages;
  static constexpr bool kPackedBias = PackedBias;
  static constexpr int kBiasStages = kTiling.bias_stages << PackedBias;
  static constexpr int kTensors = stationary_tensors(P), kVectors = streamed_vectors(P);
  static constexpr int kPanelWidth = panel_width(Width), kPanels = Width / kPanelWidth;
  static constexpr int kRowBytes = kPanelWidth * sizeof(T);
  // The next piece's stationary tensors arrive while this piece's are in use.
  static constexpr int kBuffers = 2;

  static constexpr u32 kStationaryBox = kRows * kTokens * kRowBytes;
  static constexpr u32 kStreamedBox = kRows * kTile * kRowBytes;
  static constexpr u32 kVectorBytes = 4 * kTile, kBiasStripBytes = 4 * kStrip * kTile >> PackedBias;
  static constexpr u32 kOnesBytes = 16 * kRowBytes;
  static_assert(kTile * kRowBytes % 1024 == 0, "each row's tile must start a swizzle pattern");

  // Offsets in bytes.
  static constexpr u32 kStreamed = kBuffers * kTensors * kPanels * kStationaryBox;
  static constexpr u32 kBias = kStreamed + kStages * 2 * kPanels * kStreamedBox;
  static constexpr u32 kOnes = kBias + kBiasStages * kStrips * kBiasStripBytes;
  static constexpr u32 kVectorArea = kOnes + kOnesBytes;
  static constexpr u32 kQueryTermArea = kVectorArea + kStages * kRows * kVectors * kVectorBytes;
  static constexpr u32 kBarriers = kQueryTermArea + kTiling.query_term_bytes;
  static constexpr int kSlots = 2 * kBuffers + kStages + kBiasStages + 1;
  static constexpr u32 kWork = kBarriers + 16 * kSlots;
  static_assert(kWork + kBuffers * sizeof(Work) <= kTiling.shared_bytes,
                "the launcher reserves less");

  static __device__ __forceinline__ u32 stationary(u32 buffer, int tensor, int panel, int r) {
    return ((buffer * kTensors + tensor) * kPanels + panel) * kStationaryBox +
           r * kTokens * kRowBytes;
  }
  static __device__ __forceinline__ u32 streamed(u32 stage, int tensor, int panel, int r) {
    return kStreamed + ((stage * 2 + tensor) * kPanels + panel) * kStreamedBox +
           r * kTile * kRowBytes;
  }
  static __device__ __forceinline__ u32 bias(u32 stage, int strip) {
    return kBias + (stage * kStrips + strip) * kBiasStripBytes;
  }
  static __device__ __forceinline__ u32 vectors(u32 stage, int r) {
    return kVectorArea + (stage * kRows + r) * kVectors * kVectorBytes;
  }
  static __device__ __forceinline__ ptx::Coordinates corner(const WorkTile& piece, int panel,
                                                            int token) {
    return {panel * kPanelWidth, token, piece.head, piece.first_row, piece.batch};
  }
  // The lane's address for moving columns j and j + 1 of a stationary strip as four 8x8 matrices.
  static __device__ __forceinline__ u32 strip_chunk(u32 buffer, int tensor, int r, int first_token,
                                                    int j) {
    const u32 lane = PlainLanes::lane(), row = lane % 16 * kRowBytes;
    const u32 chunk = j % (kPanelWidth / 8) + lane / 16, swizzle = row / 128 % (kRowBytes / 16);
    return stationary(buffer, tensor, 8 * j / kPanelWidth, r) + first_token * kRowBytes + row +
           16 * (chunk ^ swizzle);
  }
  static __device__ __forceinline__ float* query_terms(u32 buffer, int r) {
    return reinterpret_cast<float*>(ptx::dynamic_shared() + kQueryTermArea) +
           (buffer * kRows + r) * kQueryTerms * kTokens;
  }
  static __device__ __forceinline__ Work& work(u32 buffer) {
    return reinterpret_cast<Work*>(ptx::dynamic_shared() + kWork)[buffer];
  }
};

// What each warp keeps.
template <class L>
struct Rings {
  const u32 base = ptx::shared_address(ptx::dynamic_shared());
  Ring<L::kBuffers> pieces{base + L::kBarriers};
  // The same Work, for the producer, which does not wait for the stationary tensors.
  Ring<L::kBuffers> orders{pieces.barriers + 16 * L::kBuffers};
  Ring<L::kStages> tiles{orders.barriers + 16 * L::kBuffers};
  // A bias arrives with its tile, on that ring's `full` barrier.
  Ring<L::kBiasStages> biases{tiles.barriers + 16 * L::kStages};
  // For the query pass's `out` and `dout`, on their way to the warp that finds the deltas.
  Ring<1> borrowed{biases.barriers + 16 * L::kBiasStages};

  // Called by the whole block, which must then fence and synchronise.
  __device__ __forceinline__ void create() const {
    if (threadIdx.x >= L::kSlots) return;
    const u32 full = pieces.barriers + 16 * threadIdx.x;
    const bool of_pieces = full < orders.barriers, of_orders = full < tiles.barriers;
    // A piece waits for each lane of the scout and, in the query pass, of the deltas' warp.
    ptx::barrier_init(full, !of_pieces ? 1 : L::kKernel == Kernel::dq ? 64 : 32);
    // Each thread that reads a Work releases it. Warps release the other buffers.
    ptx::barrier_init(full + 8, of_pieces ? 32 * L::kStrips : of_orders ? 32 : L::kStrips);
  }

  // Called by one thread.
  __device__ __forceinline__ void load_stationary(int room, const TensorMap& map,
                                                  const WorkTile& piece, u32 barrier) const {
#pragma unroll
    for (int panel = 0; panel < L::kPanels; ++panel) {
      ptx::load_box(base + L::stationary(pieces.slot, room, panel, 0), &map,
                    L::corner(piece, panel, piece.first_token), barrier);
    }
  }
};

}  // namespace evo::attention::sm90
