// The pointwise functions and casts, over runs of values.
#pragma once

#include "graph/expression.h"

namespace treadle::cpu {

using RunFunction = void (*)(void* result, const std::array<const void*, 3>& arguments, int64_t count);

/// `argument` is the type of the function's last argument.
RunFunction function_on_runs(Function function, Dtype argument);
/// Between the two widened types.
RunFunction cast_on_runs(Dtype to, Dtype from);

}  // namespace treadle::cpu
