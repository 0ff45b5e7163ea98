// A diffusion transformer's own kernels for Hopper, in float16. A number is that of a tiling.
#include "ops/diffusion_transformer/sm90/attention.cuh"
#include "ops/diffusion_transformer/sm90/normalise.cuh"
#include "ops/diffusion_transformer/sm90/projection.cuh"
#include "ops/diffusion_transformer/sm90/update.cuh"

using namespace evo;
using namespace evo::diffusion::sm90;
using diffusion::LineParams;

#define EVO_PROJECT(N)                                                                         \
  EVO_KERNEL(project_##N, kProjectionTilings[N], const __grid_constant__ ProjectionParams p) { \
    ProjectionKernel<N>(p).run();                                                              \
  }

#define EVO_ATTEND(N)                                                                            \
  EVO_KERNEL(attend_##N, kAttentionShapes[N], const __grid_constant__ HopperAttentionParams p) { \
    attend<N>(p);                                                                                \
  }

EVO_PROJECT(0)
EVO_PROJECT(1)
EVO_PROJECT(2)
EVO_PROJECT(3)
EVO_PROJECT(4)

EVO_ATTEND(0)
EVO_ATTEND(1)
EVO_ATTEND(2)

EVO_KERNEL(update, kUpdateTiling, const __grid_constant__ UpdateParams p) { UpdateKernel(p).run(); }

EVO_KERNEL(normalise, kNormShape, const LineParams p) { add_and_normalise<void>(p); }
EVO_KERNEL(add_floats, kAddingNormShape, const LineParams p) { add_and_normalise<float>(p); }
EVO_KERNEL(add_halves, kAddingNormShape, const LineParams p) { add_and_normalise<f16>(p); }
