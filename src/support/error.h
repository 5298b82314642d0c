// The one exception that the library throws. The C interface turns it into a status.
#pragma once

#include <stdexcept>

#include "support/format.h"

namespace treadle {

using Status = error_code_t;

class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  Status status() const { return status_; }

 private:
  Status status_;
};

template <class... Args>
[[noreturn]] void fail(Status status, fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw Error(status, treadle::format(pattern, std::forward<Args>(arguments)...));
}

}  // namespace treadle
