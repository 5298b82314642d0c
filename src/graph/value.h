// Values of the program being built, with NumPy's broadcasting, so that a decomposition reads like its formula.
#pragma once

#include "graph/step.h"

namespace treadle {

class Builder;

/// A tensor that need not be in memory.
struct Value {
  Builder* builder = nullptr;
  int id = -1;

  Dims dims() const;
  Dtype dtype() const;
  explicit operator bool() const { return builder != nullptr; }
};

/// A value, or a literal that takes the type of the value beside it. A literal enters the generated source: pass what
/// depends on sizes or attributes through Builder::parameter.
struct Argument {
  Value value;
  double literal = 0;

  Argument(Value value) : value(value) {}         // NOLINT(google-explicit-constructor)
  Argument(double literal) : literal(literal) {}  // NOLINT(google-explicit-constructor)
};

/// Arguments are converted to a common type that the function takes.
Value apply(Function function, std::initializer_list<Argument> arguments);

inline Value operator+(Argument a, Argument b) { return apply(Function::kAdd, {a, b}); }
inline Value operator-(Argument a, Argument b) { return apply(Function::kSub, {a, b}); }
inline Value operator*(Argument a, Argument b) { return apply(Function::kMul, {a, b}); }
inline Value operator/(Argument a, Argument b) { return apply(Function::kDiv, {a, b}); }
inline Value operator%(Argument a, Argument b) { return apply(Function::kMod, {a, b}); }
inline Value operator-(Value a) { return apply(Function::kNeg, {a}); }
inline Value operator<(Argument a, Argument b) { return apply(Function::kLess, {a, b}); }
inline Value operator<=(Argument a, Argument b) { return apply(Function::kLessEqual, {a, b}); }
inline Value operator>(Argument a, Argument b) { return b < a; }
inline Value operator>=(Argument a, Argument b) { return b <= a; }
inline Value operator&&(Value a, Value b) { return apply(Function::kAnd, {a, b}); }
inline Value operator||(Value a, Value b) { return apply(Function::kOr, {a, b}); }
inline Value operator!(Value a) { return apply(Function::kNot, {a}); }
inline Value equal(Argument a, Argument b) { return apply(Function::kEqual, {a, b}); }
inline Value not_equal(Argument a, Argument b) { return apply(Function::kNotEqual, {a, b}); }
inline Value minimum(Argument a, Argument b) { return apply(Function::kMin, {a, b}); }
inline Value maximum(Argument a, Argument b) { return apply(Function::kMax, {a, b}); }
inline Value select(Value mask, Argument a, Argument b) { return apply(Function::kSelect, {mask, a, b}); }
inline Value abs(Value a) { return apply(Function::kAbs, {a}); }
inline Value floor(Value a) { return apply(Function::kFloor, {a}); }
inline Value exp(Value a) { return apply(Function::kExp, {a}); }
inline Value log(Value a) { return apply(Function::kLog, {a}); }
inline Value sqrt(Value a) { return apply(Function::kSqrt, {a}); }
inline Value rsqrt(Value a) { return apply(Function::kRsqrt, {a}); }
inline Value sin(Value a) { return apply(Function::kSin, {a}); }
inline Value cos(Value a) { return apply(Function::kCos, {a}); }
inline Value tanh(Value a) { return apply(Function::kTanh, {a}); }
inline Value sigmoid(Value a) { return apply(Function::kSigmoid, {a}); }

/// Of an index that is not negative. The divisor enters the generated source.
Value divide_index(Value index, int64_t divisor);

/// Between any two types.
Value cast(Value value, Dtype dtype);
Value broadcast(Value value, const Dims& dims);

/// The result keeps the reduced axes, with extent 1.
Value reduce(Reducer reducer, Value value, AxisSet axes);
inline Value sum(Value value, AxisSet axes) { return reduce(Reducer::kSum, value, axes); }
Value mean(Value value, AxisSet axes);
/// The result has the value's dims. Only for an op's `specialize`.
Value block_reduce(Reducer reducer, Value value, Block block);
/// Likewise. The block's size is a power of two.
Value block_hadamard(Value value, Block block);
Value block_swap(Value value, Block block);

// These move no data where strides can express them.
Value permute(Value value, const AxisList& order);
Value slice(Value value, int axis, int64_t start, int64_t count, int64_t step = 1);
Value reshape(Value value, const Dims& dims);

/// The element of `source` at one index for each of its axes; zero where any is out of range.
Value gather(Value source, const std::vector<Value>& indices);

}  // namespace treadle
