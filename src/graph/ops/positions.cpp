// Ops that depend on an element's position: band masks and random numbers.
#include <numbers>

#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle {
namespace {

// ---- Band mask ----

void infer_band_mask(Inference& op) {
  op.require_rank("X", 2, Expression::kMaxRank);
  for (const char* port : {"B", "SEQ_LEN_Q", "SEQ_LEN_KV", "LeftBound", "ShiftRightBound"})
    op.require_broadcasts_to(port, op.dims("X"));
  if (op.has("LeftBound") && op.has("ShiftRightBound"))
    op.fail(Status::INVALID_VALUE, "it takes a left bound or a right one, not both; use two nodes");
  const auto mode = op.get_or("comparison_mode", PointwiseMode_t::CMP_GT);
  if (mode != PointwiseMode_t::CMP_GT && mode != PointwiseMode_t::CMP_GE) {
    op.fail(Status::INVALID_VALUE, "comparison_mode is {}, but must be CMP_GT or CMP_GE", mode);
  }
  op.shape_like("Y", "X");
}

void decompose_band_mask(Lowering& op) {
  const Dims& dims = op.dims("X");
  Value diagonal = op.builder().coordinate(dims, rank_of(dims) - 2);
  const Value column = op.builder().coordinate(dims, rank_of(dims) - 1);
  if (op.has("SEQ_LEN_KV")) diagonal = diagonal + op.raw("SEQ_LEN_KV");
  if (op.has("SEQ_LEN_Q")) diagonal = diagonal - op.raw("SEQ_LEN_Q");
  if (op.has("ShiftRightBound")) diagonal = diagonal + op.raw("ShiftRightBound");
  const Value margin = op.has("LeftBound") ? column + op.raw("LeftBound") - diagonal : diagonal - column;
  const bool is_strict = op.get_or("comparison_mode", PointwiseMode_t::CMP_GT) == PointwiseMode_t::CMP_GT;
  op.out("Y", select(is_strict ? margin > 0 : margin >= 0, op.in("X"), op.in("B")));
}

// ---- Random numbers ----

void infer_rng(Inference& op) {
  op.default_dims("Y", op.get_or("dim", Dims{}));
  op.require_dims_given("Y");
  op.default_strides("Y", op.get_or("stride", Dims{}));
  op.default_layout("Y", channels_last_order(op.tensor("Y").rank()));
  for (const char* port : {"Seed", "Offset"}) {
    op.require_type(port, {DataType::INT32, DataType::INT64});
    if (op.has(port) && volume(op.dims(port)) != 1) op.fail(kMismatch, "{} must have one element", op.describe(port));
  }
  if (!op.has("Seed") && !op.has("seed"))
    op.fail(Status::ATTRIBUTE_NOT_SET, "it needs a seed, as a tensor or as an attribute");
  if (op.get<RngDistribution_t>("distribution") != RngDistribution_t::BERNOULLI) return;
  if (const double probability = op.get<double>("bernoulli_probability"); !(probability >= 0 && probability <= 1)) {
    op.fail(Status::INVALID_VALUE, "bernoulli_probability is {}, but must be from 0 to 1", probability);
  }
}

void decompose_rng(Lowering& op) {
  Builder& builder = op.builder();
  const Dims& dims = op.dims("Y");
  const auto scalar = [&](const char* port, int64_t fallback) {
    return op.has(port) ? reshape(op.raw(port), {}) : builder.integer_parameter(fallback, Dtype::kInt64);
  };
  const Value seed = scalar("Seed", op.get_or<int64_t>("seed", 0)), offset = scalar("Offset", 0);
  const Value index = cast(builder.index(dims, row_major_strides(dims)), Dtype::kInt64);
  const auto uniform = [&](Value counter) { return apply(Function::kRandom, {seed, offset, counter}); };
  switch (op.get<RngDistribution_t>("distribution")) {
    case RngDistribution_t::BERNOULLI:
      return op.out("Y", uniform(index) < builder.parameter(op.get<double>("bernoulli_probability"), Dtype::kFloat32));
    case RngDistribution_t::NORMAL:  // Box and Muller.
      return op.out("Y", sqrt(log(uniform(index * 2)) * -2) * cos(uniform(index * 2 + 1) * (2 * std::numbers::pi)));
    default: return op.out("Y", uniform(index));
  }
}

}  // namespace

extern const OpDef kDiagonalBandMask{
    .name = "diagonal_band_mask",
    .summary =
        "Keeps X inside a band of its last two axes and puts B outside. With d = row + SEQ_LEN_KV - SEQ_LEN_Q, it "
        "keeps column + LeftBound > d "
        "if there is a left bound, and else d + ShiftRightBound > column. CMP_GE includes the edge.",
    .inputs = {"X", input("B").or_number(), input("SEQ_LEN_Q").optional(), input("SEQ_LEN_KV").optional(),
               input("LeftBound").optional(), input("ShiftRightBound").optional()},
    .attributes = {attribute<PointwiseMode_t>("comparison_mode")},
    .outputs = {"Y"},
    .spellings = {{"diagonal_band_mask(input: X, b, seq_len_q=None, seq_len_kv=None, left_bound: LeftBound=None, "
                   "shift_right_bound: ShiftRightBound=None, "
                   "comparison_mode=CMP_GT, ...)"},
                  "DiagonalBandMask_attributes",
                  {"diagonal_band_mask(X, B, SEQ_LEN_Q, SEQ_LEN_KV, LeftBound, ShiftRightBound)"},
                  {"set_comparison_mode(comparison_mode)"}},
    .infer = infer_band_mask,
    .decompose = decompose_band_mask,
};

extern const OpDef kRng{
    .name = "rng",
    .summary =
        "Random numbers from Philox-4x32-10: uniform in (0, 1), standard normal, or 1 with bernoulli_probability. They "
        "depend on the seed, the "
        "offset and the element's row-major number, and not on the device or the strides.",
    .inputs = {input("Seed").optional(), input("Offset").optional()},
    .attributes = {required<RngDistribution_t>("distribution"), attribute<Dims>("dim"), attribute<Dims>("stride"),
                   attribute<int64_t>("seed"), attribute<double>("bernoulli_probability")},
    .outputs = {"Y"},
    .spellings = {{"rng(seed: Seed, offset: Offset, distribution, dim, stride=[], bernoulli_probability=None, ...)"},
                  "Rng_attributes",
                  {"rng(Seed, Offset)"},
                  {"set_dim(dim)", "set_stride(stride)", "set_distribution(distribution)", "set_seed(seed)",
                   "set_bernoulli_probability(bernoulli_probability)"}},
    .infer = infer_rng,
    .decompose = decompose_rng,
};

}  // namespace treadle
