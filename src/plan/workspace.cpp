#include "plan/workspace.h"

#include <algorithm>
#include <map>
#include <set>

#include "plan/steps.h"

namespace treadle {
namespace {

constexpr int64_t kGranule = 256;

/// Best fit, in logarithmic time.
class Arena {
 public:
  int64_t peak() const { return peak_; }

  int64_t take(int64_t bytes) {
    bytes = round_up(bytes, kGranule);
    const auto hole = by_size_.lower_bound({bytes, 0});
    if (hole == by_size_.end()) {
      peak_ = std::max(peak_, top_ += bytes);
      return top_ - bytes;
    }
    const auto [size, offset] = *hole;
    remove(offset);
    if (size > bytes) insert(offset + bytes, size - bytes);
    return offset;
  }

  void release(int64_t offset, int64_t bytes) {
    int64_t end = offset + round_up(bytes, kGranule);
    if (end == offset) return;
    if (by_offset_.contains(end)) end += remove(end);
    if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
      --before;
      if (before->first + before->second == offset) offset -= remove(before->first);
    }
    if (end == top_) {
      top_ = offset;
    } else {
      insert(offset, end - offset);
    }
  }

 private:
  void insert(int64_t offset, int64_t size) {
    by_offset_[offset] = size;
    by_size_.insert({size, offset});
  }

  int64_t remove(int64_t offset) {
    const int64_t size = by_offset_.extract(offset).mapped();
    by_size_.erase({size, offset});
    return size;
  }

  std::map<int64_t, int64_t> by_offset_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t top_ = 0, peak_ = 0;
};

}  // namespace

WorkspaceLayout lay_out_workspace(const Schedule& schedule, const std::vector<const Choice*>& choices) {
  const size_t step_count = schedule.steps.size();
  WorkspaceLayout layout;
  for (const Buffer& buffer : schedule.buffers) layout.locations.push_back({buffer.slot});

  std::vector<std::vector<BufferId>> born(step_count), dying(step_count);
  std::map<BufferId, size_t> last_use;
  for (size_t step = 0; step < step_count; ++step) {
    for (const BufferId buffer : buffers_of(schedule.steps[step].step)) {
      if (schedule.buffers[buffer].slot != Location::kWorkspace) continue;
      if (last_use.insert_or_assign(buffer, step).second) born[step].push_back(buffer);
    }
  }
  for (const auto& [buffer, step] : last_use) dying[step].push_back(buffer);

  Arena arena;
  for (size_t step = 0; step < step_count; ++step) {
    for (const BufferId buffer : born[step])
      layout.locations[buffer].offset = arena.take(schedule.buffers[buffer].bytes);
    const int64_t scratch_bytes = choices[step]->candidate.scratch_bytes;
    arena.release(layout.scratch_offsets.emplace_back(arena.take(scratch_bytes)), scratch_bytes);
    for (const BufferId buffer : dying[step])
      arena.release(layout.locations[buffer].offset, schedule.buffers[buffer].bytes);
  }
  layout.bytes = arena.peak();
  return layout;
}

}  // namespace treadle
