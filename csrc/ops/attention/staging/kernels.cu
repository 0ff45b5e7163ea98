// Brings masks and biases of any type and strides into the one form that the attention kernels
// read, and takes the bias gradient back out of it.
#include "device/ptx/memory.cuh"
#include "ops/attention/staged.cuh"
#include "ops/attention/staging/bias.cuh"
#include "ops/attention/staging/mask.cuh"

namespace evo::attention {

// A bound on the registers. Without one the compiler takes twice as many, so fewer blocks fit on an
// SM and too few loads are in flight. The tighter bound is for Ampere and later.
constexpr int kResidentBlocks = kFeatures.has(kCpAsync) ? 4 : 3;

__device__ __forceinline__ void clear_sums(const StageParams& p, u32 block) {
#pragma unroll
  for (int step = 0; step < kClearedPerBlock; step += kStageThreads) {
    const i64 i = i64{block} * kClearedPerBlock + step + threadIdx.x;
    if (i < p.cleared_float4s) reinterpret_cast<float4*>(p.cleared)[i] = make_float4(0, 0, 0, 0);
  }
}

}  // namespace evo::attention

using namespace evo;
using namespace evo::attention;

extern "C" __global__ void __launch_bounds__(kStageThreads, kResidentBlocks)
    evoformer_stage(const StageParams p) {
  // In this order, because the next kernel reads the caller's tensors as soon as it starts, and the
  // previous kernel may be writing them.
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  // The first blocks stage the mask, the next ones the bias, and the last clear the sums.
  u32 block = blockIdx.x;
  if (block < p.mask_blocks) return stage_masks(p, block);
  block -= p.mask_blocks;
  // The two orientations alternate, so that the second finds its source in L2.
  const u32 sides = p.bias_sides;  // 1 or 2
  if (block >= sides * p.bias_blocks) return clear_sums(p, block - sides * p.bias_blocks);
  stage_bias(p, block & (sides - 1), block >> (sides - 1));
}

extern "C" __global__ void __launch_bounds__(kStageThreads)
    evoformer_gather_dbias(const GatherParams p) {
  gather_dbias(p, blockIdx.x, threadIdx.x / 32);
}
