// The engine for steps that reduce their rows and use the results: norms, softmax and block quantisation. See
// kernels/map/rows.cuh.
#include <algorithm>

#include "engines/map/reduction.h"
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
  rows.body.dims[axis] = size;
  rows.body.dims.insert(rows.body.dims.begin() + axis, extents.front());
  for (Operand& operand : rows.body.operands) operand.view = operand.view.split(axis, extents);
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
    kernel_.fastest = fastest_of(body_, step_.row_axes);
    if (kernel_.fastest == Fastest::kKept && (step_.block || !stacked_.empty())) {
      return decline("it takes blocks, and sums across rows, only where rows lie along the fastest axis");
    }
    arrange();

    const int width = natural_width(kernel_.body, kFewPoints);
    kernel_.mapping.width = kernel_.tail_width = fits_width(kernel_.body, width) ? width : 1;
    if (step_.block &&
        (row_order_.back() != step_.block.axis || !lanes_hold_block(step_.block.size, kernel_.mapping.width))) {
      return decline("blocks of {} along axis {} do not fit the lanes that hold its rows", step_.block.size,
                     step_.block.axis);
    }
    schedule_reads(false);
    budget_ = row_budget(kernel_, registers_per_point(kernel_.body, kernel_.reduced_axes(), kernel_.mapping.width > 1));
    if (!choose_row_teams(kernel_, budget_, step_.block.size / kernel_.mapping.width, target_)) {
      return decline("rows of {} elements are too long to hold in registers", row_size);
    }
    if (kernel_.mapping.width * kernel_.mapping.runs <= kFewPoints) schedule_reads(true);

    add_launches();
    const Launch& launch = launches_.calls.front().launch;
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
    for (const Reduction& reduction : step_.reductions) {
      const AxisSet axes = reduction.axes & spanned_;
      if (std::ranges::count(reduction.inputs, Reducer::kSquaredDeviation, &Reduction::Input::reducer) > 0) {
        return "it takes a variance only within a row";
      }
      if ((axes & row) == row) {
        reduce_rows(reduction, yielded);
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

  /// Scales and biases come from the caches, so they can wait until they are needed unless latency is all that counts.
  void schedule_reads(bool all_early) {
    std::vector<bool> early;
    for (const Operand& operand : kernel_.body.operands) {
      const bool is_scalar = kernel_.results() == 1 && !moves_along(operand, kernel_.reduced_axes());
      early.push_back(all_early || is_scalar || is_major(operand, kernel_.body));
    }
    schedule(kernel_.body, early);
  }

  /// As many clusters as the GPU holds at once share the stacks.
  int64_t choose_slices(int64_t stacks, int64_t height) const {
    // Large clusters leave some SMs of each group unused.
    const int sms = kernel_.splits > 2 ? target_.sm_count * 7 / 8 : target_.sm_count;
    const int64_t resident = sms * (budget_.threads / kernel_.threads()) / kernel_.splits;
    return std::clamp<int64_t>(resident / stacks, 1, ceil_div(height, kernel_.teams));
  }

  int buffer_bytes() const {
    int row_state = 0, stack_state = 0;
    for (const Term& term : kernel_.body.terms) {
      if (term.kind == Term::Kind::kRowReduce) row_state = std::max(row_state, bits_of(term.dtype) / 8);
    }
    for (const Reduction::Input& input : kernel_.inputs) stack_state = std::max(stack_state, state_bytes(input));
    const int warps = kernel_.threads() / kWarpThreads;
    const int for_rows = std::max<int>(warps, kernel_.splits) * kernel_.columns * kernel_.results() * row_state;
    const int for_stacks =
        warps * std::min(kernel_.members, kWarpThreads) * kernel_.mapping.width * kernel_.mapping.runs * stack_state;
    return round_up(std::max(for_rows, kernel_.teams > 1 ? for_stacks : 0), 16);
  }

  void add_launches() {
    const int64_t height = volume(kernel_.body.dims, regrouped_stack_axes_), stacks = kernel_.kept() / height;
    int64_t tiles = kernel_.tiles(), slices = 1;
    std::vector<View> states;
    if (!stacked_.empty()) {
      slices = choose_slices(stacks, height);
      tiles = stacks * slices;
      states = kernel_.store_states(kernel_.kept_rank - 1, regrouped_stack_axes_, slices, launches_);
    }
    const int64_t reach = std::max(kernel_.kept() + 2 * slices * kBlockThreads, tiles * kernel_.splits);
    kernel_.mapping.has_long_offsets = needs_long_offsets(kernel_.body, reach) || needs_long_offsets(kernel_.tail, 0);

    StructWriter config = kernel_.config(1);
    config.constant("kThreads", budget_.threads)
        .constant("kClustered", kernel_.splits > 1)
        .constant("kBlockSize", step_.block.size);
    KernelCall call{kernel_source("rows", "map/rows.cuh", kernel_.definitions(config), "map::Rows<Config, Body, Tail>"),
                    early_launch(target_, tiles * kernel_.splits, kernel_.threads())};
    call.launch.cluster = static_cast<int>(kernel_.splits);
    call.launch.shared_bytes = kernels::map::exchange_offset(kernel_.splits > 1 ? 4 : 2, buffer_bytes());
    kernel_.append_shape(call.launch.arguments, buffer_bytes());
    call.launch.arguments.append(kernels::map::StackShape{height, kernel_.mapping.divisor(slices)});
    kernel_.append_box_and_operands(call.launch.arguments);
    launches_.calls.push_back(std::move(call));

    finish_stacks(states, slices);
    for (const auto& [reduction, results] : over_rows_) {
      Reduction rest = *reduction;
      for (int i = 0; i < std::ssize(rest.inputs); ++i) rest.inputs[i].yield = i;
      add_reduction(results, rest, target_, launches_);
    }
  }

  /// The states were laid out over the regrouped axes, but the tails know the step's own.
  void finish_stacks(std::vector<View> states, int64_t slices) {
    AxisList order = body_.memory_order(stack_axes_);
    for (const AxisList& group : {outer_order_, row_order_}) order.insert(order.end(), group.begin(), group.end());
    const Dims dims = reduced(body_.dims, stack_axes_);
    for (View& state : states) {
      state.dims = padded_to_rank(dims, rank_of(dims) + 1, slices);
      state.strides = padded_to_rank(packed_strides(dims, order), rank_of(dims) + 1, volume(dims));
    }
    auto first = states.begin();
    for (const Reduction* reduction : stacked_) {
      const auto end = first + std::ssize(reduction->inputs);
      launches_.calls.push_back(finishing_call({first, end}, reduction->inputs, reduction->tail, target_));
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
  RowBudget budget_{};
  Launches launches_;
};

Offer offer(const Step& step, const Target& target) {
  if (!step.anchors.empty()) return {};
  if (step.row_axes != 0) return RowPlanner(step, target).offer(1);
  if (!step.block || !step.reductions.empty()) return {};
  // Where the pointwise engine takes blocks too, its accesses are longer.
  return RowPlanner(blocks_as_rows(step), target).offer(0.9);
}

}  // namespace
}  // namespace map

extern const Engine kRows{"rows", Engine::Family::kTuned, map::offer};

}  // namespace treadle
