// Small edits of expressions, for the map engines' own rewrites. Those that add a term return its position.
#pragma once

#include "graph/expression.h"

namespace treadle::map {

int add_term(Expression& expression, const Term& term);
int add_read(Expression& expression, Operand operand);
int add_apply(Expression& expression, Function function, int first, int second);
/// `view` is broadcast to the expression's dims.
void add_store(Expression& expression, int value, const View& view);
void add_yield(Expression& expression, int index, const std::array<int, 3>& arguments);

/// Between views of the same dims, with a cast if their types differ.
Expression copy_of(const View& from, const View& to);

/// Removes the yields, and returns the term that each one gave.
std::vector<int> take_yields(Expression& expression);

/// Keeps the terms in `order`, where each must come after its arguments.
void reorder_terms(Expression& expression, const std::vector<int>& order);

/// Replaces an axis by two.
void split_axis(Expression& expression, int axis, const Dims& extents);

/// Puts the reads first, so that all loads are in flight before the first store.
void hoist_reads(Expression& expression);

}  // namespace treadle::map
