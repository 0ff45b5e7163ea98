// What a module's code may use. evoformer/archs/families.py gives each family its set.
#pragma once

#include "common/scalars.h"

namespace evo {

enum Feature : u32 {
  kMmaM8N8K4 = 1 << 0,        // Volta's tensor cores, in fp16
  kMmaM16N8K8 = 1 << 1,       // Turing's, in fp16, with ldmatrix
  kMmaM16N8K16 = 1 << 2,      // Ampere's, in fp16 and bf16, with ldmatrix
  kMmaTf32 = 1 << 3,          // mma.m16n8k8 in TF32
  kCpAsync = 1 << 4,          // asynchronous copies to shared memory
  kLargeShared = 1 << 5,      // a block may have 99 KB of shared memory, and not just 48
  kWgmma = 1 << 6,            // Hopper's tensor cores
  kTma = 1 << 7,              // the Tensor Memory Accelerator
  kDependentLaunch = 1 << 8,  // a kernel may start before the previous one has ended
};

struct Features {
  u32 bits;

  constexpr bool has(u32 all_of) const { return (bits & all_of) == all_of; }
};

#ifdef EVO_FEATURES
// Those of the unit that is being compiled.
constexpr Features kFeatures{EVO_FEATURES};
#endif

}  // namespace evo
