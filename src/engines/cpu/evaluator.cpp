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
  bool reads_every_point = false;
  bool needs_spreading = false;  ///< Something faster reads it.
  bool needs_rounding = false;   ///< Something reads it other than a store, which rounds anyway.
  bool needs_copying = false;    ///< A store may overwrite the memory that it came from before its last use.
  std::byte* storage = nullptr;
  const void* values = nullptr;        ///< Its storage, or that of the value that it merely renames.
  std::byte* spread = nullptr;         ///< Its values, each repeated along its run.
  std::array<int64_t, 3> last_read{};  ///< The first element, rows and length. Weights are the same for every row.
  RunFunction function = nullptr;
  std::unique_ptr<Totals> totals;

  const void* at_every_point() const { return spread != nullptr ? spread : values; }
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
  bool has_stored = false;
  int64_t rows = 1, row_length = 0;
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
      registers[argument].needs_copying |= has_stored || (term.kind != Kind::kApply && term.kind != Kind::kRowReduce);
      argument_type = expression.terms[argument].dtype;
    }
    target.reads_every_point =
        target.pace == Pace::kEachPoint || term.kind == Kind::kYield || term.kind == Kind::kRowReduce;
    for (const int argument : term.arguments) {
      if (argument == Term::kNone) continue;
      Register& source = registers[argument];
      source.needs_spreading |= source.pace < (target.reads_every_point ? Pace::kEachPoint : target.pace);
    }
    if (term.kind == Kind::kApply) target.function = function_on_runs(term.function, argument_type);
    if (term.kind == Kind::kCast && widened(term.dtype) != widened(argument_type))
      target.function = cast_on_runs(term.dtype, argument_type);
    // Only an output with an input's layout may share its buffer, so one value for each run overwrites no run.
    has_stored |= (term.kind == Kind::kStore || term.kind == Kind::kScatter) && own_pace(term) == Pace::kEachPoint;
    if (term.kind == Kind::kYield) yields.push_back(term.arguments[0]);
    if (term.kind == Kind::kRowReduce) {
      target.pace = Pace::kEachRun;
      target.totals = Totals::make(term.reducer, term.dtype);
    }
  }

  int64_t first_element(const View& view) const {
    int64_t first = 0;
    for (size_t axis = 0; axis < start.size(); ++axis) first += start[axis] * view.strides[axis];
    return first;
  }

  /// Calls `move(first element, stride, count, point)` for the stretches of a view that a term at this pace covers.
  template <class Move>
  void for_each_row(const View& view, Pace pace, Move move) const {
    const int64_t first = first_element(view);
    const int64_t stride = stride_along_run(view), row_stride = rows > 1 ? view.strides.end()[-2] : 0;
    if (pace != Pace::kEachPoint) return move(first, row_stride, rows, 0);
    if (stride != 0 && row_stride == stride * row_length) return move(first, stride, rows * row_length, 0);
    for (int64_t row = 0; row < rows; ++row)
      move(first + row * row_stride, stride, stride == 0 ? 1 : row_length, row * row_length);
  }

  void read(const Term& term, Register& target) const {
    const Operand& operand = expression.operands[term.index];
    const std::array wanted{first_element(operand.view), rows, row_length};
    if (std::exchange(target.last_read, wanted) == wanted) return;
    target.values = target.storage;
    const bool is_usable_in_place = operand.role == Role::kLoad && is_floating(term.dtype) &&
                                    term.dtype == widened(term.dtype) && target.pace == Pace::kEachPoint &&
                                    !target.needs_copying;
    for_each_row(operand.view, target.pace, [&](int64_t first, int64_t stride, int64_t count, int64_t point) {
      if (is_usable_in_place && stride == 1 && count == rows * row_length) {
        target.values = bases[term.index] + bytes_of(term.dtype, first);
        return;
      }
      std::byte* values = target.storage + bytes_of(widened(term.dtype), point);
      if (operand.role != Role::kIndex)
        return read_widened(term.dtype, bases[term.index], first, stride, count, values);
      const auto fill = [&]<class T>(T* indices) {
        for (int64_t i = 0; i < count; ++i) indices[i] = static_cast<T>(operand.view.offset + first + i * stride);
      };
      term.dtype == Dtype::kInt64 ? fill(reinterpret_cast<int64_t*>(values)) : fill(reinterpret_cast<int32_t*>(values));
    });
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
  static void for_each_stretch(const void* offsets, Dtype offset_type, const void* masks, int64_t count, Move move) {
    const auto* mask = static_cast<const bool*>(masks);
    const auto offset = [&](int64_t i) { return integer_at(offsets, offset_type, i); };
    for (int64_t begin = 0, end = 1; begin < count; begin = end++) {
      if (!mask[begin]) continue;
      while (end < count && mask[end] && offset(end) == offset(end - 1) + 1) ++end;
      move(begin, offset(begin), end - begin);
    }
  }

  void evaluate(int id) {
    const Term& term = expression.terms[id];
    Register& target = registers[id];
    const int64_t count = target.pace == Pace::kEachPoint ? rows * row_length : rows,
                  size = bytes_of(widened(term.dtype));
    std::array<const void*, 3> in{};
    for (size_t i = 0; i < in.size() && term.arguments[i] != Term::kNone; ++i) {
      const Register& argument = registers[term.arguments[i]];
      in[i] = target.reads_every_point || argument.pace == Pace::kNever ? argument.at_every_point() : argument.values;
    }
    std::byte* out = target.storage;
    const auto type_of = [&](int argument) { return expression.terms[term.arguments[argument]].dtype; };
    const auto write = [&](int64_t first, int64_t stride, int64_t length, int64_t point) {
      write_narrowed(term.dtype, const_cast<std::byte*>(bases[term.index]), first, stride, length,
                     static_cast<const std::byte*>(in[0]) + point * size);
    };
    if (term.kind != Kind::kRead) target.values = out;
    switch (term.kind) {
      case Kind::kRead: read(term, target); break;
      case Kind::kConstant: cast_on_runs(term.dtype, Dtype::kFloat64)(out, {&term.constant}, 1); break;
      case Kind::kAnchor: target.values = anchors[term.index]; break;
      case Kind::kCast: cast(term, target, in[0], count); break;
      case Kind::kApply: target.function(out, in, count); break;
      case Kind::kRowReduce:
        target.totals->reset(rows);
        for (int64_t row = 0; row < rows; ++row)
          target.totals->add_run(row, static_cast<const std::byte*>(in[0]) + row * row_length * size, row_length);
        target.totals->read(0, rows, out);
        break;
      case Kind::kGather:
        gather_widened(term.dtype, bases[term.index], type_of(0), in[0], static_cast<const bool*>(in[1]), count, out);
        break;
      case Kind::kScatter:
        for_each_stretch(in[1], type_of(1), in[2], count,
                         [&](int64_t point, int64_t offset, int64_t length) { write(offset, 1, length, point); });
        break;
      case Kind::kStore: for_each_row(expression.operands[term.index].view, target.pace, write); break;
      default: break;
    }
    if (target.spread == nullptr) return;
    with_widened_type(term.dtype, [&]<class T>(T) {
      for (int64_t row = 0; row < rows; ++row)
        std::fill_n(reinterpret_cast<T*>(target.spread) + row * row_length, row_length,
                    T(static_cast<const T*>(target.values)[row]));
    });
  }

  void evaluate_all(Pace slowest, Pace fastest) {
    for (int id = 0; id < std::ssize(registers); ++id) {
      if (registers[id].pace >= slowest && registers[id].pace <= fastest) evaluate(id);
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

  // Registers start on cache lines, and not all in the same cache set.
  constexpr int64_t kLine = 64;
  const auto room = [&](Dtype dtype) { return round_up(bytes_of(widened(dtype), capacity), kLine) + kLine; };
  int64_t bytes = kLine + room(Dtype::kFloat32);
  for (const Term& term : expression.terms) bytes += 2 * room(term.dtype);
  state.memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
  std::byte* next = state.memory.get() + -reinterpret_cast<uintptr_t>(state.memory.get()) % kLine;
  const auto take = [&](Dtype dtype) { return std::exchange(next, next + room(dtype)); };
  state.rounding_room = take(Dtype::kFloat32);
  for (int id = 0; id < count; ++id) {
    Register& target = state.registers[id];
    target.storage = take(expression.terms[id].dtype);
    if (target.needs_spreading) target.spread = take(expression.terms[id].dtype);
  }
  state.row_length = capacity;
  state.evaluate_all(Pace::kNever, Pace::kNever);
}

Evaluator::~Evaluator() = default;

void Evaluator::run_rows(std::span<const int64_t> start, int64_t rows, int64_t count,
                         std::span<const void* const> anchors) {
  state_->anchors = anchors;
  state_->start = start;
  state_->rows = rows;
  state_->row_length = count;
  state_->evaluate_all(Pace::kEachRun, Pace::kEachPoint);
}

const void* Evaluator::yielded(int index) const { return state_->registers[state_->yields[index]].at_every_point(); }

}  // namespace treadle::cpu
