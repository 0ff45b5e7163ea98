// A diffusion transformer's layer on Hopper, in float16: attention, and four products that hold
// all the rest in their epilogues. Each kernel's number is that of its tiling.
#include "ops/diffusion_transformer/sm90/attention.cuh"
#include "ops/diffusion_transformer/sm90/projection.cuh"
#include "ops/diffusion_transformer/sm90/update.cuh"

using namespace evo;
using namespace evo::diffusion::sm90;

#define EVO_PROJECT(DECLARE, N)                                                             \
  DECLARE(project_##N, kProjectionTilings[N], const __grid_constant__ ProjectionParams p) { \
    ProjectionKernel<N>(p).run();                                                           \
  }

#define EVO_UPDATE(DECLARE, N)                                                     \
  DECLARE(update_##N, kUpdateTilings[N], const __grid_constant__ UpdateParams p) { \
    UpdateKernel<N>(p).run();                                                      \
  }

#define EVO_ATTEND(N)                                                                            \
  EVO_KERNEL(attend_##N, kAttentionShapes[N], const __grid_constant__ HopperAttentionParams p) { \
    AttentionKernel<N>(p).run();                                                                 \
  }

EVO_PROJECT(EVO_KERNEL, 0)
EVO_PROJECT(EVO_KERNEL, 1)
EVO_PROJECT(EVO_KERNEL, 2)
EVO_PROJECT(EVO_CLUSTER_KERNEL, 3)
EVO_PROJECT(EVO_KERNEL, 4)
EVO_PROJECT(EVO_CLUSTER_KERNEL, 5)
EVO_PROJECT(EVO_KERNEL, 6)
EVO_PROJECT(EVO_KERNEL, 7)

EVO_UPDATE(EVO_CLUSTER_KERNEL, 0)
EVO_UPDATE(EVO_CLUSTER_KERNEL, 1)
EVO_UPDATE(EVO_CLUSTER_KERNEL, 2)
EVO_UPDATE(EVO_CLUSTER_KERNEL, 3)
EVO_UPDATE(EVO_CLUSTER_KERNEL, 4)
EVO_UPDATE(EVO_CLUSTER_KERNEL, 5)
EVO_UPDATE(EVO_CLUSTER_KERNEL, 6)
EVO_UPDATE(EVO_KERNEL, 7)

EVO_ATTEND(0)
EVO_ATTEND(1)
EVO_ATTEND(2)
EVO_ATTEND(3)
EVO_ATTEND(4)
EVO_ATTEND(5)
