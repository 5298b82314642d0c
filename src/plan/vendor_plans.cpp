#include "plan/vendor_plans.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "graph/anchors/convolution.h"
#include "graph/op_def.h"
#include "support/error.h"

namespace treadle {
namespace {

// Each may take a library a second to compile, and autotuning builds them all.
constexpr size_t kMaxPlansOfVendor = 12;

bool is_open_source(HeurMode_t mode) { return mode == HeurMode_t::OPENSOURCE; }

/// The layers on which cuDNN beats the Hopper kernels, as measured on an H100.
bool suits_cudnn_better(const Convolution& convolution, const Filters& filters) {
  constexpr int64_t kNarrowGroup = 32, kBeyondCacheBytes = 32 << 20, kProductsPerByte = 300;
  const ConvolutionGeometry& geometry = convolution.geometry;
  const int64_t channels = geometry.filter[1], results = geometry.filter[0] / geometry.groups;
  // It has kernels of their own for narrow square groups, which leave most of our tiles empty.
  if (geometry.groups > 1) return channels == results && channels > 1 && channels <= kNarrowGroup;
  if (convolution.pass != Convolution::Pass::kWeightGradient) return false;
  // Ours never round to TF32, since wgmma cannot transpose it.
  if (convolution.a.dtype == Dtype::kFloat32) return filters.allows_rounding();
  // Sums over many pixels, of too few products to hide the memory.
  const int64_t pixels = volume(geometry.result) / results;
  return geometry.taps() == 1 && convolution.a.strides[1] == 1 && is_16_bit_float(convolution.a.dtype) &&
         bytes_of(convolution.a.dtype, pixels * (channels + results)) > kBeyondCacheBytes &&
         channels * results < kProductsPerByte * (channels + results);
}

}  // namespace

VendorUse vendor_use_for(const PlanRequest& request) {
  const bool wants_ours = !request.modes.empty() && std::ranges::all_of(request.modes, is_open_source);
  return request.placement.device < 0 || wants_ours ? VendorUse::kOff : vendor_use();
}

bool vendors_could_beat(const Plan& plan, const Filters& filters) {
  const Schedule& schedule = plan.schedule();
  const auto is_tuned = [](const Choice& choice) { return choice.engine->family != Engine::Family::kGeneric; };
  int64_t convolutions = 0;
  for (const ScheduledStep& step : schedule.steps) {
    if (step.step.anchors.empty()) continue;
    if (!schedule.target.is_hopper() || std::ranges::none_of(step.choices, is_tuned)) return true;
    if (const auto* convolution = step.step.anchor<Convolution>()) {
      if (suits_cudnn_better(*convolution, filters)) return true;
      ++convolutions;
    }
  }
  // A convolution without a kernel of its own has its windows written out.
  return convolutions <
         std::ranges::count_if(
             schedule.source->graph.nodes, [](const Node& node) { return node.op->name.starts_with("conv_"); });
}

const std::vector<VendorPlans::Opened>& VendorPlans::opened() {
  if (opened_) return *opened_;
  const bool is_off = vendor_use_for(request_) == VendorUse::kOff;
  std::vector<Opened>& all = opened_.emplace();
  if (is_off) return all;
  const Placement& placement = request_.placement;
  for (const Vendor* vendor : all_vendors()) {
    try {
      auto graph = vendor->open({request_.source->graph, request_.source->slots, placement.device, placement.sm_limit,
                                 request_.filters.selected_numerical});
      const int64_t count = graph->engine_count();
      all.push_back({vendor, std::move(graph), engine_count_});
      engine_count_ += count;
    } catch (const Error& error) {
      refusals_.push_back(format("{} declined: {}", vendor->engine.name, error.what()));
    }
  }
  return all;
}

const VendorPlans::Opened& VendorPlans::owner_of(int64_t engine) {
  const auto reversed = std::views::reverse(opened());
  return *std::ranges::find_if(reversed, [&](const Opened& library) { return library.first_engine <= engine; });
}

std::shared_ptr<const Plan> VendorPlans::plan_of(const Vendor& vendor, VendorCandidate offered) const {
  const auto& [graph, slots] = *request_.source;
  auto schedule = std::make_shared<Schedule>(Schedule{request_.source, request_.placement.target, Program().buffers});
  for (int slot = 0; slot < std::ssize(slots); ++slot)
    schedule->buffers.push_back({graph.tensors[slots[slot].tensor].name, slot, slots[slot].bytes});
  ScheduledStep& step = schedule->steps.emplace_back();
  step.nodes.resize(graph.nodes.size());
  std::iota(step.nodes.begin(), step.nodes.end(), 0);
  if (offered.candidate.shared_bytes == kUnknownSharedBytes)
    offered.candidate.shared_bytes = schedule->target.shared_bytes_per_block;
  std::string name = format("{}_{}", vendor.engine.name, offered.candidate.name);
  step.choices.push_back({&vendor.engine, std::move(name), std::move(offered.candidate)});
  schedule->behavior_notes = offered.behavior_notes;
  schedule->vendor_setting = std::move(offered.setting);
  return std::make_shared<Plan>(schedule, std::vector<const Choice*>{&step.choices.front()}, 0);
}

Plans VendorPlans::suggest(const Opened& library) {
  Plans plans;
  std::string why_none = "its heuristics suggest nothing";
  for (const HeurMode_t mode : request_.modes) {
    if (is_open_source(mode) || plans.size() == kMaxPlansOfVendor) continue;
    try {
      for (VendorCandidate& offered : library.graph->suggest(mode)) {
        auto plan = plan_of(*library.vendor, std::move(offered));
        if (const std::string objection = plan->objection(request_.filters); !objection.empty()) {
          why_none = format("{} is filtered out: {}", plan->name(), objection);
        } else if (plans.size() < kMaxPlansOfVendor && std::ranges::count(plans, plan->name(), &Plan::name) == 0) {
          plans.push_back(std::move(plan));
        }
      }
    } catch (const Error& error) {
      why_none = error.what();
    }
  }
  if (plans.empty()) refusals_.push_back(format("{} declined: {}", library.vendor->engine.name, why_none));
  return plans;
}

Plans VendorPlans::suggest() {
  const std::scoped_lock lock(mutex_);
  Plans plans;
  if (request_.modes.empty()) return plans;
  for (const Opened& library : opened()) std::ranges::move(suggest(library), std::back_inserter(plans));
  return plans;
}

int64_t VendorPlans::engine_count() {
  const std::scoped_lock lock(mutex_);
  opened();
  return engine_count_;
}

std::vector<KnobRange> VendorPlans::knobs_of(int64_t engine) {
  const std::scoped_lock lock(mutex_);
  const Opened& library = owner_of(engine);
  return library.graph->knobs_of(engine - library.first_engine);
}

std::shared_ptr<const Plan> VendorPlans::configure(EngineSetting setting) {
  const std::scoped_lock lock(mutex_);
  const Opened& library = owner_of(setting.engine);
  setting.engine -= library.first_engine;
  auto plan = plan_of(*library.vendor, library.graph->configure(setting));
  if (const std::string objection = plan->objection(request_.filters); !objection.empty())
    fail(Status::GRAPH_NOT_SUPPORTED, "{} is filtered out: {}", plan->name(), objection);
  return plan;
}

EngineSetting VendorPlans::setting_of(const Plan& plan) {
  const std::scoped_lock lock(mutex_);
  const auto library = std::ranges::find(opened(), vendor_of_plan(plan.name()), &Opened::vendor);
  EngineSetting setting = plan.schedule().vendor_setting.value_or(EngineSetting{});
  if (library == opened().end()) return {};
  setting.engine += library->first_engine;
  return setting;
}

std::vector<std::string> VendorPlans::refusals() const {
  const std::scoped_lock lock(mutex_);
  return refusals_;
}

}  // namespace treadle
