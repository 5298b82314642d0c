#include "api/status.h"

#include "support/log.h"

namespace treadle {
namespace {

thread_local std::string error_message;

treadle_status record(Status status, const char* message) {
  error_message = message;
  TREADLE_LOG("{}: {}", status, message);
  return static_cast<treadle_status>(status);
}

}  // namespace

treadle_status record_current_exception() noexcept {  // NOLINT(bugprone-exception-escape): it rethrows to classify.
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return record(Status::GRAPH_EXECUTION_FAILED, "out of host memory");
  } catch (const std::exception& error) {
    return record(Status::GRAPH_EXECUTION_FAILED, format("internal error, please report it: {}", error.what()).c_str());
  }
}

const char* last_error() { return error_message.c_str(); }

const std::string& returned(std::string text) {
  thread_local std::string kept;
  return kept = std::move(text);
}

}  // namespace treadle
