// Differentiation of pointwise work.
#pragma once

#include "graph/value.h"

namespace treadle {

/// The slope of `result` with respect to `argument`, at each point. Roundings count as the identity, and comparisons
/// and integers as constant.
Value derivative(Value result, Value argument);

}  // namespace treadle
