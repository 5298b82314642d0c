// The enumerations of enums.h as C++ types, with their names.
#pragma once

#include <cstdint>

#include "treadle/enums.h"

namespace treadle {

/// `kName` is the type's C++ name and `kValues` the names of its values, in order.
template <class Enum>
struct EnumNames;

#define TREADLE_ENUMERATOR(P, value) value,
#define TREADLE_ENUMERATOR_NAME(P, value) #value,
#define TREADLE_DEFINE_ENUM(Enum, lower, P, list)                                \
  enum class Enum : int32_t { list(TREADLE_ENUMERATOR, P) };                     \
  template <>                                                                    \
  struct EnumNames<Enum> {                                                       \
    static constexpr const char* kName = #Enum;                                  \
    static constexpr const char* kValues[] = {list(TREADLE_ENUMERATOR_NAME, P)}; \
  };
TREADLE_ENUMS(TREADLE_DEFINE_ENUM)
#undef TREADLE_DEFINE_ENUM
#undef TREADLE_ENUMERATOR_NAME
#undef TREADLE_ENUMERATOR

template <class Enum>
constexpr int enum_count() {
  return sizeof(EnumNames<Enum>::kValues) / sizeof(const char*);
}

template <class Enum, class = decltype(EnumNames<Enum>::kName)>
constexpr const char* enum_name(Enum value) {
  const auto index = static_cast<int>(value);
  return index >= 0 && index < enum_count<Enum>() ? EnumNames<Enum>::kValues[index] : "(out of range)";
}

}  // namespace treadle
