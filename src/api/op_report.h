#pragma once

#include <string>

namespace treadle {

/// Every op with its ports, attributes and spellings, and every enumeration, as JSON. tools/generate.py reads it.
std::string describe_ops();

}  // namespace treadle
