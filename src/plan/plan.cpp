#include "plan/plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "jit/compiler.h"
#include "support/error.h"
#include "support/log.h"
#include "support/parallel.h"

namespace treadle {
namespace {

constexpr size_t kMaxPlans = 32;
// Each plan takes time linear in the steps, so a huge graph gets fewer.
constexpr size_t kMaxStepsOverAllPlans = 4096;

void check_buffer(std::string_view what, std::string_view name, const void* address, int64_t needed, int64_t given,
                  int alignment) {
  constexpr Status kBad = Status::INVALID_VARIANT_PACK;
  const auto subject = [&] { return name.empty() ? std::string(what) : format("{} '{}'", what, name); };
  if (address == nullptr && needed > 0) fail(kBad, "{} is null, but must hold {} bytes", subject(), needed);
  if (given >= 0 && given < needed) fail(kBad, "{} has {} bytes, but must hold {}", subject(), given, needed);
  if ((reinterpret_cast<uintptr_t>(address) & (alignment - 1)) != 0) {
    fail(kBad,
         "{} is at {}, but the plan relies on its declared alignment of {} bytes or more; align it, or declare a "
         "smaller one with set_alignment",
         subject(), address, alignment);
  }
}

void fit_to_target(KernelCall& call, const Target& target) {
  // Earlier GPUs have no programmatic dependent launch.
  call.launch.starts_early &= target.arch >= 90;
  // A binary runs only on its own architecture, so a stand-in compiles the source that the earlier one would see.
  if (target.arch < target.device_arch())
    call.source.text.insert(0, format("#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {}0\n", target.arch));
}

}  // namespace

Plan::Plan(std::shared_ptr<const Schedule> schedule, std::vector<const Choice*> choices, size_t lead)
    : schedule_(std::move(schedule)),
      choices_(std::move(choices)),
      lead_(lead),
      layout_(lay_out_workspace(*schedule_, choices_)) {
  name_ = choices_.empty() ? "nothing" : choices_[lead]->name;
  if (choices_.size() > 1) name_ += format("{}{}_of_{}", kAtStep, lead + 1, choices_.size());
  for (const Choice* choice : choices_) notes_ |= choice->candidate.numerical_notes;
}

std::string Plan::objection(const Filters& filters) const {
  // The steps of our own plans had only choices that passed.
  if (std::string found = is_vendors() ? filters.objection(name_, choices_.front()->candidate) : ""; !found.empty())
    return found;
  if (std::ranges::count(filters.deselected_names, name_) != 0) return "its name was deselected";
  const auto is_selected = [&](const Choice* choice) { return filters.selects(choice->name); };
  if (!filters.selected_names.empty() && std::ranges::none_of(choices_, is_selected))
    return format("no engine whose name contains '{}' takes a step", join(filters.selected_names, "' or '"));
  return filters.objection(notes_, schedule_->behavior_notes, layout_.bytes);
}

std::vector<std::vector<Action>> Plan::actions() const {
  std::vector<std::vector<Action>> actions;
  actions.reserve(choices_.size());
  for (const Choice* choice : choices_) actions.push_back(actions_of(*choice));
  return actions;
}

std::vector<Action> Plan::actions_of(const Choice& choice) const {
  std::vector<Action> actions = choice.candidate.emit();
  std::erase_if(actions, [](const Action& action) {
    const auto* call = std::get_if<KernelCall>(&action);
    const auto* fill = std::get_if<Fill>(&action);
    return (call != nullptr && call->launch.blocks == 0) || (fill != nullptr && fill->words == 0);
  });
  for (Action& action : actions) {
    if (auto* call = std::get_if<KernelCall>(&action)) fit_to_target(*call, schedule_->target);
  }
  return actions;
}

std::vector<KernelSource> Plan::missing_runners_up(int64_t most) const {
  // A candidate that loses by less mostly does so by a last wave of tiles, which another size fills better.
  constexpr double kMargin = 1.25;
  std::multimap<double, const Choice*> by_loss;
  for (const ScheduledStep& step : schedule_->steps) {
    for (const Choice& choice : std::span(step.choices).subspan(1)) {
      const double loss = choice.candidate.microseconds / step.choices.front().candidate.microseconds;
      if (loss <= kMargin && !choice.candidate.is_only_by_name) by_loss.emplace(loss, &choice);
    }
  }
  std::vector<KernelSource> sources;
  for (const auto& [loss, choice] : by_loss) {
    for (Action& action : actions_of(*choice)) {
      auto* call = std::get_if<KernelCall>(&action);
      if (call != nullptr && std::ssize(sources) < most &&
          find_compiled(call->source, schedule_->target.device_arch()) == nullptr &&
          std::ranges::count(sources, call->source.text, &KernelSource::text) == 0)
        sources.push_back(std::move(call->source));
    }
  }
  return sources;
}

const Executable& Plan::build(bool looks_ahead) const {
  const std::scoped_lock lock(build_mutex_);
  if (executable_) return *executable_;
  const ProfilerRange range("treadle: build");

  const int arch = schedule_->target.device_arch();
  std::vector<Command> commands;
  std::vector<std::pair<size_t, KernelSource>> sources;
  std::vector<std::vector<Action>> steps = actions();
  for (size_t step = 0; step < steps.size(); ++step) {
    for (Action& action : steps[step]) {
      Command& command =
          commands.emplace_back(Command{.work = Fill{}, .scratch_offset = layout_.scratch_offsets[step]});
      if (auto* call = std::get_if<KernelCall>(&action)) {
        command.work = KernelLaunch{find_compiled(call->source, arch), std::move(call->launch)};
        if (std::get<KernelLaunch>(command.work).kernel == nullptr)
          sources.emplace_back(commands.size() - 1, std::move(call->source));
      } else if (auto* host_call = std::get_if<HostCall>(&action)) {
        command.work = std::move(*host_call);
      } else if (auto* library_call = std::get_if<LibraryCall>(&action)) {
        command.work = std::move(*library_call);
      } else {
        command.work = std::get<Fill>(action);
      }
    }
  }
  if (looks_ahead && !sources.empty()) {
    const int64_t spare_threads = thread_count() - std::ssize(sources);
    for (KernelSource& source : missing_runners_up(spare_threads))
      sources.emplace_back(commands.size(), std::move(source));
  }
  parallel_for(std::ssize(sources), 1, [&](int64_t begin, int64_t end) {
    for (const auto& [command, source] : std::span(sources).subspan(begin, end - begin)) {
      try {
        const Kernel& kernel = compile(source, arch);
        if (command < commands.size()) std::get<KernelLaunch>(commands[command].work).kernel = &kernel;
      } catch (const Error& error) {
        if (command < commands.size()) throw;
        TREADLE_LOG("{}, which this plan does not need, did not compile: {}", source.name, error.what());
      }
    }
  });
  executable_ = std::make_unique<Executable>(std::move(commands), layout_.locations, schedule_->source->slots.size());
  built_.store(executable_.get(), std::memory_order_release);
  return *executable_;
}

void Plan::check_buffers(const Executable& executable, const Buffers& buffers) const {
  const auto& [graph, slots] = *schedule_->source;
  if (buffers.slots.size() != slots.size()) {
    fail(Status::INVALID_VARIANT_PACK, "the call has {} buffers, but the graph needs {}", buffers.slots.size(),
         slots.size());
  }
  const auto given = [&](size_t index) { return buffers.bytes != nullptr ? buffers.bytes[index] : -1; };
  for (int slot = 0; slot < std::ssize(slots); ++slot) {
    const Tensor& tensor = graph.tensors[slots[slot].tensor];
    if (tensor.is_by_value && given(slot) > slots[slot].bytes) {
      fail(Status::INVALID_VARIANT_PACK,
           "tensor '{}' is passed by value as one {}, but its array has {} bytes; declare the array's type",
           tensor.name, tensor.data_type, given(slot));
    }
    check_buffer("the buffer of tensor", tensor.name, buffers.slots[slot], slots[slot].bytes, given(slot),
                 std::max(executable.alignment_of(slot), element_alignment(tensor.dtype)));
  }
  if (layout_.bytes > 0) check_buffer("the workspace", {}, buffers.workspace, layout_.bytes, given(slots.size()), 16);
}

void Plan::check(Context context, const Buffers& buffers) const {
  const Executable* built = executable();
  if (built == nullptr)
    fail(Status::GRAPH_EXECUTION_FAILED, "plan {} has not been built; call build_plans first", name_);
  if (checked_device_.load(std::memory_order_relaxed) != context.device) {
    if (const int arch = arch_of(context.device); arch != schedule_->target.device_arch()) {
      const auto device_name = [](int of) { return of == 0 ? "the CPU" : format("an sm_{} GPU", of); };
      fail(Status::HANDLE_ERROR, "the graph was built for {}, but the handle is on {}",
           device_name(schedule_->target.device_arch()), device_name(arch));
    }
    checked_device_ = context.device;
  }
  check_buffers(*built, buffers);
}

void Plan::execute(Context context, const Buffers& buffers) const {
  check(context, buffers);
  const ProfilerRange range(name_.c_str());
  TREADLE_LOG("executing {} of graph '{}' on device {}", name_, schedule_->source->graph.name, context.device);
  executable_->run(context, buffers.slots.data(), buffers.workspace);
}

Plans enumerate_plans(const std::shared_ptr<const Schedule>& schedule) {
  std::vector<const Choice*> fastest;
  for (const ScheduledStep& step : schedule->steps) fastest.push_back(&step.choices.front());
  std::vector<size_t> by_cost(fastest.size());
  std::iota(by_cost.begin(), by_cost.end(), 0);
  std::ranges::stable_sort(by_cost, std::greater{}, [&](size_t step) { return fastest[step]->candidate.microseconds; });

  Plans plans{std::make_shared<Plan>(schedule, fastest, by_cost.empty() ? 0 : by_cost.front())};
  for (const size_t step : by_cost) {
    for (const Choice& choice : std::span(schedule->steps[step].choices).subspan(1)) {
      if (plans.size() >= std::min(kMaxPlans, kMaxStepsOverAllPlans / fastest.size())) return plans;
      std::vector<const Choice*> choices = fastest;
      choices[step] = &choice;
      plans.push_back(std::make_shared<Plan>(schedule, std::move(choices), step));
    }
  }
  return plans;
}

}  // namespace treadle
