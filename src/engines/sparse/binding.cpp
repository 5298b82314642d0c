#include "engines/sparse/binding.h"

namespace treadle::attention::listed {
namespace {

template <class Params>
void fill_terms(Binder& binder, Params& member, const ListedWithTerms& anchor) {
  binder.fill(static_cast<device::Problem&>(member), anchor.attention);
  fill(binder, member.lists, anchor.attention, anchor.lists);
  binder.fill(member.row_terms, anchor.row_terms);
}

}  // namespace

void fill(Binder& binder, gpu::Lists& member, const Attention& attention, const KeyLists& lists) {
  binder.fill(member.indices, lists.indices);
  binder.fill(member.counts, lists.counts);
  binder.fill(member.keys, attention.keys);
  member.block = kernels::Divisor::of(lists.block_size);
  member.entries = static_cast<int>(lists.entries);
  member.packed_queries = static_cast<int>(lists.packed_queries);
  member.band = attention.band;
}

void fill(Binder& binder, gpu::ListScores& member, const ListedScores& anchor) {
  fill_terms(binder, member, anchor);
  binder.fill(member.scores, anchor.scores);
}

void fill(Binder& binder, gpu::ListBackward& member, const ListedBackward& anchor) {
  fill_terms(binder, member, anchor);
  binder.fill(member.d_o, anchor.d_o);
  binder.fill(member.deltas, anchor.deltas);
  binder.fill(member.d_scores, anchor.d_scores);
  binder.fill(member.d_q, anchor.d_q);
  binder.fill(member.d_k, anchor.d_k);
  binder.fill(member.d_v, anchor.d_v);
  binder.fill(member.d_row_terms, anchor.d_row_terms);
}

std::string_view spelling_of(Weighting weighting) {
  return weighting == Weighting::kIndexer ? "Weighting::kIndexer" : "Weighting::kSoftmax";
}

KernelCall call_of(std::string_view name, std::string_view header, std::string_view kernel, StructWriter config,
                   const Attention& attention, const Binder& binder, Launch launch) {
  const Functions functions{.scalars = &attention.scalars};
  launch.arguments = functions.appended_to(binder.arguments());
  return {kernel_source(name, format("sparse/{}", header),
                        format("namespace attention::listed {{\n{}}}\n", functions.source(config)),
                        format("attention::listed::{}<attention::listed::Config>", kernel)),
          std::move(launch)};
}

int64_t query_runs(const Attention& attention, const KeyLists& lists, int64_t size) {
  const int64_t batches = attention.batches();
  return attention.k.heads() * (lists.packed_queries > 0 ? batches + lists.packed_queries / size
                                                         : batches * ceil_div(attention.queries.capacity, size));
}

int64_t head_tiles(const Attention& attention, const KeyLists& lists, int64_t rows) {
  return query_runs(attention, lists, 1) * ceil_div(attention.heads_per_group(), rows);
}

}  // namespace treadle::attention::listed
