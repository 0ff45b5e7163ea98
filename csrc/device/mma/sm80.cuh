// Ampere and later: fp16 and bf16 on mma.m16n8k16, TF32 on mma.m16n8k8, and cp.async.
#include "ops/attention/warp_mma/unit.cuh"
#include "device/mma/m16n8k16.cuh"

namespace evo {

struct AsyncCopy {
  static __device__ __forceinline__ void copy(void* shared, const void* global, bool present) {
    ptx::copy_async(shared, global, present);
  }
  static __device__ __forceinline__ void wait() { ptx::wait_for_copies(); }
};

template <int Width>
struct Tf32Engine : PlainLanes {
  using Element = float;
  using Pair = float2;
  static constexpr bool kTensorCores = true;
  static constexpr int kRow = kPitch<float, Width>;

  static __device__ __forceinline__ Pair pair(float x, float y) {
    return make_float2(__uint_as_float(ptx::round_to_tf32(x)),
                       __uint_as_float(ptx::round_to_tf32(y)));
  }

  template <int J>
  static __device__ __forceinline__ void row_sums(float (&sums)[2], const Pair (&weights)[J][2]) {
    sum_float_weights<PlainLanes>(sums, weights);
  }

  template <int J>
  static __device__ __forceinline__ void dot(float (&c)[J][4], const float* a, const float* b) {
    clear(c);
    const int own = lane() / 4 * kRow + lane() % 4;
#pragma unroll 2
    for (int channel = own; channel < own + Width; channel += 8) {
      u32 left[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        left[i] = ptx::round_to_tf32(a[channel + i % 2 * 8 * kRow + i / 2 * 4]);
      }
#pragma unroll
      for (int j = 0; j < J; ++j) {
        const float* right = b + 8 * j * kRow + channel;
        ptx::mma_m16n8k8_tf32(c[j], left, ptx::round_to_tf32(right[0]),
                              ptx::round_to_tf32(right[4]));
      }
    }
  }

  // The instruction's terms t and t + 4 stand for tokens 2t and 2t + 1, which the lane holds.
  template <int J>
  static __device__ __forceinline__ void mix(Fragment<Width>& c, const Pair (&weights)[J][2],
                                             const float* b) {
    b += lane() % 4 * 2 * kRow + lane() / 4;
#pragma unroll
    for (int j = 0; j < J; ++j) {
      const u32 left[4] = {__float_as_uint(weights[j][0].x), __float_as_uint(weights[j][1].x),
                           __float_as_uint(weights[j][0].y), __float_as_uint(weights[j][1].y)};
#pragma unroll
      for (int n = 0; n < Width / 8; ++n) {
        const float* right = b + 8 * j * kRow + 8 * n;
        ptx::mma_m16n8k8_tf32(c[n], left, ptx::round_to_tf32(right[0]),
                              ptx::round_to_tf32(right[kRow]));
      }
    }
  }
};

using AmpereEngine =
    Either<kUnitPrecision == Precision::tf32, Tf32Engine<EVO_WIDTH>,
           MatrixEngine<AmpereMma<UnitElement>, EVO_WIDTH, kPitch<UnitElement, EVO_WIDTH>>>;

}  // namespace evo

using Unit = evo::PortableUnit<evo::Family::sm80, evo::AmpereEngine, evo::AsyncCopy>;
EVO_PORTABLE_KERNELS(Unit)
