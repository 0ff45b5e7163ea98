// Sums along one axis, in a fixed order and in float32. With one term that is a copy or a cast, and
// with none a fill.
#include "device/kernel.cuh"
#include "ops/basic/any_type.cuh"
#include "ops/basic/params.h"
#include "ops/tokenwise/access.cuh"

namespace evo::basic {

using tokenwise::Floats;

struct Scalars {
  static constexpr int kWidth = 1;

  static __device__ __forceinline__ Floats<1> read(const void* data, Type type, i64 at) {
    return {read_any(data, type, at)};
  }

  static __device__ __forceinline__ void write(void* data, Type type, i64 at, Floats<1> values) {
    write_any(data, type, at, values[0]);
  }
};

// Of float32 or a 16-bit type.
struct Vectors {
  static constexpr int kWidth = kVector;

  static __device__ __forceinline__ Floats<kWidth> read(const void* data, Type type, i64 at) {
    if (type == Type::f32) return tokenwise::load<float, kWidth>(data, at).floats();
    if (type == Type::bf16) return tokenwise::load<bf16, kWidth>(data, at).floats();
    return tokenwise::load<f16, kWidth>(data, at).floats();
  }

  static __device__ __forceinline__ void write(void* data, Type type, i64 at,
                                               const Floats<kWidth>& values) {
    if (type == Type::f32) tokenwise::store<float>(data, at, values);
    if (type == Type::bf16) tokenwise::store<bf16>(data, at, values);
    if (type == Type::f16) tokenwise::store<f16>(data, at, values);
  }
};

template <int N>
__device__ __forceinline__ void add(Floats<N>& total, const Floats<N>& term) {
#pragma unroll
  for (int i = 0; i < N; ++i) total[i] += term[i];
}

// The type is a constant here, so that several loads are in flight together.
template <class Access, Type Source>
__device__ __forceinline__ void add_terms(Floats<Access::kWidth>& total, const Params& p, i64 at,
                                          i64 term, i64 step) {
  constexpr int kTogether = 4;
#pragma unroll 1
  for (; term + (kTogether - 1) * step < p.terms; term += kTogether * step) {
    Floats<Access::kWidth> terms[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      terms[i] = Access::read(p.source, Source, at + (term + i * step) * p.term_stride);
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) add(total, terms[i]);
  }
#pragma unroll 1
  for (; term < p.terms; term += step) {
    add(total, Access::read(p.source, Source, at + term * p.term_stride));
  }
}

// Leaves each lane's total with its first thread.
template <int N>
__device__ __forceinline__ void add_over_block(Floats<N>& total, int lanes) {
  float* const shared = reinterpret_cast<float*>(ptx::dynamic_shared());
  const int thread = threadIdx.x;
#pragma unroll 1
  for (int half = kThreads / 2; half >= lanes; half /= 2) {
    if (thread >= half && thread < 2 * half) {
#pragma unroll
      for (int i = 0; i < N; ++i) shared[i * kThreads + thread] = total[i];
    }
    __syncthreads();
    if (thread < half) {
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] += shared[i * kThreads + thread + half];
    }
  }
}

template <class Access>
__device__ __forceinline__ void reduce(const Params& p) {
  const int lanes = 1 << p.lane_bits, depth = kThreads >> p.lane_bits;
  const int level = threadIdx.x >> p.lane_bits, part = blockIdx.x % p.parts;
  u64 index = u64{blockIdx.x / p.parts} * lanes + (threadIdx.x & (lanes - 1));
  const bool is_real = index < u64(p.count);
  i64 source = 0, result = part * p.part_stride;
#pragma unroll
  for (int i = 0; i < kMaxAxes; ++i) {
    if (i >= p.rank) break;
    const u64 outer = i + 1 < p.rank ? index / u64(p.axes[i].size) : 0;
    const i64 own = index - outer * p.axes[i].size;
    source += own * p.axes[i].source, result += own * p.axes[i].result, index = outer;
  }

  // Adding to -0 changes nothing, not even the sign of a zero.
  auto total = tokenwise::filled<Access::kWidth>(level == 0 ? p.initial : -0.0f);
  const i64 first = is_real ? part * depth + level : p.terms, step = p.parts * depth;
  if (p.source_type == Type::f32) add_terms<Access, Type::f32>(total, p, source, first, step);
  if (p.source_type == Type::bf16) add_terms<Access, Type::bf16>(total, p, source, first, step);
  if (p.source_type == Type::f16) add_terms<Access, Type::f16>(total, p, source, first, step);
  if constexpr (Access::kWidth == 1) {
    if (p.source_type == Type::f64) add_terms<Access, Type::f64>(total, p, source, first, step);
    if (p.source_type == Type::i32) add_terms<Access, Type::i32>(total, p, source, first, step);
    if (p.source_type == Type::boolean) {
      add_terms<Access, Type::boolean>(total, p, source, first, step);
    }
  }
  add_over_block(total, lanes);
  if (!is_real || level != 0) return;
  if (p.adds) add(total, Access::read(p.result, p.result_type, result));
  Access::write(p.result, p.result_type, result, total);
}

// Weights are small, so casting and joining them one launch at a time would cost more than the
// work.
__device__ __forceinline__ void copy_several(const CopiesParams& p) {
  Copy own = p.copies[0];
  int block = blockIdx.x;
#pragma unroll
  for (int i = 1; i < kMaxCopies; ++i) {
    const int first_block = p.copies[i - 1].end_block;
    if (int(blockIdx.x) >= first_block) own = p.copies[i], block = blockIdx.x - first_block;
  }
  const int first = block * kCopiedPerBlock + threadIdx.x;
  float values[kCopiedPerThread];
#pragma unroll
  for (int i = 0; i < kCopiedPerThread; ++i) {
    const int at = first + i * kThreads;
    values[i] = own.source && at < own.count ? read_any(own.source, own.source_type, at) : 0.0f;
  }
#pragma unroll
  for (int i = 0; i < kCopiedPerThread; ++i) {
    const int at = first + i * kThreads;
    if (at < own.count) write_any(own.result, own.result_type, at, values[i]);
  }
}

}  // namespace evo::basic

using namespace evo::basic;

EVO_KERNEL(reduce, kShape, const Params p) { reduce<Scalars>(p); }
EVO_KERNEL(reduce_vectors, kShape, const Params p) { reduce<Vectors>(p); }
EVO_KERNEL(copy_several, kCopiesShape, const CopiesParams p) { copy_several(p); }
