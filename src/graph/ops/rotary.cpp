// Rotary position embeddings.
#include <bit>

#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle {
namespace {

constexpr int kSequenceAxis = 2;

int64_t rotated_channels(const NodeReader& op) {
  const int64_t given = op.get_or<int64_t>("rope_dim", 0);
  return given != 0 ? given : op.dims("FREQS").back();
}

void infer_rope(Inference& op, std::string_view input, std::string_view output) {
  op.require_rank(input, 4, 4);
  op.require_rank("FREQS", 4, 4);
  const Dims &dims = op.dims(input), &angles = op.dims("FREQS");
  const int64_t rotated = rotated_channels(op);
  if (rotated < 0 || rotated % 2 != 0 || rotated > dims.back()) {
    op.fail(kMismatch, "rope_dim is {}, but must be even and no more than the channels of {}", rotated,
            op.describe(input));
  }
  if (angles[0] < dims[kSequenceAxis] || angles[1] != 1 || angles[2] != 1 || angles[3] != rotated) {
    op.fail(kMismatch, "{} must have dims [{} or more, 1, 1, {}]", op.describe("FREQS"), dims[kSequenceAxis], rotated);
  }
  op.shape_like(output, input);
}

void infer_rotary(Inference& op) {
  op.require_rank("X", 1, Expression::kMaxRank);
  op.require_rank("COS", op.tensor("X").rank(), op.tensor("X").rank());
  op.require_dims("SIN", op.dims("COS"));
  Dims dims = op.dims("X");
  const int64_t rotated = op.dims("COS").back();
  if (rotated % 2 != 0 || rotated > dims.back())
    op.fail(kMismatch, "{} must have an even number of channels, and no more than {}", op.describe("COS"),
            op.describe("X"));
  dims.back() = rotated;
  op.require_broadcasts_to("COS", dims);
  op.shape_like("Y", "X");
}

/// The channels from `first` on turn, `half` of them against the next `half`. The others are multiplied by `scale`.
struct Rotation {
  std::string_view input, output;
  int64_t first, half;
  bool is_backward;
  Value scale;
};

/// A value for each channel of the input, or else for each one that turns.
struct Tables {
  Value cosine, sine;
};

/// Each run of channels is a map of its own, which reads the input from memory.
void rotate_pieces(Lowering& op, const Rotation& rotation, const Tables& tables) {
  const int axis = op.tensor(rotation.input).rank() - 1;
  const int64_t first = rotation.first, half = rotation.half, rest = op.dims(rotation.input).back() - first - 2 * half;
  const auto part = [&](Value whole, int64_t start, int64_t count) {
    return cast(slice(whole, axis, start, count), op.compute_dtype());
  };
  const auto halves = [&](Value whole, int64_t start) {
    return std::array{part(whole, start, half), part(whole, start + half, half)};
  };
  const Value x = op.raw(rotation.input);
  const auto [low, high] = halves(x, first);
  const auto cosine = halves(tables.cosine, 0), sine = halves(tables.sine, 0);
  op.out_in_pieces(rotation.output, axis,
                   {{first, part(x, 0, first) * rotation.scale},
                    {half, rotation.is_backward ? low * cosine[0] + high * sine[1] : low * cosine[0] - high * sine[0]},
                    {half, rotation.is_backward ? high * cosine[1] - low * sine[0] : high * cosine[1] + low * sine[1]},
                    {rest, part(x, first + 2 * half, rest) * rotation.scale}});
}

bool can_rotate_in_lanes(const Lowering& op, const Rotation& rotation) {
  constexpr int64_t kSmallestHalf = 8, kLargestHalf = 128;
  const Tensor& x = op.tensor(rotation.input);
  return rotation.half >= kSmallestHalf && rotation.half <= kLargestHalf &&
         std::has_single_bit(static_cast<uint64_t>(rotation.half)) && x.dims.back() % (2 * rotation.half) == 0 &&
         x.strides.back() == 1 && is_floating(op.compute_dtype()) && volume(x.dims) > 0;
}

/// With a value for each of the input's channels.
Value spread(Lowering& op, const Rotation& rotation, Value table) {
  Dims dims = table.dims();
  dims.back() = op.dims(rotation.input).back();
  if (dims == table.dims()) return table;
  std::vector<Value> at = op.builder().coordinates(dims);
  at.back() = at.back() - op.builder().integer_parameter(rotation.first, at.back().dtype());
  return gather(table, at);
}

/// Neighbouring threads exchange the halves, so this is one map, which joins the kernel of a norm before or after it.
void rotate_in_lanes(Lowering& op, const Rotation& rotation, const Tables& tables) {
  const Value x = op.in(rotation.input), sine = cast(tables.sine, x.dtype());
  const Block block{rank_of(x.dims()) - 1, static_cast<int>(2 * rotation.half)};
  const Value own = x * cast(tables.cosine, x.dtype());
  const Value other = rotation.is_backward ? block_swap(x * sine, block) : block_swap(x, block) * sine;
  const Value channel = op.builder().coordinate(x.dims(), block.axis);
  const auto is_before = [&](int64_t end) { return channel < op.builder().integer_parameter(end, channel.dtype()); };
  const Value is_low = is_before(rotation.first + rotation.half);
  const Value turned = own + (rotation.is_backward ? select(is_low, other, -other) : select(is_low, -other, other));
  if (block.size == x.dims().back()) return op.out(rotation.output, turned);
  const Value stays = rotation.first == 0 ? !is_before(block.size) : is_before(rotation.first);
  op.out(rotation.output, select(stays, x * rotation.scale, turned));
}

/// Or every head would compute it again.
Value tabulated(Value value) { return value.builder->load(value.builder->stored(value)); }

template <bool kIsBackward, bool kInLanes>
bool lower_rope(Lowering& op) {
  const std::string_view input = kIsBackward ? "DY" : "INPUT";
  const int64_t rotated = rotated_channels(op);
  Rotation rotation{input, kIsBackward ? "DX" : "OUTPUT", op.dims(input).back() - rotated, rotated / 2, kIsBackward};
  // Two halves straight from memory are one map already, and that runs a little faster.
  const bool is_plain = !kIsBackward && rotation.first == 0 && !op.tensor(input).is_virtual;
  if (kInLanes && (is_plain || !can_rotate_in_lanes(op, rotation))) return false;
  rotation.scale = op.number(op.get_or("output_scale", 1.0));
  Value angles = permute(slice(op.raw("FREQS"), 0, 0, op.dims(input)[kSequenceAxis]), {1, 2, 0, 3});
  angles = cast(kInLanes ? spread(op, rotation, angles) : angles, op.compute_dtype());
  const Tables tables{tabulated(cos(angles) * rotation.scale), tabulated(sin(angles) * rotation.scale)};
  kInLanes ? rotate_in_lanes(op, rotation, tables) : rotate_pieces(op, rotation, tables);
  return true;
}

Rotation rotary_of(const Lowering& op) { return {"X", "Y", 0, op.dims("COS").back() / 2, op.flag("backward")}; }

bool specialize_rotary(Lowering& op) {
  Rotation rotation = rotary_of(op);
  if (!can_rotate_in_lanes(op, rotation)) return false;
  rotation.scale = op.builder().constant(1, op.compute_dtype());
  rotate_in_lanes(op, rotation,
                  {tabulated(spread(op, rotation, op.raw("COS"))), tabulated(spread(op, rotation, op.raw("SIN")))});
  return true;
}

void decompose_rotary(Lowering& op) {
  Rotation rotation = rotary_of(op);
  rotation.scale = op.builder().constant(1, op.compute_dtype());
  rotate_pieces(op, rotation, {op.raw("COS"), op.raw("SIN")});
}

const std::vector<AttributeDef> kRopeAttributes{attribute<double>("output_scale"), attribute<int64_t>("rope_dim")};
const std::vector<std::string_view> kRopeSetters{"set_output_scale(output_scale)", "set_rope_dim(rope_dim)"};

}  // namespace

extern const OpDef kRope{
    .name = "rope",
    .summary =
        "Rotates the last rope_dim channels of INPUT (B, H, S, D), first half against second, by the angles FREQS (S, "
        "1, 1, rope_dim). "
        "output_scale multiplies every channel. A rope_dim of 0 means that of FREQS.",
    .inputs = {"INPUT", "FREQS"},
    .attributes = kRopeAttributes,
    .outputs = {"OUTPUT"},
    .spellings = {{"rope(input, freqs, output_scale=1.0, rope_dim=0, ...)"},
                  "RoPE_attributes",
                  {"rope(INPUT, FREQS)"},
                  kRopeSetters},
    .infer = [](Inference& op) { infer_rope(op, "INPUT", "OUTPUT"); },
    .decompose = [](Lowering& op) { lower_rope<false, false>(op); },
    .specialize = lower_rope<false, true>,
};

extern const OpDef kRopeBackward{
    .name = "rope_backward",
    .summary = "The gradient of rope's input.",
    .inputs = {"DY", "FREQS"},
    .attributes = kRopeAttributes,
    .outputs = {"DX"},
    .spellings = {{"rope_backward(dY, freqs, output_scale=1.0, rope_dim=0, ...)"},
                  "RoPE_backward_attributes",
                  {"rope_backward(DY, FREQS)"},
                  kRopeSetters},
    .infer = [](Inference& op) { infer_rope(op, "DY", "DX"); },
    .decompose = [](Lowering& op) { lower_rope<true, false>(op); },
    .specialize = lower_rope<true, true>,
};

extern const OpDef kRotary{
    .name = "rotary",
    .summary =
        "rope with its cosines and sines given, in any layout. COS and SIN have a value for each of the first channels "
        "of X, "
        "which are rotated, first half against second, and broadcast to its other axes. With `backward`, X is a "
        "gradient.",
    .inputs = {"X", "COS", "SIN"},
    .attributes = {attribute<bool>("backward")},
    .outputs = {"Y"},
    .spellings = {{"rotary(input: X, cos, sin, backward=False, ...)"},
                  "Rotary_attributes",
                  {"rotary(X, COS, SIN)"},
                  {"set_backward(backward)"}},
    .infer = infer_rotary,
    .decompose = decompose_rotary,
    .specialize = specialize_rotary,
};

}  // namespace treadle
