#include "graph/value.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "graph/builder.h"
#include "support/error.h"

namespace treadle {
namespace {

using Kind = Term::Kind;

#define TREADLE_CASE(Name, arguments) case Function::k##Name:

/// The narrowest widened type that holds both.
Dtype promote(Dtype a, Dtype b) {
  using enum Dtype;
  a = widened(a);
  b = widened(b);
  const auto either = [&](Dtype dtype) { return a == dtype || b == dtype; };
  if (either(kComplex64) && either(kFloat64)) return kComplex128;
  for (const Dtype dtype : {kComplex128, kComplex64, kFloat64, kFloat32, kInt64, kInt32}) {
    if (either(dtype)) return dtype;
  }
  return kBool;
}

/// The type that `function` is computed in, given arguments of type `common`.
Dtype argument_type(Function function, Dtype common) {
  const Dtype number = common == Dtype::kBool ? Dtype::kInt32 : common;
  switch (function) {
    TREADLE_FUNCTIONS_OF_ANY_NUMBER(TREADLE_CASE) return number;
    TREADLE_FUNCTIONS_OF_BOOLS(TREADLE_CASE) return Dtype::kBool;
    case Function::kRandom: return Dtype::kInt64;
    case Function::kSelect:
    case Function::kImag: return common;
    default: break;
  }
  if (is_complex(common))
    fail(Status::GRAPH_NOT_SUPPORTED, "the function {} is not defined for complex numbers", name_of(function));
  switch (function) {
    TREADLE_FUNCTIONS_OF_REALS(TREADLE_CASE) return is_floating(number) ? number : Dtype::kFloat64;
    default: return number;
  }
}

Dtype result_type(Function function, Dtype argument) {
  switch (function) {
    TREADLE_COMPARISONS(TREADLE_CASE) return Dtype::kBool;
    case Function::kRandom: return Dtype::kFloat32;
    case Function::kImag: return argument == Dtype::kComplex64 ? Dtype::kFloat32 : Dtype::kFloat64;
    case Function::kPair: return argument == Dtype::kFloat32 ? Dtype::kComplex64 : Dtype::kComplex128;
    default: return argument;
  }
}

#undef TREADLE_CASE

Value convert(Value value, Dtype dtype, const Dims& dims) {
  if (value.dtype() == dtype && value.dims() == dims) return value;
  return value.builder->add({.term = {Kind::kCast, dtype, {value.id, Term::kNone, Term::kNone}}, .dims = dims});
}

Value as_number(Value value) { return cast(value, promote(value.dtype(), Dtype::kInt32)); }

double identity_of(Reducer reducer) {
  switch (reducer) {
    case Reducer::kProduct: return 1;
    case Reducer::kMin: return INFINITY;
    case Reducer::kMax: return -INFINITY;
    default: return 0;
  }
}

/// The steps of an index that counts up from zero along its axes, and stays under `limit`.
std::optional<View> coordinates_below(Value index, int64_t limit) {
  const std::optional<Operand>& operand = (*index.builder)[index].operand;
  if (!operand || operand->role != Operand::Role::kIndex || operand->view.offset != 0) return std::nullopt;
  const View& view = operand->view;
  const bool rises = std::ranges::all_of(view.strides, [](int64_t step) { return step >= 0; });
  return rises && span_of(view.dims, view.strides) <= limit ? std::optional(view) : std::nullopt;
}

Value mix_block(Kind kind, Value value, Block block) {
  return value.builder->add(
      {.term = {kind, value.dtype(), {value.id, Term::kNone, Term::kNone}}, .dims = value.dims(), .block = block});
}

}  // namespace

Dims Value::dims() const { return (*builder)[*this].dims; }

Dtype Value::dtype() const { return (*builder)[*this].term.dtype; }

Value apply(Function function, std::initializer_list<Argument> arguments) {
  Builder* builder = nullptr;
  Dims dims;
  Dtype common = Dtype::kBool;
  const Argument* mask = function == Function::kSelect ? arguments.begin() : nullptr;
  for (const Argument& argument : arguments) {
    if (argument.value) {
      builder = argument.value.builder;
      dims = broadcast_dims(dims, argument.value.dims()).value();
      if (&argument != mask) common = promote(common, argument.value.dtype());
    } else {
      const bool is_whole = std::abs(argument.literal) <= INT32_MAX && argument.literal == std::trunc(argument.literal);
      common = promote(common, is_whole ? Dtype::kInt32 : Dtype::kFloat32);
    }
  }
  const Dtype dtype = argument_type(function, common);
  Term term{.kind = Kind::kApply, .dtype = result_type(function, dtype), .function = function};
  auto* next = term.arguments.begin();
  for (const Argument& argument : arguments) {
    *next++ = (argument.value ? cast(argument.value, &argument == mask ? Dtype::kBool : dtype)
                              : builder->constant(argument.literal, dtype))
                  .id;
  }
  return builder->add({.term = term, .dims = dims});
}

Value divide_index(Value index, int64_t divisor) {
  if (divisor == 1) return index;
  const auto real = static_cast<double>(divisor);
  return std::has_single_bit(static_cast<uint64_t>(divisor)) ? apply(Function::kShiftRight, {index, std::log2(real)})
                                                             : index / real;
}

Value cast(Value value, Dtype dtype) {
  if (value.dtype() == dtype) return value;
  const Dims dims = value.dims();
  // Narrowing what was only widened gives the same bits back.
  if (const Term& term = (*value.builder)[value].term; term.kind == Kind::kCast && term.dtype == widened(dtype)) {
    const Value source{value.builder, term.arguments[0]};
    if (source.dtype() == dtype) return broadcast(source, dims);
  }
  return convert(convert(convert(value, widened(value.dtype()), dims), widened(dtype), dims), dtype, dims);
}

Value broadcast(Value value, const Dims& dims) { return convert(value, value.dtype(), dims); }

Value reduce(Reducer reducer, Value value, AxisSet axes) {
  Builder& builder = *value.builder;
  value = as_number(value);
  if (is_complex(value.dtype()) && reducer != Reducer::kSum && reducer != Reducer::kProduct) {
    fail(Status::GRAPH_NOT_SUPPORTED, "the reduction {} is not defined for complex numbers", name_of(reducer));
  }
  const Dims dims = value.dims();
  axes &= spanned_axes(dims);
  if (axes == 0) return reducer == Reducer::kSquaredDeviation ? value - value : value;
  if (volume(dims) == 0) {
    return broadcast(cast(builder.constant(identity_of(reducer), Dtype::kFloat32), value.dtype()), reduced(dims, axes));
  }
  return builder.add({.term = {.kind = Kind::kRowReduce,
                               .dtype = value.dtype(),
                               .arguments = {value.id, Term::kNone, Term::kNone},
                               .reducer = reducer},
                      .dims = reduced(dims, axes),
                      .axes = axes});
}

Value mean(Value value, AxisSet axes) {
  const Value total = sum(value, axes);
  const auto count = static_cast<double>(volume(value.dims(), axes));
  if (is_integer(total.dtype())) return total / value.builder->parameter(count, Dtype::kFloat64);
  return total * value.builder->parameter(1 / count, total.dtype());
}

Value block_reduce(Reducer reducer, Value value, Block block) {
  value = as_number(value);
  return value.builder->add({.term = {.kind = Kind::kBlockReduce,
                                      .dtype = value.dtype(),
                                      .arguments = {value.id, Term::kNone, Term::kNone},
                                      .reducer = reducer},
                             .dims = value.dims(),
                             .block = block});
}

Value block_hadamard(Value value, Block block) { return mix_block(Kind::kBlockHadamard, as_number(value), block); }

Value block_swap(Value value, Block block) { return mix_block(Kind::kBlockSwap, as_number(value), block); }

Value permute(Value value, const AxisList& order) {
  if (std::ranges::is_sorted(order)) return value;
  return *value.builder->review(value, [&](const View& view) { return view.permute(order); });
}

Value slice(Value value, int axis, int64_t start, int64_t count, int64_t step) {
  if (start == 0 && step == 1 && count == value.dims()[axis]) return value;
  return *value.builder->review(value, [&](const View& view) { return view.slice(axis, start, count, step); });
}

Value reshape(Value value, const Dims& dims) {
  Builder& builder = *value.builder;
  const Dims old_dims = value.dims();
  if (old_dims == dims) return value;
  const auto change = [&](const View& view) { return view.reshape(dims); };
  if (const auto reshaped = builder.review(value, change)) return *reshaped;
  return builder.load(*change(builder.stored(value, row_major_strides(old_dims))));
}

Value gather(Value source, const std::vector<Value>& indices) {
  Builder& builder = *source.builder;
  const View view = builder.stored(source);
  const Dtype offset_type = span_of(view.dims, view.strides) > INT32_MAX ? Dtype::kInt64 : Dtype::kInt32;
  Dims dims;
  for (const Value index : indices) dims = broadcast_dims(dims, index.dims()).value();
  // Coordinates that cannot leave their axis need no test, and together make one operand.
  Dims regular_dims(dims.size(), 1), regular_steps(dims.size());
  bool has_regular_part = false;
  Value offset, inside;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const Value index = indices[axis];
    const int64_t stride = view.dims[axis] > 1 ? view.strides[axis] : 0;
    if (const auto coordinates = coordinates_below(index, view.dims[axis])) {
      has_regular_part = true;
      regular_dims = broadcast_dims(regular_dims, coordinates->dims).value();
      std::ranges::transform(regular_steps, coordinates->broadcast_to(dims).strides, regular_steps.begin(),
                             [&](int64_t sum, int64_t step) { return sum + step * stride; });
      continue;
    }
    const Value part = index * builder.integer_parameter(stride, offset_type);
    const Value in_range = index >= 0 && index < builder.integer_parameter(view.dims[axis], offset_type);
    offset = offset ? offset + part : part;
    inside = inside ? inside && in_range : in_range;
  }
  if (has_regular_part) {
    const Value regular = builder.index(regular_dims, regular_steps);
    offset = offset ? offset + regular : regular;
  }
  inside = inside ? inside : builder.constant(1, Dtype::kBool);
  const Value found = builder.gather(view, offset, inside);
  // E8M0 has no zero.
  return view.dtype == Dtype::kE8M0 ? select(inside, found, 0) : found;
}

}  // namespace treadle
