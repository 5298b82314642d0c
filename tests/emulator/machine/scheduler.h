// Runs a launch, a fiber for each thread. A thread runs until it must wait, and asynchronous work is done only when no
// thread can run without it, so that threads are as far apart, and results as late, as the rules allow.
#pragma once

#include <string>
#include <vector>

#include "machine/machine.h"

namespace treadle::emulator {

// Throws a Fault that holds the whole report if a thread faults or the grid deadlocks.
void run_grid(Launch& launch);

// Says what a suspended thread waits for, should a deadlock report ask. Empty if a lane of its warp waits on its
// behalf.
struct WaitReason {
  template <class Describe>
  WaitReason(const Describe& describe)
      : closure(&describe),
        call([](const void* closure) -> std::string { return (*static_cast<const Describe*>(closure))(); }) {}

  const void* closure;
  std::string (*call)(const void* closure);
};

// Stops the current thread until it is woken. A fault elsewhere drops its stack, so hold nothing that owns memory.
void suspend(WaitReason reason);
void suspend_among(std::vector<Thread*>& waiters, WaitReason reason);

// Makes threads runnable, after those that are already, and clears the list.
void wake_all(std::vector<Thread*>& waiters);
// Makes a thread the next to run.
void wake_first(Thread& thread);

// Lets all threads that can run do so first.
void defer();
// Lets all other work happen first. Threads that keep polling while nothing else happens are deadlocked.
void poll(WaitReason reason);

}  // namespace treadle::emulator
