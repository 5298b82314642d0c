#include "engines/map/reduction.h"

#include <algorithm>

#include "engines/map/fold.h"
#include "engines/map/repack.h"
#include "engines/map/teams.h"
#include "engines/map/terms.h"

namespace treadle {
namespace map {
namespace {

constexpr int64_t kLittleBytes = 8 << 20;

/// Regroups the body and the tail alike. The tail's views have the body's rank or less.
TeamKernel arranged(const Expression& body, const Expression& tail, AxisSet axes, Fastest fastest) {
  Expression both = body;
  for (Operand operand : tail.operands) {
    operand.view = operand.view.broadcast_to(body.dims);
    both.operands.push_back(std::move(operand));
  }
  const AxisList kept = body.memory_order(~axes), reduced_order = body.memory_order(axes);
  auto [merged, ranks] =
      fastest == Fastest::kKept ? both.regroup({reduced_order, kept}) : both.regroup({kept, reduced_order});

  TeamKernel kernel{.body = std::move(merged), .fastest = fastest, .kept_rank = ranks[fastest == Fastest::kKept]};
  std::vector<Operand>& operands = kernel.body.operands;
  const auto first_of_tail = operands.begin() + std::ssize(body.operands);
  kernel.tail = {reduced(kernel.body.dims, kernel.reduced_axes()), {first_of_tail, operands.end()}, tail.terms};
  operands.erase(first_of_tail, operands.end());
  for (Operand& operand : kernel.tail.operands) operand.view.dims = kernel.tail.dims;
  kernel.mapping.run_axes = kernel.reduced_axes();
  hoist_reads(kernel.body);
  hoist_reads(kernel.tail);
  return kernel;
}

/// Of one thread.
int thread_state_bytes(const TeamKernel& kernel) {
  int bytes = 0;
  for (const Reduction::Input& input : kernel.inputs) bytes += state_bytes(input) * kernel.results();
  return bytes;
}

void choose_runs(TeamKernel& kernel) {
  const Expression& body = kernel.body;
  Mapping& mapping = kernel.mapping;
  const int width = natural_width(body, 8);
  mapping.width = fits_width(body, width) ? width : width > 2 && fits_width(body, width / 2) ? width / 2 : 1;
  const auto streams = std::ranges::count_if(body.operands, [&](auto& operand) { return is_major(operand, body); });
  const bool is_long = kernel.reduced() >= 64 && mapping.width == 1 && major_bits(body) <= 32 && kernel.allows_runs(16);
  // With few states, there are registers to spare for longer batches.
  const bool is_long_sum =
      kernel.reduced() >= 2048 && mapping.width == width && streams == 1 && thread_state_bytes(kernel) <= 4;
  mapping.runs = streams > 4 ? 1 : (is_long ? 16 : is_long_sum ? 8 : 4) / (streams > 2 ? 2 : 1);
  kernel.tail_width = kernel.results();
}

/// The most lanes side by side that waste few at the end of the kept axes. Where there is so little to read that
/// latency is what counts, just a sector's worth: more blocks then have results of their own, and need no split.
int choose_columns(const TeamKernel& kernel) {
  const int64_t kept = kernel.kept();
  int columns = static_cast<int>(std::min<int64_t>(ceil_power_of_two(kept), kWarpThreads));
  if (kernel.body.bytes_moved() <= kLittleBytes) {
    return std::min(columns, kernel.runs_in_sector());
  }
  while (columns > std::max(kernel.runs_in_sector(), 8) && round_up(kept, columns) * 8 > kept * 9) columns /= 2;
  return columns;
}

void choose_members(TeamKernel& kernel) {
  const int64_t useful = ceil_power_of_two(ceil_div(kernel.reduced(), kernel.mapping.runs));
  kernel.members = static_cast<int>(std::min<int64_t>(useful, kBlockThreads / kernel.columns));
  kernel.teams = kBlockThreads / (kernel.members * kernel.columns);
}

/// Registers hold the states and a batch of loads.
int blocks_per_sm(const TeamKernel& kernel) {
  return thread_state_bytes(kernel) > 32 || kernel.body.operands.size() > 2 ? 2 : 4;
}

/// Whether one wave of blocks is full enough. Across columns less will do, since each further split leaves many states.
bool fills_one_wave(int64_t tiles, int64_t resident, Fastest fastest) {
  return resident / tiles * tiles * 10 >= resident * (fastest == Fastest::kKept ? 7 : 9);
}

/// For a long reduction, the fewest columns that read whole lines and make one wave: they leave the fewest states.
std::optional<int> columns_for_one_wave(const TeamKernel& kernel, const Target& target) {
  constexpr int kLineSectors = 4;
  const int64_t kept = kernel.kept(), resident = int64_t{target.sm_count} * blocks_per_sm(kernel);
  if (kernel.body.bytes_moved() <= kLittleBytes || kernel.reduced() < kBlockThreads) return std::nullopt;
  for (int columns = kLineSectors * kernel.runs_in_sector(); columns <= std::min<int64_t>(kBlockThreads, kept);
       columns *= 2) {
    if (columns > kWarpThreads && kernel.mapping.width == 1) break;
    if (fills_one_wave(ceil_div(kept, columns), resident, Fastest::kKept)) return columns;
  }
  return std::nullopt;
}

int64_t choose_splits(const TeamKernel& kernel, const Target& target) {
  constexpr int kFewBatches = 4;  // These take less time than a second launch.
  const int64_t batches = ceil_div(kernel.reduced(), kernel.members * kernel.mapping.runs);
  const int64_t resident = int64_t{target.sm_count} * blocks_per_sm(kernel), tiles = kernel.tiles();
  if (batches <= kFewBatches || tiles >= 4 * resident) return 1;
  // Either one full wave of blocks, or so many that a ragged last wave matters little.
  const int64_t one_wave = std::min(resident / tiles, batches);
  if (fills_one_wave(tiles, resident, kernel.fastest)) return one_wave;
  if (kernel.fastest == Fastest::kKept && tiles > 2 * resident) return 1;
  return std::max({std::min(8 * resident / tiles, batches / (2 * kFewBatches)), one_wave, int64_t{1}});
}

KernelCall call_of(TeamKernel kernel, std::string_view name) {
  const int64_t stride = kernel.splits * kernel.members * kernel.mapping.runs;
  const int64_t reach = std::max(kernel.reduced() + 2 * stride, kernel.kept() + kBlockThreads);
  kernel.mapping.has_long_offsets = needs_long_offsets(kernel.body, reach) || needs_long_offsets(kernel.tail, 0);
  int largest_state = 0;
  for (const Reduction::Input& input : kernel.inputs) largest_state = std::max(largest_state, state_bytes(input));
  const int buffer_bytes = round_up(
      kBlockThreads / kWarpThreads * std::min(kernel.columns, kWarpThreads) * kernel.results() * largest_state, 16);

  StructWriter config = kernel.config(blocks_per_sm(kernel), kernel.splits > 1);
  // So many states keep a thread busy for long enough that memory would idle.
  config.constant("kPrefetches", !kernel.is_general && thread_state_bytes(kernel) > 64);
  KernelCall call{
      kernel_source(name, "map/reduction.cuh", kernel.definitions(config), "map::Reduction<Config, Body, Tail>"),
      early_launch(kernel.tiles() * kernel.splits, kBlockThreads)};
  call.launch.shared_bytes = kernels::map::exchange_offset(kernel.inputs.size() > 1 ? 2 : 1, buffer_bytes);
  kernel.append_shape(call.launch.arguments, buffer_bytes);
  call.launch.arguments.append((ceil_div(kernel.reduced(), stride) - 1) * stride);
  kernel.append_box_and_operands(call.launch.arguments);
  return call;
}

void choose_teams(TeamKernel& kernel, const Target& target) {
  choose_runs(kernel);
  if (kernel.fastest == Fastest::kKept)
    kernel.columns = columns_for_one_wave(kernel, target).value_or(choose_columns(kernel));
  choose_members(kernel);
  kernel.splits = choose_splits(kernel, target);
}

/// Returns the states that it leaves.
std::vector<View> add_first_pass(TeamKernel kernel, Launches& launches) {
  const int first_reduced = kernel.fastest == Fastest::kKept ? 0 : kernel.kept_rank;
  std::vector<View> states = kernel.store_states(first_reduced, kernel.reduced_axes(), kernel.splits, launches);
  launches.calls.push_back(call_of(std::move(kernel), "reduce_split"));
  return states;
}

void add_folded(const Fold& fold, const std::vector<Reduction::Input>& inputs, const Target& target,
                Launches& launches) {
  if (fold.tabulation) launches.calls.push_back(pointwise_call(*fold.tabulation, target));
  TeamKernel kernel = arranged(fold.body, {}, fold.outer, Fastest::kKept);
  kernel.inputs = inputs;
  choose_teams(kernel, target);
  std::vector<View> states = add_first_pass(kernel, launches);
  AxisList order = fold.body.memory_order(fold.outer);
  std::ranges::copy(fold.body.memory_order(~fold.outer), std::back_inserter(order));
  restore_axes(states, reduced(fold.body.dims, fold.outer), order);
  launches.calls.push_back(finishing_call(states, inputs, fold.tail, fold.reduced));
}

Offer offer(const Step& step, const Target& target) {
  if (!step.anchors.empty() || step.row_axes != 0 || step.reductions.empty()) return {};
  if (step.block) return decline("it does not reduce blocks and whole axes at once");
  if (step.reductions.size() > 1) return decline("it reduces over one set of axes, not {}", step.reductions.size());
  Launches launches;
  add_reduction(step.body, step.reductions.front(), target, launches);
  const char* name = launches.calls.size() > 1 ? "split" : "whole";
  return std::move(launches).offer(step, name);
}

}  // namespace

void add_reduction(const Expression& body, const Reduction& reduction, const Target& target, Launches& launches) {
  TeamKernel kernel = arranged(body, reduction.tail, reduction.axes, fastest_of(body, reduction.axes));
  kernel.inputs = reduction.inputs;
  const std::vector<int> yielded = take_yields(kernel.body);
  for (int i = 0; i < std::ssize(kernel.inputs); ++i) {
    add_yield(kernel.body, i, {yielded[kernel.inputs[i].yield], Term::kNone, Term::kNone});
  }
  if (const auto folded = fold(kernel, target, launches)) return add_folded(*folded, kernel.inputs, target, launches);
  choose_teams(kernel, target);

  if (kernel.splits == 1) {
    KernelCall call = call_of(kernel, "reduce");
    if (call.launch.arguments.bytes().size() <= Arguments::kMaxBytes) return launches.calls.push_back(std::move(call));
  }
  const Expression tail = kernel.tail;
  launches.calls.push_back(finishing_call(add_first_pass(kernel, launches), kernel.inputs, tail));
}

KernelCall finishing_call(const std::vector<View>& states, const std::vector<Reduction::Input>& inputs,
                          const Expression& tail, AxisSet unfinished) {
  Expression body{states.front().dims};
  auto state = states.begin();
  for (int i = 0; i < std::ssize(inputs); ++i) {
    std::array<int, 3> parts{Term::kNone, Term::kNone, Term::kNone};
    const int count = state_parts(inputs[i].reducer);
    // The result is stored first, and yielded last.
    for (int part = 0; part < count; ++part)
      parts[(part + count - 1) % count] = add_read(body, {Operand::Role::kLoad, *state++});
    add_yield(body, i, parts);
  }
  const AxisSet axes = axis_bit(0) | unfinished << 1;
  TeamKernel kernel = arranged(body, tail, axes, unfinished == 0 ? Fastest::kKept : fastest_of(body, axes));
  kernel.inputs = inputs;
  kernel.is_general = true;
  kernel.mapping.runs = states.size() > 4 ? 2 : 8;
  if (kernel.fastest == Fastest::kKept) kernel.columns = choose_columns(kernel);
  choose_members(kernel);
  return call_of(std::move(kernel), "reduce_finish");
}

}  // namespace map

extern const Engine kReduction{"reduction", Engine::Family::kGeneric, map::offer};

}  // namespace treadle
