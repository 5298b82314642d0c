#include "machine/report.h"

#include <map>

namespace treadle::emulator {
namespace {

constexpr int kMostWaitsShown = 32;

// The last lane to reach a collective instruction does the waiting for its whole warp.
void share_reasons_within_warps(std::vector<Wait>& waits) {
  std::map<const Warp*, const Wait*> leaders;
  for (const Wait& wait : waits)
    if (!wait.reason.empty()) leaders[wait.thread->warp] = &wait;
  for (Wait& wait : waits)
    if (wait.reason.empty())
      wait = {wait.thread, leaders.at(wait.thread->warp)->reason, leaders.at(wait.thread->warp)->stack};
}

bool continues(const Wait& wait, const Wait& next) {
  return next.thread == wait.thread + 1 && next.reason == wait.reason && next.stack == wait.stack;
}

}  // namespace

std::string describe_fault(const Thread& thread, const Fault& fault) {
  return concat("fault in ", launch->kernel.name, ", ", thread.name(), ": ", fault.what(),
                launch->kernel.module.source_lines(fault.stack));
}

std::string describe_deadlock(std::vector<Wait> waits, int unstarted_blocks) {
  share_reasons_within_warps(waits);
  std::string report = concat("deadlock in ", launch->kernel.name);
  if (unstarted_blocks > 0)
    report += concat("; ", unstarted_blocks, " more blocks cannot start until one of these exits");
  std::map<CallStack, std::string> lines;
  int shown = 0;
  for (size_t first = 0, last = 0; first < waits.size(); first = ++last) {
    if (++shown > kMostWaitsShown) return concat(report, "\n  and ", waits.size() - first, " more threads");
    while (last + 1 < waits.size() && continues(waits[last], waits[last + 1])) ++last;
    const Wait& wait = waits[first];
    if (!lines.contains(wait.stack)) lines[wait.stack] = launch->kernel.module.source_lines(wait.stack);
    const std::string who = first == last
                                ? concat("thread ", wait.thread->index, " waits")
                                : concat("threads ", wait.thread->index, "-", waits[last].thread->index, " wait");
    report += concat("\n  block ", wait.thread->block->index, ": ", who, " for ", wait.reason, lines[wait.stack]);
  }
  return report;
}

}  // namespace treadle::emulator
