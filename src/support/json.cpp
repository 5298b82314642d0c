#include "support/json.h"

namespace treadle {
namespace {

constexpr Status kBad = Status::UNSUPPORTED_GRAPH_FORMAT;

// The parser's own callback could count depth, but it takes quadratic time on long arrays.
void check_nesting(std::string_view text, std::string_view what) {
  int depth = 0;
  bool is_quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\') ++at;
    if (letter == '"') is_quoted = !is_quoted;
    if (is_quoted) continue;
    depth += static_cast<int>(letter == '[' || letter == '{') - static_cast<int>(letter == ']' || letter == '}');
    if (depth > kMaxJsonNesting) fail(kBad, "the {} nests deeper than the limit of {} levels", what, kMaxJsonNesting);
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  if (text.size() > kMaxJsonBytes)
    fail(kBad, "the {} has {} bytes, over the limit of {}", what, text.size(), kMaxJsonBytes);
  check_nesting(text, what);
  return Json::parse(text);
}

std::string dump_json(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string message_of(const Json::exception& error) {
  const std::string_view text = error.what();
  return Json::parse(dump_json(text.substr(text.find(' ') + 1, 300))).get<std::string>();
}

int64_t integer_of(const Json& json, int64_t lowest, int64_t highest) {
  const bool fits = json.is_number_unsigned() ? json.get<uint64_t>() <= INT64_MAX : json.is_number_integer();
  if (!fits || json.get<int64_t>() < lowest || json.get<int64_t>() > highest) {
    fail(kBad, "the JSON has {:.40} where an integer from {} to {} belongs", dump_json(json), lowest, highest);
  }
  return json.get<int64_t>();
}

}  // namespace treadle
