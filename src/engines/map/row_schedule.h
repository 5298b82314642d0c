// Prepares the terms of a row step for a kernel that holds its rows in registers.
#pragma once

#include "graph/expression.h"

namespace treadle::map {

/// Adds a row reduction, unless the expression has the same one.
int add_row_reduce(Expression& expression, Reducer reducer, int value);

/// Turns each SquaredDeviation into two sums: in registers, a second pass costs less than a running mean.
void expand_deviations(Expression& expression, int64_t row_size);

/// Takes independent sums two at a time, as one complex sum, which halves the waits for other threads.
void pair_sums(Expression& expression);

/// What the yields need, and nothing else.
Expression only_yields(const Expression& expression);

/// Orders the terms so that few values live across a reduction: first the reads of `early` operands, then each result
/// as soon as its reductions are known, and any other term only when it is needed.
void schedule(Expression& expression, const std::vector<bool>& early);

/// The most registers for each point that a scheduled expression takes: for its first loads, or across a reduction.
/// Narrow values are packed only if `is_vectorized`.
double registers_per_point(const Expression& expression, AxisSet row_axes, bool is_vectorized);

}  // namespace treadle::map
