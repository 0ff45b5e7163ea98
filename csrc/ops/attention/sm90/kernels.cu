// Hopper: persistent blocks in which single warps plan and load with TMA, and the warpgroups
// compute with wgmma. The arithmetic is the portable kernels'; a warpgroup is four of their strips.
#include "device/kernel.cuh"
#include "ops/attention/sm90/backward.cuh"
#include "ops/attention/sm90/forward.cuh"
#include "ops/attention/sm90/producer.cuh"
#include "ops/attention/sm90/scout.cuh"
#include "ops/attention/staged.cuh"

namespace evo::attention::sm90 {

template <class L>
__device__ __forceinline__ void write_ones() {
  const u32 two_ones = Consumer<L>::Mma::pair(1.0f, 1.0f);
  for (int i = threadIdx.x; i < L::kOnesBytes / 4; i += L::kTiling.threads) {
    reinterpret_cast<u32*>(ptx::dynamic_shared() + L::kOnes)[i] = two_ones;
  }
}

// The warps beside the producer and the scout have nothing else to do, and save a launch.
__device__ __forceinline__ void gather_on_the_side(const GatherParams& p, u32 spare) {
  constexpr u32 kSpares = kWarpgroup / 32 - 2;
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (u32 i = spare * gridDim.x + blockIdx.x; i < p.blocks * kStageWarps;
       i += kSpares * gridDim.x) {
    gather_dbias(p, i / kStageWarps, i % kStageWarps);
  }
}

// Splits the block into its roles. The producer's warpgroup hands its registers to the others.
template <template <class> class Body, class L>
__device__ __forceinline__ void run_block(const HopperParams& params) {
  constexpr int kConsumers = L::kStrips / 4;
  constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kConsumers / 8 * 8;
  if constexpr (L::kKernel == Kernel::dq) ptx::let_next_kernel_start();
  if (threadIdx.x == 0) {
    ptx::prefetch_map(&params.streamed[0]), ptx::prefetch_map(&params.streamed[1]);
    ptx::prefetch_map(&params.vectors), ptx::prefetch_map(&params.bias);
  }
  if constexpr (L::kKernel == Kernel::forward) write_ones<L>();
  Rings<L>().create();
  ptx::fence_async_proxy();
  __syncthreads();

  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp >= L::kStrips) {
    ptx::give_up_registers<kProducerRegisters>();
    if (warp == L::kStrips) {
      Producer<L>(params).run();
    } else if (warp == L::kStrips + 1) {
      Scout<L, typename Consumer<L>::Mma>(params).run();
    } else if constexpr (L::kKernel == Kernel::dq) {
      if (warp == L::kStrips + 2) DeltaFinder<L>(params).run();
    } else if constexpr (L::kKernel == Kernel::dkv) {
      gather_on_the_side(params.gather, warp - L::kStrips - 2);
    }
  } else {
    ptx::take_registers<kConsumerRegisters>();
    Consumer<L> consumer(params);
    consumer.for_each_piece([&] { Body<L>{consumer}.run(); });
  }
}

template <template <class> class Body, Kernel P>
__device__ __forceinline__ void run_kernel(const HopperParams& params) {
  if constexpr (packs_bias(EVO_WIDTH)) {
    if (params.attention.bias.packed) {
      return run_block<Body, Layout<UnitElement, EVO_WIDTH, P, true>>(params);
    }
  }
  run_block<Body, Layout<UnitElement, EVO_WIDTH, P, false>>(params);
}

}  // namespace evo::attention::sm90

#define EVO_HOPPER_KERNEL(NAME, PASS, BODY)                                                     \
  EVO_KERNEL(NAME, evo::attention::hopper_tiling(EVO_WIDTH, evo::attention::Kernel::PASS),      \
             const __grid_constant__ evo::attention::HopperParams params) {                     \
    evo::attention::sm90::run_kernel<evo::attention::sm90::BODY, evo::attention::Kernel::PASS>( \
        params);                                                                                \
  }

EVO_HOPPER_KERNEL(forward, forward, Forward)
EVO_HOPPER_KERNEL(backward_queries, dq, BackwardDq)
EVO_HOPPER_KERNEL(backward_keys, dkv, BackwardDkv)
