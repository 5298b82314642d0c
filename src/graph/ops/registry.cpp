#include "graph/op_def.h"
#include "support/error.h"

namespace treadle {

#define TREADLE_OP(op) extern const OpDef op;
#include "graph/ops/ops.inc"
#undef TREADLE_OP

std::span<const OpDef* const> all_ops() {
  static const OpDef* const ops[] = {
#define TREADLE_OP(op) &(op),
#include "graph/ops/ops.inc"
#undef TREADLE_OP
  };
  return ops;
}

const OpDef& find_op(std::string_view name) {
  for (const OpDef* op : all_ops()) {
    if (op->name == name) return *op;
  }
  fail(Status::INVALID_VALUE, "there is no op called '{}'", name);
}

}  // namespace treadle
