// Generated source: a header of kernels/, some structs of named constants, and one entry point.
#pragma once

#include <string>
#include <string_view>

#include "support/dtype.h"
#include "support/format.h"

namespace treadle {

struct KernelSource {
  std::string name;  ///< The entry point, as profilers show it.
  std::string text;
};

/// Writes `struct Config { static constexpr int kTileM = 128; ... };`.
class StructWriter {
 public:
  explicit StructWriter(std::string_view name) : text_(format("struct {} {{\n", name)) {}

  StructWriter& constant(std::string_view name, int value) { return member("static constexpr int", name, value); }
  StructWriter& constant(std::string_view name, bool value) { return member("static constexpr bool", name, value); }
  /// For enumerators and other C++ expressions.
  StructWriter& expression(std::string_view name, std::string_view text) {
    return member("static constexpr auto", name, text);
  }
  StructWriter& type(std::string_view name, std::string_view text) { return member("using", name, text); }
  StructWriter& type(std::string_view name, Dtype dtype) { return type(name, kernel_type(dtype)); }

  std::string str() const { return text_ + "};\n"; }

 private:
  template <class T>
  StructWriter& member(std::string_view kind, std::string_view name, const T& value) {
    text_ += format("  {} {} = {};\n", kind, name, value);
    return *this;
  }

  std::string text_;
};

/// `definitions` go into namespace treadle::kernels. `kernel` is the type that TREADLE_KERNEL takes.
inline KernelSource kernel_source(std::string_view name, std::string_view header, std::string_view definitions,
                                  std::string_view kernel) {
  return {std::string(name), format("#include \"{}\"\n\nnamespace treadle::kernels {{\n{}TREADLE_KERNEL({}, {})\n}}\n",
                                    header, definitions, name, kernel)};
}

}  // namespace treadle
