#include "engines/map/mapping.h"

#include <algorithm>
#include <bit>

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
  return std::min(2 * natural_width(expression, longest), longest);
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
