#include "graph/anchors/attention.h"

#include <algorithm>
#include <numeric>

#include "support/format.h"

namespace treadle {
namespace {

using Buffers = std::vector<BufferId>;

void add(Buffers& buffers, const View& view) { buffers.push_back(view.buffer); }

void add(Buffers& buffers, const TokenTensor& tensor) { add(buffers, tensor.view); }

void add(Buffers& buffers, const BlockMap& map) { add(buffers, map.view); }

void add(Buffers& buffers, const Expression& expression) {
  for (const Operand& operand : expression.operands) {
    if (operand.is_memory() || operand.role == Operand::Role::kHostValue) add(buffers, operand.view);
  }
}

template <class T>
void add(Buffers& buffers, const std::optional<T>& part) {
  if (part) add(buffers, *part);
}

template <class... Parts>
Buffers with(Buffers buffers, const Parts&... parts) {
  (add(buffers, parts), ...);
  return buffers;
}

/// Adds what is read to find a tensor's rows, whether those are then read or written.
Buffers with_indices(Buffers buffers, std::initializer_list<std::optional<TokenTensor>> tensors) {
  for (const auto& tensor : tensors) {
    if (!tensor) continue;
    add(buffers, tensor->offsets);
    if (tensor->page_table) buffers = with(std::move(buffers), *tensor->page_table, tensor->page_table->offsets);
  }
  return buffers;
}

}  // namespace

int64_t Attention::heads_per_group() const { return std::gcd(heads() / k.heads(), heads() / v.heads()); }

kernels::attention::Dropout Attention::dropout() const {
  return kernels::attention::Dropout::with(drop_probability.value_or(0), static_cast<int>(heads()),
                                           static_cast<int>(queries.capacity), static_cast<int>(keys.capacity));
}

double Attention::visible_scores() const {
  constexpr int kSamples = 8;
  const auto visible = band.over(static_cast<int>(queries.capacity), static_cast<int>(keys.capacity));
  double sampled = 0;
  for (int i = 0; i < kSamples; ++i) {
    const auto query = static_cast<int>(queries.capacity * (2 * i + 1) / (2 * kSamples));
    sampled += visible.keys_of({query, query + 1}).size();
  }
  return sampled / kSamples * static_cast<double>(batches() * heads() * queries.capacity);
}

std::string Attention::describe() const {
  return format("{}{}attention of {} {} on {} keys in {} heads", is_sparse() ? "sparse " : "",
                has_softmax ? "" : "HSTU ", name_of(q.view.dtype), q.view.dims, keys.capacity, k.heads());
}

Buffers Attention::reads() const {
  return with_indices(
      with({}, q, k, v, queries.values, keys.values, scalars, score, weight, sink, block_map, mask, key_intervals),
      {q, k, v, dropout_dump});
}

Buffers Attention::writes() const { return with({}, dropout_dump); }

Buffers AttentionForward::reads() const {
  return with_indices(with(Attention::reads(), block_mask), {o, stats, score_max, score_sum_exp});
}

Buffers AttentionForward::writes() const {
  return with(Attention::writes(), o, stats, score_max, score_sum_exp, probability_amax, output_amax);
}

std::string AttentionBackward::describe() const { return "gradients of " + Attention::describe(); }

Buffers AttentionBackward::reads() const {
  return with_indices(with(Attention::reads(), o, d_o, stats, d_stats, score_gradient, d_score),
                      {o, d_o, stats, d_stats, d_q, d_k, d_v});
}

Buffers AttentionBackward::writes() const {
  return with(Attention::writes(), d_q, d_k, d_v, d_score, d_sink, score_gradient_amax);
}

}  // namespace treadle
