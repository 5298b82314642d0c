// Expressions on the GPU: their source, and the launch arguments that go with it. See kernels/fusion/.
#pragma once

#include <functional>
#include <string>

#include "graph/expression.h"
#include "runtime/launch.h"

namespace treadle {

/// How one kernel reaches one operand.
struct OperandAccess {
  std::string_view name;  ///< An enumerator of the kernel's own, such as "Access::kVector".
  int alignment = 1;      ///< What that relies on, in bytes; the element's own size is implied.
};

using ChooseAccess = std::function<OperandAccess(const Operand&)>;

/// Leaves an operand to GeneralIo.
inline OperandAccess general_access(const Operand& /*operand*/) { return {"GeneralAccess::kElements"}; }

/// "reducer::Sum<float>".
std::string reducer_type(Reducer reducer, Dtype dtype);

/// The source of `struct <name>`: the expression's rank, its operands' types and accesses, and `run(io)`.
std::string fusion_source(std::string_view name, const Expression& expression,
                          const ChooseAccess& choose_access = general_access);

/// Appends the kernel's `Operands<name>` member.
void append_operands(Arguments& arguments, const Expression& expression,
                     const ChooseAccess& choose_access = general_access);

}  // namespace treadle
