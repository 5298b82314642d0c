// The Walsh-Hadamard transform, which spreads outliers over a block ahead of quantisation.
#include <bit>

#include "graph/inference.h"
#include "graph/lowering.h"
#include "graph/ops/blocks.h"

namespace treadle {
namespace {

void infer_hadamard(Inference& op) {
  const auto size = op.get<int64_t>("block_size");
  if (size < 1 || size > kLargestBlock || !std::has_single_bit(static_cast<uint64_t>(size))) {
    op.fail(Status::INVALID_VALUE, "the block size is {}, but must be a power of two up to {}", size, kLargestBlock);
  }
  if (const int axis = op.axis("axis", "X"); op.dims("X")[axis] % size != 0) {
    op.fail(kMismatch, "axis {} of {} is not a multiple of the block size, {}", axis, op.describe("X"), size);
  }
  op.shape_like("Y", "X");
}

void finish(Lowering& op, Value y) { op.out("Y", y * op.number(op.get_or("scale", 1.0))); }

bool specialize_hadamard(Lowering& op) {
  if (block_of(op).size == 1 || is_complex(op.in("X").dtype())) return false;
  finish(op, block_hadamard(op.in("X"), block_of(op)));
  return true;
}

void decompose_hadamard(Lowering& op) {
  const auto [axis, size] = block_of(op);
  const Dims& dims = op.dims("X");
  Value x = op.in("X");
  for (int64_t distance = 1; distance < size && volume(dims) > 0; distance *= 2) {
    const int64_t inner = distance * volume(dims, ~all_axes(axis + 1));
    const Dims pairs{volume(dims) / inner / 2, 2, inner};
    x = reshape(x, pairs);
    const Value first = slice(x, 1, 0, 1), second = slice(x, 1, 1, 1);
    x = select(equal(op.builder().coordinate(pairs, 1), 0), first + second, first - second);
  }
  finish(op, reshape(x, dims));
}

}  // namespace

extern const OpDef kHadamard{
    .name = "hadamard",
    .summary =
        "Each block along `axis` (by default the last) times Sylvester's Hadamard matrix of ones and minus ones, and "
        "times `scale`. The block size is a power of two.",
    .inputs = {"X"},
    .attributes = {required<int64_t>("block_size"), attribute<int64_t>("axis"), attribute<double>("scale")},
    .outputs = {"Y"},
    .spellings = {{"hadamard(input: X, block_size, axis=None, scale=1.0, ...)"},
                  "Hadamard_attributes",
                  {"hadamard(X)"},
                  {"set_block_size(block_size)", "set_axis(axis)", "set_scale(scale)"}},
    .infer = infer_hadamard,
    .decompose = decompose_hadamard,
    .specialize = specialize_hadamard,
};

}  // namespace treadle
