// The engine for steps that reduce their rows and use the results: norms, softmax and block quantisation. See
// kernels/map/rows.cuh.
#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "engines/map/reduction.h"
#include "engines/map/row_call.h"
#include "engines/map/row_schedule.h"
#include "engines/map/row_teams.h"
#include "engines/map/terms.h"

namespace treadle {
namespace map {
namespace {

/// The same work with each block as a row.
Step blocks_as_rows(const Step& step) {
  const auto [axis, size] = step.block;
  const Dims extents{step.body.dims[axis] / size, size};
  Step rows{.body = step.body, .row_axes = axis_bit(axis + 1)};
  split_axis(rows.body, axis, extents);
  for (Term& term : rows.body.terms) {
    if (term.kind == Term::Kind::kBlockReduce) term.kind = Term::Kind::kRowReduce;
  }
  return rows;
}

/// A step's reductions each take either whole rows, which the kernel reduces as it does any row and a small launch
/// finishes, or one point of each row in a stack, which the kernel sums as it walks down that.
class RowPlanner {
 public:
  RowPlanner(const Step& step, const Target& target)
      : step_(step), target_(target), body_(step.body), spanned_(spanned_axes(body_.dims)) {}

  Offer offer(double efficiency) {
    const int64_t row_size = volume(body_.dims, step_.row_axes);
    if (volume(body_.dims) == 0) return decline("its rows are empty, or it has none");
    if (const auto reason = sort_reductions()) return decline("{}", *reason);
    expand_deviations(body_, row_size);
    pair_sums(body_);
    kernel_.fastest = fastest_of(body_, step_.row_axes);
    if (kernel_.fastest == Fastest::kKept && (step_.block || !stacked_.empty())) {
      return decline("it takes blocks, and sums across rows, only where rows lie along the fastest axis");
    }
    arrange();

    choose_row_width(kernel_, step_.block, can_sum_skewed(row_size));
    kernel_.tail_width = kernel_.mapping.width;
    if (kernel_.mapping.width == 1 && std::popcount(kernel_.reduced_axes()) > 1 &&
        body_.bytes_moved() > target_.l2_bytes) {
      return decline(
          "its rows are in pieces that are no whole vectors; finding each element costs more than a second read");
    }
    if (step_.block &&
        (row_order_.back() != step_.block.axis || !lanes_hold_block(step_.block.size, kernel_.mapping.width))) {
      return decline("blocks of {} along axis {} do not fit the lanes that hold its rows", step_.block.size,
                     step_.block.axis);
    }
    Expression eager = scheduled(true);
    kernel_.body = scheduled(false);
    const RegisterNeeds needs{registers_of(kernel_.body), registers_of(eager)};
    const auto form = choose_row_teams(kernel_, needs, step_.block.size / kernel_.mapping.width, target_);
    if (!form) return decline("rows of {} elements are too long to hold in registers", row_size);
    if (!form->walks && can_read_eagerly(kernel_.mapping, needs)) kernel_.body = std::move(eager);

    const size_t first_call = launches_.calls.size();
    add_launches(*form);
    const Launch& launch = launches_.calls[first_call].launch;
    if (launch.shared_bytes > target_.shared_bytes_per_block ||
        launch.arguments.bytes().size() > Arguments::kMaxBytes) {
      return decline("its operands need more shared memory or launch arguments than a kernel has");
    }
    const int64_t points = kernel_.mapping.runs * kernel_.mapping.width / kernel_.results();
    return std::move(launches_).offer(step_, format("{}x{}", kernel_.splits * kernel_.members, points), efficiency);
  }

 private:
  struct OverRows {
    const Reduction* reduction;
    Expression body;  ///< Yields the results of the rows.
  };

  /// Replaces the body's yields, or says why it cannot.
  std::optional<std::string_view> sort_reductions() {
    const std::vector<int> yielded = take_yields(body_);
    const AxisSet row = step_.row_axes & spanned_;
    const std::optional<Expression> apart = body_for_summing_apart();
    for (const Reduction& reduction : step_.reductions) {
      const AxisSet axes = reduction.axes & spanned_;
      if (std::ranges::count(reduction.inputs, Reducer::kSquaredDeviation, &Reduction::Input::reducer) > 0) {
        return "it takes a variance only within a row";
      }
      if ((axes & row) == row) {
        reduce_rows(reduction, yielded);
      } else if ((axes & row) == 0 && apart) {
        add_reduction(*apart, reduction, target_, launches_);
      } else if ((axes & row) == 0 && (stacked_.empty() || axes == stack_axes_)) {
        stack_axes_ = axes;
        stacked_.push_back(&reduction);
        for (const Reduction::Input& input : reduction.inputs) {
          add_yield(body_, static_cast<int>(kernel_.inputs.size()), {yielded[input.yield], Term::kNone, Term::kNone});
          kernel_.inputs.push_back(input);
        }
      } else {
        return "its other reductions must take whole rows, or else all the same axes outside them";
      }
    }
    return std::nullopt;
  }

  /// Where L2 holds the inputs, reading them again costs less than walking and the many sums that it leaves. This is
  /// the body of that reduction, which runs first, in case the rows overwrite their inputs.
  std::optional<Expression> body_for_summing_apart() const {
    constexpr int64_t kMostBytesPerSm = 160 << 10;
    if (step_.reductions.empty() || step_.block || body_.bytes_moved() > kMostBytesPerSm * target_.sm_count)
      return std::nullopt;
    Expression body = only_yields(step_.body);
    return body.count(Term::Kind::kRowReduce) == 0 ? std::optional(std::move(body)) : std::nullopt;
  }

  void reduce_rows(const Reduction& reduction, const std::vector<int>& yielded) {
    Expression results{reduced(body_.dims, step_.row_axes)};
    for (int i = 0; i < std::ssize(reduction.inputs); ++i) {
      const Reduction::Input& input = reduction.inputs[i];
      const View view = launches_.allocate(input.dtype, results.dims, body_.memory_order());
      add_store(body_, add_row_reduce(body_, input.reducer, yielded[input.yield]), view);
      add_yield(results, i, {add_read(results, {Operand::Role::kLoad, view}), Term::kNone, Term::kNone});
    }
    over_rows_.push_back({&reduction, std::move(results)});
  }

  void arrange() {
    row_order_ = body_.memory_order(step_.row_axes);
    outer_order_ = body_.memory_order(~step_.row_axes & ~stack_axes_);
    std::vector<AxisList> groups{outer_order_, row_order_};
    if (!stacked_.empty()) groups.insert(groups.begin() + 1, body_.memory_order(stack_axes_));
    if (kernel_.fastest == Fastest::kKept) std::ranges::reverse(groups);
    auto [body, ranks] = body_.regroup(groups);
    kernel_.kept_rank = kernel_.fastest == Fastest::kKept ? ranks.back() : rank_of(body.dims) - ranks.back();
    if (!stacked_.empty()) regrouped_stack_axes_ = all_axes(kernel_.kept_rank) & ~all_axes(ranks.front());
    kernel_.tail = {body.dims};
    kernel_.body = std::move(body);
    kernel_.mapping.run_axes = kernel_.reduced_axes();
  }

  /// Blocks that sum skewed rows come in eights, which large clusters would not fill the GPU with.
  bool can_sum_skewed(int64_t row_size) const {
    constexpr int64_t kLongestRow = 32768;
    return stacked_.empty() || (std::popcount(regrouped_stack_axes_) <= 1 && row_size <= kLongestRow);
  }

  /// Scales and biases come from the caches, so they can wait until they are needed.
  Expression scheduled(bool is_eager) const {
    std::vector<bool> early;
    bool has_major = false;
    for (const Operand& operand : kernel_.body.operands) {
      const bool is_scalar = kernel_.results() == 1 && !moves_along(operand, kernel_.reduced_axes());
      // With one row a scale is as large as the input, but it should need no kernel of its own.
      const bool is_input = operand.role == Operand::Role::kLoad && is_major(operand, kernel_.body) &&
                            (!std::exchange(has_major, true) || kernel_.kept() > 1);
      early.push_back(is_eager || is_scalar || is_input);
    }
    Expression body = kernel_.body;
    schedule(body, early);
    return body;
  }

  double registers_of(const Expression& body) const {
    return registers_per_point(body, kernel_.reduced_axes(), kernel_.mapping.width > 1);
  }

  void add_launches(RowForm form) {
    const int64_t height = stacked_.empty() ? kernel_.kept() : volume(kernel_.body.dims, regrouped_stack_axes_);
    const int64_t tiles = ceil_div(height, kernel_.teams * kernel_.columns), stacks = kernel_.kept() / height;
    const int64_t walkers = form.walks ? resident_walkers(kernel_, target_) : 0;
    int64_t slices = form.walks ? std::clamp<int64_t>(walkers / stacks, 1, tiles) : tiles;
    // Stacks that leave a tenth of the GPU empty do better in two waves.
    if (form.walks && stacks > 1 && slices * stacks * 10 < walkers * 9)
      slices = std::clamp<int64_t>(2 * walkers / stacks, 1, std::max(tiles / 16, slices));
    if (const auto& lead = kernel_.mapping.lead; lead && !stacked_.empty()) {  // Each block keeps to one skew.
      const int64_t period =
          kernel_.mapping.width / std::gcd(lead->view.strides[kernel_.kept_rank - 1], kernel_.mapping.width);
      slices = std::min(std::max(slices / period, int64_t{1}) * period, height);
    }
    std::vector<View> states;
    if (!stacked_.empty())
      states = kernel_.store_states(kernel_.kept_rank - 1, regrouped_stack_axes_, slices, launches_);
    launches_.calls.push_back(row_call(kernel_, form, {stacks, height, slices}, step_.block.size, target_));

    finish_stacks(states);
    for (const auto& [reduction, results] : over_rows_) {
      Reduction rest = *reduction;
      for (int i = 0; i < std::ssize(rest.inputs); ++i) rest.inputs[i].yield = i;
      add_reduction(results, rest, target_, launches_);
    }
  }

  /// The states were laid out over the regrouped axes, but the tails know the step's own.
  void finish_stacks(std::vector<View> states) {
    AxisList order = body_.memory_order(stack_axes_);
    for (const AxisList& group : {outer_order_, row_order_}) order.insert(order.end(), group.begin(), group.end());
    restore_axes(states, reduced(body_.dims, stack_axes_), order);
    auto first = states.begin();
    for (const Reduction* reduction : stacked_) {
      const auto end = first + std::ssize(reduction->inputs);
      launches_.calls.push_back(finishing_call({first, end}, reduction->inputs, reduction->tail));
      first = end;
    }
  }

  const Step& step_;
  const Target& target_;
  Expression body_;  ///< Over the step's axes.
  AxisSet spanned_;
  AxisList row_order_, outer_order_;
  std::vector<OverRows> over_rows_;
  std::vector<const Reduction*> stacked_;
  AxisSet stack_axes_ = 0, regrouped_stack_axes_ = 0;
  TeamKernel kernel_;

  Launches launches_;
};

Offer offer(const Step& step, const Target& target) {
  if (!step.anchors.empty()) return {};
  if (step.row_axes != 0) return RowPlanner(step, target).offer(1);
  const int mixings = step.body.count(Term::Kind::kBlockHadamard) + step.body.count(Term::Kind::kBlockSwap);
  if (!step.block || !step.reductions.empty() || mixings > 0) return {};
  // Where the pointwise engine takes blocks too, its accesses are longer.
  return RowPlanner(blocks_as_rows(step), target).offer(0.9);
}

}  // namespace
}  // namespace map

extern const Engine kRows{"rows", Engine::Family::kTuned, map::offer};

}  // namespace treadle
