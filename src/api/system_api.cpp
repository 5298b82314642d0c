// The C functions about devices, memory and the library itself.
#include "api/op_report.h"
#include "api/status.h"
#include "jit/compiler.h"
#include "jit/disk_cache.h"
#include "plan/stored_plan.h"
#include "plan/tunings.h"
#include "runtime/driver.h"
#include "support/json.h"
#include "support/log.h"
#include "support/parallel.h"

using namespace treadle;

namespace {

Context resolved(treadle_context context) { return {resolve_device(context.device), context.stream}; }

Json describe_library(const LibraryReport& library) {
  if (!library.is_found) return {{"found", false}, {"problem", library.whereabouts}};
  return {{"found", true}, {"path", library.whereabouts}, {"version", library.version}};
}

Json describe_library(const Library& library, const std::string& version) {
  return describe_library({static_cast<bool>(library), library.whereabouts(), version});
}

std::string describe_environment() {
  Json devices = Json::array();
  for (int device = 0; device < gpu_count(); ++device)
    devices.push_back(parse_json(target_to_json(target_of(device)), "device"));
  const Driver& api = driver();
  Json report{{"version", TREADLE_VERSION},
              {"api_level", TREADLE_API_LEVEL},
              {"backend_level", TREADLE_BACKEND_LEVEL},
              {"cpu_threads", thread_count()},
              {"devices", devices}};
  report["libraries"] = {
      {"driver", describe_library(api.library, format("{}.{}", api.version / 1000, api.version % 1000 / 10))},
      {"nvrtc", describe_library(nvrtc_library(), nvrtc_library() ? nvrtc_version() : "")}};
  report["vendor_engines"] = name_of(vendor_use());
  for (const Vendor* vendor : all_vendors()) {
    if (vendor_use() != VendorUse::kOff)
      report["libraries"][std::string(vendor->engine.name)] = describe_library(vendor->library());
  }
  if (devices.empty()) report["why_no_device"] = api.problem;
  return dump_json(report);
}

std::string describe_cache() {
  const FileStore::Usage usage = disk_cache::usage(), tunings = tuning_store().usage();
  const CompilerCounts counts = compiler_counts();
  return dump_json({{"directory", usage.directory.string()},
                    {"entries", usage.entries},
                    {"bytes", usage.bytes},
                    {"limit_bytes", usage.limit_bytes},
                    {"compiled", counts.compiled},
                    {"read_from_disk", counts.read_from_disk},
                    {"tunings", {{"directory", tunings.directory.string()}, {"entries", tunings.entries}}}});
}

std::string report_of(treadle_report_kind kind) {
  switch (kind) {
    case TREADLE_REPORT_OPS: return describe_ops();
    case TREADLE_REPORT_ENVIRONMENT: return describe_environment();
    case TREADLE_REPORT_CACHE: return describe_cache();
  }
  fail(Status::INVALID_VALUE, "{} is no treadle_report_kind", static_cast<int>(kind));
}

}  // namespace

treadle_status treadle_last_error(const char** message) {
  return guarded([&] { TREADLE_NON_NULL(message) = last_error(); });
}

treadle_status treadle_report(treadle_report_kind kind, const char** json) {
  return guarded([&] { TREADLE_NON_NULL(json) = returned(report_of(kind)).c_str(); });
}

treadle_status treadle_set_logging(int enabled) {
  return guarded([&] { set_logging(enabled != 0); });
}

treadle_status treadle_clear_cache() {
  return guarded([] {
    disk_cache::clear();
    tuning_store().clear();
  });
}

treadle_status treadle_device_resolve(int32_t device, int32_t* resolved) {
  return guarded([&] { TREADLE_NON_NULL(resolved) = resolve_device(device); });
}

treadle_status treadle_device_properties(int32_t device, const char** json) {
  return guarded([&] { TREADLE_NON_NULL(json) = returned(target_to_json(target_of(resolve_device(device)))).c_str(); });
}

treadle_status treadle_allocate(treadle_context context, size_t bytes, void** address) {
  return guarded([&] {
    void*& result = TREADLE_NON_NULL(address);
    result = allocate(resolve_device(context.device), bytes);
  });
}

treadle_status treadle_free(treadle_context context, void* address) {
  return guarded([&] { deallocate(resolve_device(context.device), address); });
}

treadle_status treadle_copy(treadle_context context, void* to, const void* from, size_t bytes) {
  return guarded([&] {
    if (bytes != 0 && (to == nullptr || from == nullptr))
      fail(Status::INVALID_VALUE, "a copy of {} bytes has a null address", bytes);
    copy_and_wait(resolved(context), to, from, bytes);
  });
}

treadle_status treadle_synchronize(treadle_context context) {
  return guarded([&] { synchronize(resolved(context)); });
}
