// The CPU engine for steps without an anchor: pointwise work, rows and reductions.
#include "engines/cpu/map.h"

#include <algorithm>

#include "engines/cpu/indices.h"
#include "engines/cpu/reducers.h"
#include "engines/cpu/walker.h"
#include "engines/engine.h"
#include "support/parallel.h"

namespace treadle {
namespace cpu {
namespace {

constexpr int64_t kLongestRow = 1 << 16;  // Its registers stay in the second-level cache.
constexpr int64_t kShortRun = 16;
constexpr int64_t kPointsPerTask = 1 << 14;
// Fixed, so that the order of a sum does not depend on the number of threads.
constexpr int64_t kReductionParts = 32;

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
            partial[part] = accumulate(addresses, first, count, {length_ * part / parts, length_ * (part + 1) / parts});
        });
        finish(addresses, first, count, partial);
      }
    });
  }

 private:
  using AllTotals = std::vector<std::unique_ptr<Totals>>;

  AllTotals accumulate(const Addresses& addresses, int64_t first, int64_t count, Interval steps) const {
    AllTotals totals;
    for (const Reduction::Input& input : reduction_.inputs)
      totals.emplace_back(Totals::make(input.reducer, input.dtype))->reset(count);
    Walker walker(body_, addresses);
    // The body is a matrix, of which some rows and a stretch of each are wanted.
    const Interval results{first, first + count};
    const Interval outer = runs_along_results_ ? steps : results, inner = runs_along_results_ ? results : steps;
    const int64_t pitch = runs_along_results_ ? results_ : length_, together = inner.size() == pitch ? outer.size() : 1;
    for (int64_t line = 0; line < outer.size(); line += together) {
      walker.for_each_run((outer.begin + line) * pitch + inner.begin, together * inner.size(),
                          [&](auto start, int64_t done, int64_t rows, int64_t length) {
                            walker.evaluator().run_rows(start, rows, length, {});
                            for (size_t i = 0; i < totals.size(); ++i) {
                              const Reduction::Input& input = reduction_.inputs[i];
                              const auto* values =
                                  static_cast<const std::byte*>(walker.evaluator().yielded(input.yield));
                              for (int64_t at = done; at < done + rows * length;
                                   at += length, values += bytes_of(input.dtype, length)) {
                                runs_along_results_ ? totals[i]->add_each(at % inner.size(), values, length)
                                                    : totals[i]->add_run(line + at / inner.size(), values, length);
                              }
                            }
                          });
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
    walker.for_each_run(first, count, [&](auto start, int64_t done, int64_t rows, int64_t length) {
      for (size_t i = 0; i < totals.size(); ++i) {
        totals[i]->read(done, rows * length, &room[i * count]);
        anchors[i] = &room[i * count];
      }
      walker.evaluator().run_rows(start, rows, length, anchors);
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
  if (step.row_axes == 0) return offer_of(step, "pointwise", [&body] { return pointwise_call(body); });
  auto [rows, ranks] = body.regroup({body.memory_order(~step.row_axes), body.memory_order(step.row_axes)});
  if (ranks[1] != 1 || rows.dims.back() > kLongestRow || !contains(step.row_axes, body.memory_order().back())) {
    return decline("a row must be one contiguous run of at most {} elements", kLongestRow);
  }
  return offer_of(step, "rows", [rows = std::move(rows)] { return map_call(rows, true); });
}

}  // namespace

HostCall pointwise_call(const Expression& expression) {
  return map_call(expression.regroup({run_order(expression, ~AxisSet{0})}).expression, false);
}

}  // namespace cpu

extern const Engine kCpuMap{"cpu_map", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
