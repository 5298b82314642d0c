// Products on the CPU: each task widens panels of the factors, multiplies them, and runs the epilogue on its tile.
#include "graph/anchors/matmul.h"

#include <algorithm>

#include "engines/cpu/indices.h"
#include "engines/cpu/product.h"
#include "engines/engine.h"
#include "support/parallel.h"

namespace treadle::cpu {
namespace {

constexpr int64_t kLargestTile = 384;
constexpr int64_t kSmallestTile = 48;
constexpr int64_t kPanelDepth = 256;
constexpr int64_t kProductsPerThread = 1 << 17;  ///< Less work than this is not worth waking a thread for.

struct Task {
  int64_t batch;  ///< Or group.
  Interval rows, columns, depth;
};

/// Of a tensor whose last two axes are a matrix. The batch number wraps around.
Dims batch_coordinates(const Dims& dims, int64_t batch) {
  Dims coordinates(dims.size());
  for (int axis = rank_of(dims) - 3; axis >= 0; --axis) {
    coordinates[axis] = batch % dims[axis];
    batch /= dims[axis];
  }
  return coordinates;
}

/// Part of a factor: in place if that has the type of the sums, else widened in the order in which it is read.
template <class T>
class Panel {
 public:
  Panel(const Factor& factor, const Addresses& addresses)
      : factor_(factor),
        addresses_(addresses),
        outer_axis_(factor.selection ? factor.selection->axis
                                     : factor.extent(1) == 1 || (factor.extent(0) > 1 && factor.stride(0) == 1)) {}

  /// It holds until the next call.
  MatrixView<T> read(int64_t batch, Interval rows, Interval columns) {
    const bool is_row_major = outer_axis_ == 0;
    const Interval outer = is_row_major ? rows : columns, inner = is_row_major ? columns : rows;
    const View& view = factor_.view;
    const int64_t pitch = factor_.stride(outer_axis_), step = factor_.stride(1 - outer_axis_);
    const Dims coordinates = batch_coordinates(view.dims, batch);
    int64_t first = inner.begin * step;
    for (size_t axis = 0; axis < coordinates.size(); ++axis) first += coordinates[axis] * view.strides[axis];

    const auto& selection = factor_.selection;
    const std::byte* base = addresses_[view.address()];
    if (!selection && view.dtype == widened(view.dtype) && step == 1 && pitch >= inner.size())
      return {reinterpret_cast<const T*>(base) + first + outer.begin * pitch, rows.size(), columns.size(), pitch,
              is_row_major};
    values_.resize(rows.size() * columns.size());
    for (int64_t i = outer.begin; i < outer.end; ++i) {
      T* to = &values_[(i - outer.begin) * inner.size()];
      const int64_t position = selection ? integer_at(selection->indices, addresses_, i) : i;
      if (selection && (position < 0 || position >= selection->limit)) {
        std::fill_n(to, inner.size(), T{});
      } else {
        read_factor(view.dtype, base, first + position * pitch, step, inner.size(), to);
      }
    }
    return {values_.data(), rows.size(), columns.size(), inner.size(), is_row_major};
  }

 private:
  const Factor& factor_;
  const Addresses& addresses_;
  int outer_axis_;
  Aligned<T> values_;
};

Interval run_of(const Groups& groups, const Addresses& addresses, int64_t group, int64_t extent) {
  const int64_t begin = std::clamp<int64_t>(integer_at(groups.offsets, addresses, group), 0, extent);
  if (group + 1 == groups.offsets.dims[0]) return {begin, extent};
  return {begin, std::clamp(integer_at(groups.offsets, addresses, group + 1), begin, extent)};
}

std::vector<Task> tasks_of(const Matmul& product, const Addresses& addresses) {
  const int64_t batches = product.groups ? product.groups->count : volume(product.batch_dims());
  int64_t tile = kLargestTile;
  const auto tile_count = [&] {
    return volume(product.batch_dims()) * ceil_div(product.rows(), tile) * ceil_div(product.columns(), tile);
  };
  while (tile > kSmallestTile && tile_count() < 2 * thread_count()) tile /= 2;

  std::vector<Task> tasks;
  for (int64_t batch = 0; batch < batches; ++batch) {
    Interval rows{0, product.rows()};
    Interval depth{0, product.depth()};
    if (product.groups) {
      Interval& cut = product.groups->axis == Groups::Axis::kRows ? rows : depth;
      cut = run_of(*product.groups, addresses, batch, cut.end);
    }
    for (int64_t row = rows.begin; row < rows.end; row += tile) {
      for (int64_t column = 0; column < product.columns(); column += tile) {
        tasks.push_back({batch, rows.part(row, tile), Interval{0, product.columns()}.part(column, tile), depth});
      }
    }
  }
  return tasks;
}

template <class T>
void run_tasks(const Step& step, const Addresses& addresses, std::span<const Task> tasks) {
  const Matmul& product = *step.anchor<Matmul>();
  Panel<T> a(product.a, addresses);
  Panel<T> b(product.b, addresses);
  Evaluator epilogue(step.body, addresses, std::min(kRunLength, volume(step.body.dims)));
  Aligned<T> sums;
  for (const Task& task : tasks) {
    const int64_t width = task.columns.size();
    sums.assign(task.rows.size() * width, T{});
    for (int64_t k = task.depth.begin; k < task.depth.end; k += kPanelDepth) {
      const Interval depth = task.depth.part(k, kPanelDepth);
      add_product(a.read(task.batch, task.rows, depth), b.read(task.batch, depth, task.columns), sums.data(), width);
    }

    Dims start = batch_coordinates(step.body.dims, task.batch);
    start.back() = task.columns.begin;
    const int64_t together = product.result_rows ? 1 : kRunLength / width;
    for (int64_t row = task.rows.begin; row < task.rows.end; row += together) {
      const int64_t result_row = product.result_rows ? integer_at(*product.result_rows, addresses, row) : row;
      if (result_row < 0 || result_row >= step.body.dims.end()[-2]) continue;
      start.end()[-2] = result_row;
      const void* anchors[] = {&sums[(row - task.rows.begin) * width]};
      epilogue.run_rows(start, task.rows.part(row, together).size(), width, anchors);
    }
  }
}

void run(const Step& step, const Addresses& addresses) {
  const Matmul& product = *step.anchor<Matmul>();
  const std::vector<Task> tasks = tasks_of(product, addresses);
  const auto count = std::ssize(tasks);
  const int64_t products = volume(step.body.dims) * std::max<int64_t>(product.depth(), 1);
  // Tasks that store packed elements may share a byte.
  const bool shares_bytes = std::ranges::any_of(step.body.operands, [](const Operand& operand) {
    return operand.is_written() && bits_of(operand.view.dtype) < 8;
  });
  const int64_t grain = shares_bytes ? count : count * kProductsPerThread / products;
  parallel_for(count, std::max<int64_t>(grain, 1), [&](int64_t begin, int64_t end) {
    with_sum_type(product.sum_dtype,
                  [&]<class T>(T) { run_tasks<T>(step, addresses, std::span(tasks).subspan(begin, end - begin)); });
  });
}

Offer offer(const Step& step, const Target& /*target*/) {
  const auto* product = step.anchor<Matmul>();
  if (product == nullptr) return {};
  if (step.anchors.size() > 1 || !step.is_pointwise_after_anchor() || product->a.scales || product->b.scales) {
    return decline("it takes one plain product with a pointwise epilogue");
  }
  return {{{.name = "tiles", .emit = [&step] {
              return std::vector<Action>{HostCall([&step](const Addresses& addresses) { run(step, addresses); })};
            }}}};
}

}  // namespace
}  // namespace treadle::cpu

namespace treadle {

extern const Engine kCpuMatmul{"cpu_matmul", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
