// Small kernels for testing the emulator itself. Each faulty one breaks one rule.
#include "device/ptx/math.cuh"
#include "device/ptx/sm80.cuh"

using namespace evo;

struct Probe {
  u32* words;
};

#define PROBE(NAME) extern "C" __global__ void NAME(const Probe p)

__device__ u32* shared_words() { return reinterpret_cast<u32*>(ptx::dynamic_shared()); }

PROBE(reverse) {
  shared_words()[threadIdx.x] = p.words[threadIdx.x];
  __syncthreads();
  p.words[threadIdx.x] = shared_words()[blockDim.x - 1 - threadIdx.x];
}

PROBE(swap_neighbours) {
  shared_words()[threadIdx.x] = p.words[threadIdx.x];
  __syncwarp();
  p.words[threadIdx.x] = shared_words()[threadIdx.x ^ 1];
}

PROBE(round_to_halves) {
  u32& word = p.words[blockIdx.x * blockDim.x + threadIdx.x];
  const float x = __uint_as_float(word);
  word = ptx::round_to_f16(x) | ptx::round_pair<bf16>(0.0f, x);
}

PROBE(widen_halves) {
  u32& word = p.words[blockIdx.x * blockDim.x + threadIdx.x];
  word = __float_as_uint(ptx::widen_f16(word));
}

PROBE(copy_before_and_after_wait) {
  ptx::copy_async(shared_words(), p.words, true);
  p.words[4] = shared_words()[0];
  ptx::wait_for_copies();
  p.words[5] = shared_words()[0];
  p.words[6] = shared_words()[4];
}

PROBE(read_without_barrier) {
  shared_words()[threadIdx.x] = 1;
  __syncwarp();
  p.words[threadIdx.x] = shared_words()[threadIdx.x % 32];
}

PROBE(read_without_syncwarp) {
  shared_words()[threadIdx.x] = 1;
  p.words[threadIdx.x] = shared_words()[threadIdx.x ^ 1];
}

PROBE(overwrite_while_read) {
  p.words[threadIdx.x] = shared_words()[0];
  __syncwarp();
  if (threadIdx.x == 63) shared_words()[0] = 1;
}

PROBE(wait_after_barrier) {
  if (threadIdx.x == 0) ptx::copy_async(shared_words(), p.words, true);
  __syncthreads();
  ptx::wait_for_copies();
  p.words[threadIdx.x] = shared_words()[0];
}

PROBE(past_shared) { shared_words()[threadIdx.x + 1] = 1; }

PROBE(past_global) { p.words[threadIdx.x + 1] = 1; }

PROBE(misaligned_vector) {
  const uint4 x = *reinterpret_cast<const uint4*>(p.words + 1);
  p.words[0] = x.x + x.w;
}

PROBE(divergent_shuffle) {
  if (threadIdx.x % 2) p.words[threadIdx.x] = __shfl_xor_sync(~0u, 1u, 2);
  __syncthreads();
}
