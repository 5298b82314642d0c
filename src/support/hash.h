// FNV-1a. Stored files hold these values, so unlike std::hash it must never change.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>
#include <vector>

namespace treadle {

class Hasher {
 public:
  Hasher& add(std::string_view text) { return add(text.size()).add_bytes(text.data(), text.size()); }

  template <class T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  Hasher& add(T value) {
    return add_bytes(&value, sizeof(value));
  }

  template <class T>
  Hasher& add(const std::vector<T>& values) {
    add(values.size());
    for (const T& value : values) add(value);
    return *this;
  }

  uint64_t value() const { return state_; }

 private:
  Hasher& add_bytes(const void* data, size_t size) {
    for (size_t i = 0; i < size; ++i) state_ = (state_ ^ static_cast<const uint8_t*>(data)[i]) * 0x100000001b3;
    return *this;
  }

  uint64_t state_ = 0xcbf29ce484222325;
};

}  // namespace treadle
