// How the C++ interface reports a failure: it returns it.
#pragma once

#include <iosfwd>
#include <string>
#include <utility>

#include "treadle/enums.hpp"

namespace treadle {

struct [[nodiscard]] error_object {
  error_code_t code = error_code_t::OK;
  std::string err_msg;

  error_object() = default;
  error_object(error_code_t status, std::string message) : code(status), err_msg(std::move(message)) {}

  bool is_good() const { return code == error_code_t::OK; }
  bool is_bad() const { return !is_good(); }
  error_code_t get_code() const { return code; }
  const std::string& get_message() const { return err_msg; }
  bool operator==(error_code_t other) const { return code == other; }
  bool operator!=(error_code_t other) const { return code != other; }
};

using error_t = error_object;

template <class Traits, class Enum, class = decltype(EnumNames<Enum>::kName)>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& stream, Enum value) {
  return stream << enum_name(value);
}

template <class Traits>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& stream, const error_object& error) {
  return stream << error.code << (error.err_msg.empty() ? "" : ": ") << error.err_msg;
}

}  // namespace treadle

/// Returns from the calling function if `expression` gives a failure.
#define TREADLE_RETURN_IF_BAD(expression)                                                                 \
  do {                                                                                                    \
    if (::treadle::error_t treadle_error_ = (expression); treadle_error_.is_bad()) return treadle_error_; \
  } while (false)
