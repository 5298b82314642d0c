#include "engines/map/terms.h"

namespace treadle::map {

namespace {

using enum Term::Kind;

/// Moves the terms of one kind to the front or the back, and keeps the order otherwise.
void move_terms(Expression& expression, Term::Kind kind, bool to_front) {
  std::vector<int> order;
  for (const bool takes_kind : {to_front, !to_front}) {
    for (int i = 0; i < std::ssize(expression.terms); ++i) {
      if ((expression.terms[i].kind == kind) == takes_kind) order.push_back(i);
    }
  }
  reorder_terms(expression, order);
}

}  // namespace

int add_term(Expression& expression, const Term& term) {
  expression.terms.push_back(term);
  return static_cast<int>(expression.terms.size()) - 1;
}

int add_read(Expression& expression, Operand operand) {
  operand.view = operand.view.broadcast_to(expression.dims);
  const Term read{.kind = kRead, .dtype = operand.view.dtype, .index = static_cast<int>(expression.operands.size())};
  expression.operands.push_back(std::move(operand));
  return add_term(expression, read);
}

int add_apply(Expression& expression, Function function, int first, int second) {
  return add_term(expression, {kApply, expression.terms[first].dtype, {first, second, Term::kNone}, 0, function});
}

void add_store(Expression& expression, int value, const View& view) {
  add_term(expression,
           {kStore, view.dtype, {value, Term::kNone, Term::kNone}, static_cast<int>(expression.operands.size())});
  expression.operands.push_back({Operand::Role::kStore, view.broadcast_to(expression.dims)});
}

void add_yield(Expression& expression, int index, const std::array<int, 3>& arguments) {
  add_term(expression, {kYield, expression.terms[arguments[0]].dtype, arguments, index});
}

Expression copy_of(const View& from, const View& to) {
  Expression copy{to.dims};
  int value = add_read(copy, {Operand::Role::kLoad, from});
  if (from.dtype != to.dtype) {
    for (const Dtype dtype : {widened(from.dtype), to.dtype})
      value = add_term(copy, {kCast, dtype, {value, Term::kNone, Term::kNone}});
  }
  add_store(copy, value, to);
  return copy;
}

std::vector<int> take_yields(Expression& expression) {
  move_terms(expression, kYield, false);
  std::vector<int> values(expression.count(kYield));
  for (size_t i = 0; i < values.size(); ++i) {
    values[expression.terms.back().index] = expression.terms.back().arguments[0];
    expression.terms.pop_back();
  }
  return values;
}

void reorder_terms(Expression& expression, const std::vector<int>& order) {
  std::vector<int> moved_to(expression.terms.size());
  std::vector<Term> terms;
  for (const int position : order) {
    moved_to[position] = static_cast<int>(terms.size());
    for (int& argument : terms.emplace_back(expression.terms[position]).arguments) {
      if (argument != Term::kNone) argument = moved_to[argument];
    }
  }
  expression.terms = std::move(terms);
}

void split_axis(Expression& expression, int axis, const Dims& extents) {
  expression.dims[axis] = extents.back();
  expression.dims.insert(expression.dims.begin() + axis, extents.front());
  for (Operand& operand : expression.operands) operand.view = operand.view.split(axis, extents);
}

void hoist_reads(Expression& expression) { move_terms(expression, kRead, true); }

}  // namespace treadle::map
