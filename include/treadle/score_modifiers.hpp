// Ready-made parts for set_score_mod. Scores are (batch, head, query, key).
#pragma once

#include <limits>

#include "treadle/treadle.hpp"

namespace treadle::detail {

using GraphPtr = std::shared_ptr<graph::Graph>;

inline graph::Pointwise_attributes pointwise(PointwiseMode_t mode) {
  return graph::Pointwise_attributes().set_name(enum_name(mode)).set_mode(mode);
}

/// Exact arithmetic on the positions of a score.
class Positions {
 public:
  Positions(GraphPtr graph, TensorPtr score) : graph_(std::move(graph)), score_(std::move(score)) {}

  TensorPtr query() const { return along(2); }
  TensorPtr key() const { return along(3); }
  TensorPtr subtract(const TensorPtr& a, const TensorPtr& b) const {
    return typed(graph_->pointwise(a, b, exact(PointwiseMode_t::SUB)), DataType_t::INT32);
  }
  /// `score` where a < b, and minus infinity elsewhere.
  TensorPtr keep_where_less(const TensorPtr& score, const TensorPtr& a, const TensorPtr& b) const {
    const TensorPtr keep = typed(graph_->pointwise(a, b, exact(PointwiseMode_t::CMP_LT)), DataType_t::BOOLEAN);
    return graph_->pointwise(score, new_tensor(-std::numeric_limits<float>::infinity()), keep,
                             pointwise(PointwiseMode_t::BINARY_SELECT));
  }

 private:
  static graph::Pointwise_attributes exact(PointwiseMode_t mode) {
    return pointwise(mode).set_compute_data_type(DataType_t::INT32);
  }
  static TensorPtr typed(TensorPtr tensor, DataType_t type) {
    tensor->set_data_type(type);
    return tensor;
  }
  TensorPtr along(int64_t axis) const {
    return typed(graph_->pointwise(score_, exact(PointwiseMode_t::GEN_INDEX).set_axis(axis)), DataType_t::INT32);
  }

  GraphPtr graph_;
  TensorPtr score_;
};

}  // namespace treadle::detail

namespace treadle::graph::attn::score_modifiers {

using detail::GraphPtr;

inline float get_negative_inf_value() { return -std::numeric_limits<float>::infinity(); }

inline TensorPtr bias(const GraphPtr& graph, const TensorPtr& score, const TensorPtr& addend) {
  return graph->pointwise(score, addend, detail::pointwise(PointwiseMode_t::ADD));
}

/// Keeps the keys that are less than `left_bound` before the diagonal and at most `right_bound` after it. For
/// BOTTOM_RIGHT, the lengths are the two tensors where they are given, and else the two numbers.
inline TensorPtr sliding_window_mask(const GraphPtr& graph, TensorPtr score, DiagonalAlignment_t alignment,
                                     std::optional<int64_t> left_bound, std::optional<int64_t> right_bound,
                                     int64_t query_count, int64_t key_count, const TensorPtr& seq_len_q,
                                     const TensorPtr& seq_len_kv) {
  if (!left_bound && !right_bound) return score;
  const auto number = [](int64_t value) { return detail::new_tensor(static_cast<int32_t>(value)); };
  const detail::Positions positions(graph, score);
  TensorPtr past_diagonal = positions.subtract(positions.key(), positions.query());
  if (alignment == DiagonalAlignment_t::BOTTOM_RIGHT) {
    const TensorPtr shift =
        positions.subtract(seq_len_kv ? seq_len_kv : number(key_count), seq_len_q ? seq_len_q : number(query_count));
    past_diagonal = positions.subtract(past_diagonal, shift);
  }
  if (left_bound) score = positions.keep_where_less(score, number(-*left_bound), past_diagonal);
  if (right_bound) score = positions.keep_where_less(score, past_diagonal, number(*right_bound + 1));
  return score;
}

inline TensorPtr causal_mask(const GraphPtr& graph, const TensorPtr& score) {
  return sliding_window_mask(graph, score, DiagonalAlignment_t::TOP_LEFT, {}, 0, 0, 0, nullptr, nullptr);
}

inline TensorPtr causal_mask_bottom_right(const GraphPtr& graph, const TensorPtr& score, int64_t query_count,
                                          int64_t key_count, const TensorPtr& seq_len_q, const TensorPtr& seq_len_kv) {
  return sliding_window_mask(graph, score, DiagonalAlignment_t::BOTTOM_RIGHT, {}, 0, query_count, key_count, seq_len_q,
                             seq_len_kv);
}

/// The keys' lengths come first.
inline TensorPtr padding_mask(const GraphPtr& graph, const TensorPtr& score, const TensorPtr& seq_len_kv,
                              const TensorPtr& seq_len_q) {
  const detail::Positions positions(graph, score);
  return positions.keep_where_less(positions.keep_where_less(score, positions.key(), seq_len_kv), positions.query(),
                                   seq_len_q);
}

/// Adds slope * (key - query). It makes the fp32 tensor of slopes, one for each head, whose buffer the caller gives.
inline TensorPtr alibi_mask(const GraphPtr& graph, const TensorPtr& score, TensorPtr& slopes, int64_t heads,
                            int64_t& slopes_bytes) {
  slopes = graph->tensor(
      Tensor_attributes().set_dim({1, heads, 1, 1}).set_stride({heads, 1, 1, 1}).set_data_type(DataType_t::FLOAT));
  slopes_bytes = heads * static_cast<int64_t>(sizeof(float));
  const detail::Positions positions(graph, score);
  const TensorPtr distance = positions.subtract(positions.key(), positions.query());
  return bias(graph, score, graph->pointwise(distance, slopes, detail::pointwise(PointwiseMode_t::MUL)));
}

/// cap * tanh(score / cap). One object serves as both callbacks of a backward pass.
class Softcap {
 public:
  TensorPtr forward(const GraphPtr& graph, const TensorPtr& score, const TensorPtr& cap) {
    scaled_ = graph->pointwise(score, cap, detail::pointwise(PointwiseMode_t::DIV));
    const TensorPtr squashed = graph->pointwise(scaled_, detail::pointwise(PointwiseMode_t::TANH_FWD));
    return graph->pointwise(squashed, cap, detail::pointwise(PointwiseMode_t::MUL));
  }
  /// The cap's two factors cancel.
  TensorPtr backward(const GraphPtr& graph, const TensorPtr& gradient, const TensorPtr& /*cap*/) const {
    return graph->pointwise(gradient, scaled_, detail::pointwise(PointwiseMode_t::TANH_BWD));
  }

 private:
  TensorPtr scaled_;
};

}  // namespace treadle::graph::attn::score_modifiers
