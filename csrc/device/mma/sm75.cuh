// Turing: fp16 on mma.m16n8k8.
#include "ops/attention/warp_mma/unit.cuh"
#include "device/mma/matrices.cuh"

namespace evo {

struct TuringMma {
  using Element = f16;

  static __device__ __forceinline__ u32 pair(float x, float y) { return round_f16_pair(x, y); }

  static __device__ __forceinline__ void m16n8k16(float (&c)[4], const u32 (&a)[4], u32 b0,
                                                  u32 b1) {
    ptx::mma_m16n8k8_f16(c, a[0], a[1], b0);
    ptx::mma_m16n8k8_f16(c, a[2], a[3], b1);
  }
};

using TuringEngine = MatrixEngine<TuringMma, EVO_WIDTH, kPitch<f16, EVO_WIDTH>>;

}  // namespace evo

using Unit = evo::PortableUnit<evo::Family::sm75, evo::TuringEngine, evo::BlockingCopy>;
EVO_PORTABLE_KERNELS(Unit)
