#include "graph/ops/sparse/compression.h"

#include <algorithm>

namespace treadle::sparse {
namespace {

/// A window's elements lie along a further axis, in front of the others.
Dims windows_of(int64_t width, Dims dims) {
  dims.insert(dims.begin(), width);
  return dims;
}

/// For each point of `box` but for its first axis, the sum along that of `source`, with `indices` on one axis.
template <class Weigh>
Value sum_windows(Value source, const Dims& box, int axis, Value indices, Weigh weigh) {
  std::vector<Value> at;
  for (int other = 0; other <= kFeatureAxis; ++other)
    at.push_back(other == axis ? indices : source.builder->coordinate(box, other + 1));
  const Value terms = broadcast(weigh(cast(gather(source, at), Dtype::kFloat32)), box);
  return reshape(sum(terms, axis_bit(0)), Dims(box.begin() + 1, box.end()));
}

Dims with_extent(Dims dims, int axis, int64_t extent) {
  dims[axis] = extent;
  return dims;
}

}  // namespace

Compression::Compression(Builder& builder, const Sequences& keys, int64_t stride, int64_t span)
    : builder_(builder), keys_(keys), stride_(stride), span_(span) {
  compressed_ = {keys.count,
                 extent(keys.tokens, stride, span, keys.starts.has_value()),
                 {extent(keys.lengths.capacity, stride, span, false)}};
  if (keys.lengths.values) compressed_.lengths.values = builder.stored(count_within(keys.length(builder)));
  if (keys.starts) compressed_.starts = builder.stored(builder.load(*keys.starts) / number(stride));
}

int64_t Compression::extent(int64_t tokens, int64_t stride, int64_t span, bool is_packed) {
  return is_packed ? tokens / stride : std::max<int64_t>(tokens - span + stride, 0) / stride;
}

Value Compression::count_within(Value tokens) const {
  return maximum(tokens + number(stride_ - span_), 0) / number(stride_);
}

int64_t Compression::clipped(int64_t cells) const { return std::min(cells, keys_.lengths.capacity / stride_ + 1); }

Value Compression::pool(Value tokens) const {
  const Dims box = windows_of(std::min(span_, keys_.lengths.capacity + 1),
                              with_extent(tokens.dims(), kTokenAxis, compressed_.tokens));
  const Value first = compressed_.for_tokens(keys_.start(builder_)) + compressed_.place(builder_) * number(stride_);
  const Value sums =
      sum_windows(tokens, box, kTokenAxis, first + builder_.coordinate(box, 0), [](Value value) { return value; });
  return cast(sums * builder_.parameter(1 / static_cast<double>(span_), Dtype::kFloat32), tokens.dtype());
}

Value Compression::pool_backward(Value gradient) const {
  const Dims box = windows_of(clipped(span_ / stride_), with_extent(gradient.dims(), kTokenAxis, keys_.tokens));
  const Value key = keys_.place(builder_) / number(stride_) - builder_.coordinate(box, 0);
  const Value exists = keys_.is_used(builder_) && key >= 0 && key < keys_.for_tokens(compressed_.length(builder_));
  const Value row = select(exists, keys_.for_tokens(compressed_.start(builder_)) + key, -1);
  const Value share = builder_.parameter(1 / static_cast<double>(span_), Dtype::kFloat32);
  return sum_windows(gradient, box, kTokenAxis, row, [&](Value value) { return value * share; });
}

Value Compression::to_blocks(Value scores, int64_t block_size) const {
  // In cells of `stride_` tokens. A window starts with the first key that reaches into its block.
  const int64_t block = block_size / stride_;
  const int64_t span = clipped(span_ / stride_);
  const int64_t blocks = ceil_div(keys_.lengths.capacity, block_size);
  const Dims box = windows_of(clipped(block) + span - 1, with_extent(scores.dims(), kFeatureAxis, blocks));
  const Value step = builder_.coordinate(box, 0);
  const Value overlap = minimum(minimum(step + 1, number(block + span - 1) - step), number(std::min(block, span)));
  return sum_windows(scores, box, kFeatureAxis,
                     builder_.index({box[0], 1, 1, 1, blocks}, {1, 0, 0, 0, block}, 1 - span),
                     [&](Value value) { return value * cast(overlap, Dtype::kFloat32); });
}

}  // namespace treadle::sparse
