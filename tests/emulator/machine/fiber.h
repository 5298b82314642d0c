// Stacks to switch between. swapcontext makes a system call each time, so ucontext only enters a new stack once, and
// _setjmp and _longjmp do the rest.
#pragma once

#include <setjmp.h>

namespace treadle::emulator {

class Fiber {
 public:
  // Each start() calls `body` anew. It must not return.
  explicit Fiber(void (*body)());
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Drops whatever the stack held, without running destructors.
  [[noreturn]] void start() { _longjmp(start_, 1); }

 private:
  static void enter();

  void (*body_)();
  void* stack_;
  jmp_buf start_;
};

}  // namespace treadle::emulator
