#include "graph/derivative.h"

#include <numbers>
#include <unordered_map>

#include "graph/builder.h"

namespace treadle {
namespace {

/// Slopes are empty values where they are zero, so that no term multiplies an infinite constant by zero.
class Differentiator {
 public:
  explicit Differentiator(Value argument) : builder_(*argument.builder) {
    slopes_[argument.id] = builder_.constant(1, argument.dtype());
  }

  Value slope(Value value) {
    if (const auto known = slopes_.find(value.id); known != slopes_.end()) return known->second;
    const Value result = is_floating(value.dtype()) ? differentiate(value) : Value{};
    return slopes_[value.id] = result;
  }

  Value or_zero(Value slope) { return slope ? slope : builder_.constant(0, Dtype::kFloat32); }

 private:
  Value differentiate(Value result) {
    const Term term = builder_[result].term;
    const Value x{&builder_, term.arguments[0]};
    const Value y{&builder_, term.arguments[1]};
    if (term.kind == Term::Kind::kCast) return slope(x);
    if (term.kind != Term::Kind::kApply) return {};
    switch (term.function) {
      case Function::kSelect: return either(x, y, {&builder_, term.arguments[2]});
      case Function::kMin: return either(x <= y, x, y);
      case Function::kMax: return either(x >= y, x, y);
      default: break;
    }
    Value total;
    for (int position = 0; position < 2; ++position) {
      if (term.arguments[position] == Term::kNone) continue;
      const Value inner = slope(position == 0 ? x : y);
      if (inner.builder == nullptr) continue;
      const Value part =
          inner * (position == 0 ? by_first(term.function, result, x, y) : by_second(term.function, result, x, y));
      total = total ? total + part : part;
    }
    return total;
  }

  Value either(Value mask, Value a, Value b) {
    const bool varies = static_cast<bool>(slope(a)) || static_cast<bool>(slope(b));
    return varies ? select(mask, or_zero(slope(a)), or_zero(slope(b))) : Value{};
  }

  static Argument by_first(Function function, Value result, Value x, Value y) {
    using enum Function;
    // clang-format off
    switch (function) {
      case kAdd: case kSub: case kMod: return 1.0;
      case kNeg: return -1.0;
      case kMul: return y;
      case kDiv: return 1.0 / y;
      case kAbs: return cast(x > 0.0, x.dtype()) - cast(x < 0.0, x.dtype());
      case kPow: return y * apply(kPow, {x, y - 1.0});
      case kExp: return result;
      case kExpm1: return result + 1.0;
      case kLog: return 1.0 / x;
      case kLog1p: return 1.0 / (x + 1.0);
      case kSqrt: return 0.5 / result;
      case kRsqrt: return -0.5 * result / x;
      case kSin: return cos(x);
      case kCos: return -sin(x);
      case kTan: return 1.0 + result * result;
      case kTanh: return 1.0 - result * result;
      case kSigmoid: return result * (1.0 - result);
      case kErf: return 2 * std::numbers::inv_sqrtpi * exp(-x * x);
      default: return 0.0;  // Floor and Ceil.
    }
    // clang-format on
  }

  static Argument by_second(Function function, Value result, Value x, Value y) {
    using enum Function;
    // clang-format off
    switch (function) {
      case kAdd: return 1.0;
      case kSub: return -1.0;
      case kMul: return x;
      case kDiv: return -result / y;
      case kMod: return (result - x) / y;
      case kPow: return result * log(x);
      default: return 0.0;
    }
    // clang-format on
  }

  Builder& builder_;
  std::unordered_map<int, Value> slopes_;
};

}  // namespace

Value derivative(Value result, Value argument) {
  Differentiator differentiator(argument);
  return differentiator.or_zero(differentiator.slope(result));
}

}  // namespace treadle
