// Maxwell and Pascal: plain FMA.
#include "ops/attention/warp_mma/unit.cuh"

using Unit = evo::PortableUnit<evo::Family::generic, void, evo::BlockingCopy>;
EVO_PORTABLE_KERNELS(Unit)
