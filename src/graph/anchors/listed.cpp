#include "graph/anchors/listed.h"

#include "support/format.h"

namespace treadle {
namespace {

/// Leaves out the tensors' offsets, which are those of Q or K.
std::vector<BufferId> with(std::vector<BufferId> buffers, std::initializer_list<std::optional<TokenTensor>> tensors) {
  for (const auto& tensor : tensors) {
    if (tensor) buffers.push_back(tensor->view.buffer);
  }
  return buffers;
}

std::string described(std::string_view what, const Attention& attention, const KeyLists& lists) {
  return format("{} of {} {} on lists of {} x {} keys in {} heads", what, name_of(attention.q.view.dtype),
                attention.q.view.dims, lists.entries, lists.block_size, attention.k.heads());
}

}  // namespace

std::string ListedForward::describe() const { return described("attention", attention, lists); }

std::vector<BufferId> ListedForward::reads() const { return with(attention.reads(), {lists.indices, lists.counts}); }

std::vector<BufferId> ListedWithTerms::reads() const {
  return with(attention.reads(), {lists.indices, lists.counts, row_terms});
}

std::string ListedScores::describe() const { return described("scores", attention, lists); }

std::string ListedBackward::describe() const {
  return described(d_o ? "gradients of attention" : "gradients of scores", attention, lists);
}

std::vector<BufferId> ListedBackward::reads() const { return with(ListedWithTerms::reads(), {d_o, deltas, d_scores}); }

std::vector<BufferId> ListedBackward::writes() const { return with({}, {d_q, d_k, d_v, d_row_terms}); }

}  // namespace treadle
