// How the threads of a map kernel cover a box, and what follows from that for its operands. See kernels/map/runs.cuh.
#pragma once

#include "engines/engine.h"
#include "engines/fusion.h"
#include "kernels/map/params.h"

namespace treadle::map {

using kernels::map::Fastest;
using kernels::map::kBlockThreads;

inline constexpr int kWarpThreads = 32;
inline constexpr int kVectorBits = 128;
inline constexpr std::string_view kScalarAccess = "map::Access::kScalar", kVectorAccess = "map::Access::kVector",
                                  kShiftedAccess = "map::Access::kShifted";

/// Whether it is strided memory with as many elements as any operand has. These decide a kernel's speed.
bool is_major(const Operand& operand, const Expression& expression);
bool moves_along(const Operand& operand, AxisSet axes);
/// Whether runs of `width` along `axis` are aligned vectors.
bool has_vectors(const View& view, int axis, int width);
/// The same for runs that go on from the end of one line to the start of the next along `next`.
bool has_crossing_vectors(const View& view, int axis, int next, int width);
/// The same for runs through all its elements in row-major order.
bool has_flat_vectors(const View& view, int width);
/// What those vectors are aligned to.
int vector_bytes(Dtype dtype, int width);
/// The bits of the widest major operand's elements.
int major_bits(const Expression& expression);
/// The width at which the major operands move in 16 bytes, up to `limit`, and narrow stores in whole bytes.
int natural_width(const Expression& expression, int limit);
/// The same for a step with blocks. Each run works out its block's scale, so there longer runs pay.
int natural_width(const Expression& expression, int limit, Block block);
/// Whether the last axis is whole runs of `width`, which are vectors in every major operand.
bool fits_width(const Expression& expression, int width);
/// Whether neighbouring lanes of a warp hold a block in their runs.
bool lanes_hold_block(int block_size, int width);

/// The operand to whose vectors the runs of each row are aligned: see kernels/map/skew.cuh.
struct Lead {
  int index;
  View view;
  View input = view;  ///< The first major load.
};
/// Nothing unless skewed runs of `width` are vectors in every major store, and in every major load but for a shift.
std::optional<Lead> find_lead(const Expression& expression, int width);
/// The fewest threads that can take the edges of a skewed row.
inline int least_skewed_members(int width) { return ceil_div(3 * width - 2, kernels::map::kEdgePoints); }

struct Mapping {
  int width = 1;
  int runs = 1;          ///< Of one thread.
  AxisSet run_axes = 0;  ///< Those along which the runs of one thread may differ.
  bool straddles = false;
  bool has_long_offsets = false;
  std::optional<Lead> lead;

  /// Of one thread.
  int points() const { return width * runs + (lead ? kernels::map::kEdgePoints : 0); }
  int64_t runs_in(int64_t extent) const {
    return lead ? kernels::map::skewed_runs<int64_t>(extent, width) : extent / width;
  }
  OperandAccess access(const Operand& operand) const;
  ChooseAccess chooser() const {
    return [*this](const Operand& operand) { return access(operand); };
  }
  /// The members that every kernel's Config has.
  StructWriter config(int blocks_per_sm) const;
  kernels::map::WideDivisor divisor(int64_t value) const;
  void append_box(Arguments& arguments, const Dims& dims) const;
};

/// Whether an offset in an operand, or an index up to `reach`, needs more than 31 bits.
bool needs_long_offsets(const Expression& expression, int64_t reach);

/// Launches that run one after another.
struct Launches {
  std::vector<KernelCall> calls;
  int64_t scratch_bytes = 0;

  /// Scratch memory with packed strides, its axes in `order`.
  View allocate(Dtype dtype, const Dims& dims, const AxisList& order);
  /// `efficiency` is the share of the memory's bandwidth that it reaches.
  Offer offer(const Step& step, std::string name, double efficiency = 1) &&;
};

Launch early_launch(int64_t blocks, int threads);

inline int64_t ceil_power_of_two(int64_t value) { return value <= 1 ? 1 : 2 * ceil_power_of_two(ceil_div(value, 2)); }

}  // namespace treadle::map
