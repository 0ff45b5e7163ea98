// What a step launches through: the caller's stream and workspace, and the plan's kernels.
#pragma once

#include "launcher/state.h"

namespace evo {

// An early kernel may start while the previous one still runs, where the GPU and the driver allow
// it. It must call ptx::wait_for_previous_kernel before it reads that one's results.
enum class Start { in_order, early };

inline char* address(const evo_call& call, const evo_operand& operand) {
  if (operand.index < 0) return nullptr;
  char* const base = reinterpret_cast<char* const*>(&call + 1)[operand.index];
  return base ? base + operand.offset : nullptr;
}

class Queue {
 public:
  Queue(const evo_step& step, const evo_call& call, evo_error* error)
      : call(call), error(error), plan_(*step.plan), workspace_(address(call, step.operands[0])) {}

  bool is_rehearsal() const { return reinterpret_cast<intptr_t>(call.stream) == EVO_REHEARSAL; }

  // Each kernel takes one structure, by value.
  int launch(int slot, i64 blocks, int threads, const void* params,
             Start start = Start::in_order) const;

  template <class T>
  T* workspace(i64 offset) const {
    return reinterpret_cast<T*>(workspace_ + offset);
  }

  int multiprocessors() const { return state_of(plan_).gpu.multiprocessors; }

  const evo_call& call;
  evo_error* const error;

 private:
  const evo_plan& plan_;
  char* const workspace_;
};

}  // namespace evo
