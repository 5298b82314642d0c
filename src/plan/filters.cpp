#include "plan/filters.h"

#include <algorithm>
#include <bit>

#include "support/system.h"

namespace treadle {
namespace {

constexpr Notes kDownConvert = notes_of(NumericalNote_t::DOWN_CONVERT_INPUTS);

template <class Note>
Note first_of(Notes notes) {
  return static_cast<Note>(std::countr_zero(notes));
}

}  // namespace

bool Filters::allows_rounding() const {
  return (selected_numerical & kDownConvert) != 0 || environment_number("TREADLE_ALLOW_TF32", 0) != 0;
}

bool Filters::selects(std::string_view name) const {
  // The whole name of a plan of several steps stands for the choice that it is named after.
  return std::ranges::any_of(selected_names, [&](std::string_view part) {
    return name.find(part) != name.npos || (part.starts_with(name) && part.substr(name.size()).starts_with(kAtStep));
  });
}

std::string Filters::objection(std::string_view name, const Candidate& candidate) const {
  if (const Notes unwanted = candidate.numerical_notes & deselected_numerical) {
    return format("the note {} was deselected", first_of<NumericalNote_t>(unwanted));
  }
  if ((candidate.numerical_notes & kDownConvert) != 0 && !allows_rounding()) {
    return "it rounds its inputs; select the note DOWN_CONVERT_INPUTS to allow that";
  }
  for (const std::string& part : deselected_names) {
    if (name.find(part) != std::string_view::npos) return format("names containing '{}' were deselected", part);
  }
  if (candidate.scratch_bytes > workspace_limit) {
    return format("it needs {} bytes of workspace, over the limit of {}", candidate.scratch_bytes, workspace_limit);
  }
  if (candidate.shared_bytes > shared_limit) {
    return format("it needs {} bytes of shared memory, over the limit of {}", candidate.shared_bytes, shared_limit);
  }
  return {};
}

std::string Filters::objection(Notes numerical, Notes behavior, int64_t workspace_bytes) const {
  // Selecting DOWN_CONVERT_INPUTS is a permission: a graph with nothing to round still runs.
  if (const Notes missing = selected_numerical & ~numerical & ~kDownConvert) {
    return format("it lacks the selected note {}", first_of<NumericalNote_t>(missing));
  }
  if (const Notes missing = selected_behavior & ~behavior)
    return format("it lacks the selected note {}", first_of<BehaviorNote_t>(missing));
  if (const Notes unwanted = deselected_behavior & behavior)
    return format("the note {} was deselected", first_of<BehaviorNote_t>(unwanted));
  if (workspace_bytes > workspace_limit) {
    return format("it needs {} bytes of workspace, over the limit of {}", workspace_bytes, workspace_limit);
  }
  return {};
}

}  // namespace treadle
