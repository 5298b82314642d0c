// JSON with limits on what is read. Slow to compile: include it in few files.
#pragma once

#include <nlohmann/json.hpp>

#include "support/error.h"

namespace treadle {

using Json = nlohmann::json;

inline constexpr size_t kMaxJsonBytes = 64 << 20;
inline constexpr int kMaxJsonNesting = 16;

/// `what` names the text in messages.
Json parse_json(std::string_view text, std::string_view what);
std::string dump_json(const Json& json);

/// The library's message quotes its input, which may not be UTF-8.
std::string message_of(const Json::exception& error);

/// Calls `read(json)`, and reports a missing key or a wrong type as bad input.
template <class Read>
auto read_json(std::string_view text, std::string_view what, Read read) {
  try {
    return read(parse_json(text, what));
  } catch (const Json::exception& error) {
    fail(Status::UNSUPPORTED_GRAPH_FORMAT, "the {} is malformed: {}", what, message_of(error));
  }
}

/// The library's own `get` would silently cut 1.5 or 2^63 to an integer.
int64_t integer_of(const Json& json, int64_t lowest = INT64_MIN, int64_t highest = INT64_MAX);

}  // namespace treadle
