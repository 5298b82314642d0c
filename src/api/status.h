// The one place where exceptions become statuses.
#pragma once

#include <string>

#include "support/error.h"
#include "treadle/treadle.h"

namespace treadle {

/// Call it inside a catch block.
treadle_status record_current_exception() noexcept;
const char* last_error();

template <class Body>
treadle_status guarded(Body body) noexcept {
  try {
    body();
    return TREADLE_STATUS_OK;
  } catch (...) {
    return record_current_exception();
  }
}

template <class T>
T& non_null(T* pointer, const char* name) {
  if (pointer == nullptr) fail(Status::INVALID_VALUE, "the argument '{}' is null", name);
  return *pointer;
}
#define TREADLE_NON_NULL(pointer) ::treadle::non_null(pointer, #pointer)

/// Keeps text alive until this thread's next such call.
const std::string& returned(std::string text);

}  // namespace treadle
