// Matrix products that one warp computes alone, by the best instruction that the family has.
//
// Every Mma has the same members, so a kernel is written once for all of them. A matrix in shared
// memory has rows of Width elements, kPitch apart.
//
//   gemm_nt(c, a, b)  c = a b^T, for a strip a and a tile b, both in shared memory
//   gemm_nn(c, a, b)  c += a b, for an OperandA a in registers and a tile b in shared memory
//   pair(x, y)        two adjacent values of a fragment, rounded to a Pair of an OperandA
//   row_sums(s, a)    the sums of the lane's two rows of an OperandA
//   lane()            this thread's lane in the fragment layout, which on Volta is not its lane ID
#pragma once

#include "device/mma/fma.cuh"
#include "device/mma/sm70.cuh"
#include "device/mma/sm75.cuh"
#include "device/mma/sm80.cuh"

namespace evo {

template <class T, int Width>
using Mma16Bit =
    Either<kFeatures.has(kMmaM16N8K16), LdmatrixMma<AmpereAtom<T>, Width>,
           Either<kFeatures.has(kMmaM16N8K8), LdmatrixMma<TuringAtom, Width>, VoltaMma<Width>>>;

// T is how elements of precision P are stored.
template <Precision P, class T, int Width>
using WarpMma = Either<!uses_tensor_cores(kFeatures, P), FmaMma<T, Width>,
                       Either<P == Precision::tf32, Tf32Mma<Width>, Mma16Bit<T, Width>>>;

}  // namespace evo
