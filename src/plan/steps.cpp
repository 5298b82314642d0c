#include "plan/steps.h"

#include <algorithm>
#include <map>

#include "graph/expression_writer.h"

namespace treadle {
namespace {

/// For each instruction, where it is put for later steps.
using Spills = std::unordered_map<int, View>;

class StepWriter {
 public:
  StepWriter(Program& program, const Partition& partition, int index, Spills& spills)
      : program_(program),
        partition_(partition),
        group_(partition.groups[index]),
        index_(index),
        spills_(spills),
        body_(make_writer(group_.dims)) {}

  Step write() && {
    Step step{.row_axes = group_.row_axes, .block = group_.block};
    for (const int id : group_.members) {
      if (!program_.instructions[id].anchor) continue;
      anchors_.push_back(id);
      step.anchors.push_back(program_.instructions[id].anchor);
    }
    for (const int id : group_.members) {
      if (program_.instructions[id].writes()) writer_for(id).write(id);
      if (const auto spill = spills_.find(id); spill != spills_.end()) {
        const View view = spill->second;
        writer_for(id).store(writer_for(id).write(id), view);
      }
    }
    step.body = std::move(body_).release();
    for (auto& [axes, tail] : tails_) step.reductions.push_back({axes, tail.inputs, std::move(tail.writer).release()});
    return step;
  }

 private:
  struct Tail {
    ExpressionWriter writer;
    std::vector<Reduction::Input> inputs;
  };

  ExpressionWriter make_writer(const Dims& dims) {
    return {program_, dims, [this](ExpressionWriter& writer, int id) { return substitute(writer, id); }};
  }

  ExpressionWriter& writer_for(int id) {
    const AxisSet axes = partition_.reduced_axes[id];
    if (axes == 0 || axes == group_.row_axes) return body_;
    if (!tails_.contains(axes)) tails_.emplace(axes, Tail{make_writer(reduced(group_.dims, axes))});
    return tails_.at(axes).writer;
  }

  std::optional<int> substitute(ExpressionWriter& writer, int id) {
    const Instruction& instruction = program_.instructions[id];
    const auto is_earlier = [&](int step) { return step != Partition::kNoStep && step < index_; };
    if (is_earlier(partition_.stored_by[id]) && instruction.home) return writer.load(*instruction.home);
    if (is_earlier(partition_.step[id])) return writer.load(spill(id));
    if (instruction.anchor)
      return writer.anchor(static_cast<int>(std::ranges::find(anchors_, id) - anchors_.begin()),
                           instruction.term.dtype);
    if (instruction.term.kind != Term::Kind::kRowReduce || instruction.axes == group_.row_axes) return std::nullopt;
    std::vector<Reduction::Input>& inputs = tails_.at(instruction.axes).inputs;
    inputs.push_back(
        {body_.yield(body_.write(instruction.term.arguments[0])), instruction.term.reducer, instruction.term.dtype});
    return writer.anchor(static_cast<int>(inputs.size()) - 1, instruction.term.dtype);
  }

  const View& spill(int id) {
    if (!spills_.contains(id)) {
      const Instruction& instruction = program_.instructions[id];
      spills_[id] = program_.allocate(instruction.term.dtype, instruction.dims,
                                      packed_strides(instruction.dims, instruction.axis_order()));
    }
    return spills_[id];
  }

  Program& program_;
  const Partition& partition_;
  const Partition::Group& group_;
  int index_;
  Spills& spills_;
  ExpressionWriter body_;
  std::map<AxisSet, Tail> tails_;
  std::vector<int> anchors_;
};

}  // namespace

std::vector<Step> make_steps(Program& program, const Partition& partition) {
  std::vector<Step> steps(partition.groups.size());
  Spills spills;
  // Backwards, so that each step knows which of its values the later ones need.
  for (int index = static_cast<int>(steps.size()) - 1; index >= 0; --index) {
    steps[index] = StepWriter(program, partition, index, spills).write();
  }
  return steps;
}

std::vector<const Expression*> expressions_of(const Step& step) {
  std::vector<const Expression*> expressions{&step.body};
  for (const Reduction& reduction : step.reductions) expressions.push_back(&reduction.tail);
  return expressions;
}

std::vector<BufferId> buffers_of(const Step& step) {
  std::vector<BufferId> buffers;
  for (const auto& anchor : step.anchors) {
    std::ranges::copy(anchor->reads(), std::back_inserter(buffers));
    std::ranges::copy(anchor->writes(), std::back_inserter(buffers));
  }
  for (const Expression* expression : expressions_of(step)) {
    for (const Operand& operand : expression->operands) {
      if (operand.is_memory()) buffers.push_back(operand.view.buffer);
    }
  }
  return buffers;
}

}  // namespace treadle
