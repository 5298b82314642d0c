#include "graph/expression_writer.h"

namespace treadle {

int ExpressionWriter::write(int instruction) {
  if (const auto known = terms_.find(instruction); known != terms_.end()) return known->second;
  if (const auto substitute = substitute_(*this, instruction)) return terms_[instruction] = *substitute;

  // A substitution may add instructions, so no reference to one is kept across these calls.
  Term term = program_.instructions[instruction].term;
  for (int& argument : term.arguments) {
    if (argument != Term::kNone) argument = write(argument);
  }
  const bool only_broadcasts =
      term.kind == Term::Kind::kCast && expression_.terms[term.arguments[0]].dtype == term.dtype;
  if (only_broadcasts) return terms_[instruction] = term.arguments[0];
  if (const auto& operand = program_.instructions[instruction].operand) term.index = add_operand(*operand);
  return terms_[instruction] = append(term);
}

int ExpressionWriter::load(const View& view) {
  return append({.kind = Term::Kind::kRead, .dtype = view.dtype, .index = add_operand({Operand::Role::kLoad, view})});
}

void ExpressionWriter::store(int term, const View& view) {
  append(
      {Term::Kind::kStore, view.dtype, {term, Term::kNone, Term::kNone}, add_operand({Operand::Role::kStore, view})});
}

int ExpressionWriter::yield(int term) {
  const int index = expression_.count(Term::Kind::kYield);
  append({Term::Kind::kYield, expression_.terms[term].dtype, {term, Term::kNone, Term::kNone}, index});
  return index;
}

int ExpressionWriter::append(const Term& term) {
  expression_.terms.push_back(term);
  return static_cast<int>(expression_.terms.size()) - 1;
}

int ExpressionWriter::add_operand(Operand operand) {
  operand.view = operand.view.broadcast_to(expression_.dims);
  expression_.operands.push_back(std::move(operand));
  return static_cast<int>(expression_.operands.size()) - 1;
}

}  // namespace treadle
