// Ampere's Slabs. See tile.cuh.
#pragma once

#include "ops/fused/strip.cuh"

namespace evo::fused {

// The whole block copies the next slab while it multiplies by this one.
template <class T, int Channels, Kernel Which>
class Slabs {
  static constexpr int kThreads = shape_of(kFeatures, Which, Channels, sizeof(T)).threads;
  static constexpr int kBytes = slab_bytes(Channels, sizeof(T));

 public:
  __device__ __forceinline__ Slabs(const Params& params, int passes)
      : p(params), unloaded(passes * params.slab_count) {
    refill();
  }

  __device__ __forceinline__ void project(Fragment<kSlabLines>& c, Operand<T, Channels>& a) {
    const char* slab = acquire();
    clear(c);
#pragma unroll
    for (int panel = 0; panel < kBytes / kPanelBytes; ++panel) {
      multiply(c, a + 8 * panel, slab + panel * kPanelBytes);
    }
  }

  __device__ __forceinline__ void accumulate(Fragment<Channels>& c, Operand<T, kSlabLines>& a) {
    const char* slab = acquire();
#pragma unroll
    for (int panel = 0; panel < kBytes / kPanelBytes; ++panel) {
      multiply(c + panel % (Channels / 64) * 8, a + panel / (Channels / 64) * 8,
               slab + panel * kPanelBytes);
    }
  }

  template <class... Results>
  __device__ __forceinline__ void finish(Results&...) {}

  __device__ __forceinline__ void skip() { acquire(); }

 private:
  const Params& p;
  int unloaded, next = 0, stage = 0;

  __device__ __forceinline__ void refill() {
    if (unloaded == 0) return;
    char* const destination =
        ptx::shared_base(ptx::dynamic_shared() + stage * kBytes + 16 * threadIdx.x);
    const char* source = ptx::global_base(p.slabs + next * kBytes + 16 * threadIdx.x);
#pragma unroll
    for (int i = 0; i < kBytes; i += 16 * kThreads) {
      if (i + 16 * threadIdx.x < kBytes) ptx::copy_async(destination + i, source + i, true);
    }
    --unloaded;
    if (++next == p.slab_count) next = 0;
  }

  __device__ __forceinline__ const char* acquire() {
    const char* slab = ptx::dynamic_shared() + stage * kBytes;
    ptx::wait_for_copies();
    __syncthreads();
    stage ^= 1;
    refill();
    return slab;
  }

  static __device__ __forceinline__ void multiply(Values c, Pairs a, const char* panel) {
    const int lane = threadIdx.x % 32;
    const char* own = panel + (lane % 8 + lane / 16 * 8) * kPanelRowBytes;
#pragma unroll
    for (int k = 0; k < 8; k += 2) {
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        u32 right[4];
        ptx::load_matrices(right,
                           own + 8 * j * kPanelRowBytes + 16 * ((k + lane / 8 % 2) ^ lane % 8));
        multiply_chunks<T>(c[j], a + k, right[0], right[1]);
        multiply_chunks<T>(c[j + 1], a + k, right[2], right[3]);
      }
    }
  }
};

}  // namespace evo::fused
