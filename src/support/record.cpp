#include "support/record.h"

#include <cstring>

#include "support/error.h"
#include "support/hash.h"

namespace treadle {
namespace {

constexpr size_t kWord = sizeof(uint64_t), kHeaderBytes = 4 * kWord;

void append_word(std::string& bytes, uint64_t word) { bytes.append(reinterpret_cast<const char*>(&word), kWord); }

uint64_t word_at(std::string_view bytes, size_t offset) {
  uint64_t word = 0;
  std::memcpy(&word, &bytes[offset], kWord);
  return word;
}

}  // namespace

std::string write_record(const RecordFormat& format, const std::vector<std::string_view>& fields) {
  std::string body;
  for (const std::string_view field : fields) {
    append_word(body, field.size());
    body += field;
  }
  std::string bytes(format.magic);
  append_word(bytes, format.version);
  append_word(bytes, kHeaderBytes + body.size());
  append_word(bytes, Hasher().add(body).value());
  return bytes + body;
}

std::vector<std::string_view> read_record(const RecordFormat& format, std::string_view bytes) {
  constexpr Status kBad = Status::UNSUPPORTED_GRAPH_FORMAT;
  if (!format.magic.starts_with(bytes.substr(0, kWord))) {
    fail(kBad, "these bytes are not a {}: they do not start with '{}'", format.what, format.magic);
  }
  if (bytes.size() < kHeaderBytes) fail(kBad, "the {} is truncated: it has only {} bytes", format.what, bytes.size());
  if (const uint64_t version = word_at(bytes, kWord); version == 0 || version > format.version) {
    fail(kBad, "the {} has format version {}, but this treadle reads versions 1 to {}", format.what, version,
         format.version);
  }
  if (const uint64_t size = word_at(bytes, 2 * kWord); size != bytes.size()) {
    fail(kBad, "the {} is {}: it has {} bytes, and was written with {}", format.what,
         bytes.size() < size ? "truncated" : "too long", bytes.size(), size);
  }
  std::string_view body = bytes.substr(kHeaderBytes);
  if (word_at(bytes, 3 * kWord) != Hasher().add(body).value()) {
    fail(kBad, "the {} was altered: its checksum does not match", format.what);
  }
  std::vector<std::string_view> fields;
  while (!body.empty()) {
    if (body.size() < kWord || word_at(body, 0) > body.size() - kWord) {
      fail(kBad, "the {} is malformed: field {} runs past its end", format.what, fields.size());
    }
    fields.push_back(body.substr(kWord, word_at(body, 0)));
    body.remove_prefix(kWord + fields.back().size());
  }
  return fields;
}

}  // namespace treadle
