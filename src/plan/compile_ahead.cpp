#include "plan/compile_ahead.h"

#include <algorithm>

#include "jit/compiler.h"
#include "support/background.h"

namespace treadle {
namespace {

/// A candidate that loses by less than this mostly does so by a last wave of tiles, which another size fills better.
constexpr double kMargin = 1.25;

void compile_choice(const Plan& model, const Choice& choice) {
  for (const Action& action : model.actions_of(choice)) {
    if (const auto* call = std::get_if<KernelCall>(&action))
      compile(call->source, model.schedule().target.device_arch());
  }
}

}  // namespace

void compile_runners_up(const std::shared_ptr<const Plan>& plan) {
  if (!plan->schedule().target.is_gpu()) return;
  for (const ScheduledStep& step : plan->schedule().steps) {
    for (const Choice& choice : std::span(step.choices).subspan(1)) {
      const Candidate& candidate = choice.candidate;
      if (candidate.is_only_by_name || candidate.microseconds > kMargin * step.choices.front().candidate.microseconds)
        break;
      run_in_background([plan, &choice] { compile_choice(*plan, choice); });
    }
  }
}

}  // namespace treadle
