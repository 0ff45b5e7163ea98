// Cooperative threads. A warp-wide instruction costs 32 switches, so they must be cheap.
#pragma once

#include <cstddef>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace emulator {

#if defined(__x86_64__)

class Fiber {
 public:
  // `body` must never return.
  void prepare(char* stack, size_t bytes, void (*body)()) {
    // Six saved registers, the address to resume at, and the slot that a call would have pushed.
    void** frame = reinterpret_cast<void**>(stack + bytes) - 8;
    frame[6] = reinterpret_cast<void*>(body);
    frame[7] = nullptr;
    top_ = frame;
  }

  void switch_to(Fiber& next) { swap_stacks(&top_, next.top_); }

 private:
  __attribute__((naked, noipa)) static void swap_stacks(void** /*save*/, void* /*resume*/) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
  }

  void* top_;
};

#else

// Works on any CPU, but each switch makes a system call.
class Fiber {
 public:
  void prepare(char* stack, size_t bytes, void (*body)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = bytes;
    makecontext(&context_, body, 0);
  }

  void switch_to(Fiber& next) { swapcontext(&context_, &next.context_); }

 private:
  ucontext_t context_;
};

#endif

}  // namespace emulator
