#include "engines/attention/functions.h"

#include <algorithm>

#include "engines/fusion.h"

namespace treadle::attention {
namespace {

int vector_bytes(const View& view, int count) { return static_cast<int>(bytes_of(view.dtype, count)); }

/// Whether each run of `count` scores along the axis is an aligned vector.
bool has_vectors(const Operand& operand, int axis, int count) {
  const View& view = operand.view;
  return operand.role == Operand::Role::kLoad && bits_of(view.dtype) >= 8 && view.strides[axis] == 1 &&
         view.dims[axis] % count == 0 && view.alignment(axis_bit(axis)) >= vector_bytes(view, count);
}

/// Divides a score by a number that does not depend on it by way of the reciprocal, which the scores then share. Other
/// quotients stay exact, as masks may compare them.
Expression with_reciprocals(const Expression& expression) {
  Expression result = expression;
  result.terms.clear();
  std::vector<int> moved;
  std::vector<bool> is_of_score;
  const auto add = [&](Term term, bool of_score) {
    result.terms.push_back(term);
    is_of_score.push_back(of_score);
    return static_cast<int>(result.terms.size()) - 1;
  };
  for (Term term : expression.terms) {
    bool of_score = term.kind == Term::Kind::kAnchor;
    for (int& argument : term.arguments) {
      if (argument == Term::kNone) continue;
      argument = moved[argument];
      of_score = of_score || is_of_score[argument];
    }
    if (term.kind == Term::Kind::kApply && term.function == Function::kDiv && term.dtype == Dtype::kFloat32 &&
        of_score && !is_of_score[term.arguments[1]]) {
      Term reciprocal = term;
      reciprocal.arguments[0] = add({.kind = Term::Kind::kConstant, .dtype = term.dtype, .constant = 1}, false);
      term.arguments[1] = add(reciprocal, false);
      term.function = Function::kMul;
    }
    moved.push_back(add(term, of_score));
  }
  return result;
}

ChooseAccess access_for(const Functions& functions, std::string_view name, const Expression& expression) {
  if (name == "Scalars") return general_access;
  const Operand* read_early = name == "Score" && functions.fetches_bias ? bias_of(expression) : nullptr;
  return [functions, read_early](const Operand& operand) -> OperandAccess {
    const View& view = operand.view;
    const bool is_load = operand.role == Operand::Role::kLoad && bits_of(view.dtype) >= 8;
    if (!is_load && operand.role != Operand::Role::kIndex) return general_access(operand);
    const bool is_of_key = view.strides[kHeadAxis] == 0 && view.strides[kTokenAxis] == 0;
    const bool is_of_query = view.strides[kFeatureAxis] == 0;
    if (is_load && is_of_key && is_of_query) return {"ScoreAccess::kUniform"};
    if (&operand == read_early) return {"ScoreAccess::kEarly", vector_bytes(view, kBiasVector)};
    if (functions.shares_reads && is_of_query) {
      if (has_vectors(operand, kTokenAxis, 2)) return {"ScoreAccess::kOfQueryInPairs", vector_bytes(view, 2)};
      return {"ScoreAccess::kOfQuery"};
    }
    if (functions.shares_reads && is_of_key) {
      if (has_vectors(operand, kFeatureAxis, 2)) return {"ScoreAccess::kOfKeyInPairs", vector_bytes(view, 2)};
      return {"ScoreAccess::kOfKey"};
    }
    if (functions.takes_key_pairs && has_vectors(operand, kFeatureAxis, 2))
      return {"ScoreAccess::kKeyPairs", vector_bytes(view, 2)};
    return general_access(operand);
  };
}

auto named(const Functions& functions) {
  return std::array<std::pair<std::string_view, const Expression*>, 5>{{{"Scalars", functions.scalars},
                                                                        {"Score", functions.score},
                                                                        {"Weight", functions.weight},
                                                                        {"ScoreGradient", functions.score_gradient},
                                                                        {"Mask", functions.mask}}};
}

const Expression* pointer_to(const std::optional<Expression>& expression) {
  return expression ? &*expression : nullptr;
}

}  // namespace

const Operand* bias_of(const Expression& score) {
  const auto found = std::ranges::find_if(score.operands, [](const Operand& operand) {
    return bits_of(operand.view.dtype) == 16 && has_vectors(operand, kFeatureAxis, kBiasVector);
  });
  return found == score.operands.end() ? nullptr : &*found;
}

Functions Functions::of(const Attention& anchor) {
  return {.scalars = &anchor.scalars,
          .score = pointer_to(anchor.score),
          .weight = pointer_to(anchor.weight),
          .mask = pointer_to(anchor.mask)};
}

Functions Functions::of(const AttentionBackward& anchor) {
  Functions functions = of(static_cast<const Attention&>(anchor));
  functions.score_gradient = pointer_to(anchor.score_gradient);
  return functions;
}

std::string Functions::source(StructWriter& config) const {
  std::string text;
  for (const auto& [name, expression] : named(*this)) {
    const std::string type = expression != nullptr ? format("{}Function", name) : "NoFunction";
    if (expression != nullptr) {
      const Expression cheaper = with_reciprocals(*expression);
      text += fusion_source(type, cheaper, access_for(*this, name, cheaper));
    }
    config.type(name, type);
  }
  return text + config.str();
}

Arguments Functions::appended_to(Arguments arguments) const {
  const Expression none;
  for (const auto& [name, given] : named(*this)) {
    const Expression& expression = given != nullptr ? *given : none;
    append_operands(arguments, expression, access_for(*this, name, expression));
  }
  return arguments;
}

}  // namespace treadle::attention
