// The text of a failed launch's error.
#pragma once

#include <string>
#include <vector>

#include "machine/machine.h"

namespace treadle::emulator {

struct Wait {
  const Thread* thread;
  std::string reason;
  CallStack stack;
};

std::string describe_fault(const Thread& thread, const Fault& fault);

// `waits` has every thread that has not exited, in order.
std::string describe_deadlock(std::vector<Wait> waits, int unstarted_blocks);

}  // namespace treadle::emulator
