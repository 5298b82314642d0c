#include "engines/map/terms.h"

#include <algorithm>
#include <numeric>

namespace treadle::map {

using enum Term::Kind;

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

std::vector<int> take_yields(Expression& expression) {
  std::vector<int> order(expression.terms.size());
  std::iota(order.begin(), order.end(), 0);
  const auto yields = std::ranges::stable_partition(order, [&](int i) { return expression.terms[i].kind != kYield; });
  std::vector<int> values(yields.size());
  reorder_terms(expression, order);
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

void hoist_reads(Expression& expression) {
  std::vector<int> order(expression.terms.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [&](int i) { return expression.terms[i].kind == kRead; });
  reorder_terms(expression, order);
}

}  // namespace treadle::map
