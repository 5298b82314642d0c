// Calls into libtreadle: directly where it is linked (TREADLE_LINKED), else through a table that is filled at first
// use.
#pragma once

#include <atomic>
#include <cstdlib>

#include "treadle/error.hpp"
#include "treadle/treadle.h"

#ifndef TREADLE_LINKED
#include <dlfcn.h>
#endif

namespace treadle {
namespace detail {

struct Library {
#define TREADLE_MEMBER(name, parameters) decltype(&treadle_##name) name;  // NOLINT(*-macro-parentheses)
  TREADLE_FUNCTIONS(TREADLE_MEMBER)
#undef TREADLE_MEMBER
  const char* failure;  ///< Why the library could not be loaded, or null.
};

#ifdef TREADLE_LINKED
inline const Library& library() {
#define TREADLE_ADDRESS(name, parameters) &treadle_##name,
  static constexpr Library kLinked{TREADLE_FUNCTIONS(TREADLE_ADDRESS) nullptr};
#undef TREADLE_ADDRESS
  return kLinked;
}
#else
[[gnu::cold, gnu::noinline]] inline void* found_or_noted(void* address, Library& loaded) {
  if (address == nullptr && loaded.failure == nullptr) {
    static std::string reason = "cannot load treadle (";
    loaded.failure = reason.append(dlerror()).append("); set TREADLE_LIBRARY to the path of libtreadle.so").c_str();
  }
  return address;
}

[[gnu::cold, gnu::noinline]] inline Library load_library() {
  Library loaded{};
  const char* path = std::getenv("TREADLE_LIBRARY");
  void* file = found_or_noted(dlopen(path != nullptr && *path != '\0' ? path : "libtreadle.so", RTLD_NOW), loaded);
#define TREADLE_FIND(name, parameters) \
  loaded.name = reinterpret_cast<decltype(loaded.name)>(found_or_noted(dlsym(file, "treadle_" #name), loaded));
  TREADLE_FUNCTIONS(TREADLE_FIND)
#undef TREADLE_FIND
  return loaded;
}

[[gnu::noinline]] inline const Library& library() {
  static const Library loaded = load_library();
  return loaded;
}
#endif

/// The library reads the same variable when it starts.
inline bool environment_asks_for_logging() {
  const char* level = std::getenv("CUDNN_FRONTEND_LOG_INFO");
  return level != nullptr && *level != '\0' && *level != '0';
}

}  // namespace detail

/// Assign to it to turn logging on or off.
inline bool& isLoggingEnabled() {
#ifdef NV_CUDNN_FRONTEND_DISABLE_LOGGING
  static bool is_enabled = false;
#else
  static bool is_enabled = detail::environment_asks_for_logging();
#endif
  return is_enabled;
}

namespace detail {

/// Loads the library if need be, and tells it of a change to isLoggingEnabled().
[[gnu::noinline]] inline bool library_is_ready() {
  if (library().failure != nullptr) return false;
  static std::atomic<bool> is_logging{environment_asks_for_logging()};
  if (is_logging.load(std::memory_order_relaxed) != isLoggingEnabled()) {
    is_logging = isLoggingEnabled();
    library().set_logging(is_logging ? 1 : 0);
  }
  return true;
}

[[gnu::cold, gnu::noinline]] inline error_t last_failure(treadle_status status) {
  const char* message = library().failure;
  if (message == nullptr) library().last_error(&message);
  return {static_cast<error_code_t>(status), message};
}

/// call(&Library::graph_build, graph, plan) is treadle_graph_build(graph, plan).
template <class Function, class... Arguments>
error_t call(Function Library::* function, Arguments... arguments) {
  const treadle_status status = library_is_ready() ? (library().*function)(arguments...) : TREADLE_STATUS_HANDLE_ERROR;
  return status == TREADLE_STATUS_OK ? error_t() : last_failure(status);
}

}  // namespace detail
}  // namespace treadle
