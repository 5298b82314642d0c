// Attention and its gradients on the CPU, a tile of scores at a time. Every sum has a fixed order.
#include <cmath>
#include <mutex>
#include <numbers>

#include "engines/cpu/attention_call.h"
#include "engines/engine.h"
#include "kernels/attention/silu.h"

namespace treadle {
namespace cpu {
namespace {

using Column = Eigen::VectorXf;

Range clipped(Range range, int length) { return {range.begin, std::max(range.begin, std::min(range.end, length))}; }

/// Calls `visit` on the parts of `range` that lie in one block.
template <class Visit>
void for_each_part(const Attention& anchor, Range range, Visit visit) {
  const int block = block_of(anchor);
  for (int first = range.begin; first < range.end; first = (first / block + 1) * block) {
    visit(Range{first, std::min((first / block + 1) * block, range.end)});
  }
}

/// Replaces each score by SiLU of it, and keeps the slopes if there is a place for them.
void apply_silu(Matrix& scores, Matrix* slopes = nullptr) {
  if (slopes != nullptr) slopes->resizeLike(scores);
  for (Eigen::Index i = 0; i < scores.size(); ++i) {
    const auto silu = kernels::attention::Silu::of(scores(i), std::exp(-scores(i)));
    scores(i) = silu.value;
    if (slopes != nullptr) (*slopes)(i) = silu.slope;
  }
}

/// The largest of some magnitudes that several threads find.
class Amax {
 public:
  void add(float magnitude) {
    const std::scoped_lock lock(mutex_);
    largest_ = std::max(largest_, magnitude);
  }

  void store(const std::optional<View>& view, const Addresses& addresses) const {
    if (view) std::memcpy(addresses[view->address()], &largest_, sizeof(largest_));
  }

 private:
  std::mutex mutex_;
  float largest_ = 0;
};

/// exp(from - to) for maxima that may both be -inf.
float decay(float from, float to) { return from == to ? 1 : std::exp(from - to); }

class Forward {
 public:
  Forward(const AttentionForward& anchor, const Addresses& addresses) : anchor_(anchor), addresses_(addresses) {}

  void run() {
    AttentionCall(anchor_, addresses_).dump_dropout();
    for_each_block(anchor_, addresses_, anchor_.heads(), anchor_.queries.capacity,
                   [&](AttentionCall& call, int batch, int head, Range rows) { run_block(call, batch, head, rows); });
    probability_amax_.store(anchor_.probability_amax, addresses_);
    output_amax_.store(anchor_.output_amax, addresses_);
  }

 private:
  bool keeps(const AttentionCall& call, const ScoreTile& tile) const {
    if (!anchor_.block_mask) return call.kind_of(tile) != BlockKind::kEmpty;
    const int column = tile.keys.begin / kKeyBlock;
    const float byte =
        call.element(*anchor_.block_mask, {tile.batch, tile.head, tile.queries.begin / kQueryBlock, column / 8});
    return (static_cast<int>(byte) >> column % 8 & 1) != 0;
  }

  void run_block(AttentionCall& call, int batch, int head, Range rows) {
    const Visibility visible = call.visibility(batch);
    call.pad(anchor_.o, batch, head, rows, visible.queries, 0);
    if (anchor_.stats) call.pad(*anchor_.stats, batch, head, rows, visible.queries, -kInfinity);
    if (anchor_.score_max) call.pad(*anchor_.score_max, batch, head, rows, visible.queries, -kInfinity);
    if (anchor_.score_sum_exp) call.pad(*anchor_.score_sum_exp, batch, head, rows, visible.queries, 0);
    ScoreTile tile{batch, head, clipped(rows, visible.queries), {}, visible};
    const int count = tile.queries.size();
    if (count == 0) return;

    Matrix q, k, v, scores;
    call.read(anchor_.q, batch, head, tile.queries, q);
    Matrix sums = Matrix::Zero(count, anchor_.v.features());
    Column largest = Column::Constant(count, -kInfinity);
    Column total = Column::Zero(count);
    for_each_part(anchor_, visible.keys_of(tile.queries), [&](Range keys) {
      tile.keys = keys;
      if (!keeps(call, tile)) return;
      call.read_for_query_head(anchor_.k, tile, k);
      call.read_for_query_head(anchor_.v, tile, v);
      scores.noalias() = call.scalars().score_scale * (q * k.transpose());
      call.score(tile, scores);
      if (anchor_.has_softmax) {
        const Column larger = largest.cwiseMax(scores.rowwise().maxCoeff());
        const Column decays = largest.binaryExpr(larger, &decay);
        largest = larger;
        exponentiate(scores, (larger.array() == -kInfinity).select(0, larger));
        total = total.cwiseProduct(decays) + scores.rowwise().sum();
        sums = decays.asDiagonal() * sums;
      } else {
        apply_silu(scores);
      }
      call.weigh(tile, scores);
      sums.noalias() += scores * v;
    });
    if (!anchor_.has_softmax) total.setOnes();
    finish(call, tile, largest, total, sums);
  }

  void finish(const AttentionCall& call, const ScoreTile& tile, Column& largest, Column& total, Matrix& sums) {
    const float sink = anchor_.sink ? call.element(*anchor_.sink, {0, tile.head}) : -kInfinity;
    float probability_amax = 0;
    for (int row = 0; row < sums.rows(); ++row) {
      const float larger = std::max(largest[row], sink);
      const float weight = total[row] == 0 ? 0 : decay(largest[row], larger);
      total[row] = total[row] * weight + (sink == -kInfinity ? 0 : decay(sink, larger));
      largest[row] = larger;
      const float factor = total[row] == 0 ? 0 : weight / total[row];
      probability_amax = std::max(probability_amax, factor);
      sums.row(row) *= factor * call.scalars().kept_scale;
    }
    probability_amax_.add(probability_amax);
    if (anchor_.output_amax) output_amax_.add(sums.cwiseAbs().maxCoeff());
    const auto write = [&](const std::optional<TokenTensor>& tensor, const Matrix& rows) {
      if (tensor) call.write(*tensor, tile.batch, tile.head, tile.queries.begin, rows);
    };
    const float stats_factor = anchor_.stats_use_log2 ? std::numbers::log2e_v<float> : 1;
    call.write(anchor_.o, tile.batch, tile.head, tile.queries.begin, sums * call.scalars().output_scale);
    write(anchor_.stats, (largest + total.unaryExpr([](float sum) { return std::log(sum); })) * stats_factor);
    write(anchor_.score_max, largest);
    write(anchor_.score_sum_exp, total);
  }

  const AttentionForward& anchor_;
  const Addresses& addresses_;
  Amax probability_amax_, output_amax_;
};

/// The gradients of one tile after another.
class TileGradients {
 public:
  TileGradients(const AttentionBackward& anchor, const Addresses& addresses, AttentionCall& call)
      : anchor_(anchor), call_(call) {
    if (anchor.score_gradient) function_.emplace(*anchor.score_gradient, addresses, kKeyBlock);
  }

  void read_queries(const ScoreTile& tile) {
    call_.read(anchor_.q, tile.batch, tile.head, tile.queries, q);
    call_.read(anchor_.d_o, tile.batch, tile.head, tile.queries, d_o);
    if (!anchor_.has_softmax) return;
    call_.read(anchor_.o, tile.batch, tile.head, tile.queries, rows_);
    deltas = rows_.cwiseProduct(d_o).rowwise().sum();
    call_.read(anchor_.stats, tile.batch, tile.head, tile.queries, rows_);
    stats = (rows_.array() == -kInfinity).select(kInfinity, rows_).col(0);
    if (!anchor_.d_stats) return;
    call_.read(*anchor_.d_stats, tile.batch, tile.head, tile.queries, rows_);
    deltas -= (stats.array() == kInfinity).select(0, rows_.col(0));
  }

  void compute(const ScoreTile& tile, bool writes_d_score) {
    call_.read_for_query_head(anchor_.k, tile, k);
    call_.read_for_query_head(anchor_.v, tile, rows_);
    products_.noalias() = call_.scalars().score_scale * (q * k.transpose());
    probabilities_ = products_;
    call_.score(tile, probabilities_);
    if (anchor_.has_softmax) {
      exponentiate(probabilities_, stats);
    } else {
      apply_silu(probabilities_, &slopes_);
    }
    kept = probabilities_ * call_.scalars().kept_scale;
    call_.weigh(tile, kept);
    d_s.noalias() = d_o * rows_.transpose();
    if (anchor_.has_softmax) {
      d_s = kept.cwiseProduct(d_s) - deltas.asDiagonal() * probabilities_;
    } else {
      d_s = slopes_.cwiseProduct(d_s) * call_.scalars().kept_scale;
      call_.weigh(tile, d_s);
    }
    if (writes_d_score && anchor_.sums_d_score) {
      call_.add(anchor_.d_score->view, tile, d_s);
    } else if (writes_d_score) {
      call_.write(*anchor_.d_score, tile.batch, tile.head, tile.queries.begin, d_s, tile.keys.begin);
    }
    if (function_) {
      AttentionCall::evaluate(*function_, tile, {&products_, &d_s}, d_s);
      d_s = ((anchor_.has_softmax ? probabilities_ : slopes_).array() == 0).select(0, d_s);
    }
    const auto& scalars = call_.scalars();
    if (anchor_.score_gradient_amax) amax = d_s.cwiseAbs().maxCoeff() * std::abs(scalars.score_scale);
    round_through(anchor_.rounding.probabilities, scalars.probability_scale / scalars.kept_scale, kept);
    round_through(anchor_.rounding.gradients, scalars.gradient_scale, d_s);
  }

  Matrix q, d_o, k;
  Column stats;  ///< +inf for a row with no keys.
  Column deltas;
  Matrix kept;     ///< The probabilities after dropout.
  Matrix d_s;      ///< The gradient of the scaled products.
  float amax = 0;  ///< Of the gradient of the products, before any rounding.

 private:
  const AttentionBackward& anchor_;
  AttentionCall& call_;
  std::optional<Evaluator> function_;
  Matrix rows_, products_, probabilities_, slopes_;
};

/// As for_each_block, but one thread takes all the blocks of queries that add to the same part of `d_score`, in order.
template <class Work>
void for_each_query_block(const AttentionBackward& anchor, const Addresses& addresses, Work work) {
  const Dims dims = anchor.score_dims();
  const auto share = [&](int axis, Range own) {
    if (!anchor.sums_d_score || anchor.d_score->view.strides[axis] != 0) return own;
    return Range{0, own.begin == 0 ? static_cast<int>(dims[axis]) : 0};
  };
  for_each_block(anchor, addresses, anchor.heads(), anchor.queries.capacity,
                 [&](AttentionCall& call, int own_batch, int own_head, Range own_rows) {
                   const Range batches = share(kBatchAxis, {own_batch, own_batch + 1});
                   const Range heads = share(kHeadAxis, {own_head, own_head + 1});
                   for (int batch = batches.begin; batch < batches.end; ++batch) {
                     for (int head = heads.begin; head < heads.end; ++head)
                       for_each_part(anchor, share(kTokenAxis, own_rows),
                                     [&](Range rows) { work(call, batch, head, rows); });
                   }
                 });
}

void run_for_queries(const AttentionBackward& anchor, const Addresses& addresses) {
  Amax amax;
  for_each_query_block(anchor, addresses, [&](AttentionCall& call, int batch, int head, Range rows) {
    const Visibility visible = call.visibility(batch);
    call.pad(anchor.d_q, batch, head, rows, visible.queries, 0);
    if (anchor.d_sink) call.pad(*anchor.d_sink, batch, head, rows, visible.queries, 0);
    ScoreTile tile{batch, head, clipped(rows, visible.queries), {}, visible};
    if (tile.queries.size() == 0) return;
    TileGradients gradients(anchor, addresses, call);
    gradients.read_queries(tile);
    Matrix sums = Matrix::Zero(tile.queries.size(), anchor.q.features());
    for_each_part(anchor, visible.keys_of(tile.queries), [&](Range keys) {
      tile.keys = keys;
      if (call.kind_of(tile) == BlockKind::kEmpty) return;
      gradients.compute(tile, anchor.d_score.has_value());
      sums.noalias() += gradients.d_s * gradients.k;
      if (anchor.score_gradient_amax) amax.add(gradients.amax);
    });
    call.write(anchor.d_q, batch, head, rows.begin, sums * call.scalars().score_scale);
    if (!anchor.d_sink) return;
    const float sink = call.element(*anchor.sink, {0, head});
    const Column shares = gradients.stats.unaryExpr([&](float stats) { return -std::exp(sink - stats); });
    call.write(*anchor.d_sink, batch, head, rows.begin, shares.cwiseProduct(gradients.deltas));
  });
  amax.store(anchor.score_gradient_amax, addresses);
}

/// For dK, dV or both, whichever have this many heads.
void run_for_keys(const AttentionBackward& anchor, const Addresses& addresses, int64_t heads) {
  const bool for_keys = anchor.d_k.heads() == heads;
  const bool for_values = anchor.d_v.heads() == heads;
  const auto group = static_cast<int>(anchor.heads() / heads);
  for_each_block(anchor, addresses, heads, anchor.keys.capacity,
                 [&](AttentionCall& call, int batch, int head, Range rows) {
                   const Visibility visible = call.visibility(batch);
                   ScoreTile tile{batch, 0, {}, clipped(rows, visible.keys), visible};
                   Matrix d_k = Matrix::Zero(tile.keys.size(), anchor.k.features());
                   Matrix d_v = Matrix::Zero(tile.keys.size(), anchor.v.features());
                   TileGradients gradients(anchor, addresses, call);
                   for (tile.head = head * group; tile.head < (head + 1) * group && tile.keys.size() > 0; ++tile.head) {
                     for_each_part(anchor, visible.transposed().keys_of(tile.keys), [&](Range queries) {
                       tile.queries = queries;
                       if (call.kind_of(tile) == BlockKind::kEmpty) return;
                       gradients.read_queries(tile);
                       gradients.compute(tile, false);
                       if (for_keys) d_k.noalias() += gradients.d_s.transpose() * gradients.q;
                       if (for_values) d_v.noalias() += gradients.kept.transpose() * gradients.d_o;
                     });
                   }
                   const auto write = [&](const TokenTensor& tensor, const Matrix& sums) {
                     call.write(tensor, batch, head, rows.begin, sums);
                     call.pad(tensor, batch, head, rows, visible.keys, 0);
                   };
                   if (for_keys) write(anchor.d_k, d_k * call.scalars().score_scale);
                   if (for_values) write(anchor.d_v, d_v);
                 });
}

void run(const AttentionForward& anchor, const Addresses& addresses) { Forward(anchor, addresses).run(); }

void run(const AttentionBackward& anchor, const Addresses& addresses) {
  AttentionCall(anchor, addresses).dump_dropout();
  run_for_queries(anchor, addresses);
  run_for_keys(anchor, addresses, anchor.d_k.heads());
  if (anchor.d_v.heads() != anchor.d_k.heads()) run_for_keys(anchor, addresses, anchor.d_v.heads());
}

template <class Pass>
Offer offer_pass(const Pass& anchor) {
  const auto emit = [&anchor] {
    return std::vector<Action>{HostCall([&anchor](const Addresses& addresses) { run(anchor, addresses); })};
  };
  return {{{.name = "blockwise", .emit = emit}}};
}

Offer offer(const Step& step, const Target& /*target*/) {
  if (const auto* forward = step.anchor<AttentionForward>()) return offer_pass(*forward);
  if (const auto* backward = step.anchor<AttentionBackward>()) return offer_pass(*backward);
  return {};
}

}  // namespace
}  // namespace cpu

extern const Engine kCpuAttention{"cpu_attention", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
