#include "plan/race.h"

#include <algorithm>
#include <cmath>

#include "graph/ports.h"
#include "support/error.h"
#include "support/log.h"

namespace treadle {
namespace {

constexpr int kRounds = 7;
// A plan that is this far behind after its first timing gets no more.
constexpr double kHopelessRatio = 2;
constexpr double kTieRatio = 1.01;
// Short plans run several times between two events, whose own cost would hide their differences.
constexpr double kBurstMicroseconds = 300, kLongestBurst = 16;

/// Copies of the inputs that a run overwrites.
class SavedInputs {
 public:
  SavedInputs(const CheckedGraph& source, Context context, const Buffers& buffers) : context_(context) {
    std::vector<bool> is_output(source.graph.tensors.size());
    for (const Node& node : source.graph.nodes)
      for_each_output(node, [&](std::string_view, TensorId id) { is_output[id] = true; });
    // Only the caller may know the extent of a ragged tensor.
    const auto bytes_at = [&](size_t slot) {
      const bool is_ragged = source.graph.tensors[source.slots[slot].tensor].ragged_offset.has_value();
      return !is_ragged ? source.slots[slot].bytes : buffers.bytes != nullptr ? buffers.bytes[slot] : -1;
    };
    // Of an unknown extent, only the first byte is sure.
    const auto holds_start_of = [&](size_t slot, size_t other) {
      const auto distance =
          reinterpret_cast<uintptr_t>(buffers.slots[other]) - reinterpret_cast<uintptr_t>(buffers.slots[slot]);
      return distance < static_cast<uintptr_t>(std::abs(bytes_at(slot)));
    };
    for (size_t input = 0; input < source.slots.size(); ++input) {
      const Tensor& tensor = source.graph.tensors[source.slots[input].tensor];
      if (is_output[source.slots[input].tensor] || tensor.is_by_value || bytes_at(input) == 0) continue;
      for (size_t output = 0; output < source.slots.size(); ++output) {
        if (!is_output[source.slots[output].tensor] ||
            !(holds_start_of(input, output) || holds_start_of(output, input)))
          continue;
        save(tensor, buffers.slots[input], bytes_at(input));
        break;
      }
    }
  }

  bool empty() const { return copies_.empty(); }
  void restore() const {
    for (const Copy& copy : copies_) copy_and_wait(context_, copy.home, copy.memory.get(), copy.bytes);
  }

 private:
  struct Copy {
    void* home;
    std::shared_ptr<void> memory;
    size_t bytes;
  };

  void save(const Tensor& tensor, void* home, int64_t bytes) {
    if (bytes < 0) {
      fail(Status::INVALID_VARIANT_PACK,
           "autotuning must keep ragged tensor '{}', whose buffer an output shares, but was not told its size; pass an "
           "array, or give the output a buffer of its own",
           tensor.name);
    }
    const auto release = [device = context_.device](void* address) {
      try {
        deallocate(device, address);
      } catch (const Error& error) {  // After a fault on the device, which the run has already reported.
        TREADLE_LOG("{}", error.what());
      }
    };
    const Copy& copy =
        copies_.emplace_back(Copy{home, {allocate(context_.device, bytes), release}, static_cast<size_t>(bytes)});
    copy_and_wait(context_, copy.memory.get(), home, copy.bytes);
  }

  Context context_;
  std::vector<Copy> copies_;
};

struct Runner {
  const Plan* plan;
  std::vector<double> microseconds;

  double median() const {
    std::vector<double> sorted = microseconds;
    std::ranges::sort(sorted);
    return sorted[sorted.size() / 2];
  }
};

double best_of(const std::vector<Runner>& runners) { return std::ranges::min(runners, {}, &Runner::median).median(); }

}  // namespace

const Plan* fastest_of(const Plans& plans, Context context, const Buffers& buffers) {
  // Before anything is copied, so that a bad buffer is named and never read.
  plans.front()->check(context, buffers);
  const SavedInputs saved(*plans.front()->schedule().source, context, buffers);
  const auto time = [&](const Plan& plan, int runs) {
    try {
      const double total = time_microseconds(context, [&] {
        for (int run = 0; run < runs; ++run) plan.execute(context, buffers);
      });
      saved.restore();
      return total / runs;
    } catch (...) {
      saved.restore();
      throw;
    }
  };

  std::vector<Runner> runners;
  for (const auto& plan : plans) {
    try {
      time(*plan, 1);  // The first run also loads code and fills caches.
      runners.push_back({plan.get(), {time(*plan, 1)}});
    } catch (const Error& error) {
      if (!plan->is_vendors() || error.status() != Status::CUDNN_BACKEND_API_FAILED) throw;
      TREADLE_LOG("autotuning skips {}: {}", plan->name(), error.what());
    }
  }
  if (runners.empty()) return nullptr;

  const double first_best = best_of(runners);
  const auto burst =
      static_cast<int>(std::clamp(kBurstMicroseconds / first_best, 1.0, saved.empty() ? kLongestBurst : 1));
  std::erase_if(runners, [&](const Runner& runner) {
    return runner.median() > kHopelessRatio * first_best + kBurstMicroseconds / kLongestBurst;
  });
  // In turns, each round from another start, so that a drifting clock favours none.
  for (size_t round = 0; round < kRounds && runners.size() > 1; ++round) {
    for (size_t turn = 0; turn < runners.size(); ++turn) {
      Runner& runner = runners[(turn + round) % runners.size()];
      runner.microseconds.resize(round);
      runner.microseconds.push_back(time(*runner.plan, burst));
    }
  }
  for (const Runner& runner : runners)
    TREADLE_LOG("autotuning: {} takes {:.1f} us", runner.plan->name(), runner.median());
  const double best = best_of(runners);
  return std::ranges::find_if(runners, [&](const Runner& runner) { return runner.median() <= kTieRatio * best; })->plan;
}

}  // namespace treadle
