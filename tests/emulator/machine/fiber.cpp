#include "machine/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include "machine/fault.h"

namespace treadle::emulator {
namespace {

// Only touched pages take memory. There is no guard page: a full GPU has more threads than a process may have mappings.
constexpr size_t kStackBytes = 256 << 10;

Fiber* entering;
ucontext_t creator;

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body) {
  stack_ = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK,
                -1, 0);
  if (stack_ == MAP_FAILED) fault("the host has no memory for another thread's stack");
  madvise(stack_, kStackBytes, MADV_NOHUGEPAGE);

  // Stacks that all began at the same offset in a page would compete for the same cache sets.
  static size_t created = 0;
  const size_t stagger = created++ * 29 % 512 * 64;

  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = kStackBytes - stagger};
  context.uc_link = nullptr;
  makecontext(&context, enter, 0);
  entering = this;
  swapcontext(&creator, &context);
}

Fiber::~Fiber() { munmap(stack_, kStackBytes); }

void Fiber::enter() {
  Fiber* volatile self = entering;
  if (_setjmp(self->start_) == 0) setcontext(&creator);
  self->body_();
  __builtin_trap();  // Also keeps the call above from replacing this frame, which start() returns to.
}

}  // namespace treadle::emulator
