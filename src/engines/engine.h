// What an engine is: a function from a step to ways of running it.
#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "graph/step.h"
#include "jit/source.h"
#include "runtime/device.h"
#include "runtime/launch.h"
#include "support/format.h"

namespace treadle {

struct KernelCall {
  KernelSource source;
  Launch launch;
};

using Action = std::variant<KernelCall, Fill, HostCall, LibraryCall>;

/// A set of NumericalNote_t or of BehaviorNote_t.
using Notes = uint32_t;

template <class... Note>
constexpr Notes notes_of(Note... notes) {
  return ((Notes{1} << static_cast<int>(notes)) | ... | 0U);
}

struct Candidate {
  std::string name;         ///< Tells it from the engine's other candidates: "128x256_cluster2".
  double microseconds = 0;  ///< The cost model's estimate, which ranks it.
  /// DOWN_CONVERT_INPUTS keeps a candidate out of the plans unless the user selects that note.
  Notes numerical_notes = 0;
  int64_t scratch_bytes = 0;
  int shared_bytes = 0;
  /// Called only when a plan is built. The step outlives it and its actions, so they may refer to that.
  std::function<std::vector<Action>()> emit;
  /// It is in no plan unless `select_engines` names it, and then comes after the other candidates that are named.
  bool is_only_by_name = false;
};

/// Candidates, or the reason why there are none. With neither, the step is not this engine's kind of work.
struct Offer {
  std::vector<Candidate> candidates;
  std::string reason;
};

template <class... Args>
Offer decline(fmt::format_string<Args...> pattern, Args&&... arguments) {
  return {.reason = treadle::format(pattern, std::forward<Args>(arguments)...)};
}

struct Engine {
  enum class Family : uint8_t {
    kCpu,
    kGeneric,  ///< Runs on any GPU and takes every simplest step.
    kTuned,    ///< For any GPU, but free to decline.
    kHopper,   ///< Asked only on sm_90.
    kVendor,   ///< Another library, which takes whole graphs and has no `offer`: see vendor/vendor.h.
  };

  std::string_view name;
  Family family;
  /// Cheap: it runs for every new shape. It is never given a step whose results are all empty.
  Offer (*offer)(const Step& step, const Target& target);
};

/// Listed in engines.inc.
std::span<const Engine* const> all_engines();

}  // namespace treadle
