#include "engines/matmul/epilogue.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "support/error.h"

namespace treadle::products {
namespace {

constexpr int kTmaAlignment = 16;

int instructions_of(const Term& term) {
  const int width = bits_of(term.dtype) > 32 ? 6 : 1;
  if (term.kind == Term::Kind::kConstant || term.kind == Term::Kind::kAnchor || term.kind == Term::Kind::kRead)
    return 0;
  if (term.kind != Term::Kind::kApply) return width;
  switch (term.function) {
    case Function::kSigmoid:
    case Function::kRsqrt: return 6 * width;
    case Function::kExp:
    case Function::kDiv:
    case Function::kSqrt: return 10 * width;
    case Function::kTanh:
    case Function::kErf:
    case Function::kLog:
    case Function::kLog1p:
    case Function::kExpm1: return 24 * width;
    case Function::kSin:
    case Function::kCos:
    case Function::kTan:
    case Function::kPow:
    case Function::kMod:
    case Function::kRandom: return 60 * width;
    default: return width;
  }
}

bool has_aligned_rows(const View& view) { return view.alignment(axis_bit(rank_of(view.dims) - 1)) >= kTmaAlignment; }

/// TMA clips a row only at a multiple of 16 bytes, and would write a broadcast batch entry more than once.
bool suits_tma_store(const View& view) {
  return has_aligned_rows(view) && bytes_of(view.dtype, view.dims.back()) % kTmaAlignment == 0 && view.dims.size() <= 5;
}

TensorMapSpec store_map_of(const View& view) {
  const int64_t element_bytes = bytes_of(view.dtype);
  const int swizzle = static_cast<int>(std::min<int64_t>(kChunkColumns * element_bytes, 128));
  TensorMapSpec spec{.base = view.address(),
                     .dtype = view.dtype,
                     .dims = {view.dims.rbegin(), view.dims.rend()},
                     .strides = {view.strides.rbegin(), view.strides.rend()},
                     .box = {swizzle / element_bytes, kChunkRows},
                     .swizzle_bytes = swizzle};
  spec.box.resize(spec.dims.size(), 1);
  give_unit_axes_strides(spec);
  return spec;
}

float identity_of(Reducer reducer) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  return reducer == Reducer::kMin ? kInfinity : reducer == Reducer::kMax ? -kInfinity : reducer == Reducer::kProduct;
}

/// Of the problem's rows, or of its columns.
AxisSet step_axis(const Step& step, const Problem& problem, bool of_rows) {
  return axis_bit(rank_of(step.body.dims) - (of_rows == problem.is_transposed ? 1 : 2));
}

Candidate fastest_candidate(const Step& step, const Target& target) {
  std::optional<Candidate> best;
  for (const Engine* engine : all_engines()) {
    if (engine->family == Engine::Family::kCpu) continue;
    for (Candidate& candidate : engine->offer(step, target).candidates) {
      if (candidate.is_only_by_name || candidate.numerical_notes != 0) continue;
      if (!best || candidate.microseconds < best->microseconds) best = std::move(candidate);
    }
  }
  if (!best) fail(Status::GRAPH_NOT_SUPPORTED, "no engine finishes the reduction in a matmul's epilogue");
  return *best;
}

}  // namespace

EpiloguePlan::EpiloguePlan(const Problem& problem) : body_(problem.body) {
  constexpr int kMostStagedBytesPerPoint = 8;
  constexpr int kGeneralInstructions = 16;
  int staged_bytes = 0;
  for (const Operand& operand : body_.operands) {
    Access access = access_for(operand);
    if (access == Access::kStaged) {
      const int bytes = static_cast<int>(bytes_of(operand.view.dtype));
      if (staged_bytes + bytes > kMostStagedBytesPerPoint ||
          std::ranges::count(accesses_, access) == kMaxStagedOperands) {
        access = Access::kElements;
      } else {
        staged_bytes += bytes;
        (operand.is_written() ? store_bytes_ : load_bytes_) += kConsumerWarps * kChunkRows * kChunkColumns * bytes;
      }
    }
    accesses_.push_back(access);
    const bool is_staged_load = access == Access::kStaged && !operand.is_written();
    if (operand.is_memory())
      instructions_ += access == Access::kElements ? kGeneralInstructions : is_staged_load ? 3 : 1;
  }
  for (const Term& term : body_.terms) instructions_ += instructions_of(term);
}

bool EpiloguePlan::is_long() const { return instructions_ > 40; }

/// An axis of extent 1 has stride 0 in every operand. It is read in the way that keeps the commonest bodies, with a
/// bias for each column, on the kernel that they have at other sizes.
EpiloguePlan::Access EpiloguePlan::access_for(const Operand& operand) const {
  const View& view = operand.view;
  const int bits = bits_of(view.dtype);
  if (!operand.is_strided_memory() || bits < 8 || bits > 32 || view.dtype == Dtype::kBool) return Access::kElements;
  const int64_t row_stride = view.strides.end()[-2];
  const int64_t column_stride = view.strides.back();
  const bool is_one_column = view.dims.back() == 1;
  if (operand.role == Operand::Role::kStore) {
    bool is_broadcast = false;
    for (size_t axis = 0; axis < view.dims.size(); ++axis)
      is_broadcast |= view.dims[axis] > 1 && view.strides[axis] == 0;
    return !is_broadcast && (column_stride == 1 || is_one_column) ? Access::kStaged : Access::kElements;
  }
  if (std::max(row_stride, column_stride) > INT32_MAX) return Access::kElements;
  if (row_stride == 0) return column_stride != 0 || is_one_column ? Access::kPerColumn : Access::kPerRow;
  if (column_stride == 1 || is_one_column) return Access::kStaged;
  return column_stride == 0 ? Access::kPerRow : Access::kElements;
}

ChooseAccess EpiloguePlan::chooser() const {
  return [this](const Operand& operand) -> OperandAccess {
    switch (accesses_[&operand - body_.operands.data()]) {
      case Access::kPerRow: return {"matmul::Access::kPerRow"};
      case Access::kPerColumn: return {"matmul::Access::kPerColumn"};
      case Access::kStaged: return {"matmul::Access::kStaged", has_aligned_rows(operand.view) ? kTmaAlignment : 1};
      default: return general_access(operand);
    }
  };
}

void EpiloguePlan::bind(Binder& binder, HopperParams& params, bool has_tma) const {
  int position = 0;
  for (size_t i = 0; i < accesses_.size(); ++i) {
    if (accesses_[i] != Access::kStaged) continue;
    const Operand& operand = body_.operands[i];
    StagedParams& staged = params.staged[position];
    staged = {.has_map = has_tma && operand.is_written() && suits_tma_store(operand.view),
              .is_aligned = has_aligned_rows(operand.view)};
    if (staged.has_map) binder.bind(params.store_maps[position], store_map_of(operand.view));
    ++position;
  }
}

std::string reduction_obstacle(const Step& step, const Problem& problem) {
  if (step.row_axes != 0) return "its epilogue cannot use a reduction over whole rows";
  if (step.body.count(Term::Kind::kBlockHadamard) > 0) return "its epilogue has no Hadamard transform";
  const AxisSet rows = step_axis(step, problem, true);
  const AxisSet columns = step_axis(step, problem, false);
  if (step.block && (axis_bit(step.block.axis) != columns || step.block.size < 8 || 32 % step.block.size != 0)) {
    return "its epilogue takes blocks of 8, 16 or 32 columns only";
  }
  size_t inputs = 0;
  for (const Reduction& reduction : step.reductions) {
    if ((reduction.axes & (rows | columns)) == 0) return "its epilogue cannot reduce over the batch alone";
    if (problem.grouping() == Grouping::kRows && (reduction.axes & columns) == 0) {
      return "its epilogue cannot reduce each column of grouped rows";
    }
    for (const Reduction::Input& input : reduction.inputs) {
      if (input.dtype != Dtype::kFloat32 || input.reducer == Reducer::kSquaredDeviation) {
        return "its epilogue takes sums, products and extremes in fp32 only";
      }
    }
    inputs += reduction.inputs.size();
  }
  return inputs > kMaxReductions ? format("its epilogue takes at most {} reductions", kMaxReductions) : "";
}

Partials::Partials(const Step& step, const Problem& problem, int tile_columns, const Target& target)
    : step_(step), target_(target), may_skip_rows_(problem.grouping() == Grouping::kRows) {
  for (const Reduction& reduction : step.reductions) {
    // The warps of grouped rows start anywhere, so those keep a result for each row.
    const bool over_rows = (reduction.axes & step_axis(step, problem, true)) != 0 && !may_skip_rows_;
    const bool over_columns = (reduction.axes & step_axis(step, problem, false)) != 0;
    Dims dims = step.body.dims;
    dims.end()[-2] = over_rows ? ceil_div(problem.rows(), kChunkRows) : problem.body.dims.end()[-2];
    dims.back() = ceil_div(problem.columns(), over_columns ? tile_columns : 1);
    for (const Reduction::Input& input : reduction.inputs) {
      Factor matrix{View{.offset = bytes_ / int64_t{sizeof(float)}, .dims = dims, .strides = row_major_strides(dims)}};
      if (problem.is_transposed) matrix = matrix.transposed();
      entries_.push_back({&reduction, input,
                          !over_rows     ? "kColumns"
                          : over_columns ? "kBoth"
                                         : "kRows",
                          matrix.view.broadcast_to(matrix.view.dims)});
      bytes_ += round_up(bytes_of(Dtype::kFloat32, volume(dims)), 128);
    }
    const Step finishing = finishing_step(reduction, 0);
    const Candidate candidate = fastest_candidate(finishing, target);
    finishing_bytes_ = std::max(finishing_bytes_, round_up(candidate.scratch_bytes, 128));
    microseconds_ += candidate.microseconds;
  }
}

std::string Partials::source() const {
  std::vector<std::string> types;
  types.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    types.push_back(format("matmul::Partial<{}, {}, matmul::Over::{}>", entry.input.yield,
                           reducer_type(entry.input.reducer, entry.input.dtype), entry.over));
  }
  return format("TypeList<{}>", join(types, ", "));
}

void Partials::bind(Binder& binder, HopperParams& params, int64_t scratch_offset) const {
  for (size_t i = 0; i < entries_.size(); ++i) {
    binder.bind(params.partials[i], {kScratch, scratch_offset + entries_[i].view.address().offset}, sizeof(float));
  }
}

std::vector<Action> Partials::preparing_actions(int64_t scratch_offset) const {
  std::vector<Action> actions;
  if (!may_skip_rows_) return actions;
  for (const Entry& entry : entries_) {
    actions.emplace_back(Fill{{kScratch, scratch_offset + entry.view.address().offset},
                              volume(entry.view.dims),
                              std::bit_cast<uint32_t>(identity_of(entry.input.reducer))});
  }
  return actions;
}

Step Partials::finishing_step(const Reduction& reduction, int64_t scratch_offset) const {
  Step step{.reductions = {{.axes = reduction.axes, .tail = reduction.tail}}};
  for (const Entry& entry : entries_) {
    if (entry.reduction != &reduction) continue;
    const int index = static_cast<int>(step.body.operands.size());
    step.body.dims = entry.view.dims;
    step.body.operands.push_back({Operand::Role::kLoad, entry.view});
    step.body.operands.back().view.offset += scratch_offset / int64_t{sizeof(float)};
    step.body.terms.push_back({.kind = Term::Kind::kRead, .dtype = Dtype::kFloat32, .index = index});
    step.body.terms.push_back({Term::Kind::kYield, Dtype::kFloat32, {2 * index, Term::kNone, Term::kNone}, index});
    step.reductions[0].inputs.push_back({index, entry.input.reducer, Dtype::kFloat32});
  }
  return step;
}

std::vector<Action> Partials::finishing_actions(int64_t scratch_offset) const {
  std::vector<Action> actions;
  for (const Reduction& reduction : step_.reductions) {
    const Step finishing = finishing_step(reduction, scratch_offset);
    std::ranges::move(fastest_candidate(finishing, target_).emit(), std::back_inserter(actions));
  }
  return actions;
}

}  // namespace treadle::products
