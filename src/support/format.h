// fmt, behind its smallest header: its formatting code is compiled once, in format.cpp.
#pragma once

#include <fmt/base.h>

#include <cstdint>
#include <string>
#include <vector>

#include "treadle/enums.hpp"

namespace treadle {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

/// Also takes the public enumerations and vectors of integers.
template <class... Args>
std::string format(fmt::format_string<Args...> pattern, Args&&... arguments) {
  return format_arguments(pattern.str, fmt::make_format_args(arguments...));
}

std::string join(const std::vector<std::string>& parts, std::string_view separator);
std::string bracketed(const std::vector<int64_t>& values);

}  // namespace treadle

template <class T>
  requires std::is_same_v<T, std::vector<int64_t>> || requires(T value) { treadle::enum_name(value); }
struct fmt::formatter<T> {
  constexpr auto parse(format_parse_context& context) { return context.begin(); }
  auto format(const T& value, format_context& context) const {
    auto out = context.out();
    if constexpr (std::is_enum_v<T>) {
      for (const char letter : std::string_view(treadle::enum_name(value))) *out++ = letter;
    } else {
      for (const char letter : treadle::bracketed(value)) *out++ = letter;
    }
    return out;
  }
};
