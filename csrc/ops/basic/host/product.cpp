// Multiplies matrices with the caller's own cuBLAS. No cuBLAS header is needed.
#include "launcher/step.h"
#include "ops/basic/host/problem.h"

namespace evo::product {

using Plan = Problem;

namespace {

using SetMathMode = int (*)(void* handle, int mode);
using Gemm = int (*)(void* handle, int transposes_a, int transposes_b, int m, int n, int k,
                     const void* alpha, const void* a, int a_type, int a_pitch, const void* b,
                     int b_type, int b_pitch, const void* beta, void* c, int c_type, int c_pitch,
                     int compute_type, int algorithm);
using BatchedGemm = int (*)(void* handle, int transposes_a, int transposes_b, int m, int n, int k,
                            const void* alpha, const void* a, int a_type, int a_pitch, i64 a_batch,
                            const void* b, int b_type, int b_pitch, i64 b_batch, const void* beta,
                            void* c, int c_type, int c_pitch, i64 c_batch, int batch,
                            int compute_type, int algorithm);

// Of cublasMath_t, cublasComputeType_t and cublasGemmAlgo_t.
constexpr int kTf32Math = 3, kNoReducedPrecisionSums = 16, kComputeInFloat = 68, kAnyAlgorithm = -1;

// A cudaDataType.
int data_type(int type) { return type == EVO_F16 ? 2 : type == EVO_BF16 ? 14 : 0; }

int check_blas(int status, const Problem& p, evo_error* error) {
  if (status == 0) return EVO_OK;
  return fail(error, EVO_BLAS_ERROR,
              "cuBLAS gave status %d for %lld products of %lld x %lld by %lld x %lld", status,
              i64{p.batch}, i64{p.rows}, i64{p.terms}, i64{p.terms}, i64{p.columns});
}

}  // namespace

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  if (p.type < EVO_F16 || p.type > EVO_F32 ||
      (p.result_type != p.type && p.result_type != EVO_F32)) {
    return fail(planner.error, EVO_BAD_PROBLEM, "cuBLAS has no product for these types");
  }
  if ((p.batch | p.rows | p.columns | p.terms | p.a_pitch | p.b_pitch | p.result_pitch) >> 31) {
    return fail(planner.error, EVO_BAD_PROBLEM,
                "a matrix's side is past cuBLAS's limit of 2^31; split the batch");
  }
  *plan = p;
  return EVO_OK;
}

// cuBLAS goes by columns, so it finds the transposed result, from b and then a.
int run(const Plan& p, const Operands& at, const Queue& queue) {
  const evo_blas* const blas = queue.call.blas;
  void* const handle = queue.call.blas_handle;
  if (!blas || !handle || !at.a || !at.b || !at.result) {
    return fail(queue.error, EVO_BAD_PROBLEM, "cuBLAS, or a product's operand, is null");
  }
  if (queue.is_rehearsal()) return EVO_OK;
  const int mode = kNoReducedPrecisionSums | (p.flags & EVO_ALLOW_TF32 ? kTf32Math : 0);
  EVO_TRY(
      check_blas(reinterpret_cast<SetMathMode>(blas->set_math_mode)(handle, mode), p, queue.error));

  const float alpha = 1.0f / (1 << p.halvings), beta = p.flags & EVO_ADDS ? 1.0f : 0.0f;
  const bool transposes_a = p.flags & EVO_A_BY_COLUMNS, transposes_b = p.flags & EVO_B_BY_COLUMNS;
  const int type = data_type(p.type), result_type = data_type(p.result_type);
  const int status =
      p.batch == 1 ? reinterpret_cast<Gemm>(blas->gemm)(
                         handle, transposes_b, transposes_a, p.columns, p.rows, p.terms, &alpha,
                         at.b, type, p.b_pitch, at.a, type, p.a_pitch, &beta, at.result,
                         result_type, p.result_pitch, kComputeInFloat, kAnyAlgorithm)
                   : reinterpret_cast<BatchedGemm>(blas->batched_gemm)(
                         handle, transposes_b, transposes_a, p.columns, p.rows, p.terms, &alpha,
                         at.b, type, p.b_pitch, p.b_batch, at.a, type, p.a_pitch, p.a_batch, &beta,
                         at.result, result_type, p.result_pitch, p.result_batch, p.batch,
                         kComputeInFloat, kAnyAlgorithm);
  return check_blas(status, p, queue.error);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_CONSTANT(EVO_ADDS), EVO_CONSTANT(EVO_A_BY_COLUMNS), EVO_CONSTANT(EVO_B_BY_COLUMNS),
    EVO_STRUCT(Problem), EVO_FIELD(Problem, batch), EVO_FIELD(Problem, rows),
    EVO_FIELD(Problem, columns), EVO_FIELD(Problem, terms), EVO_FIELD(Problem, a_pitch),
    EVO_FIELD(Problem, b_pitch), EVO_FIELD(Problem, result_pitch), EVO_FIELD(Problem, a_batch),
    EVO_FIELD(Problem, b_batch), EVO_FIELD(Problem, result_batch), EVO_FIELD(Problem, type),
    EVO_FIELD(Problem, result_type), EVO_FIELD(Problem, flags), EVO_FIELD(Problem, halvings),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::product

EVO_DEFINE_STEP(product)
