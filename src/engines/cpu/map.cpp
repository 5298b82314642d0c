// The CPU engine for steps without an anchor: pointwise work, rows and reductions.
#include <algorithm>

#include "engines/cpu/evaluator.h"
#include "engines/cpu/reducers.h"
#include "engines/engine.h"
#include "support/parallel.h"

namespace treadle {
namespace cpu {
namespace {

// A run's registers stay in the first-level cache, and a row's in the second.
constexpr int64_t kRunLength = 1024, kLongestRow = 1 << 16;
constexpr int64_t kShortRun = 16;
constexpr int64_t kPointsPerTask = 1 << 14;
// Fixed, so that the order of a sum does not depend on the number of threads.
constexpr int64_t kReductionParts = 32;

/// Walks an expression's points by their row-major numbers.
class Walker {
 public:
  Walker(const Expression& expression, const Addresses& addresses, int64_t run_length = kRunLength)
      : dims_(expression.dims),
        capacity_(std::min(run_length, volume(dims_))),
        evaluator_(expression, addresses, capacity_),
        point_(dims_.size()) {}

  Evaluator& evaluator() { return evaluator_; }

  /// Calls `visit(start, done, length)` for each run, `done` points after `first`.
  template <class Visit>
  void for_each_run(int64_t first, int64_t count, Visit visit) {
    for (int64_t done = 0, length = 0; done < count; done += length) {
      move_to(first + done);
      length = std::min({count - done, dims_.back() - point_.back(), capacity_});
      visit(std::span<const int64_t>(point_), done, length);
    }
  }

  /// Short rows go through the evaluator several at a time.
  void evaluate(int64_t first, int64_t count) {
    const int64_t row = dims_.back();
    if (dims_.size() < 2 || 2 * row > capacity_)
      return for_each_run(first, count, [&](auto start, int64_t, int64_t length) { evaluator_.run(start, length); });
    for (int64_t done = 0, rows = 0; done < count; done += rows * row) {
      move_to(first + done);
      rows = std::min({(count - done) / row, dims_.end()[-2] - point_.end()[-2], capacity_ / row});
      evaluator_.run_rows(point_, rows, row);
    }
  }

 private:
  void move_to(int64_t number) {
    for (int axis = rank_of(dims_) - 1; axis >= 0; number /= dims_[axis--]) point_[axis] = number % dims_[axis];
  }

  const Dims& dims_;
  int64_t capacity_;
  Evaluator evaluator_;
  Dims point_;
};

HostCall map_call(Expression expression, bool needs_whole_rows) {
  const int64_t row = expression.dims.back(), unit = needs_whole_rows || row < kRunLength ? row : 1;
  return [expression = std::move(expression), unit](const Addresses& addresses) {
    parallel_for(volume(expression.dims) / unit, ceil_div(kPointsPerTask, unit), [&](int64_t begin, int64_t end) {
      Walker(expression, addresses, std::max(unit, kRunLength)).evaluate(begin * unit, (end - begin) * unit);
    });
  };
}

/// Memory order, unless that would make the runs so short that interpreting them costs more than strided access.
AxisList run_order(const Expression& expression, AxisSet axes) {
  AxisList order = expression.memory_order(axes);
  if (!order.empty() && expression.regroup({order}).expression.dims.back() < kShortRun) {
    const auto longest = std::ranges::max_element(order, {}, [&](int axis) { return expression.dims[axis]; });
    if (expression.dims[*longest] >= kShortRun) std::rotate(longest, longest + 1, order.end());
  }
  return order;
}

class ReductionCall {
 public:
  explicit ReductionCall(const Step& step) : reduction_(step.reductions.front()) {
    const AxisSet axes = reduction_.axes;
    const AxisList kept = run_order(step.body, ~axes), summed = run_order(step.body, axes);
    results_ = volume(step.body.dims, ~axes);
    length_ = volume(step.body.dims, axes);
    runs_along_results_ =
        results_ >= kShortRun && (length_ < kShortRun || !contains(axes, step.body.memory_order().back()));
    body_ = step.body.regroup(runs_along_results_ ? std::vector{summed, kept} : std::vector{kept, summed}).expression;
    tail_ = reduction_.tail.regroup({kept}).expression;
    tile_ = runs_along_results_ ? kRunLength : std::clamp<int64_t>(kPointsPerTask / length_, 1, kRunLength);
  }

  void operator()(const Addresses& addresses) const {
    const int64_t tiles = ceil_div(results_, tile_);
    const int64_t parts =
        tiles >= kReductionParts
            ? 1
            : std::clamp<int64_t>(length_ * std::min(tile_, results_) / kPointsPerTask, 1, kReductionParts);
    parallel_for(tiles, 1, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        const int64_t first = tile * tile_, count = std::min(tile_, results_ - first);
        std::vector<AllTotals> partial(parts);
        parallel_for(parts, 1, [&](int64_t part, int64_t parts_end) {
          for (; part < parts_end; ++part)
            partial[part] = accumulate(addresses, first, count, length_ * part / parts, length_ * (part + 1) / parts);
        });
        finish(addresses, first, count, partial);
      }
    });
  }

 private:
  using AllTotals = std::vector<std::unique_ptr<Totals>>;

  AllTotals accumulate(const Addresses& addresses, int64_t first, int64_t count, int64_t from, int64_t to) const {
    AllTotals totals;
    for (const Reduction::Input& input : reduction_.inputs)
      totals.emplace_back(Totals::make(input.reducer, input.dtype))->reset(count);
    Walker walker(body_, addresses);
    const auto walk = [&](int64_t first_point, int64_t points, auto add) {
      walker.for_each_run(first_point, points, [&](auto start, int64_t done, int64_t length) {
        walker.evaluator().run(start, length);
        for (size_t i = 0; i < totals.size(); ++i)
          add(*totals[i], done, walker.evaluator().yielded(reduction_.inputs[i].yield), length);
      });
    };
    if (runs_along_results_) {
      for (int64_t step = from; step < to; ++step) {
        walk(step * results_ + first, count, [](Totals& into, int64_t done, const void* values, int64_t length) {
          into.add_each(done, values, length);
        });
      }
    } else {
      for (int64_t result = 0; result < count; ++result) {
        walk((first + result) * length_ + from, to - from,
             [&](Totals& into, int64_t, const void* values, int64_t length) { into.add_run(result, values, length); });
      }
    }
    return totals;
  }

  void finish(const Addresses& addresses, int64_t first, int64_t count, const std::vector<AllTotals>& partial) const {
    const AllTotals& totals = partial.front();
    for (const AllTotals& part : std::span(partial).subspan(1)) {
      for (size_t i = 0; i < totals.size(); ++i) totals[i]->merge(*part[i]);
    }
    std::vector<std::complex<double>> room(totals.size() * count);
    std::vector<const void*> anchors(totals.size());
    Walker walker(tail_, addresses);
    walker.for_each_run(first, count, [&](auto start, int64_t done, int64_t length) {
      for (size_t i = 0; i < totals.size(); ++i) {
        totals[i]->read(done, length, &room[i * count]);
        anchors[i] = &room[i * count];
      }
      walker.evaluator().run(start, length, anchors);
    });
  }

  const Reduction& reduction_;
  Expression body_, tail_;
  int64_t results_, length_, tile_;
  bool runs_along_results_;
};

Offer offer_of(const Step& step, std::string name, std::function<HostCall()> make) {
  constexpr double kTermsPerMicrosecond = 8e3;
  const double work = static_cast<double>(volume(step.body.dims)) * static_cast<double>(step.body.terms.size());
  return {{{.name = std::move(name), .microseconds = work / kTermsPerMicrosecond, .emit = [make = std::move(make)] {
              return std::vector<Action>{make()};
            }}}};
}

Offer offer(const Step& step, const Target& /*target*/) {
  if (!step.anchors.empty()) return {};
  const Expression& body = step.body;
  if (step.block) return decline("it has no block reductions");
  if (step.reductions.size() + (step.row_axes != 0 ? 1 : 0) > 1)
    return decline("it reduces over one set of axes at a time");
  if (!step.reductions.empty()) return offer_of(step, "reduction", [&step] { return ReductionCall(step); });
  if (step.row_axes == 0) {
    return offer_of(step, "pointwise",
                    [&body] { return map_call(body.regroup({run_order(body, ~AxisSet{0})}).expression, false); });
  }
  auto [rows, ranks] = body.regroup({body.memory_order(~step.row_axes), body.memory_order(step.row_axes)});
  if (ranks[1] != 1 || rows.dims.back() > kLongestRow || !contains(step.row_axes, body.memory_order().back())) {
    return decline("a row must be one contiguous run of at most {} elements", kLongestRow);
  }
  return offer_of(step, "rows", [rows = std::move(rows)] { return map_call(rows, true); });
}

}  // namespace
}  // namespace cpu

extern const Engine kCpuMap{"cpu_map", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
