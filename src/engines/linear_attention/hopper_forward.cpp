// Linear attention on Hopper's tensor cores. Where there are states enough to fill the GPU, one kernel does all. Where
// there are few, a first kernel takes from their walks all the work that can be done side by side.
#include <algorithm>

#include "engines/linear_attention/hopper.h"

namespace treadle::linear {
namespace {

double microseconds(const LinearAttention& anchor, const Chunked& problem, ScanOptions options) {
  constexpr double kLaunch = 4;
  const double per_byte = 1 / attention::kBytesPerMicrosecond;
  const double tokens = bytes_in({anchor.q, anchor.k, anchor.v, anchor.o, anchor.initial_state, anchor.final_state});
  const auto scratch = static_cast<double>(problem.scratch_bytes());
  const double preparation =
      options.solves ? 0 : kLaunch + (bytes_in({anchor.q, anchor.k, anchor.log_decay}) + scratch) * per_byte;
  return preparation + kLaunch + problem.walk_microseconds(options, 1, tokens + scratch);
}

Candidate candidate_for(const LinearAttention& anchor, Chunked problem, ScanOptions options) {
  const Walk walk{problem.readable(*anchor.v), anchor.o, anchor.initial_state, anchor.final_state};
  if (!options.solves) problem.allocate_records();
  return {.name = format("{}_rows{}", options.solves ? "fused" : "prepared", options.slices * hopper::kSlice),
          .microseconds = microseconds(anchor, problem, options),
          .scratch_bytes = problem.scratch_bytes(),
          .shared_bytes = problem.scan_shared_bytes(options),
          .emit = [=] {
            std::vector<Action> actions = problem.preparations();
            actions.emplace_back(problem.scan(options, walk));
            return actions;
          }};
}

Offer offer(const Step& step, const Target& target) {
  const auto* anchor = step.anchor<LinearAttention>();
  if (anchor == nullptr || anchor->serves_gradients() || anchor->gates) return {};
  if (const std::string reason = obstacle(*anchor, {*anchor->o}); !reason.empty()) return decline("{}", reason);
  const Chunked problem(*anchor, target);
  const bool can_fuse = anchor->has_one_decay();
  const int most_slices = problem.slices() % 2 == 0 ? 2 : 1;
  if (anchor->is_batch_invariant) {
    Candidate only = candidate_for(*anchor, problem, {most_slices, can_fuse});
    only.microseconds = 0;  // Whatever the lengths, it ranks first.
    return {{std::move(only)}};
  }

  Offer result;
  if (can_fuse) result.candidates.push_back(candidate_for(*anchor, problem, {most_slices, true}));
  for (int slices = 1; slices <= most_slices && problem.fills_its_chunks(); ++slices)
    result.candidates.push_back(candidate_for(*anchor, problem, {slices, false}));
  return result.candidates.empty() ? decline("the sequences are too short to be taken in chunks") : result;
}

}  // namespace
}  // namespace treadle::linear

namespace treadle {

extern const Engine kHopperLinearAttention{"hopper_linear_attention", Engine::Family::kHopper, linear::offer};

}  // namespace treadle
