#include "engines/cpu/evaluator.h"

#include <algorithm>
#include <utility>

#include "engines/cpu/functions.h"
#include "engines/cpu/reducers.h"

namespace treadle::cpu {
namespace {

using Kind = Term::Kind;
using Role = Operand::Role;

/// How often a term's value changes. Slower ones are computed for one point and then copied along the run.
enum class Pace : uint8_t { kNever, kEachRun, kEachPoint };

struct Register {
  Pace pace = Pace::kNever;
  bool is_spread = false;       ///< Something reads it at every point.
  bool needs_rounding = false;  ///< Something reads it other than a store, which rounds anyway.
  void* storage = nullptr;
  const void* values = nullptr;  ///< Its storage, or that of the value that it merely renames.
  RunFunction function = nullptr;
  std::unique_ptr<Totals> totals;
};

int64_t integer_at(const void* values, Dtype dtype, int64_t i) {
  return dtype == Dtype::kInt64 ? static_cast<const int64_t*>(values)[i] : static_cast<const int32_t*>(values)[i];
}

}  // namespace

struct Evaluator::State {
  const Expression& expression;
  std::vector<const std::byte*> bases;
  std::vector<Register> registers;
  std::vector<int> yields;
  std::unique_ptr<std::byte[]> memory;
  std::byte* rounding_room = nullptr;
  std::span<const int64_t> start;
  std::span<const void* const> anchors;

  static int64_t stride_along_run(const View& view) { return view.strides.empty() ? 0 : view.strides.back(); }

  Pace own_pace(const Term& term) const {
    if (term.kind == Kind::kAnchor) return Pace::kEachPoint;
    if (term.kind == Kind::kScatter) return Pace::kEachPoint;
    if (term.kind != Kind::kRead && term.kind != Kind::kStore) return Pace::kNever;
    const View& view = expression.operands[term.index].view;
    if (stride_along_run(view) != 0) return Pace::kEachPoint;
    const bool is_fixed = term.kind == Kind::kRead && std::ranges::count(view.strides, 0) == std::ssize(view.strides);
    return is_fixed ? Pace::kNever : Pace::kEachRun;
  }

  void prepare(int id) {
    const Term& term = expression.terms[id];
    Register& target = registers[id];
    target.pace = own_pace(term);
    Dtype argument_type = term.dtype;
    for (const int argument : term.arguments) {
      if (argument == Term::kNone) continue;
      target.pace = std::max(target.pace, registers[argument].pace);
      registers[argument].needs_rounding |= term.kind != Kind::kStore;
      argument_type = expression.terms[argument].dtype;
    }
    const bool reads_every_point =
        target.pace == Pace::kEachPoint || term.kind == Kind::kYield || term.kind == Kind::kRowReduce;
    for (const int argument : term.arguments) {
      if (argument != Term::kNone) registers[argument].is_spread |= reads_every_point;
    }
    if (term.kind == Kind::kApply) target.function = function_on_runs(term.function, argument_type);
    if (term.kind == Kind::kCast && widened(term.dtype) != widened(argument_type))
      target.function = cast_on_runs(term.dtype, argument_type);
    if (term.kind == Kind::kYield) yields.push_back(term.arguments[0]);
    if (term.kind == Kind::kRowReduce) {
      target.pace = Pace::kEachRun;
      target.totals = Totals::make(term.reducer, term.dtype);
    }
  }

  int64_t first_element(const View& view) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < start.size(); ++axis) offset += start[axis] * view.strides[axis];
    return offset;
  }

  void read(const Term& term, void* to, int64_t count) const {
    const Operand& operand = expression.operands[term.index];
    const int64_t first = first_element(operand.view), stride = stride_along_run(operand.view);
    if (operand.role != Role::kIndex) return read_widened(term.dtype, bases[term.index], first, stride, count, to);
    const auto fill = [&]<class T>(T* indices) {
      for (int64_t i = 0; i < count; ++i) indices[i] = static_cast<T>(operand.view.offset + first + i * stride);
    };
    term.dtype == Dtype::kInt64 ? fill(static_cast<int64_t*>(to)) : fill(static_cast<int32_t*>(to));
  }

  void cast(const Term& term, Register& target, const void* from, int64_t count) const {
    if (target.function != nullptr) {
      target.function(target.storage, {from}, count);
      from = target.storage;
    }
    if (term.dtype != widened(term.dtype) && target.needs_rounding) {
      write_narrowed(term.dtype, rounding_room, 0, 1, count, from);
      read_widened(term.dtype, rounding_room, 0, 1, count, target.storage);
      from = target.storage;
    }
    target.values = from;
  }

  /// Calls `move(point, offset, length)` for each stretch of consecutive offsets whose mask is set.
  template <class Move>
  void for_each_stretch(int offset_term, int mask_term, int64_t count, Move move) const {
    const auto* mask = static_cast<const bool*>(registers[mask_term].values);
    const auto offset = [&](int64_t i) {
      return integer_at(registers[offset_term].values, expression.terms[offset_term].dtype, i);
    };
    for (int64_t begin = 0, end = 1; begin < count; begin = end++) {
      if (!mask[begin]) continue;
      while (end < count && mask[end] && offset(end) == offset(end - 1) + 1) ++end;
      move(begin, offset(begin), end - begin);
    }
  }

  void evaluate(int id, int64_t run_length) {
    const Term& term = expression.terms[id];
    Register& target = registers[id];
    const int64_t count = target.pace == Pace::kEachPoint ? run_length : 1, size = bytes_of(widened(term.dtype));
    std::array<const void*, 3> in{};
    for (size_t i = 0; i < in.size() && term.arguments[i] != Term::kNone; ++i)
      in[i] = registers[term.arguments[i]].values;
    auto* out = static_cast<std::byte*>(target.storage);
    const auto destination = [&] { return const_cast<std::byte*>(bases[term.index]); };
    target.values = out;
    switch (term.kind) {
      case Kind::kRead: read(term, out, count); break;
      case Kind::kConstant: cast_on_runs(term.dtype, Dtype::kFloat64)(out, {&term.constant}, 1); break;
      case Kind::kAnchor: target.values = anchors[term.index]; break;
      case Kind::kCast: cast(term, target, in[0], count); break;
      case Kind::kApply: target.function(out, in, count); break;
      case Kind::kRowReduce:
        target.totals->reset(1);
        target.totals->add_run(0, in[0], run_length);
        target.totals->read(0, 1, out);
        break;
      case Kind::kGather:
        std::memset(out, 0, count * size);
        for_each_stretch(term.arguments[0], term.arguments[1], count,
                         [&](int64_t point, int64_t offset, int64_t length) {
                           read_widened(term.dtype, bases[term.index], offset, 1, length, out + point * size);
                         });
        break;
      case Kind::kScatter:
        for_each_stretch(term.arguments[1], term.arguments[2], count,
                         [&](int64_t point, int64_t offset, int64_t length) {
                           write_narrowed(term.dtype, destination(), offset, 1, length,
                                          static_cast<const std::byte*>(in[0]) + point * size);
                         });
        break;
      case Kind::kStore: {
        const View& view = expression.operands[term.index].view;
        write_narrowed(term.dtype, destination(), first_element(view), stride_along_run(view),
                       stride_along_run(view) == 0 ? 1 : count, in[0]);
        break;
      }
      default: break;
    }
    if (target.is_spread && target.pace != Pace::kEachPoint) {
      with_widened_type(term.dtype, [&]<class T>(T) {
        std::fill_n(reinterpret_cast<T*>(out), run_length, T(*static_cast<const T*>(target.values)));
      });
      target.values = out;
    }
  }
};

Evaluator::Evaluator(const Expression& expression, const Addresses& addresses, int64_t capacity)
    : state_(new State{expression}) {
  State& state = *state_;
  for (const Operand& operand : expression.operands) {
    const bool has_buffer = operand.is_memory() || operand.role == Role::kHostValue;
    state.bases.push_back(has_buffer ? addresses[operand.view.address()]
                                     : reinterpret_cast<const std::byte*>(&operand.bits));
  }
  const int count = static_cast<int>(expression.terms.size());
  state.registers.resize(count);
  for (int id = 0; id < count; ++id) state.prepare(id);

  const auto room = [&](Dtype dtype) { return round_up(bytes_of(widened(dtype), capacity), 64); };
  int64_t bytes = room(Dtype::kFloat32);
  for (const Term& term : expression.terms) bytes += room(term.dtype);
  state.memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
  state.rounding_room = state.memory.get();
  std::byte* next = state.rounding_room + room(Dtype::kFloat32);
  for (int id = 0; id < count; ++id) {
    state.registers[id].storage = std::exchange(next, next + room(expression.terms[id].dtype));
    if (state.registers[id].pace == Pace::kNever) state.evaluate(id, capacity);
  }
}

Evaluator::~Evaluator() = default;

void Evaluator::run(std::span<const int64_t> start, int64_t count, std::span<const void* const> anchors) {
  State& state = *state_;
  state.start = start;
  state.anchors = anchors;
  for (int id = 0; id < std::ssize(state.registers); ++id) {
    if (state.registers[id].pace != Pace::kNever) state.evaluate(id, count);
  }
}

const void* Evaluator::yielded(int index) const { return state_->registers[state_->yields[index]].values; }

}  // namespace treadle::cpu
