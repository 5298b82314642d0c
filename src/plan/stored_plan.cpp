#include "plan/stored_plan.h"

#include <map>

#include "graph/description.h"
#include "jit/compiler.h"
#include "support/json.h"
#include "support/record.h"

namespace treadle {
namespace {

constexpr RecordFormat kFormat{"serialized treadle plan", "TRDLPLAN", 1};
// The description and the settings, then for each kernel its identity, binary and report.
constexpr size_t kLeadingFields = 2, kFieldsPerKernel = 3;

template <class Visit>
void for_each_kernel(const Plan& plan, Visit visit) {
  if (plan.is_vendors()) return;
  for (const std::vector<Action>& step : plan.actions()) {
    for (const Action& action : step) {
      if (const auto* call = std::get_if<KernelCall>(&action))
        visit(call->source, kernel_identity(call->source, plan.schedule().target.device_arch()));
    }
  }
}

void for_each_setting(auto& filters, auto visit) {
  visit("selected_numerical_notes", filters.selected_numerical);
  visit("deselected_numerical_notes", filters.deselected_numerical);
  visit("selected_names", filters.selected_names);
  visit("deselected_names", filters.deselected_names);
  visit("shared_memory_limit", filters.shared_limit);
  visit("workspace_limit", filters.workspace_limit);
}

template <class T>
void read_setting(const Json& json, T& setting) {
  if constexpr (std::is_integral_v<T>) {
    setting = static_cast<T>(integer_of(json, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  } else {
    json.get_to(setting);
  }
}

}  // namespace

std::string store_plan(Planner& planner) {
  const Plan& plan = planner.plan(Planner::kSelected);
  plan.build();
  Json settings{{"plan", plan.name()}, {"sm_limit", planner.placement().sm_limit}};
  for_each_setting(planner.filters(), [&](const char* key, const auto& field) { settings[key] = field; });

  std::map<std::string, const Kernel*> kernels;
  for_each_kernel(plan, [&](const KernelSource& source, std::string identity) {
    kernels.emplace(std::move(identity), &compile(source, plan.schedule().target.device_arch()));
  });
  const std::string description = to_json(planner.source().graph), settings_text = dump_json(settings);
  std::vector<std::string_view> fields{description, settings_text};
  for (const auto& [identity, kernel] : kernels)
    fields.insert(fields.end(), {identity, kernel->binary(), kernel->report()});
  return write_record(kFormat, fields);
}

std::unique_ptr<Planner> restore_plan(std::string_view bytes, Placement placement) {
  const std::vector<std::string_view> fields = read_record(kFormat, bytes);
  if (fields.size() < kLeadingFields || (fields.size() - kLeadingFields) % kFieldsPerKernel != 0) {
    fail(Status::UNSUPPORTED_GRAPH_FORMAT, "the {} is malformed: it has {} fields", kFormat.what, fields.size());
  }
  auto planner = std::make_unique<Planner>(graph_from_json(fields[0]));
  Filters filters;
  const std::string name = read_json(fields[1], kFormat.what, [&](const Json& settings) {
    for_each_setting(filters, [&](const char* key, auto& field) {
      if (settings.contains(key)) read_setting(settings.at(key), field);
    });
    if (placement.sm_limit == 0)
      placement.sm_limit = static_cast<int>(integer_of(settings.at("sm_limit"), 0, INT32_MAX));
    return settings.at("plan").get<std::string>();
  });
  std::vector<HeurMode_t> modes{HeurMode_t::A, HeurMode_t::FALLBACK};
  if (vendor_of_plan(name) != nullptr) modes.insert(modes.begin() + 1, HeurMode_t::B);
  planner->place(placement, modes);
  planner->set_filters(filters);
  // A stored plan must open on any device and in any release, though what it asked for may not be on offer there.
  if (planner->selected_or_best() == nullptr) {
    planner->set_filters(
        {.deselected_numerical = filters.deselected_numerical, .workspace_limit = filters.workspace_limit});
  }

  const int64_t index = std::max<int64_t>(planner->list().index_of(name), 0);
  std::map<std::string_view, size_t> field_of;
  for (size_t field = kLeadingFields; field < fields.size(); field += kFieldsPerKernel) field_of[fields[field]] = field;
  for_each_kernel(planner->plan(index), [&](const KernelSource& source, const std::string& identity) {
    const auto found = field_of.find(identity);
    if (found == field_of.end()) return;
    auto kernel = std::make_unique<Kernel>(source.name, std::string(fields[found->second + 1]),
                                           std::string(fields[found->second + 2]));
    adopt_kernel(source, placement.target.device_arch(), std::move(kernel), placement.device);
  });
  planner->build_preferring(index);
  return planner;
}

std::string target_to_json(const Target& target) {
  return dump_json({{"name", target.name},
                    {"sm_version", target.arch},
                    {"sm_count", target.sm_count},
                    {"shared_bytes_per_block", target.shared_bytes_per_block},
                    {"l2_bytes", target.l2_bytes}});
}

Target target_from_json(std::string_view text) {
  return read_json(text, "text of the device properties", [](const Json& json) {
    const auto number = [&](const char* key, int lowest, int highest) {
      return static_cast<int>(integer_of(json.at(key), lowest, highest));
    };
    const int arch = number("sm_version", 0, 1000);
    if (arch == 0) return Target{};
    return Target{json.at("name").get<std::string>(), arch, number("sm_count", 1, 1 << 16),
                  number("shared_bytes_per_block", 48 << 10, 1 << 24), number("l2_bytes", 1, INT32_MAX)};
  });
}

}  // namespace treadle
