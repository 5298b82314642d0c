#include "engines/cpu/attention_call.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "support/parallel.h"

namespace treadle::cpu {
namespace {

template <class T>
T first_result(const Evaluator& evaluator, int index) {
  return *static_cast<const T*>(evaluator.yielded(index));
}

}  // namespace

AttentionCall::AttentionCall(const Attention& anchor, const Addresses& addresses)
    : anchor_(anchor), addresses_(addresses) {
  Evaluator evaluator(anchor.scalars, addresses, 1);
  evaluator.run(std::array<int64_t, 1>{}, 1);
  scalars_ = {first_result<float>(evaluator, 0), first_result<float>(evaluator, 1), first_result<float>(evaluator, 2),
              first_result<int64_t>(evaluator, 3), first_result<int64_t>(evaluator, 4)};
  if (anchor.scalars.count(Term::Kind::kYield) > 5) {
    scalars_.probability_scale = first_result<float>(evaluator, 5);
    scalars_.gradient_scale = first_result<float>(evaluator, 6);
  }
  if (anchor.score) score_.emplace(*anchor.score, addresses, kKeyBlock);
  if (anchor.weight) weight_.emplace(*anchor.weight, addresses, kKeyBlock);
  if (anchor.mask) mask_.emplace(*anchor.mask, addresses, kKeyBlock);
}

int64_t AttentionCall::integer(const View& view, int64_t offset) const {
  const std::byte* base = addresses_[view.address()];
  if (view.dtype == Dtype::kInt64) return reinterpret_cast<const int64_t*>(base)[offset];
  return view.dtype == Dtype::kUint8 ? std::to_integer<int>(base[offset])
                                     : reinterpret_cast<const int32_t*>(base)[offset];
}

float AttentionCall::element(const View& view, const Dims& at) const {
  int64_t offset = 0;
  for (size_t axis = 0; axis < at.size(); ++axis) offset += at[axis] * view.strides[axis];
  if (is_integer(view.dtype)) return static_cast<float>(integer(view, offset));
  return reinterpret_cast<const float*>(addresses_[view.address()])[offset];
}

int AttentionCall::length(const SequenceLengths& lengths, int batch) const {
  if (!lengths.values) return static_cast<int>(lengths.capacity);
  const auto entry = [&](int index) { return integer(*lengths.values, index * lengths.values->strides[0]); };
  const int64_t given = lengths.is_cumulative ? entry(batch + 1) - entry(batch) : entry(batch);
  return static_cast<int>(std::clamp<int64_t>(given, 0, lengths.capacity));
}

Visibility AttentionCall::visibility(int batch) const {
  return anchor_.band.over(length(anchor_.queries, batch), length(anchor_.keys, batch));
}

int64_t AttentionCall::row_offset(const TokenTensor& tensor, int64_t batch, int head, int64_t token) const {
  const Dims& strides = tensor.view.strides;
  if (tensor.page_table) {
    const int64_t page_size = tensor.view.dims[kTokenAxis];
    batch = integer(tensor.page_table->view, row_offset(*tensor.page_table, batch, 0, token / page_size));
    token %= page_size;
  }
  const int64_t start = tensor.offsets
                            ? integer(*tensor.offsets, batch * tensor.offsets->strides[0]) * tensor.offset_multiplier
                            : batch * strides[kBatchAxis];
  return start + head * strides[kHeadAxis] + token * strides[kTokenAxis];
}

void AttentionCall::read(const TokenTensor& tensor, int batch, int head, Range tokens, Matrix& rows) const {
  const View& view = tensor.view;
  rows.resize(tokens.size(), tensor.features());
  for (int row = 0; row < tokens.size(); ++row) {
    read_widened(view.dtype, addresses_[view.address()], row_offset(tensor, batch, head, tokens.begin + row),
                 view.strides[kFeatureAxis], rows.cols(), rows.row(row).data());
  }
}

void AttentionCall::read_for_query_head(const TokenTensor& tensor, const ScoreTile& tile, Matrix& rows) const {
  read(tensor, tile.batch, static_cast<int>(tile.head / (anchor_.heads() / tensor.heads())), tile.keys, rows);
}

void AttentionCall::write(const TokenTensor& tensor, int batch, int head, int first, const Matrix& rows,
                          int first_feature) const {
  const View& view = tensor.view;
  const int64_t stride = view.strides[kFeatureAxis];
  for (int row = 0; row < rows.rows(); ++row) {
    write_narrowed(view.dtype, addresses_[view.address()],
                   row_offset(tensor, batch, head, first + row) + first_feature * stride, stride, rows.cols(),
                   rows.row(row).data());
  }
}

void AttentionCall::add(const View& view, const ScoreTile& tile, const Matrix& values) const {
  auto* const sums = reinterpret_cast<float*>(addresses_[view.address()]);
  const TokenTensor tensor{view};
  for (int row = 0; row < values.rows(); ++row) {
    const int64_t start = row_offset(tensor, tile.batch, tile.head, tile.queries.begin + row);
    for (int column = 0; column < values.cols(); ++column)
      sums[start + (tile.keys.begin + column) * view.strides[kFeatureAxis]] += values(row, column);
  }
}

void AttentionCall::pad(const TokenTensor& tensor, int batch, int head, Range tokens, int length, float value) const {
  const Range padding{std::max(tokens.begin, length), tokens.end};
  if (!tensor.offsets)
    write(tensor, batch, head, padding.begin, Matrix::Constant(padding.size(), tensor.features(), value));
}

void AttentionCall::evaluate(Evaluator& function, const ScoreTile& tile, std::initializer_list<const Matrix*> arguments,
                             Matrix& values) {
  values.resize(tile.queries.size(), tile.keys.size());
  std::array<const void*, 2> anchors{};
  for (int row = 0; row < values.rows(); ++row) {
    std::ranges::transform(arguments, anchors.begin(), [&](const Matrix* matrix) { return matrix->row(row).data(); });
    function.run(std::array<int64_t, 4>{tile.batch, tile.head, tile.queries.begin + row, tile.keys.begin},
                 values.cols(), std::span(anchors).first(arguments.size()));
    values.row(row) = Eigen::RowVectorXf::Map(static_cast<const float*>(function.yielded(0)), values.cols());
  }
}

BlockKind AttentionCall::kind_of(const ScoreTile& tile) const {
  const auto& map = anchor_.block_map;
  if (!map) return BlockKind::kPartial;
  const float entry = element(map->view, {tile.batch, tile.head / anchor_.heads_per_map(),
                                          tile.queries.begin / map->query_block, tile.keys.begin / map->key_block});
  return kernels::attention::block_kind(static_cast<int>(entry));
}

void AttentionCall::remove_masked(const ScoreTile& tile, Matrix& scores) {
  if (mask_) {
    evaluate(*mask_, tile, {}, weights_);
    scores = (weights_.array() == 0).select(-kInfinity, scores);
  }
  if (!anchor_.key_intervals) return;
  const TokenTensor intervals{*anchor_.key_intervals};
  for (int row = 0; row < scores.rows(); ++row) {
    const int64_t start = row_offset(intervals, tile.batch, tile.head, tile.queries.begin + row);
    const auto column_of = [&](int64_t bound) -> int64_t {
      if (bound == intervals.features()) return scores.cols();
      const int64_t key = integer(intervals.view, start + bound * intervals.view.strides[kFeatureAxis]);
      return std::clamp<int64_t>(key - tile.keys.begin, 0, scores.cols());
    };
    for (int64_t bound = 0; bound < intervals.features(); bound += 2) {  // Each gap begins at an even bound.
      const int64_t first = column_of(bound);
      scores.row(row).segment(first, std::max<int64_t>(column_of(bound + 1) - first, 0)).setConstant(-kInfinity);
    }
  }
}

void AttentionCall::score(const ScoreTile& tile, Matrix& products) {
  if (score_) evaluate(*score_, tile, {&products}, products);
  if (kind_of(tile) == BlockKind::kPartial) remove_masked(tile, products);
  for (int row = 0; row < products.rows(); ++row) {
    const int query = tile.queries.begin + row;
    const Range kept = tile.visible.keys_of({query, query + 1});
    products.row(row).head(std::clamp(kept.begin - tile.keys.begin, 0, tile.keys.size())).setConstant(-kInfinity);
    products.row(row).tail(std::clamp(tile.keys.end - kept.end, 0, tile.keys.size())).setConstant(-kInfinity);
  }
}

void AttentionCall::weigh(const ScoreTile& tile, Matrix& values) {
  if (weight_) {
    evaluate(*weight_, tile, {}, weights_);
    values.array() *= weights_.array();
  }
  if (!anchor_.drop_probability) return;
  const auto dropout = anchor_.dropout();
  for (int row = 0; row < values.rows(); ++row) {
    for (int column = 0; column < values.cols(); ++column) {
      if (!dropout.keeps(scalars_, tile.batch, tile.head, tile.queries.begin + row, tile.keys.begin + column))
        values(row, column) = 0;
    }
  }
}

void AttentionCall::dump_dropout() const {
  if (!anchor_.dropout_dump) return;
  const auto dropout = anchor_.dropout();
  for_each_block(anchor_, addresses_, anchor_.heads(), anchor_.queries.capacity,
                 [&](AttentionCall& call, int batch, int head, Range queries) {
                   const auto kept = [&](Eigen::Index row, Eigen::Index key) {
                     return dropout.keeps(scalars_, batch, head, queries.begin + static_cast<int>(row),
                                          static_cast<int>(key))
                                ? 1.0F
                                : 0.0F;
                   };
                   call.write(*anchor_.dropout_dump, batch, head, queries.begin,
                              Matrix::NullaryExpr(queries.size(), anchor_.keys.capacity, kept));
                 });
}

void exponentiate(Matrix& values, const Eigen::VectorXf& references) {
  constexpr float kUnderflow = -87;  // Below it come subnormal numbers, which are slow to multiply.
  for (int row = 0; row < values.rows(); ++row) {
    auto exponents = values.row(row).array();
    exponents -= references[row];
    Eigen::Array<float, 1, Eigen::Dynamic, Eigen::RowMajor, 1, kKeyBlock> powers = exponents.max(kUnderflow).exp();
    for (int column = 0; column < values.cols(); ++column) {
      const float exponent = exponents[column];
      const float power = powers[column];
      exponents[column] = exponent < kUnderflow ? 0.0F : exponent == exponent ? power : exponent;
    }
  }
}

void round_through(Dtype dtype, float scale, Matrix& values) {
  if (dtype == Dtype::kFloat32) return;
  std::vector<std::byte> stored(bytes_of(dtype, values.size()));
  values *= scale;
  write_narrowed(dtype, stored.data(), 0, 1, values.size(), values.data());
  read_widened(dtype, stored.data(), 0, 1, values.size(), values.data());
  values *= scale == 0 ? 0 : 1 / scale;
}

int block_of(const Attention& anchor) {
  static_assert(kQueryBlock == kKeyBlock);
  const auto& map = anchor.block_map;
  return map ? std::gcd(kKeyBlock, std::gcd(map->query_block, map->key_block)) : kKeyBlock;
}

void for_each_block(const Attention& anchor, const Addresses& addresses, int64_t heads, int64_t tokens,
                    const std::function<void(AttentionCall&, int batch, int head, Range tokens)>& work) {
  const int block = block_of(anchor);
  const int64_t blocks = ceil_div(tokens, block);
  const int64_t count = anchor.batches() * heads * blocks;
  std::atomic<int64_t> next = 0;  // Blocks differ in cost, so the threads take one at a time.
  parallel_for(std::min<int64_t>(count, thread_count()), 1, [&](int64_t, int64_t) {
    AttentionCall call(anchor, addresses);
    for (int64_t index = next++; index < count; index = next++) {
      const auto first = static_cast<int>(index % blocks * block);
      work(call, static_cast<int>(index / blocks / heads), static_cast<int>(index / blocks % heads),
           {first, static_cast<int>(std::min<int64_t>(first + block, tokens))});
    }
  });
}

}  // namespace treadle::cpu
