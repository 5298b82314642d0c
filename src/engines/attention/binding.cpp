#include "engines/attention/binding.h"

#include <algorithm>
#include <numbers>

namespace treadle::attention {
namespace {

int element_bytes(const View& view) { return static_cast<int>(treadle::bytes_of(view.dtype)); }

KernelCall dropout_dump_call(const Attention& anchor) {
  device::DropoutDumpProblem params{};
  Binder binder(params);
  binder.fill(static_cast<device::Problem&>(params), anchor);
  binder.fill(params.dump, anchor.dropout_dump);
  const Functions functions{.scalars = &anchor.scalars};
  StructWriter config("Config");
  return {source_of("attention_dropout_dump", "dropout_dump.cuh", "DropoutDump", functions.source(config)),
          {.blocks = anchor.batches() * anchor.heads() * anchor.queries.capacity,
           .threads = device::DropoutDumpProblem::kThreads,
           .arguments = functions.appended_to(binder.arguments())}};
}

}  // namespace

void Binder::fill(device::Tokens& member, const TokenTensor& tensor, int alignment) {
  const Dims& strides = tensor.view.strides;
  point(member.data, tensor.view.address(), std::max(alignment, element_bytes(tensor.view)));
  member.batch_stride = tensor.offsets ? tensor.offset_multiplier : strides[kBatchAxis];
  member.head_stride = strides[kHeadAxis];
  member.token_stride = strides[kTokenAxis];
  member.feature_stride = strides[kFeatureAxis];
  if (!tensor.offsets) return;
  point(member.offsets, tensor.offsets->address(), element_bytes(*tensor.offsets));
  member.offset_stride = static_cast<int>(tensor.offsets->strides[0]);
  member.has_wide_offsets = tensor.offsets->dtype == Dtype::kInt64;
}

void Binder::fill(device::Tokens& member, const std::optional<TokenTensor>& tensor) {
  if (tensor) fill(member, *tensor);
}

void Binder::fill(device::KeyTokens& member, const TokenTensor& tensor, int64_t query_heads, int alignment) {
  fill(static_cast<device::Tokens&>(member), tensor, alignment);
  member.group = static_cast<int>(query_heads / tensor.heads());
  if (!tensor.page_table) return;
  fill(member.table, *tensor.page_table);
  member.page_size = static_cast<int>(tensor.view.dims[kTokenAxis]);
}

void Binder::fill(device::Lengths& member, const SequenceLengths& lengths) {
  member.capacity = static_cast<int>(lengths.capacity);
  if (!lengths.values) return;
  point(member.values, lengths.values->address(), sizeof(int));
  member.stride = static_cast<int>(lengths.values->strides[0]);
  member.is_cumulative = lengths.is_cumulative;
}

void Binder::fill(device::Problem& member, const Attention& anchor) {
  fill(member.q, anchor.q);
  fill(member.k, anchor.k, anchor.heads());
  fill(member.v, anchor.v, anchor.heads());
  fill(member.queries, anchor.queries);
  fill(member.keys, anchor.keys);
  member.band = anchor.band;
  member.batches = static_cast<int>(anchor.batches());
  member.heads = static_cast<int>(anchor.heads());
  member.features = static_cast<int>(anchor.q.features());
  member.value_features = static_cast<int>(anchor.v.features());
  member.dropout = anchor.dropout();
  if (anchor.sink) fill(member.sink, TokenTensor{*anchor.sink});
  if (const auto& map = anchor.block_map) {
    fill(member.block_map, TokenTensor{map->view});
    member.block_map.group = static_cast<int>(anchor.heads_per_map());
    member.block_map.query_block = map->query_block;
    member.block_map.key_block = map->key_block;
  }
  if (const auto& intervals = anchor.key_intervals) {
    fill(member.intervals, TokenTensor{*intervals});
    member.intervals.bounds = static_cast<int>(intervals->dims.back());
  }
}

void Binder::fill(device::ForwardProblem& member, const AttentionForward& anchor) {
  fill(static_cast<device::Problem&>(member), anchor);
  if (anchor.block_mask) fill(member.block_mask, TokenTensor{*anchor.block_mask});
  fill(member.o, anchor.o);
  fill(member.stats, anchor.stats);
  fill(member.score_max, anchor.score_max);
  fill(member.score_sum_exp, anchor.score_sum_exp);
  member.has_row_maxima = anchor.score_max || anchor.score_sum_exp;
  member.stats_factor = anchor.stats_use_log2 ? std::numbers::log2e_v<float> : 1;
  if (anchor.probability_amax) point(member.probability_amax, anchor.probability_amax->address(), sizeof(float));
  if (anchor.output_amax) point(member.output_amax, anchor.output_amax->address(), sizeof(float));
}

void Binder::fill(device::BackwardProblem& member, const AttentionBackward& anchor) {
  fill(static_cast<device::Problem&>(member), anchor);
  fill(member.o, anchor.o);
  fill(member.d_o, anchor.d_o);
  fill(member.stats, anchor.stats);
  fill(member.d_stats, anchor.d_stats);
  fill(member.d_q, anchor.d_q);
  fill(member.d_k, anchor.d_k);
  fill(member.d_v, anchor.d_v);
  fill(member.d_score, anchor.d_score);
  member.sums_d_score = anchor.sums_d_score;
  fill(member.d_sink, anchor.d_sink);
  if (anchor.score_gradient_amax)
    point(member.score_gradient_amax, anchor.score_gradient_amax->address(), sizeof(float));
}

Arguments Binder::arguments() const {
  Arguments arguments = arguments_;
  for (size_t at = 0; at < params_.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &params_[at], sizeof(word));
    arguments.append(word);
  }
  return arguments;
}

KernelSource source_of(std::string_view name, std::string_view header, std::string_view kernel,
                       const std::string& definitions) {
  const std::string_view family = header.starts_with("hopper")     ? "attention::hopper"
                                  : header.starts_with("portable") ? "attention::portable"
                                  : header.starts_with("generic")  ? "attention::generic"
                                                                   : "attention";
  return kernel_source(name, format("attention/{}", header), format("namespace {} {{\n{}}}\n", family, definitions),
                       format("{0}::{1}<{0}::Config>", family, kernel));
}

std::vector<Action> preliminaries(const Attention& anchor) {
  std::vector<Action> actions;
  if (anchor.dropout_dump) actions.emplace_back(dropout_dump_call(anchor));
  const auto clear = [&](const std::optional<View>& amax) {
    if (amax) actions.emplace_back(Fill{amax->address(), 1});
  };
  if (const auto* forward = dynamic_cast<const AttentionForward*>(&anchor)) {
    clear(forward->probability_amax);
    clear(forward->output_amax);
  } else {
    clear(dynamic_cast<const AttentionBackward&>(anchor).score_gradient_amax);
  }
  return actions;
}

Offer with_sums_noted(const AttentionBackward& anchor, Offer offer) {
  if (!anchor.sums_d_score) return offer;
  if (anchor.is_deterministic) return decline("it adds up dBias in no fixed order");
  for (Candidate& candidate : offer.candidates)
    candidate.numerical_notes |= notes_of(NumericalNote_t::NONDETERMINISTIC);
  return offer;
}

double bytes_of(const TokenTensor& tensor, const SequenceLengths& lengths, int64_t batches) {
  return static_cast<double>(batches * lengths.capacity) *
         static_cast<double>(treadle::bytes_of(tensor.view.dtype, tensor.heads() * tensor.features()));
}

}  // namespace treadle::attention
