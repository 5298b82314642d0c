#include "engines/map/mapping.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace treadle::map {
namespace {

int64_t distinct_elements(const Operand& operand) {
  if (!operand.is_strided_memory()) return 0;
  int64_t elements = 1;
  for (int axis = 0; axis < rank_of(operand.view.dims); ++axis) {
    if (operand.view.strides[axis] != 0) elements *= operand.view.dims[axis];
  }
  return elements;
}

bool can_shift(const View& view, int width) {
  return view.strides.back() == 1 && !is_complex(view.dtype) && bits_of(view.dtype) >= 8 &&
         vector_bytes(view.dtype, width) >= 4;
}

/// Whether it has an aligned vector wherever the lead has.
bool is_in_phase(const View& view, const View& lead, int width) {
  if (view == lead) return true;
  for (int axis = 0; axis < rank_of(view.dims); ++axis) {
    if ((view.strides[axis] - lead.strides[axis]) % width != 0) return false;
  }
  return can_shift(view, width) && view.alignment() >= vector_bytes(view.dtype, width) &&
         lead.alignment() >= vector_bytes(lead.dtype, width);
}

OperandAccess skewed_access(const Operand& operand, const Lead& lead, int width) {
  const View& view = operand.view;
  if (!operand.is_memory() || !can_shift(view, width)) return general_access(operand);
  // What rows share is in phase if there is just one, but that should need no kernel of its own.
  const bool is_shared =
      !operand.is_written() && view != lead.input && !moves_along(operand, all_axes(rank_of(view.dims) - 1));
  if (is_shared || !is_in_phase(view, lead.view, width))
    return operand.is_written() ? general_access(operand) : OperandAccess{kShiftedAccess};
  if (operand.is_written() && distinct_elements(operand) < volume(view.dims)) return general_access(operand);
  return {kVectorAccess, std::min(view.alignment(), vector_bytes(view.dtype, width))};
}

}  // namespace

bool is_major(const Operand& operand, const Expression& expression) {
  const int64_t own = distinct_elements(operand);
  return own > 0 && std::ranges::all_of(expression.operands,
                                        [&](const Operand& other) { return distinct_elements(other) <= own; });
}

bool moves_along(const Operand& operand, AxisSet axes) {
  for (int axis = 0; axis < rank_of(operand.view.strides); ++axis) {
    if (contains(axes, axis) && operand.view.strides[axis] != 0) return true;
  }
  return false;
}

int vector_bytes(Dtype dtype, int width) { return std::min(width * bits_of(dtype), kVectorBits) / 8; }

bool has_vectors(const View& view, int axis, int width) {
  const int bytes = vector_bytes(view.dtype, width);
  return view.strides[axis] == 1 && bytes > 0 && view.alignment(axis_bit(axis)) >= bytes;
}

bool has_crossing_vectors(const View& view, int axis, int next, int width) {
  const int bytes = vector_bytes(view.dtype, width);
  return view.strides[axis] == 1 && view.strides[next] == view.dims[axis] &&
         view.dims[axis] * view.dims[next] % width == 0 && bytes > 0 &&
         view.alignment(axis_bit(axis) | axis_bit(next)) >= bytes;
}

bool has_flat_vectors(const View& view, int width) {
  const auto flat = view.reshape({volume(view.dims)});
  return flat && has_vectors(*flat, 0, width);
}

int major_bits(const Expression& expression) {
  int bits = 8;
  for (const Operand& operand : expression.operands) {
    if (is_major(operand, expression)) bits = std::max(bits, bits_of(operand.view.dtype));
  }
  return bits;
}

int natural_width(const Expression& expression, int limit) {
  if (expression.count(Term::Kind::kScatter) > 0) return 1;  // Neighbouring lanes then tend to write neighbours.
  int width = std::min(kVectorBits / major_bits(expression), limit);
  for (const Operand& operand : expression.operands) {
    if (is_major(operand, expression)) width = std::max(width, 8 / bits_of(operand.view.dtype));
  }
  return width;
}

int natural_width(const Expression& expression, int limit, Block block) {
  if (!block) return natural_width(expression, limit);
  const int longest = std::min(block.size & -block.size, 16);
  const bool only_swaps =
      expression.count(Term::Kind::kBlockReduce) + expression.count(Term::Kind::kBlockHadamard) == 0 &&
      expression.count(Term::Kind::kBlockSwap) > 0;
  return std::min((only_swaps ? 1 : 2) * natural_width(expression, longest), longest);
}

bool fits_width(const Expression& expression, int width) {
  const int last = rank_of(expression.dims) - 1;
  return expression.dims[last] % width == 0 && std::ranges::all_of(expression.operands, [&](const Operand& operand) {
           return !is_major(operand, expression) || operand.view.strides[last] == 0 ||
                  has_vectors(operand.view, last, width);
         });
}

bool lanes_hold_block(int block_size, int width) {
  return std::has_single_bit(static_cast<unsigned>(block_size)) && block_size >= width &&
         block_size <= width * kWarpThreads;
}

std::optional<Lead> find_lead(const Expression& expression, int width) {
  std::optional<Lead> lead;
  bool has_input = false;
  for (const Operand::Role role : {Operand::Role::kStore, Operand::Role::kLoad}) {
    for (int index = 0; index < std::ssize(expression.operands); ++index) {
      const Operand& operand = expression.operands[index];
      if (operand.role != role || !is_major(operand, expression) || operand.view.strides.back() == 0) continue;
      if (!lead) lead = {index, operand.view};
      if (role == Operand::Role::kLoad && !std::exchange(has_input, true)) lead->input = operand.view;
      if (!can_shift(operand.view, width) || (operand.is_written() && !is_in_phase(operand.view, lead->view, width)))
        return std::nullopt;
    }
  }
  return width > 1 ? lead : std::nullopt;
}

OperandAccess Mapping::access(const Operand& operand) const {
  if (!operand.is_strided_memory() && operand.role != Operand::Role::kIndex) return general_access(operand);
  const View& view = operand.view;
  const int last = rank_of(view.dims) - 1;
  const bool repeats = !moves_along(operand, run_axes);
  const bool shares_elements = operand.is_written() && distinct_elements(operand) < volume(view.dims);
  if (view.strides[last] == 0) {
    if (straddles && operand.is_written()) return general_access(operand);
    return {repeats ? kScalarAccess : "map::Access::kUniform"};
  }
  if (lead) return skewed_access(operand, *lead, width);
  if (operand.is_memory() && (straddles ? has_flat_vectors(view, width) : has_vectors(view, last, width))) {
    if (repeats) return {"map::Access::kRepeatedVector", vector_bytes(view.dtype, width)};
    if (!shares_elements) return {kVectorAccess, vector_bytes(view.dtype, width)};
  }
  return repeats ? OperandAccess{"map::Access::kRepeatedElements"} : general_access(operand);
}

StructWriter Mapping::config(int blocks_per_sm) const {
  StructWriter config("Config");
  config.type("Offset", has_long_offsets ? Dtype::kInt64 : Dtype::kInt32)
      .constant("kWidth", width)
      .constant("kRuns", runs)
      .constant("kLead", lead ? lead->index : -1)
      .constant("kBlocksPerSm", blocks_per_sm);
  return config;
}

kernels::map::WideDivisor Mapping::divisor(int64_t value) const {
  const auto positive = static_cast<uint64_t>(std::max<int64_t>(value, 1));
  const int shift = static_cast<int>(std::bit_width(positive - 1));
  const __uint128_t excess = (uint64_t{1} << shift) - positive;
  return {value, static_cast<uint64_t>((excess << (has_long_offsets ? 64 : 32)) / positive + 1), shift};
}

void Mapping::append_box(Arguments& arguments, const Dims& dims) const {
  for (const int64_t extent : dims) arguments.append(divisor(extent));
}

bool needs_long_offsets(const Expression& expression, int64_t reach) {
  for (const Operand& operand : expression.operands) {
    int64_t span = 0;
    for (int axis = 0; axis < rank_of(expression.dims); ++axis) {
      span += std::abs(operand.view.strides[axis]) * expression.dims[axis];
    }
    reach = std::max(reach, span);
  }
  return std::max(reach, volume(expression.dims)) > INT32_MAX;
}

View Launches::allocate(Dtype dtype, const Dims& dims, const AxisList& order) {
  const View view{kScratch, dtype, scratch_bytes / bytes_of(dtype), dims, packed_strides(dims, order)};
  scratch_bytes += round_up(bytes_of(dtype, volume(dims)), 128);
  return view;
}

Offer Launches::offer(const Step& step, std::string name, double efficiency) && {
  constexpr double kLaunchMicroseconds = 2, kBytesPerMicrosecond = 3e6;
  Candidate candidate{
      .name = std::move(name),
      .microseconds = kLaunchMicroseconds * static_cast<double>(calls.size()) +
                      static_cast<double>(step.body.bytes_moved()) / (kBytesPerMicrosecond * efficiency),
      .scratch_bytes = scratch_bytes,
  };
  for (const KernelCall& call : calls)
    candidate.shared_bytes = std::max(candidate.shared_bytes, call.launch.shared_bytes);
  candidate.emit = [calls = std::move(calls)] { return std::vector<Action>(calls.begin(), calls.end()); };
  return {{std::move(candidate)}};
}

Launch early_launch(int64_t blocks, int threads) {
  return {.blocks = blocks, .threads = threads, .starts_early = true};
}

}  // namespace treadle::map
