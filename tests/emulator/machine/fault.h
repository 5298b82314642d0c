// How the emulator reports a broken rule.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace treadle::emulator {

struct Hex {
  uint64_t value;
  friend std::ostream& operator<<(std::ostream& out, Hex hex) {
    return out << "0x" << std::hex << hex.value << std::dec;
  }
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Return addresses, innermost first.
using CallStack = std::vector<void*>;
CallStack call_stack();

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
  CallStack stack = call_stack();
};

// The parts are passed by value so that callers on hot paths need not keep them in memory.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(Parts... parts) {  // NOLINT(performance-unnecessary-value-param)
  throw Fault(concat(parts...));
}

}  // namespace treadle::emulator
