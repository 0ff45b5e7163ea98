// Hopper's dq kernel, the first of the backward pass. gradient.cuh has the formulas.
//
// A block is persistent. Its work tile is 128 queries of up to four rows, in one head. Their q and
// dout stay in shared memory, while k, v, the mask and the bias stream past in tiles of 32 keys.
//
//   scheduler warp       picks each work tile and its range of keys, and finds each query's shift
//   delta warp           loads q and dout, and finds each query's delta
//   producer warp        loads the streamed tiles
//   consumer warpgroups  compute dq for 64 queries each, and add to the bias gradient
#pragma once

#include "ops/attention/gradient.cuh"
#include "ops/attention/sm90/mainloop.cuh"
#include "ops/attention/sm90/producer.cuh"
#include "ops/attention/sm90/scheduler.cuh"

namespace evo::attention::sm90::dq {

constexpr int kQ = 0, kDout = 1;  // the stationary tensors; dq replaces q
constexpr int kK = 0, kV = 1;     // the streamed tensors

// Writes one row's query terms twice: to shared memory for this block's consumers, and to the
// workspace for the dk/dv kernel.
template <class L>
struct QueryTermWriter {
  float *shared, *global;
  int stride, global_tokens;

  __device__ __forceinline__ QueryTermWriter(const AttentionParams& p, const WorkTile& work,
                                             u32 stage, int r)
      : shared(L::query_terms(stage, r)),
        global(p.query_terms + work.head_index(p, r) * kQueryTerms * p.padded_queries +
               work.first_token),
        stride(p.padded_queries),
        global_tokens(r < work.rows ? p.padded_queries - work.first_token : 0) {}

  __device__ __forceinline__ void write(QueryTerm term, int token, float value) const {
    shared[term * L::kTokens + token] = value;
    if (token < global_tokens) global[term * stride + column_order(token)] = value;
  }
};

// ---- Scheduler warp: how to compute one work tile

// Writes each query's shift and residual. Returns whether any query needs its residual.
template <class L>
__device__ __forceinline__ bool write_shifts(const AttentionParams& p, const WorkTile& work,
                                             u32 stage) {
  static_assert(L::kRows <= 4 && L::kTokens == 8 * kStrip, "a lane prefetches each row's strip");
  const int lane = PlainLanes::lane();
  const int query = min(work.first_token + lane % 8 * kStrip, p.queries - 1);
  ptx::prefetch_line(saved_statistics(p, work, min(lane / 8, work.rows - 1)) + query);
  bool any_needs_residual = false;
#pragma unroll 1
  for (int r = 0; r < L::kRows; ++r) {
    float2 saved[L::kTokens / 32];
#pragma unroll
    for (int i = 0; i < L::kTokens / 32; ++i) {
      saved[i] = read_statistics(p, work, r, work.first_token + 32 * i + lane);
    }
    const QueryTermWriter<L> terms(p, work, stage, r);
    bool needs_residual = false;
#pragma unroll
    for (int i = 0; i < L::kTokens / 32; ++i) {
      const Normaliser<typename L::Mma> normaliser(saved[i]);
      terms.write(kShift, 32 * i + lane, normaliser.shift);
      terms.write(kResidual, 32 * i + lane, normaliser.residual);
      needs_residual |= normaliser.needs_residual;
    }
    needs_residual = __any_sync(kAllLanes, needs_residual);
    if (lane < kConsumerWarps && lane * kStrip < terms.global_tokens) {
      p.needs_residual[(work.head_index(p, r) * p.padded_queries + work.first_token) / kStrip +
                       lane] = needs_residual;
    }
    any_needs_residual |= needs_residual;
  }
  return any_needs_residual;
}

template <class L>
__device__ __forceinline__ void plan_task(const Scheduler<L>& scheduler, Task& task) {
  const AttentionParams& p = scheduler.p;
  // The statistics are the caller's, so they can be read while the staging kernel still runs.
  // What that kernel writes is only touched after the wait, here or by a warp given the task.
  if (write_shifts<L>(p, task.work, scheduler.tasks.stage)) task.mode = Mode::careful;
  ptx::wait_for_previous_kernel();
  StreamedRange<L>::of(find_keys<L::kRows>(p, task.work, L::kTokens)).assign_to(task);
}

// ---- Delta warp

// Writes delta = dout . out for the strip that starts at `token`. It is the diagonal of dout out^T.
template <class L>
__device__ __forceinline__ void write_deltas(const QueryTermWriter<L>& terms, u32 stage, int r,
                                             int token) {
  const int lane = PlainLanes::lane(), quad = lane / 4;
  float products[2][4] = {};
#pragma unroll
  for (int j = 0; j < L::kWidth / 8; j += 2) {
    u32 out[4], dout[4];
    ptx::load_matrices(out, ptx::dynamic_shared() + L::strip_chunk(stage, kQ, r, token, j));
    ptx::load_matrices(dout, ptx::dynamic_shared() + L::strip_chunk(stage, kDout, r, token, j));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::mma_m16n8k16<typename L::T>(products[half], dout, out[half], out[half + 2]);
    }
  }
  // One lane of each quad holds the diagonal elements of the quad's two rows.
  if (lane % 4 != quad / 2) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    terms.write(kDelta, token + quad + 8 * half,
                quad % 2 ? products[half][2 * half + 1] : products[half][2 * half]);
  }
}

// This kernel has no retries, so the warp can work out the scheduler's work tiles for itself. There
// is no room for a third tensor, so `out` is loaded into q's place, and q once the deltas are done.
template <class L>
struct DeltaWarp : Pipelines<L> {
  using Pipelines<L>::delta_inputs;
  using Pipelines<L>::tasks;

  const HopperParams& params;
  const AttentionParams& p = params.attention;

  __device__ __forceinline__ explicit DeltaWarp(const HopperParams& all) : params(all) {}

  __device__ __forceinline__ void run() {
    static_assert(!Scheduler<L>::kMayFail, "a retry would put this warp out of step");
    constexpr u32 kTensorBytes = L::kPanels * L::kStationaryBox;
    const TensorMap& out_map = params.results[1];
    WorkTileOrder<L> order{p};

    // The warm-up task needs no data.
    tasks.full_barrier().arrive(), tasks.advance();
#pragma unroll 1
    for (WorkTile work; order.next(work); tasks.advance(), delta_inputs.advance()) {
      tasks.wait_until_empty();
      if (ptx::elected()) {
        delta_inputs.full_barrier().arrive_and_expect(2 * kTensorBytes);
        this->load_stationary(kQ, out_map, work, delta_inputs.full_barrier());
        this->load_stationary(kDout, params.stationary[kDout], work, delta_inputs.full_barrier());
#pragma unroll
        for (int panel = 0; panel < L::kPanels; ++panel) {
          ptx::prefetch_box(&params.stationary[kQ], L::box(work, panel, work.first_token));
        }
      }
      delta_inputs.wait_until_full();
#pragma unroll 1
      for (int r = 0; r < L::kRows; ++r) {
        const QueryTermWriter<L> terms(p, work, tasks.stage, r);
#pragma unroll 2
        for (int token = 0; token < L::kTokens; token += kStrip) {
          write_deltas(terms, tasks.stage, r, token);
        }
      }
      ptx::fence_async_proxy();
      __syncwarp();
      if (ptx::elected()) {
        tasks.full_barrier().expect(kTensorBytes);
        this->load_stationary(kQ, params.stationary[kQ], work, tasks.full_barrier());
      }
      tasks.full_barrier().arrive();
    }
    // The task that stops the consumers needs this warp's arrival too.
    tasks.wait_until_empty();
    tasks.full_barrier().arrive();
  }
};

// ---- Consumer warpgroups: one task

template <class L>
struct ConsumerTask {
  using Mma = typename L::Mma;
  static constexpr int kRows = L::kRows, kColumnGroups = L::kTile / 8;

  Consumer<L>& c;
  const AttentionParams& p = c.params.attention;
  const WorkTile& work = c.task.work;
  QueryStrip<Mma> strips[kRows];

  __device__ __forceinline__ void run() {
    // Each lane keeps the terms of its two queries in every row.
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const int r = i / 2, half = i % 2;
      const float* own =
          L::query_terms(c.tasks.stage, r) + c.strip * kStrip + Mma::lane() / 4 + 8 * half;
      strips[r].shift[half] = own[kShift * L::kTokens];
      strips[r].delta[half] = own[kDelta * L::kTokens];
      strips[r].residual[half] = own[kResidual * L::kTokens];
    }
    c.task.mode == Mode::careful ? loop<true, 1>() : loop<false, L::kSets>();
  }

  template <bool Careful, int Sets>
  __device__ __forceinline__ void loop() {
    // A tile's bias gradient is summed over the rows in `dbias`, and then moves to `pending`. From
    // there it is added to global memory a part at a time during the next tile, since a burst of
    // atomics would hold up the loads behind it.
    const bool wants_dbias =
        p.dbias.data != nullptr && work.rows > 0 && c.strip_token() < p.queries;
    Fragment<L::kTile> pending;
    bool has_pending = false;
    float* pending_target = staged_strip(p.dbias, work, c.strip_token(), p.padded_queries) +
                            work.group * p.dbias_copy + (c.task.begin - L::kTile) * kStrip +
                            4 * Mma::lane();
    const auto add_pending = [&](int j) {
      ptx::add_to_global_if(has_pending, pending_target + 128 * j, pending[j]);
    };

    // Main loop.
    Fragment<L::kWidth> dq[kRows] = {};
    Fragment<L::kTile> products[Sets], dweights[Sets], bias, dbias;
    OperandA<Mma, L::kTile> dlogits[Sets] = {};
    Columns<L::kTile> mask;
    ptx::pin(dq), ptx::pin(dlogits);
    const Steps steps{
        [&](LoadVectors, u32 stage, int r) { read_columns<Mma>(mask, c.vectors(stage, r)); },
        [&](FirstGemms, int set, u32 stage, int r) {
          c.gemm_nt(products[set], kQ, kK, stage, r);
          c.gemm_nt(dweights[set], kDout, kV, stage, r);
        },
        [&](Compute, int set, u32, int r) {
#pragma unroll
          for (int j = 0; j < kColumnGroups; ++j) {
            if (j * kRows / kColumnGroups == r) add_pending(j);
          }
          if (Sets == 1) ptx::wgmma_wait<0>();
          ptx::pin(products[set]), ptx::pin(dweights[set]);
          if (r == 0) begin_sum(dbias);
          strips[r].template differentiate<Careful>(dlogits[set], dbias, products[set],
                                                    dweights[set], bias, mask, p.scale_log2);
          ptx::pin(dlogits[set]);
          if (r < kRows - 1) return;
#pragma unroll
          for (int i = 0; i < 4 * kColumnGroups; ++i) pending[i / 4][i % 4] = dbias[i / 4][i % 4];
          has_pending = wants_dbias;
          pending_target += L::kTile * kStrip;
        },
        [&](LastGemm, int set, u32 stage, int r) { c.gemm_nn(dq[r], dlogits[set], kK, stage, r); },
    };
    Mainloop<L>{c, bias}.template run<Sets>(p.queries, steps);
    ptx::pin(dq);

    // Epilogue. The last tile's bias gradient is still pending.
    c.begin_epilogue();
#pragma unroll
    for (int r = 0; r < kRows; ++r) c.write_result(kQ, r, dq[r], {p.scale, p.scale});
    c.template store_results<1>();
#pragma unroll
    for (int j = 0; j < kColumnGroups; ++j) add_pending(j);
  }
};

// ---- The kernel

template <class L>
__device__ __forceinline__ void run(const HopperParams& params) {
  // The dk/dv kernel may take over each SM as soon as this one leaves it.
  ptx::let_next_kernel_start();

  // Set-up, by all warps.
  prefetch_tensor_maps(params);
  Pipelines<L>().init_barriers();
  ptx::fence_async_proxy();
  __syncthreads();

  // From here on each warp has one role, and they meet only through the pipelines.
  const int warp = uniform_warp_index();
  if (warp >= kConsumerWarps) {
    ptx::give_up_registers<kProducerRegisters>();
    if (warp == kProducerWarp) {
      Producer<L>(params).run();
    } else if (warp == kSchedulerWarp) {
      Scheduler<L>(params).template run<plan_task<L>>();
    } else if (warp == kFirstSpareWarp) {
      DeltaWarp<L>(params).run();
    }
  } else {
    ptx::take_registers<kConsumerRegisters>();
    Consumer<L> consumer(params);
    consumer.for_each_task([&] { ConsumerTask<L>{consumer}.run(); });
  }
}

}  // namespace evo::attention::sm90::dq
