#include "graph/expression.h"

#include <algorithm>

namespace treadle {
namespace {

int64_t bytes_touched(const Operand& operand) {
  if (!operand.is_memory()) return 0;
  const View& view = operand.view;
  int64_t elements = 1;
  for (int axis = 0; axis < rank_of(view.dims); ++axis) {
    if (view.strides[axis] != 0 || !operand.is_strided_memory()) elements *= view.dims[axis];
  }
  return bytes_of(view.dtype, elements);
}

}  // namespace

std::string_view name_of(Function function) {
#define TREADLE_FUNCTION_NAME(Name, arguments) #Name,
  constexpr std::string_view kNames[] = {TREADLE_POINTWISE_FUNCTIONS(TREADLE_FUNCTION_NAME)};
#undef TREADLE_FUNCTION_NAME
  return kNames[static_cast<int>(function)];
}

std::string_view name_of(Reducer reducer) {
  constexpr std::string_view kNames[] = {"Sum", "Product", "Min", "Max", "SquaredDeviation"};
  return kNames[static_cast<int>(reducer)];
}

int Expression::count(Term::Kind kind) const { return static_cast<int>(std::ranges::count(terms, kind, &Term::kind)); }

int64_t Expression::bytes_moved() const {
  int64_t bytes = 0;
  for (const Operand& operand : operands) bytes += bytes_touched(operand);
  return bytes;
}

AxisList Expression::memory_order(AxisSet axes) const {
  // Each operand votes with its bytes on each pair of axes that it spans; a store counts a little more than a load.
  const auto is_faster = [&](int axis, int other) {
    double votes = 0;
    for (const Operand& operand : operands) {
      const Dims& strides = operand.view.strides;
      if (!operand.is_strided_memory() || strides[axis] == 0 || strides[other] == 0) continue;
      const double weight = static_cast<double>(bytes_touched(operand)) * (operand.is_written() ? 1.01 : 1);
      votes += strides[axis] < strides[other] ? weight : strides[axis] > strides[other] ? -weight : 0;
    }
    return votes > 0;
  };
  AxisList order, units;
  for (int axis = 0; axis < rank_of(dims); ++axis) {
    if (!contains(axes, axis)) continue;
    if (dims[axis] == 1) {
      units.push_back(axis);
    } else {
      // The votes need not be transitive, so no sort may be given them.
      order.insert(std::ranges::find_if(order, [&](int placed) { return is_faster(placed, axis); }), axis);
    }
  }
  order.insert(order.begin(), units.begin(), units.end());
  return order;
}

Expression::Regrouped Expression::regroup(const std::vector<AxisList>& groups) const {
  constexpr int kUnitAxis = -1;
  Dims extents;
  AxisList innermost;  // For each new axis, the fastest of the old ones in it.
  std::vector<int> group_ranks;
  for (const AxisList& group : groups) {
    const size_t first = extents.size();
    for (const int axis : group) {
      if (dims[axis] == 1) continue;
      const auto continues = [&](const Operand& operand) {
        return operand.view.strides[innermost.back()] == operand.view.strides[axis] * dims[axis];
      };
      if (extents.size() > first && std::ranges::all_of(operands, continues)) {
        extents.back() *= dims[axis];
        innermost.back() = axis;
      } else {
        extents.push_back(dims[axis]);
        innermost.push_back(axis);
      }
    }
    if (extents.size() == first) {
      extents.push_back(1);
      innermost.push_back(kUnitAxis);
    }
    group_ranks.push_back(static_cast<int>(extents.size() - first));
  }

  Regrouped result{{extents, operands, terms}, group_ranks};
  for (Operand& operand : result.expression.operands) {
    Dims strides;
    for (const int axis : innermost) strides.push_back(axis == kUnitAxis ? 0 : operand.view.strides[axis]);
    operand.view.dims = extents;
    operand.view.strides = std::move(strides);
  }
  return result;
}

}  // namespace treadle
