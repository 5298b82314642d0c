// Copies instructions of a program into an expression.
#pragma once

#include <unordered_map>

#include "graph/program.h"

namespace treadle {

class ExpressionWriter {
 public:
  /// Returns the term that stands for an instruction, or nothing if that is to be computed in place.
  using Substitute = std::function<std::optional<int>(ExpressionWriter&, int instruction)>;

  ExpressionWriter(const Program& program, Dims dims, Substitute substitute)
      : program_(program), substitute_(std::move(substitute)), expression_{.dims = std::move(dims)} {}

  /// The term for an instruction, after those for its arguments.
  int write(int instruction);

  int load(const View& view);
  int anchor(int index, Dtype dtype) { return append({.kind = Term::Kind::kAnchor, .dtype = dtype, .index = index}); }
  void store(int term, const View& view);
  /// Returns the result's index.
  int yield(int term);

  const Expression& expression() const { return expression_; }
  Expression release() && { return std::move(expression_); }

 private:
  int append(const Term& term);
  int add_operand(Operand operand);

  const Program& program_;
  Substitute substitute_;
  Expression expression_;
  std::unordered_map<int, int> terms_;
};

}  // namespace treadle
