#include "engines/map/fold.h"

#include <algorithm>
#include <numeric>

#include "engines/map/terms.h"

namespace treadle::map {
namespace {

/// Under this, the further launches cost more than single loads do.
constexpr int64_t kLeastBytesPerSm = 256 << 10;
/// The first pass must leave far less than it reads.
constexpr int64_t kLeastOuterPoints = 64;
/// So many rows side by side make whole lines of memory, whatever their width.
constexpr int64_t kMostRows = 64;

/// Whether the last axis runs on into `next`.
bool continues(const View& view, int next) { return view.strides[next] == view.strides.back() * view.dims.back(); }

bool can_fold(const Expression& body, int next, AxisSet outer, int width) {
  return volume(body.dims, outer) >= kLeastOuterPoints &&
         std::ranges::all_of(body.operands, [&](const Operand& operand) {
           const View& view = operand.view;
           if (is_major(operand, body)) return has_crossing_vectors(view, rank_of(view.dims) - 1, next, width);
           return continues(view, next) ||
                  (operand.role == Operand::Role::kLoad && bits_of(view.dtype) >= 8 && !moves_along(operand, outer));
         });
}

void tabulate(Fold& fold, int next, Launches& launches) {
  const int rank = rank_of(fold.body.dims);
  AxisList order = row_major_order(rank);
  std::rotate(order.begin() + next, order.begin() + next + 1, order.end() - 1);
  Expression tables{reduced(fold.body.dims, fold.outer)};
  for (Operand& operand : fold.body.operands) {
    if (continues(operand.view, next)) continue;
    Operand source = operand;
    source.view.dims = tables.dims;
    const View table = launches.allocate(operand.view.dtype, tables.dims, order);
    add_store(tables, add_read(tables, source), table);
    operand.view = table.broadcast_to(fold.body.dims);
  }
  if (!tables.operands.empty()) fold.tabulation = std::move(tables);
}

}  // namespace

std::optional<Fold> fold(const TeamKernel& kernel, const Target& target, Launches& launches) {
  const int width = natural_width(kernel.body, 8), rank = rank_of(kernel.body.dims);
  if (kernel.body.bytes_moved() < kLeastBytesPerSm * target.sm_count || fits_width(kernel.body, width))
    return std::nullopt;
  Fold fold{kernel.body, kernel.tail, kernel.reduced_axes()};
  int next = kernel.kept_rank - 1;
  if (kernel.fastest == Fastest::kKept) {
    next = rank - kernel.kept_rank;
    const int64_t extent = fold.body.dims[next - 1], rows = std::gcd(extent, kMostRows);
    split_axis(fold.body, next - 1, {extent / rows, rows});
    split_axis(fold.tail, next - 1, {1, 1});
    fold.reduced = all_axes(next + 1);
  }
  fold.outer = fold.reduced & ~axis_bit(next) & ~axis_bit(rank_of(fold.body.dims) - 1);
  if (!can_fold(fold.body, next, fold.outer, width)) return std::nullopt;
  tabulate(fold, next, launches);
  return fold;
}

}  // namespace treadle::map
