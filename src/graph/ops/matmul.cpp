#include "graph/anchors/matmul.h"

#include "graph/inference.h"
#include "graph/lowering.h"
#include "graph/ops/block_scale.h"

namespace treadle {
namespace {

void infer(Inference& op) {
  op.require_rank("A", 2, Expression::kMaxRank);
  op.require_rank("B", 2, Expression::kMaxRank);
  const Dims& a = op.dims("A");
  const Dims& b = op.dims("B");
  if (a.back() != b.end()[-2]) {
    op.fail(kMismatch, "{} has {} columns but {} has {} rows; they must be equal", op.describe("A"), a.back(),
            op.describe("B"), b.end()[-2]);
  }
  std::optional<Dims> dims = broadcast_dims({a.begin(), a.end() - 2}, {b.begin(), b.end() - 2});
  if (!dims) {
    op.fail(kMismatch, "the batch dims of {} and {} must be equal or 1", op.describe("A"), op.describe("B"));
  }
  dims->insert(dims->end(), {1, 1});
  for (const char* port : {"M_override", "N_override", "K_override"}) {
    if (!op.has(port)) continue;
    op.require_broadcasts_to(port, *dims);
    op.require_type(port, {DataType::INT32, DataType::INT64});
  }
  dims->end()[-2] = a.end()[-2];
  dims->back() = b.back();
  op.require_dims("C", *dims);
}

/// `value`, with `outside` from the extent at `port` on. `from_end` is 1 for columns and 2 for rows.
Value limited(Lowering& op, std::string_view port, Value value, int from_end, Argument outside) {
  const Dims dims = value.dims();
  return select(op.builder().coordinate(dims, rank_of(dims) - from_end) < op.raw(port), value, outside);
}

void finish(Lowering& op, Value c) {
  if (op.has("M_override")) c = limited(op, "M_override", c, 2, op.number(op.get_or("padding", 0.0)));
  if (op.has("N_override")) c = limited(op, "N_override", c, 1, op.number(op.get_or("padding", 0.0)));
  op.out("C", c);
}

bool specialize(Lowering& op) {
  if (op.has("K_override") || !has_dequantized_factor(op, "A", "B")) return false;
  const Factor a = scaled_factor(op, "A");
  finish(op, matmul(op.builder(), a, scaled_factor(op, "B"), Dtype::kFloat32));
  return true;
}

void decompose(Lowering& op) {
  Value a = op.raw("A");
  Value b = op.raw("B");
  if (op.has("K_override")) {  // Both sides, since what lies beyond the extent may be NaN.
    a = cast(limited(op, "K_override", a, 1, 0.0), a.dtype());
    b = cast(limited(op, "K_override", b, 2, 0.0), b.dtype());
  }
  finish(op, matmul(a, b, op.compute_dtype()));
}

}  // namespace

extern const OpDef kMatmul{
    .name = "matmul",
    .summary =
        "A [..., M, K] times B [..., K, N]. Batch axes of extent 1 broadcast. The overrides hold an extent for each "
        "batch entry: the sum stops at K_override, and C is `padding` beyond M_override and N_override.",
    .inputs = {"A", "B", input("M_override").optional(), input("N_override").optional(),
               input("K_override").optional()},
    .attributes = {attribute<double>("padding")},
    .outputs = {"C"},
    .spellings = {.python = {"matmul(A, B, compute_data_type, padding=0.0, name, m_override=None, n_override=None, "
                             "k_override=None)"},
                  .cpp_class = "Matmul_attributes",
                  .cpp_calls = {"matmul(A, B)"},
                  .cpp_setters = {"set_padding(padding)", "set_m_override(M_override)", "set_n_override(N_override)",
                                  "set_k_override(K_override)"}},
    .infer = infer,
    .decompose = decompose,
    .specialize = specialize,
};

}  // namespace treadle
