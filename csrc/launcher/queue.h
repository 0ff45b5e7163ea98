// What an op launches a pass through: the caller's stream and workspace, and the plan's kernels.
#pragma once

#include "launcher/state.h"

namespace evo {

// An early kernel may start while the previous one still runs, where the GPU and the driver allow
// it. It must call ptx::wait_for_previous_kernel before it reads that one's results.
enum class Start { in_order, early };

class Queue {
 public:
  Queue(const evo_call& call, evo_error* error) : error(error), call_(call) {}

  // Each kernel takes one structure, by value.
  int launch(int slot, i64 blocks, int threads, const void* params,
             Start start = Start::in_order) const;

  template <class T>
  T* workspace(i64 offset) const {
    return reinterpret_cast<T*>(static_cast<char*>(call_.workspace) + offset);
  }

  int multiprocessors() const { return state_of(*call_.plan).gpu.multiprocessors; }

  evo_error* const error;

 private:
  const evo_call& call_;
};

}  // namespace evo
