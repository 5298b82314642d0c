#include "machine/fault.h"

#include <execinfo.h>

namespace treadle::emulator {

CallStack call_stack() {
  CallStack stack(64);
  stack.resize(backtrace(stack.data(), int(stack.size())));
  return stack;
}

}  // namespace treadle::emulator
