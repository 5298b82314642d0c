// Attention and scores over lists of keys on the CPU, one list at a time. Every sum has a fixed order.
#include "graph/anchors/listed.h"

#include <algorithm>
#include <cmath>

#include "engines/cpu/attention_call.h"
#include "engines/engine.h"
#include "support/parallel.h"

namespace treadle::cpu {
namespace {

using Column = Eigen::VectorXf;

/// One query's list for one head of K. The rows of its scores are the query heads, and the columns the keys that count.
class List {
 public:
  List(const AttentionCall& call, const Addresses& addresses, const Attention& attention, const KeyLists& lists,
       int batch, int key_head, int query)
      : call_(call),
        addresses_(addresses),
        heads_(static_cast<int>(attention.heads_per_group())),
        batch_(batch),
        key_head_(key_head),
        query_(query) {
    const auto integer = [&](const TokenTensor& tensor, int64_t entry) {
      return call.integer(tensor.view, offset_in(tensor) + entry * tensor.view.strides[kFeatureAxis]);
    };
    const int64_t limit = call.visibility(batch).keys_of({query, query + 1}).size();
    const int64_t entries = lists.counts ? std::min(integer(*lists.counts, 0), lists.entries) : lists.entries;
    for (int entry = 0; entry < entries; ++entry) {
      const int64_t first = (lists.indices ? integer(*lists.indices, entry) : entry) * lists.block_size;
      for (int64_t key = first; first >= 0 && key < std::min(first + lists.block_size, limit); ++key) {
        keys.push_back(static_cast<int>(key));
        entries_of_keys.push_back(entry);
      }
    }
  }

  int first_head() const { return key_head_ * heads_; }

  Matrix read_heads(const TokenTensor& tensor) const {
    return read(tensor, heads_, [&](int row) { return call_.row_offset(tensor, batch_, first_head() + row, query_); });
  }
  Matrix read_keys(const TokenTensor& tensor) const {
    return read(tensor, std::ssize(keys),
                [&](int row) { return call_.row_offset(tensor, batch_, key_head_, keys[row]); });
  }
  /// Of a tensor that has a row for each list.
  Matrix read_own(const TokenTensor& tensor) const {
    return read(tensor, 1, [&](int) { return offset_in(tensor); });
  }

  void write_heads(const TokenTensor& tensor, const Matrix& rows) const {
    for (int row = 0; row < heads_; ++row) call_.write(tensor, batch_, first_head() + row, query_, rows.row(row));
  }

  Matrix products(const Matrix& q, const Matrix& k) const { return q * k.transpose() * call_.scalars().score_scale; }

  std::vector<int> keys, entries_of_keys;

 private:
  int64_t offset_in(const TokenTensor& tensor) const { return call_.row_offset(tensor, batch_, key_head_, query_); }

  Matrix read(const TokenTensor& tensor, int64_t count, const std::function<int64_t(int)>& offset_of) const {
    const View& view = tensor.view;
    Matrix rows(count, tensor.features());
    for (int row = 0; row < count; ++row) {
      read_widened(view.dtype, addresses_[view.address()], offset_of(row), view.strides[kFeatureAxis], rows.cols(),
                   rows.row(row).data());
    }
    return rows;
  }

  const AttentionCall& call_;
  const Addresses& addresses_;
  int heads_, batch_, key_head_, query_;
};

/// Calls `work(call, list, batch, key head, query)` on all threads.
template <class Listed, class Work>
void for_each_list(const Listed& anchor, const Addresses& addresses, Work work) {
  const Attention& attention = anchor.attention;
  for_each_block(attention, addresses, attention.k.heads(), attention.queries.capacity,
                 [&](AttentionCall& call, int batch, int head, Range queries) {
                   for (int query = queries.begin; query < std::min(queries.end, call.visibility(batch).queries);
                        ++query)
                     work(call, List(call, addresses, attention, anchor.lists, batch, head, query), batch, head, query);
                 });
}

/// `exponentiate` for any number of columns.
Matrix exponentials(Matrix values, const Column& references) {
  for (int64_t first = 0; first < values.cols(); first += kKeyBlock) {
    auto columns = values.middleCols(first, std::min<int64_t>(kKeyBlock, values.cols() - first));
    Matrix block = columns;
    exponentiate(block, references);
    columns = block;
  }
  return values;
}

void attend(const AttentionForward& attention, const AttentionCall& call, const List& list) {
  Matrix scores = list.products(list.read_heads(attention.q), list.read_keys(attention.k));
  Column sinks = Column::Constant(scores.rows(), -kInfinity);
  for (int row = 0; attention.sink && row < sinks.size(); ++row)
    sinks[row] = call.element(*attention.sink, {0, list.first_head() + row});
  const Column largest = list.keys.empty() ? sinks : Column(sinks.cwiseMax(scores.rowwise().maxCoeff()));
  const Column references = (largest.array() == -kInfinity).select(0, largest);
  scores = exponentials(std::move(scores), references);
  const Column sums = scores.rowwise().sum() + exponentials(sinks, references);
  const Column factors = (sums.array() == 0).select(0, sums.cwiseInverse());
  list.write_heads(attention.o, factors.asDiagonal() * (scores * list.read_keys(attention.v)));
  if (attention.stats) list.write_heads(*attention.stats, references.array() + sums.array().log());
  if (attention.score_max) list.write_heads(*attention.score_max, largest);
  if (attention.score_sum_exp) list.write_heads(*attention.score_sum_exp, sums);
}

/// The probabilities, or the indexer's products that are not negative.
Matrix activations(Weighting weighting, Matrix products, const Column& terms) {
  if (weighting == Weighting::kIndexer) return (products.array() < 0).select(0, products);
  return exponentials(std::move(products), (terms.array() == -kInfinity).select(kInfinity, terms));
}

Matrix score(const ListedScores& anchor, const List& list) {
  const bool is_indexer = anchor.weighting == Weighting::kIndexer;
  const Column terms = list.read_heads(anchor.row_terms);
  const Matrix products = list.products(list.read_heads(anchor.attention.q), list.read_keys(anchor.attention.k));
  const Column weights = is_indexer ? terms : Column::Ones(terms.size());
  const Column sums = activations(anchor.weighting, products, terms).transpose() * weights;
  Matrix scores = Matrix::Constant(1, anchor.lists.entries, is_indexer ? -kInfinity : 0);
  for (int column = 0; column < sums.size(); ++column) scores(0, list.entries_of_keys[column]) = sums[column];
  return scores;
}

/// Writes the query's gradients, and adds to those of its keys.
void differentiate(const ListedBackward& anchor, const List& list, float scale, Matrix& d_k, Matrix& d_v) {
  const Matrix q = list.read_heads(anchor.attention.q);
  const Matrix k = list.read_keys(anchor.attention.k);
  const Column terms = list.read_heads(anchor.row_terms);
  const Matrix active = activations(anchor.weighting, list.products(q, k), terms);
  const auto add_rows = [&](Matrix& sums, const Matrix& rows) {
    for (int row = 0; row < rows.rows(); ++row) sums.row(list.keys[row]).head(rows.cols()) += rows.row(row);
  };
  Matrix of_products;
  if (anchor.d_o && anchor.deltas) {
    const Matrix d_o = list.read_heads(*anchor.d_o);
    const Column deltas = list.read_heads(*anchor.deltas);
    const Matrix of_probabilities = d_o * list.read_keys(anchor.attention.v).transpose();
    of_products = active.cwiseProduct(of_probabilities.colwise() - deltas) * scale;
    add_rows(anchor.d_v ? d_v : d_k, active.transpose() * d_o);
  } else if (anchor.d_scores && anchor.d_row_terms) {
    const Column upstream = list.read_own(*anchor.d_scores)(0, list.entries_of_keys);
    of_products = (active.array() > 0).select(terms * upstream.transpose() * scale, 0);
    list.write_heads(*anchor.d_row_terms, active * upstream);
  }
  list.write_heads(anchor.d_q, of_products * k);
  add_rows(d_k, of_products.transpose() * q);
}

void run(const ListedForward& anchor, const Addresses& addresses) {
  for_each_list(anchor, addresses, [&](const AttentionCall& call, const List& list, int, int, int) {
    attend(anchor.attention, call, list);
  });
}

void run(const ListedScores& anchor, const Addresses& addresses) {
  for_each_list(anchor, addresses, [&](const AttentionCall& call, const List& list, int batch, int head, int query) {
    call.write(anchor.scores, batch, head, query, score(anchor, list));
  });
}

void run(const ListedBackward& anchor, const Addresses& addresses) {
  const Attention& attention = anchor.attention;
  parallel_for(attention.batches() * attention.k.heads(), 1, [&](int64_t begin, int64_t end) {
    const AttentionCall call(attention, addresses);
    for (int64_t index = begin; index < end; ++index) {
      const auto batch = static_cast<int>(index / attention.k.heads());
      const auto head = static_cast<int>(index % attention.k.heads());
      const Visibility visible = call.visibility(batch);
      const int64_t rows = anchor.d_k.offsets ? visible.keys : attention.keys.capacity;
      Matrix d_k = Matrix::Zero(rows, attention.k.features());
      Matrix d_v = Matrix::Zero(anchor.d_v ? rows : 0, attention.v.features());
      for (int query = 0; query < visible.queries; ++query) {
        differentiate(anchor, List(call, addresses, attention, anchor.lists, batch, head, query),
                      call.scalars().score_scale, d_k, d_v);
      }
      call.write(anchor.d_k, batch, head, 0, d_k);
      if (anchor.d_v) call.write(*anchor.d_v, batch, head, 0, d_v);
    }
  });
}

template <class Listed>
Offer offer_for(const Listed* anchor) {
  return {{{.emit = [anchor] {
    return std::vector<Action>{HostCall([anchor](const Addresses& addresses) { run(*anchor, addresses); })};
  }}}};
}

Offer offer(const Step& step, const Target& /*target*/) {
  if (const auto* forward = step.anchor<ListedForward>()) return offer_for(forward);
  if (const auto* scores = step.anchor<ListedScores>()) return offer_for(scores);
  if (const auto* backward = step.anchor<ListedBackward>()) return offer_for(backward);
  return {};
}

}  // namespace
}  // namespace treadle::cpu

namespace treadle {

extern const Engine kCpuListed{"cpu_sparse_attention", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
