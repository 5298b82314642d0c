#include "graph/ops/sparse/passes.h"

#include <algorithm>

namespace treadle::sparse {
namespace {

/// The scores take as much room as Q. So both they and the number of passes grow only in proportion to the tokens.
int64_t tokens_per_pass(Lowering& op, const Batch& batch) {
  constexpr int64_t kSmallBytes = int64_t{256} << 20;
  constexpr int64_t kAlignedTokens = 16;  // Passes whose views are aligned alike share their kernels.
  Dims of_one_token = list_dims(op, batch.keys.lengths.capacity);
  of_one_token[kTokenAxis] = 1;
  const int64_t room = std::max(bytes_of(op.tensor("Q").dtype, volume(op.dims("Q"))), kSmallBytes);
  const int64_t most =
      std::max<int64_t>(room / std::max<int64_t>(bytes_of(Dtype::kFloat32, volume(of_one_token)), 1), 1);
  return bounded(op, "queries_per_pass", most < kAlignedTokens ? most : most / kAlignedTokens * kAlignedTokens);
}

}  // namespace

Pass::Pass(Lowering& op, const Sequences& queries, int64_t first, int64_t tokens)
    : op_(op), queries_(queries), first_(first) {
  if (tokens == queries.tokens) return;
  queries_.tokens = tokens;
  queries_.lengths.capacity = std::min(queries.lengths.capacity, tokens);
  if (!queries.starts) return;
  Builder& builder = op.builder();
  const Value starts = builder.load(*queries.starts) - builder.integer_parameter(first, Dtype::kInt32);
  queries_.lengths.values = queries_.starts = clamped(starts, tokens);
}

Value Pass::part_of(Value value) const {
  const int64_t extent = value.dims()[kTokenAxis];
  return extent == 1 || extent == queries_.tokens ? value : slice(value, kTokenAxis, first_, queries_.tokens);
}

Value Pass::scores(const Sequences& keys, Value k, Weighting weighting, Value row_terms, Value counts,
                   std::optional<int64_t> open_columns) const {
  Builder& builder = op_.builder();
  const Batch batch{queries_, keys};
  const auto anchor = std::make_shared<ListedScores>();
  describe_attention(op_, anchor->attention, batch, part_of(op_.raw("Q")), k, k);
  anchor->lists = lists_of(batch, anchor->attention.k.heads(), {}, part_of(counts));
  anchor->weighting = weighting;
  anchor->fills_rows = !open_columns;
  anchor->row_terms = queries_.of(part_of(row_terms));
  Dims dims = list_dims(op_, open_columns.value_or(anchor->lists.entries));
  dims[kTokenAxis] = queries_.tokens;
  const View scores = temporary(builder, Dtype::kFloat32, dims);
  anchor->scores = queries_.of(scores.slice(kFeatureAxis, 0, anchor->lists.entries));
  builder.run(anchor);
  return builder.load(scores);
}

Chosen choose_in_passes(Lowering& op, const Batch& batch, const std::function<Chosen(const Pass&)>& choose) {
  Builder& builder = op.builder();
  const int64_t tokens = batch.queries.tokens;
  const int64_t step = tokens_per_pass(op, batch);
  if (tokens <= step) return choose(Pass(op, batch.queries, 0, tokens));
  constexpr int64_t kMaxPasses = 4096;
  if (const int64_t passes = ceil_div(tokens, step); passes > kMaxPasses) {
    op.fail(Status::GRAPH_NOT_SUPPORTED, "its {} queries need {} passes, over the limit of {}", tokens, passes,
            kMaxPasses);
  }

  std::optional<View> indices, values;
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t count = std::min(step, tokens - first);
    const auto join = [&](Value part, std::optional<View>& whole) {
      if (part.builder == nullptr) return;
      if (!whole) whole = temporary(builder, part.dtype(), list_dims(op, part.dims().back()));
      builder.store(part, whole->slice(kTokenAxis, first, count));
    };
    const Chosen chosen = choose(Pass(op, batch.queries, first, count));
    join(chosen.indices, indices);
    join(chosen.values, values);
  }
  return {indices ? builder.load(*indices) : Value{}, values ? builder.load(*values) : Value{}};
}

}  // namespace treadle::sparse
