#include "graph/builder.h"

#include <algorithm>
#include <bit>

#include "graph/expression_writer.h"
#include "support/error.h"
#include "support/hash.h"

namespace treadle {
namespace {

using Kind = Term::Kind;
using Role = Operand::Role;

constexpr size_t kMaxRecipeTerms = 64;
constexpr int kMaxRecipeOperands = 18;
constexpr int kMaxFunctionTerms = 1024;

/// Everything that tells one value from another.
Dims signature_of(const Instruction& instruction) {
  const Term& term = instruction.term;
  Dims words{static_cast<int>(term.kind),
             static_cast<int>(term.dtype),
             term.arguments[0],
             term.arguments[1],
             term.arguments[2],
             static_cast<int>(term.function),
             static_cast<int>(term.reducer),
             std::bit_cast<int64_t>(term.constant),
             instruction.axes,
             instruction.block.axis,
             instruction.block.size,
             rank_of(instruction.dims)};
  words.insert(words.end(), instruction.dims.begin(), instruction.dims.end());
  if (const auto& operand = instruction.operand) {
    words.insert(words.end(), {static_cast<int>(operand->role), operand->view.buffer, operand->view.offset});
    words.insert(words.end(), operand->view.strides.begin(), operand->view.strides.end());
  }
  return words;
}

/// Parameters and indices that are equal by chance stay apart, or the source would depend on sizes.
bool can_be_shared(const Instruction& instruction) {
  if (instruction.term.kind == Kind::kAnchor || instruction.writes()) return false;
  return !instruction.operand ||
         (instruction.operand->role != Role::kParameter && instruction.operand->role != Role::kIndex);
}

bool starts_inside_a_byte(const View& view) { return view.offset * bits_of(view.dtype) % 8 != 0; }

/// The view's first element, or the start of its buffer where that is inside a byte, and the distance from there.
std::pair<View, int64_t> base_of(const View& view, const Dims& dims) {
  View base = view;
  base.dims = dims;
  base.strides.assign(dims.size(), 0);
  if (starts_inside_a_byte(view)) base.offset = 0;
  return {base, view.offset - base.offset};
}

/// A mask or a bias that pointwise work spreads over queries and keys. Storing it would take quadratic memory.
bool is_made_for_each_score(const Program& program, const Instruction& instruction) {
  const auto spans_scores = [](const Dims& dims) { return dims.size() >= 2 && dims.back() > 1 && dims.end()[-2] > 1; };
  return instruction.is_pointwise() && spans_scores(instruction.dims) &&
         std::ranges::none_of(instruction.term.arguments, [&](int id) {
           return id != Term::kNone && !program.instructions[id].is_pointwise() &&
                  spans_scores(program.instructions[id].dims);
         });
}

}  // namespace

Value Builder::add(Instruction instruction) {
  const int id = static_cast<int>(program_.instructions.size());
  if (can_be_shared(instruction)) {
    const Dims signature = signature_of(instruction);
    const uint64_t hash = Hasher().add(signature).value();
    for (auto [match, end] = by_hash_.equal_range(hash); match != end; ++match) {
      if (signature_of(program_.instructions[match->second]) == signature) return {this, match->second};
    }
    by_hash_.emplace(hash, id);
  }
  instruction.node = node_;
  instruction.recipe = recipe_of(instruction);
  for (const int argument : instruction.term.arguments) {
    if (argument == Term::kNone || !instruction.layout.empty()) continue;
    const Instruction& source = program_.instructions[argument];
    if (source.dims == instruction.dims || instruction.axes != 0) instruction.layout = source.layout;
  }
  program_.instructions.push_back(std::move(instruction));
  return {this, id};
}

std::vector<int> Builder::recipe_of(const Instruction& instruction) const {
  if (!instruction.is_pointwise()) return {};
  std::vector<int> recipe;
  for (const int argument : instruction.term.arguments) {
    if (argument == Term::kNone) continue;
    const std::vector<int>& part = program_.instructions[argument].recipe;
    if (part.empty()) return {};
    std::vector<int> merged;
    std::ranges::set_union(recipe, part, std::back_inserter(merged));
    recipe = std::move(merged);
  }
  const auto operands =
      std::ranges::count_if(recipe, [&](int id) { return program_.instructions[id].operand.has_value(); });
  if (recipe.size() >= kMaxRecipeTerms || operands > kMaxRecipeOperands) return {};
  recipe.push_back(static_cast<int>(program_.instructions.size()));
  return recipe;
}

Value Builder::read(Operand operand) {
  const View& view = operand.view;
  Instruction instruction{.term = {Kind::kRead, view.dtype}, .dims = view.dims};
  if (operand.role == Role::kLoad) {
    instruction.home = view;
    instruction.layout = layout_order(view.dims, view.strides);
  }
  instruction.operand = std::move(operand);
  return add(std::move(instruction));
}

Value Builder::constant(double value, Dtype dtype) {
  const Dtype held = is_complex(dtype) ? Dtype::kFloat64 : widened(dtype);
  return cast(add({.term = {.kind = Kind::kConstant, .dtype = held, .constant = value}}), dtype);
}

Value Builder::parameter(double value, Dtype dtype) {
  if (widened(dtype) == Dtype::kFloat32) {
    return cast(
        read({Role::kParameter, {.dtype = Dtype::kFloat32}, std::bit_cast<uint32_t>(static_cast<float>(value))}),
        dtype);
  }
  return cast(read({Role::kParameter, {.dtype = Dtype::kFloat64}, std::bit_cast<uint64_t>(value)}), dtype);
}

Value Builder::integer_parameter(int64_t value, Dtype dtype) {
  const Dtype held = dtype == Dtype::kInt32 && value == static_cast<int32_t>(value) ? dtype : Dtype::kInt64;
  return cast(read({Role::kParameter, {.dtype = held}, static_cast<uint64_t>(value)}), dtype);
}

Value Builder::index(const Dims& dims, const Dims& steps, int64_t first) {
  int64_t reach = std::abs(first);
  for (int axis = 0; axis < rank_of(dims); ++axis) reach += dims[axis] > 1 ? dims[axis] * std::abs(steps[axis]) : 0;
  const Dtype dtype = reach < INT32_MAX / 2 ? Dtype::kInt32 : Dtype::kInt64;
  return read({Role::kIndex, {.dtype = dtype, .offset = first, .dims = dims, .strides = steps}});
}

Value Builder::coordinate(const Dims& dims, int axis) {
  Dims steps(dims.size(), 0);
  steps[axis] = 1;
  return index(reduced(dims, ~axis_bit(axis)), steps);
}

std::vector<Value> Builder::coordinates(const Dims& dims) {
  std::vector<Value> result;
  result.reserve(dims.size());
  for (int axis = 0; axis < rank_of(dims); ++axis) result.push_back(coordinate(dims, axis));
  return result;
}

Value Builder::placeholder(const Dims& dims, Dtype dtype) {
  return add({.term = {Kind::kAnchor, dtype}, .dims = dims});
}

BufferId Builder::bind(int slot, std::string_view name, int64_t bytes) {
  program_.buffers.push_back({name, slot, bytes});
  return static_cast<BufferId>(program_.buffers.size()) - 1;
}

Value Builder::offsets_of(const View& view) { return index(view.dims, view.strides); }

Value Builder::load(const View& view) {
  if (starts_inside_a_byte(view)) return gather(view, offsets_of(view), constant(1, Dtype::kBool));
  return read({Role::kLoad, view});
}

Value Builder::load_host_value(const View& view) { return read({Role::kHostValue, view}); }

Value Builder::store(Value value, const View& view) {
  value = broadcast(cast(value, view.dtype), view.dims);
  if (starts_inside_a_byte(view)) {
    scatter(value, view, offsets_of(view), constant(1, Dtype::kBool));
  } else if (store_at_source(value, view)) {
    return load(view);
  } else {
    store_here(value, view);
  }
  return value;
}

void Builder::store_here(Value value, const View& view) {
  add({.term = {Kind::kStore, view.dtype, {value.id, Term::kNone, Term::kNone}},
       .dims = view.dims,
       .operand = Operand{Role::kStore, view}});
  contents_.erase(view.buffer);
  // A constant often clears memory for an anchor or a scatter, and other nodes share it. They must not load it from
  // there.
  const auto has_operand = [&](int id) { return program_.instructions[id].operand.has_value(); };
  if ((*this)[value].is_cheap() && std::ranges::none_of((*this)[value].recipe, has_operand)) return;
  if (auto& home = program_.instructions[value.id].home; !home) {
    home = view;
    if (fills_its_buffer(view)) contents_[view.buffer] = value.id;
  }
}

bool Builder::fills_its_buffer(const View& view) const {
  return view.offset == 0 && is_dense(view.dims, view.strides) &&
         program_.buffers[view.buffer].bytes * 8 == volume(view.dims) * bits_of(view.dtype);
}

Value Builder::deliver(Value value, const View& view) {
  if (const auto& source = (*this)[value].operand; source && source->role == Role::kLoad) {
    const View& from = source->view;
    Buffer& buffer = program_.buffers[from.buffer];
    if (buffer.slot == Location::kWorkspace && fills_its_buffer(from) && from.dtype == view.dtype &&
        from.dims == view.dims && same_layout(view.dims, from.strides, view.strides) &&
        view.buffer_alignment >= from.buffer_alignment) {
      buffer = program_.buffers[view.buffer];
      return value;
    }
  }
  return store(value, view);
}

Value Builder::gather(const View& view, Value offset, Value mask) {
  const Dims dims = broadcast_dims(offset.dims(), mask.dims()).value();
  const auto [base, distance] = base_of(view, dims);
  if (distance != 0) offset = offset + integer_parameter(distance, Dtype::kInt64);
  return add({.term = {Kind::kGather, view.dtype, {offset.id, mask.id, Term::kNone}},
              .dims = dims,
              .operand = Operand{Role::kGather, base}});
}

void Builder::scatter(Value value, const View& view, Value offset, Value mask, Block block) {
  contents_.erase(view.buffer);
  const Dims dims = broadcast_dims(value.dims(), broadcast_dims(offset.dims(), mask.dims()).value()).value();
  const auto [base, distance] = base_of(view, dims);
  if (distance != 0) offset = offset + integer_parameter(distance, Dtype::kInt64);
  add({.term = {block ? Kind::kBlockScatter : Kind::kScatter,
                view.dtype,
                {cast(value, view.dtype).id, offset.id, mask.id}},
       .dims = dims,
       .operand = Operand{Role::kScatter, base},
       .block = block});
}

View Builder::stored(Value value) {
  if (const auto& home = (*this)[value].home) return *home;
  return stored(value, packed_strides(value.dims(), layout_of(value)));
}

View Builder::stored(Value value, const Dims& strides) {
  if (const auto& home = (*this)[value].home; home && same_layout(home->dims, home->strides, strides)) return *home;
  View view = allocate(value.dtype(), value.dims(), strides);
  store(value, view);
  if (auto& home = program_.instructions[value.id].home; !home) home = view;
  return view;
}

AxisList Builder::layout_of(Value value) const { return (*this)[value].axis_order(); }

void Builder::prefer_layout(Value value, const AxisList& order) { program_.instructions[value.id].layout = order; }

Value Builder::anchor(std::shared_ptr<const Anchor> anchor, const Dims& dims, Dtype dtype) {
  for (const BufferId buffer : anchor->writes()) contents_.erase(buffer);
  return add({.term = {Kind::kAnchor, dtype}, .dims = dims, .anchor = std::move(anchor)});
}

void Builder::run(std::shared_ptr<const Anchor> anchor) { this->anchor(std::move(anchor), {}, Dtype::kFloat32); }

Expression Builder::function(const Dims& dims, const std::vector<Value>& placeholders,
                             const std::vector<Value>& results) {
  int first = static_cast<int>(program_.instructions.size());
  for (const Value placeholder : placeholders) first = std::min(first, placeholder.id);
  std::vector<bool> varies(program_.instructions.size() - first);
  const auto depends_on_placeholder = [&](int id) { return id >= first && varies[id - first]; };
  for (int id = first; id < std::ssize(program_.instructions); ++id) {
    const Instruction& instruction = program_.instructions[id];
    varies[id - first] =
        instruction.is_placeholder() || std::ranges::any_of(instruction.term.arguments, depends_on_placeholder);
  }

  int visited = 0;
  ExpressionWriter writer(program_, dims, [&](ExpressionWriter& self, int id) -> std::optional<int> {
    const Value value{this, id};
    if (++visited > kMaxFunctionTerms) {
      fail(Status::GRAPH_NOT_SUPPORTED, "a callback needs more than the limit of {} primitive operations",
           kMaxFunctionTerms);
    }
    if (!broadcasts_to(value.dims(), dims)) {
      fail(Status::INVALID_VALUE, "a callback uses a tensor of dims {}, which must broadcast to {}", value.dims(),
           dims);
    }
    if (const auto found = std::ranges::find(placeholders, id, &Value::id); found != placeholders.end()) {
      return self.anchor(static_cast<int>(found - placeholders.begin()), value.dtype());
    }
    if (!depends_on_placeholder(id)) {
      const Instruction& instruction = (*this)[value];
      const bool is_inlined = instruction.is_cheap() || is_made_for_each_score(program_, instruction);
      return is_inlined && !instruction.home ? std::nullopt : std::optional(self.load(stored(value)));
    }
    if (!(*this)[value].is_pointwise()) {
      fail(Status::INVALID_VALUE, "a callback may apply only pointwise operations to its own argument");
    }
    return std::nullopt;
  });
  for (const Value result : results) writer.yield(writer.write(result.id));
  if (const size_t count = writer.expression().operands.size(); count > Expression::kMaxOperands) {
    fail(Status::GRAPH_NOT_SUPPORTED, "a callback uses {} tensors and scalars, over the limit of {}", count,
         Expression::kMaxOperands);
  }
  return std::move(writer).release();
}

}  // namespace treadle
