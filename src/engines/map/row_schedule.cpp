#include "engines/map/row_schedule.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "engines/map/mapping.h"
#include "engines/map/terms.h"

namespace treadle::map {
namespace {

using enum Term::Kind;

bool is_result(const Term& term) {
  return term.kind == kStore || term.kind == kScatter || term.kind == kBlockScatter || term.kind == kYield;
}

/// Lists terms after their arguments, each once.
class Ordering {
 public:
  explicit Ordering(const Expression& expression) : terms_(expression.terms), is_placed_(terms_.size()) {}

  void place(int position) {
    if (position == Term::kNone || is_placed_[position]) return;
    is_placed_[position] = true;
    for (const int argument : terms_[position].arguments) place(argument);
    order_.push_back(position);
  }

  const std::vector<int>& order() const { return order_; }

 private:
  const std::vector<Term>& terms_;
  std::vector<bool> is_placed_;
  std::vector<int> order_;
};

/// Reuses a mean that is already there, so that the deviations from it are computed once.
int add_row_mean(Expression& expression, int value, int64_t row_size) {
  const int sum = add_row_reduce(expression, Reducer::kSum, value);
  const Dtype dtype = expression.terms[sum].dtype;
  const double share = 1 / static_cast<double>(row_size);
  const uint64_t bits =
      dtype == Dtype::kFloat64 ? std::bit_cast<uint64_t>(share) : std::bit_cast<uint32_t>(static_cast<float>(share));
  const auto is_share = [&](const Term& term) {
    return term.kind == kRead && expression.operands[term.index].role == Operand::Role::kParameter &&
           expression.operands[term.index].bits == bits;
  };
  const auto mean = std::ranges::find_if(expression.terms, [&](const Term& term) {
    return term.kind == kApply && term.function == Function::kMul && term.arguments[0] == sum &&
           is_share(expression.terms[term.arguments[1]]);
  });
  if (mean != expression.terms.end()) return static_cast<int>(mean - expression.terms.begin());
  return add_apply(expression, Function::kMul, sum,
                   add_read(expression, {Operand::Role::kParameter, {.dtype = dtype}, bits}));
}

/// For each term, the longest chain of reductions before it.
std::vector<int> depths_of(const std::vector<Term>& terms) {
  std::vector<int> depths(terms.size());
  for (size_t i = 0; i < terms.size(); ++i) {
    for (const int argument : terms[i].arguments) {
      if (argument == Term::kNone) continue;
      depths[i] = std::max(depths[i], depths[argument] + (terms[argument].kind == kRowReduce));
    }
  }
  return depths;
}

}  // namespace

int add_row_reduce(Expression& expression, Reducer reducer, int value) {
  const auto same = std::ranges::find_if(expression.terms, [&](const Term& term) {
    return term.kind == kRowReduce && term.reducer == reducer && term.arguments[0] == value;
  });
  if (same != expression.terms.end()) return static_cast<int>(same - expression.terms.begin());
  return add_term(expression, {.kind = kRowReduce,
                               .dtype = expression.terms[value].dtype,
                               .arguments = {value, Term::kNone, Term::kNone},
                               .reducer = reducer});
}

void expand_deviations(Expression& expression, int64_t row_size) {
  const std::vector<Term> terms = std::exchange(expression.terms, {});
  std::vector<int> moved_to;
  for (Term term : terms) {
    for (int& argument : term.arguments) {
      if (argument != Term::kNone) argument = moved_to[argument];
    }
    int value = term.arguments[0];
    if (term.kind == kRowReduce && term.reducer == Reducer::kSquaredDeviation) {
      const int deviation = add_apply(expression, Function::kSub, value, add_row_mean(expression, value, row_size));
      value = add_apply(expression, Function::kMul, deviation, deviation);
      term.reducer = Reducer::kSum;
    }
    moved_to.push_back(term.kind == kRowReduce ? add_row_reduce(expression, term.reducer, value)
                                               : add_term(expression, term));
  }
}

void pair_sums(Expression& expression) {
  const std::vector<int> depths = depths_of(expression.terms);
  std::vector<int> unpaired(depths.size(), Term::kNone);  // By depth.
  for (int second = 0; second < std::ssize(depths); ++second) {
    const Term term = expression.terms[second];
    if (term.kind != kRowReduce || term.reducer != Reducer::kSum || term.dtype != Dtype::kFloat32) continue;
    const int first = std::exchange(unpaired[depths[second]], second);
    if (first == Term::kNone) continue;
    unpaired[depths[second]] = Term::kNone;
    const std::array parts{expression.terms[first].arguments[0], term.arguments[0], Term::kNone};
    const int pair = add_term(expression, {kApply, Dtype::kComplex64, parts, 0, Function::kPair});
    const std::array sums{add_row_reduce(expression, Reducer::kSum, pair), Term::kNone, Term::kNone};
    expression.terms[first] = {kCast, term.dtype, sums};
    expression.terms[second] = {kApply, term.dtype, sums, 0, Function::kImag};
  }
  Ordering ordering(expression);
  for (int i = 0; i < std::ssize(depths); ++i) ordering.place(i);
  reorder_terms(expression, ordering.order());
}

Expression only_yields(const Expression& expression) {
  Ordering ordering(expression);
  for (int i = 0; i < std::ssize(expression.terms); ++i) {
    if (expression.terms[i].kind == kYield) ordering.place(i);
  }
  Expression result{expression.dims, {}, expression.terms};
  reorder_terms(result, ordering.order());
  for (Term& term : result.terms) {
    if (term.kind != kRead && term.kind != kGather) continue;
    result.operands.push_back(expression.operands[term.index]);
    term.index = static_cast<int>(result.operands.size()) - 1;
  }
  return result;
}

void schedule(Expression& expression, const std::vector<bool>& early) {
  const std::vector<Term>& terms = expression.terms;
  const int count = static_cast<int>(terms.size());
  const std::vector<int> depth = depths_of(terms);

  Ordering ordering(expression);
  for (int i = 0; i < count; ++i) {
    if (terms[i].kind == kRead && early[terms[i].index]) ordering.place(i);
  }
  for (int round = 0; round <= std::ranges::max(depth); ++round) {
    for (int i = 0; i < count; ++i) {
      if (depth[i] == round && is_result(terms[i])) ordering.place(i);
    }
    for (int i = 0; i < count; ++i) {
      if (depth[i] == round && terms[i].kind == kRowReduce) ordering.place(i);
    }
  }
  reorder_terms(expression, ordering.order());
}

double registers_per_point(const Expression& expression, AxisSet row_axes, bool is_vectorized) {
  const std::vector<Term>& terms = expression.terms;
  const int count = static_cast<int>(terms.size());
  std::vector<double> registers(count);  // 0 for a value that is the same all along a row.
  std::vector<int> last_use(count);
  for (int i = 0; i < count; ++i) {
    const Term& term = terms[i];
    bool varies = term.kind == kRead && moves_along(expression.operands[term.index], row_axes);
    for (const int argument : term.arguments) {
      if (argument == Term::kNone) continue;
      last_use[argument] = i;
      varies |= registers[argument] > 0 && term.kind != kRowReduce;
    }
    if (varies) registers[i] = std::max(bits_of(term.dtype) / 32.0, is_vectorized ? 0.0 : 1.0);
  }

  double most = 0;
  for (int i = 0; i < count && terms[i].kind == kRead; ++i) most += registers[i];
  for (int i = 0; i < count; ++i) {
    if (terms[i].kind != kRowReduce) continue;
    double live = 0;
    for (int earlier = 0; earlier < i; ++earlier) live += last_use[earlier] > i ? registers[earlier] : 0;
    most = std::max(most, live);
  }
  return most;
}

}  // namespace treadle::map
