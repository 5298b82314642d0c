// Products on the CPU: each task widens panels of the factors, multiplies them, and runs the epilogue on its tile.
#include "graph/anchors/matmul.h"

#include <Eigen/Core>
#include <algorithm>
#include <complex>

#include "engines/cpu/evaluator.h"
#include "engines/cpu/indices.h"
#include "engines/engine.h"
#include "support/parallel.h"

namespace treadle::cpu {
namespace {

constexpr int64_t kLargestTile = 384;
constexpr int64_t kSmallestTile = 48;
constexpr int64_t kPanelDepth = 256;
constexpr int64_t kProductsPerThread = 1 << 17;  ///< Less work than this is not worth waking a thread for.

/// Eigen's order of additions depends on addresses unless they are aligned.
template <class T>
using Aligned = std::vector<T, Eigen::aligned_allocator<T>>;

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

struct Task {
  int64_t batch;  ///< Or group.
  Range rows, columns, depth;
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

  void read(int64_t batch, Range rows, Range columns) {
    rows_ = rows.size();
    columns_ = columns.size();
    const Range outer = is_row_major() ? rows : columns;
    const Range inner = is_row_major() ? columns : rows;
    const Dims coordinates = batch_coordinates(factor_.view.dims, batch);
    int64_t first = inner.begin * factor_.stride(1 - outer_axis_);
    for (size_t axis = 0; axis < coordinates.size(); ++axis) first += coordinates[axis] * factor_.view.strides[axis];

    const auto& selection = factor_.selection;
    const View& view = factor_.view;
    if (!selection && view.dtype == widened(view.dtype) && factor_.stride(1 - outer_axis_) == 1 &&
        factor_.stride(outer_axis_) >= inner.size()) {
      pitch_ = factor_.stride(outer_axis_);
      data_ = reinterpret_cast<const T*>(addresses_[view.address()]) + first + outer.begin * pitch_;
      return;
    }
    values_.resize(rows_ * columns_);
    data_ = values_.data();
    pitch_ = inner.size();
    for (int64_t i = outer.begin; i < outer.end; ++i) {
      T* to = &values_[(i - outer.begin) * inner.size()];
      const int64_t position = selection ? integer_at(selection->indices, addresses_, i) : i;
      if (selection && (position < 0 || position >= selection->limit)) {
        std::fill_n(to, inner.size(), T{});
      } else {
        read_run(first + position * factor_.stride(outer_axis_), inner.size(), to);
      }
    }
  }

  bool is_row_major() const { return outer_axis_ == 0; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  T at(int64_t row, int64_t column) const {
    return data_[is_row_major() ? row * pitch_ + column : column * pitch_ + row];
  }

  template <int kOrder>
  auto matrix() const {
    using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, kOrder>;
    return Eigen::Map<const Matrix, Eigen::Unaligned, Eigen::OuterStride<>>(data_, rows_, columns_, pitch_);
  }

 private:
  void read_run(int64_t first, int64_t count, T* to) const {
    const View& view = factor_.view;
    const auto read_into = [&](void* values) {
      read_widened(view.dtype, addresses_[view.address()], first, factor_.stride(1 - outer_axis_), count, values);
    };
    if (!std::is_same_v<T, float> || !is_integer(view.dtype)) return read_into(to);
    int32_t integers[std::max(kLargestTile, kPanelDepth)];
    read_into(integers);
    std::copy_n(integers, count, to);
  }

  const Factor& factor_;
  const Addresses& addresses_;
  int outer_axis_;
  int64_t rows_ = 0, columns_ = 0, pitch_ = 0;
  const T* data_ = nullptr;
  Aligned<T> values_;
};

template <class T>
void add_product(const Panel<T>& a, const Panel<T>& b, T* sums) {
  if constexpr (std::is_floating_point_v<T>) {
    using Eigen::ColMajor, Eigen::RowMajor;
    Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, RowMajor>> result(sums, a.rows(), b.columns());
    const auto multiply = [&](const auto& left) {
      if (b.is_row_major()) {
        result.noalias() += left * b.template matrix<RowMajor>();
      } else {
        result.noalias() += left * b.template matrix<ColMajor>();
      }
    };
    a.is_row_major() ? multiply(a.template matrix<RowMajor>()) : multiply(a.template matrix<ColMajor>());
  } else {  // Each further type would cost seconds of compiling Eigen.
    std::vector<T> row_of_b(b.columns());
    const int64_t columns = b.columns();
    for (int64_t k = 0; k < b.rows(); ++k) {
      for (int64_t n = 0; n < columns; ++n) row_of_b[n] = b.at(k, n);
      for (int64_t m = 0; m < a.rows(); ++m) {
        const T left = a.at(m, k);
        for (int64_t n = 0; n < columns; ++n) sums[m * columns + n] += left * row_of_b[n];
      }
    }
  }
}

Range run_of(const Groups& groups, const Addresses& addresses, int64_t group, int64_t extent) {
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
    Range rows{0, product.rows()};
    Range depth{0, product.depth()};
    if (product.groups) {
      Range& cut = product.groups->axis == Groups::Axis::kRows ? rows : depth;
      cut = run_of(*product.groups, addresses, batch, cut.end);
    }
    for (int64_t row = rows.begin; row < rows.end; row += tile) {
      for (int64_t column = 0; column < product.columns(); column += tile) {
        tasks.push_back({batch,
                         {row, std::min(row + tile, rows.end)},
                         {column, std::min(column + tile, product.columns())},
                         depth});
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
  Evaluator epilogue(step.body, addresses, kLargestTile);
  Aligned<T> sums;
  for (const Task& task : tasks) {
    sums.assign(task.rows.size() * task.columns.size(), T{});
    for (int64_t k = task.depth.begin; k < task.depth.end; k += kPanelDepth) {
      const Range depth{k, std::min(k + kPanelDepth, task.depth.end)};
      a.read(task.batch, task.rows, depth);
      b.read(task.batch, depth, task.columns);
      add_product(a, b, sums.data());
    }

    Dims start = batch_coordinates(step.body.dims, task.batch);
    start.back() = task.columns.begin;
    for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
      const int64_t result_row = product.result_rows ? integer_at(*product.result_rows, addresses, row) : row;
      if (result_row < 0 || result_row >= step.body.dims.end()[-2]) continue;
      start.end()[-2] = result_row;
      const void* anchors[] = {&sums[(row - task.rows.begin) * task.columns.size()]};
      epilogue.run(start, task.columns.size(), anchors);
    }
  }
}

auto runner_for(Dtype sum_dtype) {
  switch (sum_dtype) {
    case Dtype::kFloat32: return run_tasks<float>;
    case Dtype::kFloat64: return run_tasks<double>;
    case Dtype::kInt32: return run_tasks<uint32_t>;  // Unsigned, so that sums wrap.
    case Dtype::kInt64: return run_tasks<uint64_t>;
    case Dtype::kComplex64: return run_tasks<std::complex<float>>;
    default: return run_tasks<std::complex<double>>;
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
    runner_for(product.sum_dtype)(step, addresses, std::span(tasks).subspan(begin, end - begin));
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
