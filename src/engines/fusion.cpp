#include "engines/fusion.h"

#include <algorithm>
#include <cmath>

#include "support/format.h"

namespace treadle {
namespace {

using Role = Operand::Role;

std::string_view kernel_role(Role role) {
  switch (role) {
    case Role::kLoad: return "kLoad";
    case Role::kStore: return "kStore";
    case Role::kGather: return "kGather";
    case Role::kScatter: return "kScatter";
    case Role::kIndex: return "kIndex";
    default: return "kValue";
  }
}

std::string literal(double value, Dtype dtype) {
  if (dtype == Dtype::kBool) return value != 0 ? "true" : "false";
  if (is_integer(dtype)) {
    if (value >= 0x1p63) return "kLargestInteger<int64_t>";
    if (value <= -0x1p63) return "kLowestInteger<int64_t>";
    return std::to_string(static_cast<int64_t>(value));
  }
  const double rounded = dtype == Dtype::kFloat32 ? static_cast<float>(value) : value;
  if (std::isnan(rounded)) return "float_nan()";
  if (std::isinf(rounded)) return format("{}float_infinity()", value < 0 ? "-" : "");
  return dtype == Dtype::kFloat32 ? format("{:#}F", static_cast<float>(value)) : format("{:#}", value);
}

std::string statement(const Term& term, size_t position) {
  std::vector<std::string> names;
  for (const int argument : term.arguments) {
    if (argument != Term::kNone) names.push_back(format("v{}", argument));
  }
  const std::string arguments = join(names, ", ");
  const auto through_io = [&](std::string_view verb, const auto& which) {
    return format("io.template {}<{}>({})", verb, which, arguments);
  };
  const auto define = [&](const std::string& value) { return format("const auto v{} = {}", position, value); };
  const std::string_view type = kernel_type(term.dtype);

  using enum Term::Kind;
  switch (term.kind) {
    case kRead: return define(through_io("read", term.index));
    case kConstant: return define(format("splat<{}>({})", type, literal(term.constant, term.dtype)));
    case kAnchor: return define(through_io("anchor", term.index));
    case kCast: return define(format("cast<{}>({})", type, arguments));
    case kApply: return define(format("apply<function::{}>({})", name_of(term.function), arguments));
    case kGather: return define(through_io("gather", term.index));
    case kRowReduce: return define(through_io("row_reduce", reducer_type(term.reducer, term.dtype)));
    case kBlockReduce: return define(through_io("block_reduce", reducer_type(term.reducer, term.dtype)));
    case kBlockHadamard: return define(format("io.block_hadamard({})", arguments));
    case kBlockSwap: return define(format("io.block_swap({})", arguments));
    case kStore: return through_io("store", term.index);
    case kScatter: return through_io("scatter", term.index);
    case kBlockScatter: return through_io("block_scatter", term.index);
    case kYield: return through_io("yield", term.index);
  }
  return {};
}

}  // namespace

std::string reducer_type(Reducer reducer, Dtype dtype) {
  return format("reducer::{}<{}>", name_of(reducer), kernel_type(dtype));
}

std::string fusion_source(std::string_view name, const Expression& expression, const ChooseAccess& choose_access) {
  std::vector<std::string> specs;
  specs.reserve(expression.operands.size());
  for (const Operand& operand : expression.operands) {
    specs.push_back(format("\n      OperandSpec<{}, Role::{}, {}>", kernel_type(operand.view.dtype),
                           kernel_role(operand.role), choose_access(operand).name));
  }
  std::string text =
      format("struct {} {{\n  static constexpr int kRank = {};\n  using OperandSpecs = TypeList<{}>;\n\n", name,
             expression.dims.size(), join(specs, ","));
  text += "  template <class Io>\n  static TREADLE_DEVICE void run(Io& io) {\n";
  for (size_t i = 0; i < expression.terms.size(); ++i) text += format("    {};\n", statement(expression.terms[i], i));
  return text + "  }\n};\n";
}

void append_operands(Arguments& arguments, const Expression& expression, const ChooseAccess& choose_access) {
  const int stride_count = std::max(rank_of(expression.dims), 1);
  const auto append = [&](int64_t base, const Dims& strides) {
    const size_t at = arguments.append(base);
    for (int axis = 0; axis < stride_count; ++axis) arguments.append(axis < rank_of(strides) ? strides[axis] : 0);
    return at;
  };
  if (expression.operands.empty()) append(0, {});  // C++ has no empty arrays.
  for (const Operand& operand : expression.operands) {
    const View& view = operand.view;
    if (operand.is_memory()) {
      const int alignment = std::max(choose_access(operand).alignment, element_alignment(view.dtype));
      arguments.bind_pointer(append(0, view.strides), view.address(), alignment);
    } else if (operand.role == Role::kHostValue) {
      arguments.bind_host_value(append(0, {}), view.address(), static_cast<int>(bytes_of(view.dtype)));
    } else {
      append(operand.role == Role::kIndex ? view.offset : static_cast<int64_t>(operand.bits), view.strides);
    }
  }
}

}  // namespace treadle
