#include "plan/partition.h"

#include <algorithm>
#include <unordered_set>

#include "support/error.h"

namespace treadle {
namespace {

using Kind = Term::Kind;
constexpr int kNoStep = Partition::kNoStep;

// These bound a kernel's compile time, and leave operands free for the values that later steps need.
constexpr size_t kMaxTerms = 160;
constexpr int kMaxOperands = Expression::kMaxOperands - 4;
constexpr size_t kMaxReductionShapes = 3;
constexpr int kMaxAnchors = 2;
constexpr int kAnchorSearchDepth = 8;

template <class Visit>
void for_each_argument(const Instruction& instruction, Visit visit) {
  for (const int argument : instruction.term.arguments) {
    if (argument != Term::kNone) visit(argument);
  }
}

std::vector<bool> find_live(const Program& program) {
  std::vector<bool> is_live(program.instructions.size()), is_read(program.buffers.size());
  const auto is_needed = [&](BufferId id) {
    const Buffer& buffer = program.buffers[id];
    return buffer.bytes > 0 && (buffer.slot != Location::kWorkspace || is_read[id]);
  };
  for (int id = static_cast<int>(is_live.size()) - 1; id >= 0; --id) {
    const Instruction& instruction = program.instructions[id];
    if (instruction.writes()) is_live[id] = volume(instruction.dims) > 0 && is_needed(instruction.operand->view.buffer);
    if (instruction.anchor && std::ranges::any_of(instruction.anchor->writes(), is_needed)) is_live[id] = true;
    if (!is_live[id]) continue;
    if (instruction.is_placeholder()) fail(Status::INVALID_VALUE, "a tensor made inside a callback is used outside it");
    for_each_argument(instruction, [&](int argument) { is_live[argument] = true; });
    if (instruction.operand && !instruction.writes()) is_read[instruction.operand->view.buffer] = true;
    if (instruction.anchor) {
      for (const BufferId buffer : instruction.anchor->reads()) is_read[buffer] = true;
    }
  }
  return is_live;
}

/// The work of norms and their like, which needs whole rows. In a matmul's epilogue it would be cut off from the rest
/// of its row, and each of its values would go through memory.
std::vector<bool> find_row_work(const Program& program, const std::vector<bool>& is_live) {
  const size_t count = is_live.size();
  std::vector<bool> is_broadcast_later(count), has_other_use(count), is_row_work(count);
  std::unordered_set<int> row_nodes;
  for (int id = static_cast<int>(count) - 1; id >= 0; --id) {
    const Instruction& instruction = program.instructions[id];
    if (!is_live[id]) continue;
    const Kind kind = instruction.term.kind;
    const bool needs_rows = (kind == Kind::kRowReduce && is_broadcast_later[id]) || kind == Kind::kBlockSwap;
    if (needs_rows) row_nodes.insert(instruction.node);
    is_row_work[id] = instruction.is_pointwise() ? !has_other_use[id] : needs_rows;
    for_each_argument(instruction, [&](int argument) {
      if (!is_row_work[id]) has_other_use[argument] = true;
      if (instruction.is_pointwise() &&
          (is_broadcast_later[id] || program.instructions[argument].dims != instruction.dims)) {
        is_broadcast_later[argument] = true;
      }
    });
  }
  // A node's other instructions follow suit. The casts that end earlier nodes do not, so what is stored is narrow.
  for (size_t id = 0; id < count; ++id) {
    const Instruction& instruction = program.instructions[id];
    const bool narrows = instruction.term.dtype != widened(instruction.term.dtype);
    is_row_work[id] = (is_row_work[id] && !narrows) || row_nodes.contains(instruction.node);
  }
  return is_row_work;
}

/// The stores of the tables that rotations compute from the graph's inputs alone. They go first, or they would come
/// between a rotation and the work that it should join.
std::vector<bool> find_tables(const Program& program) {
  std::unordered_set<int> rotations;
  std::vector<bool> is_written(program.buffers.size()), is_table;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.term.kind == Kind::kBlockSwap) rotations.insert(instruction.node);
    if (instruction.writes()) is_written[instruction.operand->view.buffer] = true;
    if (!instruction.anchor) continue;
    for (const BufferId buffer : instruction.anchor->writes()) is_written[buffer] = true;
  }
  const auto is_given = [&](int id) {
    const auto& operand = program.instructions[id].operand;
    return !operand || !is_written[operand->view.buffer];
  };
  for (const Instruction& instruction : program.instructions) {
    const bool is_store = instruction.term.kind == Kind::kStore && rotations.contains(instruction.node);
    const Instruction& value = is_store ? program.instructions[instruction.term.arguments[0]] : instruction;
    is_table.push_back(is_store && value.is_cheap() && std::ranges::all_of(value.recipe, is_given));
  }
  return is_table;
}

class Partitioner {
 public:
  Partitioner(const Program& program, const std::vector<Fusion>& limits)
      : program_(program),
        limits_(limits),
        is_live_(find_live(program)),
        is_row_work_(find_row_work(program, is_live_)),
        last_user_(is_live_.size(), kNoStep),
        last_writer_(program.buffers.size(), kNoStep) {
    result_.step.assign(is_live_.size(), kNoStep);
    result_.stored_by.assign(is_live_.size(), kNoStep);
    result_.reduced_axes.assign(is_live_.size(), 0);
  }

  Partition run() && {
    const std::vector<bool> is_table = find_tables(program_);
    for (const bool takes_tables : {true, false}) {
      for (int id = 0; id < std::ssize(is_live_); ++id) {
        if (is_live_[id] && is_table[id] == takes_tables && !is_recomputed(id)) place(id);
      }
    }
    return std::move(result_);
  }

 private:
  struct State {
    Fusion limit = Fusion::kFull;
    std::vector<const Anchor*> anchors;
    std::vector<AxisSet> reductions;
    std::unordered_set<int> terms;
    int operands = 0;
  };

  /// What an instruction brings to any step that it joins.
  struct Needs {
    std::vector<int> terms;   ///< Itself, and the values that it recomputes.
    std::vector<int> placed;  ///< The values that it takes from steps.
    int earliest = 0;         ///< The first step in which its memory is ready.
  };

  const Instruction& at(int id) const { return program_.instructions[id]; }

  /// Widening and broadcasting are left to the user of a value, so that what goes through memory is small.
  bool is_recomputed(int id) const {
    const Term& term = at(id).term;
    if (at(id).is_cheap()) return true;
    if (term.kind != Kind::kCast) return false;
    const Dtype from = at(term.arguments[0]).term.dtype;
    return term.dtype == from || term.dtype == widened(from);
  }

  int step_holding(int id) const { return result_.step[id] != kNoStep ? result_.step[id] : result_.stored_by[id]; }

  const Dims& working_dims(int id) const {
    return at(at(id).term.kind == Kind::kRowReduce ? at(id).term.arguments[0] : id).dims;
  }

  void collect(int id, Needs& needs) const {
    needs.terms.push_back(id);
    const auto wait_for = [&](BufferId buffer) { needs.earliest = std::max(needs.earliest, last_writer_[buffer] + 1); };
    if (const auto& operand = at(id).operand) {
      const BufferId buffer = operand->view.buffer;
      if (operand->role != Operand::Role::kStore || is_overwritten_[buffer]) wait_for(buffer);
    }
    if (at(id).anchor) {
      std::ranges::for_each(at(id).anchor->reads(), wait_for);
      std::ranges::for_each(at(id).anchor->writes(), wait_for);
    }
    for_each_argument(at(id), [&](int argument) {
      std::vector<int>& list = step_holding(argument) != kNoStep ? needs.placed : needs.terms;
      if (std::ranges::find(list, argument) != list.end()) return;
      if (&list == &needs.placed) return list.push_back(argument);
      collect(argument, needs);
    });
  }

  int added_operands(const Needs& needs, const State& state) const {
    const auto is_new = [&](int id) { return !state.terms.contains(id); };
    return static_cast<int>(std::ranges::count_if(needs.terms, [&](int id) { return at(id).operand && is_new(id); }) +
                            std::ranges::count_if(needs.placed, is_new));
  }

  void place(int id) {
    Needs needs;
    collect(id, needs);
    if (added_operands(needs, {}) >= Expression::kMaxOperands && place_arguments(id)) return place(id);

    for (const int step : candidate_steps(id, needs)) {
      if (const auto axes = fit(id, needs, step)) return join(id, needs, step, *axes);
    }
    result_.groups.push_back({.dims = working_dims(id)});
    states_.emplace_back();
    join(id, needs, static_cast<int>(states_.size()) - 1, 0);
  }

  /// For an instruction that recomputes more than one kernel can take. Returns whether that changed anything.
  bool place_arguments(int id) {
    bool has_placed = false;
    for_each_argument(at(id), [&](int argument) {
      if (step_holding(argument) != kNoStep || at(argument).recipe.size() == 1) return;
      place(argument);
      has_placed = true;
    });
    return has_placed;
  }

  std::vector<int> candidate_steps(int id, const Needs& needs) const {
    std::vector<int> steps;
    int latest = kNoStep;
    for (const int value : needs.placed) latest = std::max(latest, step_holding(value));
    if (at(id).anchor) {
      const int count = static_cast<int>(states_.size());
      for (int step = count - 1; step >= std::max(count - kAnchorSearchDepth, 0); --step) steps.push_back(step);
    } else {
      // A step that already reads the same memory saves a pass over it.
      int sharer = kNoStep;
      for (const std::vector<int>* values : {&needs.terms, &needs.placed}) {
        for (const int value : *values) {
          if (at(value).dims == working_dims(id)) sharer = std::max(sharer, last_user_[value]);
        }
      }
      steps = {latest, sharer, sibling_step(id)};
    }
    std::erase_if(steps, [&](int step) { return step < std::max(latest, needs.earliest); });
    return steps;
  }

  /// The last step, if it is the same node's and the same kind of work: the pieces of a concatenation, or the sums for
  /// a scale and a bias. Joining it saves a launch.
  int sibling_step(int id) const {
    const Instruction& instruction = at(id);
    const bool is_store = instruction.term.kind == Kind::kStore && !is_overwritten_[instruction.operand->view.buffer];
    if (states_.empty() || (!is_store && instruction.term.kind != Kind::kRowReduce)) return kNoStep;
    const Partition::Group& group = result_.groups.back();
    const Instruction& first = at(group.members.front());
    const bool is_alike = first.node == instruction.node && first.term.kind == instruction.term.kind &&
                          first.axes == instruction.axes && group.row_axes == 0 && !group.block;
    return is_alike ? static_cast<int>(states_.size()) - 1 : kNoStep;
  }

  /// If the instruction can join the step, the reduced axes of the values that it takes from it.
  std::optional<AxisSet> fit(int id, const Needs& needs, int step) const {
    const Instruction& instruction = at(id);
    const State& state = states_[step];
    const Partition::Group& group = result_.groups[step];
    const Fusion limit = std::max(state.limit, limits_[id]);
    if (limit == Fusion::kNone || state.terms.size() + needs.terms.size() > kMaxTerms ||
        state.operands + added_operands(needs, state) > kMaxOperands) {
      return std::nullopt;
    }
    AxisSet axes = 0;
    for (const int value : needs.placed) {
      const AxisSet own = step_holding(value) == step ? result_.reduced_axes[value] : 0;
      if (own != 0 && axes != 0 && own != axes) return std::nullopt;
      axes |= own;
    }
    const bool is_plain = instruction.term.kind != Kind::kRowReduce && !instruction.block;
    if (working_dims(id) != group.dims) {
      const bool continues_reduction = axes != 0 && working_dims(id) == reduced(group.dims, axes) && is_plain &&
                                       instruction.term.kind != Kind::kScatter;
      return continues_reduction ? std::optional(axes) : std::nullopt;
    }
    const bool fits = instruction.anchor ? fits_beside_anchor(*instruction.anchor, state, limit)
                      : state.anchors.empty()
                          ? fits_map(instruction, axes, step, limit)
                          : axes == 0 && !is_row_work_[id] && (is_plain || limit == Fusion::kFull) &&
                                fits_map(instruction, axes, step, limit);
    return fits ? std::optional(axes) : std::nullopt;
  }

  static bool fits_beside_anchor(const Anchor& anchor, const State& state, Fusion limit) {
    return limit == Fusion::kFull && !state.anchors.empty() && state.anchors.size() < kMaxAnchors &&
           state.anchors.front()->shares_work_with(anchor);
  }

  bool fits_map(const Instruction& instruction, AxisSet used_axes, int step, Fusion limit) const {
    const Partition::Group& group = result_.groups[step];
    const std::vector<AxisSet>& reductions = states_[step].reductions;
    const bool is_simplest = limit >= Fusion::kSimplest;
    if (used_axes != 0 && (is_simplest || (group.row_axes != 0 && group.row_axes != used_axes))) return false;
    if (instruction.block)
      return (!group.block || group.block == instruction.block) && (!is_simplest || reductions.empty());
    if (instruction.term.kind != Kind::kRowReduce || std::ranges::count(reductions, instruction.axes) != 0) return true;
    return is_simplest ? reductions.empty() && !group.block : reductions.size() < kMaxReductionShapes;
  }

  void join(int id, const Needs& needs, int step, AxisSet used_axes) {
    const Instruction& instruction = at(id);
    State& state = states_[step];
    Partition::Group& group = result_.groups[step];
    state.limit = std::max(state.limit, limits_[id]);
    state.operands += added_operands(needs, state);
    if (instruction.anchor) state.anchors.push_back(instruction.anchor.get());
    for (const std::vector<int>* values : {&needs.terms, &needs.placed}) {
      for (const int value : *values) {
        state.terms.insert(value);
        if (state.anchors.empty()) last_user_[value] = std::max(last_user_[value], step);
      }
    }
    group.members.push_back(id);
    result_.step[id] = step;

    const bool spans_step = working_dims(id) == group.dims;
    if (spans_step && used_axes != 0) group.row_axes = used_axes;
    if (instruction.block) group.block = instruction.block;
    result_.reduced_axes[id] = spans_step ? instruction.axes : used_axes;
    if (instruction.axes != 0 && std::ranges::count(state.reductions, instruction.axes) == 0)
      state.reductions.push_back(instruction.axes);

    if (instruction.anchor) {
      for (const BufferId buffer : instruction.anchor->writes()) note_write(buffer, step, true);
    }
    if (instruction.writes()) note_write(instruction.operand->view.buffer, step, instruction.term.kind != Kind::kStore);
    if (instruction.term.kind == Kind::kStore) note_store(instruction, step, result_.reduced_axes[id]);
  }

  void note_write(BufferId buffer, int step, bool may_overwrite) {
    last_writer_[buffer] = std::max(last_writer_[buffer], step);
    if (may_overwrite) is_overwritten_[buffer] = true;
  }

  /// Later steps then load the value: its inputs may have been overwritten by this very store.
  void note_store(const Instruction& store, int step, AxisSet axes) {
    const int value = store.term.arguments[0];
    const std::optional<View>& home = at(value).home;
    const View& to = store.operand->view;
    if (!home || home->buffer != to.buffer || home->offset != to.offset || result_.stored_by[value] != kNoStep) return;
    result_.stored_by[value] = step;
    if (result_.step[value] == kNoStep) result_.reduced_axes[value] = axes;
  }

  const Program& program_;
  const std::vector<Fusion>& limits_;
  std::vector<bool> is_live_, is_row_work_;
  /// Stores to a buffer are disjoint, so they can share a step unless something else writes it too.
  std::vector<bool> is_overwritten_ = std::vector<bool>(program_.buffers.size());
  std::vector<int> last_user_, last_writer_;
  std::vector<State> states_;
  Partition result_;
};

}  // namespace

Partition partition(const Program& program, const std::vector<Fusion>& limits) {
  return Partitioner(program, limits).run();
}

}  // namespace treadle
