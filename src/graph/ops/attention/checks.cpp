// The options of the attention ops, and what makes them valid.
#include <algorithm>

#include "graph/ops/attention/common.h"

namespace treadle::sdpa {
namespace {

using kernels::attention::kMaxLength;

void refuse_together(const NodeReader& op, bool clash, std::string_view first, std::string_view second) {
  if (clash) op.fail(Status::INVALID_VALUE, "{} and {} cannot both be given", first, second);
}

void require_together(const NodeReader& op, std::string_view given, std::string_view needed) {
  if (op.has(given) && !op.has(needed)) op.fail(Status::ATTRIBUTE_NOT_SET, "{} needs {} too", given, needed);
}

int64_t key_capacity(const NodeReader& op) {
  if (op.has("max_seq_len_kv")) return op.get<int64_t>("max_seq_len_kv");
  if (!op.has("PAGE_TABLE_K")) return op.dims("K")[kTokenAxis];
  if (!op.has("PAGE_TABLE_V")) return op.dims("V")[kTokenAxis];
  if (op.has("BIAS")) return op.dims("BIAS").back();
  if (op.has("RNG_DUMP") && !op.dims("RNG_DUMP").empty()) return op.dims("RNG_DUMP").back();
  return std::min(op.dims("PAGE_TABLE_K")[kTokenAxis] * op.dims("K")[kTokenAxis],
                  op.dims("PAGE_TABLE_V")[kTokenAxis] * op.dims("V")[kTokenAxis]);
}

void require_extent(const NodeReader& op, std::string_view port, int axis, int64_t extent, std::string_view meaning) {
  if (op.dims(port)[axis] == extent) return;
  op.fail(kMismatch, "{} has {} on axis {}; it must have {}, {}", op.describe(port), op.dims(port)[axis], axis, extent,
          meaning);
}

void require_vector(Inference& op, std::string_view port, int64_t extent) {
  if (!op.has(port)) return;
  op.require_type(port, {DataType::INT32, DataType::INT64});
  if (op.dims(port).empty() || op.dims(port)[0] != extent || volume(op.dims(port)) != extent) {
    op.fail(kMismatch, "{} must have dims [{}, 1, 1, 1]", op.describe(port), extent);
  }
}

void infer_keys_or_values(Inference& op, std::string_view port, std::string_view table, const Dims& scores) {
  const int64_t heads = op.dims(port)[kHeadAxis];
  if (heads == 0 || scores[kHeadAxis] % heads != 0) {
    op.fail(Status::GRAPH_NOT_SUPPORTED, "{} has {} heads, which must divide the {} of {}", op.describe(port), heads,
            scores[kHeadAxis], op.describe("Q"));
  }
  int64_t capacity = op.dims(port)[kTokenAxis];
  if (op.has(table)) {
    op.require_type(table, {DataType::INT32});
    require_extent(op, table, kBatchAxis, scores[kBatchAxis], "the batch size of Q");
    capacity *= op.dims(table)[kTokenAxis];
    if (capacity >= scores.back()) return;
  } else {
    require_extent(op, port, kBatchAxis, scores[kBatchAxis], "the batch size of Q");
    if (capacity == scores.back()) return;
  }
  op.fail(kMismatch, "{} has room for {} keys in a sequence, but the attention is over {}",
          op.describe(op.has(table) ? table : port), capacity, scores.back());
}

void infer_lengths(Inference& op, int64_t batches) {
  for (const char* port : {"SEQ_LEN_Q", "SEQ_LEN_KV"}) require_vector(op, port, batches);
  for (const char* port : {"CU_SEQ_LEN_Q", "CU_SEQ_LEN_KV"}) require_vector(op, port, batches + 1);
  const bool has_queries = op.has("SEQ_LEN_Q") || op.has("CU_SEQ_LEN_Q");
  const bool has_keys = op.has("SEQ_LEN_KV") || op.has("CU_SEQ_LEN_KV");
  if (op.flag("padding_mask") && !has_queries && !has_keys) {
    op.fail(Status::ATTRIBUTE_NOT_SET, "the padding mask needs seq_len_q and seq_len_kv, or at least one of them");
  }
  if ((has_queries || has_keys) && !op.flag("padding_mask") && !op.has("SCORE_MOD")) {
    op.fail(Status::ATTRIBUTE_NOT_SET, "sequence lengths are given, but the padding mask is off");
  }
  if ((op.has("PAGE_TABLE_K") || op.has("PAGE_TABLE_V")) && !has_keys) {
    op.fail(Status::ATTRIBUTE_NOT_SET, "a page table needs seq_len_kv");
  }
  const auto check_ragged = [&](std::initializer_list<const char*> ports, bool has_lengths) {
    for (const char* port : ports) {
      if (!op.has(port) || !op.tensor(port).ragged_offset) continue;
      if (!has_lengths) op.fail(Status::ATTRIBUTE_NOT_SET, "{} is ragged, so it needs lengths", op.describe(port));
      const Tensor& offsets = op.graph().tensors[*op.tensor(port).ragged_offset];
      if (offsets.dims.empty() || offsets.dims[0] != batches + 1) {
        op.fail(kMismatch, "the ragged offsets of {} have dims {}; they must be [{}, 1, 1, 1]", op.describe(port),
                offsets.dims, batches + 1);
      }
    }
  };
  check_ragged({"Q", "O", "dO", "dQ", "Stats", "dStats", "Max", "Sum_exp"}, has_queries);
  check_ragged({"K", "V", "dK", "dV", "PAGE_TABLE_K", "PAGE_TABLE_V"}, has_keys);
}

void require_ranks(const Inference& op) {
  for (const char* port : {"Q", "K", "V", "PAGE_TABLE_K", "PAGE_TABLE_V"}) {
    if (op.has(port)) op.require_rank(port, 4, 4);
  }
}

}  // namespace

std::vector<InputDef> with_common_inputs(std::vector<InputDef> own) {
  return joined(std::move(own),
                {input("ATTN_SCALE").optional().or_number(), input("BIAS").optional(), input("SEQ_LEN_Q").optional(),
                 input("SEQ_LEN_KV").optional(), input("CU_SEQ_LEN_Q").optional(), input("CU_SEQ_LEN_KV").optional(),
                 input("SEED").optional(), input("OFFSET").optional(), input("DROPOUT_MASK").optional(),
                 input("DROPOUT_SCALE").optional(), input("SINK_TOKEN").optional(),
                 input("SCORE_MOD").callback("attention_score"), input("SCORE_MOD_ARGUMENT").optional(),
                 input("BLOCK_MAP").optional(), input("KEY_INTERVALS").optional(),
                 input("MASK_MOD").callback("attention_score"), input("MASK_MOD_ARGUMENT").optional()});
}

std::vector<AttributeDef> with_common_attributes(std::vector<AttributeDef> own) {
  return joined(
      std::move(own),
      {attribute<bool>("alibi_mask"), attribute<bool>("padding_mask"), attribute<bool>("causal_mask"),
       attribute<bool>("causal_mask_bottom_right"), attribute<DiagonalAlignment_t>("diagonal_alignment"),
       attribute<int64_t>("sliding_window_length"), attribute<int64_t>("left_bound"), attribute<int64_t>("right_bound"),
       attribute<double>("dropout_probability"), attribute<int64_t>("max_total_seq_len_q"),
       attribute<int64_t>("max_total_seq_len_kv"), attribute<int64_t>("query_block_size"),
       attribute<int64_t>("key_block_size"), attribute<bool>("zero_padding"), attribute<bool>("deterministic")});
}

std::vector<std::string_view> with_common_setters(const std::vector<std::string_view>& own) {
  return joined({"set_attn_scale(ATTN_SCALE)",
                 "set_bias(BIAS)",
                 "set_alibi_mask(alibi_mask)",
                 "set_padding_mask(padding_mask)",
                 "set_seq_len_q(SEQ_LEN_Q)",
                 "set_seq_len_kv(SEQ_LEN_KV)",
                 "set_cu_seq_len_q(CU_SEQ_LEN_Q)",
                 "set_cu_seq_len_kv(CU_SEQ_LEN_KV)",
                 "set_max_total_seq_len_q(max_total_seq_len_q)",
                 "set_max_total_seq_len_kv(max_total_seq_len_kv)",
                 "set_zero_padding(zero_padding)",
                 "set_diagonal_alignment(diagonal_alignment)",
                 "set_diagonal_band_left_bound(left_bound)",
                 "set_sliding_window_length(left_bound)",
                 "set_diagonal_band_right_bound(right_bound)",
                 ("set_causal_mask(bool value) { if (value) "
                  "set_diagonal_alignment(DiagonalAlignment_t::TOP_LEFT).set_diagonal_band_right_bound(0); }"),
                 ("set_causal_mask_bottom_right(bool value) { if (value) "
                  "set_diagonal_alignment(DiagonalAlignment_t::BOTTOM_RIGHT).set_diagonal_band_right_bound(0); }"),
                 "set_dropout(dropout_probability, SEED, OFFSET)",
                 "set_rng_dump(RNG_DUMP)",
                 "set_score_mod(SCORE_MOD)",
                 "set_mask_mod(MASK_MOD)",
                 "set_block_map(BLOCK_MAP)",
                 "set_query_block_size(query_block_size)",
                 "set_key_block_size(key_block_size)",
                 "set_key_intervals(KEY_INTERVALS)",
                 "set_sink_token(SINK_TOKEN)",
                 "set_deterministic_algorithm(deterministic)"},
                own);
}

void check_common(const NodeReader& op) {
  const bool is_causal = op.flag("causal_mask") || op.flag("causal_mask_bottom_right");
  refuse_together(op, op.flag("causal_mask") && op.flag("causal_mask_bottom_right"), "use_causal_mask",
                  "use_causal_mask_bottom_right");
  refuse_together(op, is_causal && op.has("right_bound"), "a causal mask", "a right bound");
  refuse_together(op, op.has("sliding_window_length") && op.has("left_bound"), "a sliding window", "a left bound");
  refuse_together(op, op.has("SEQ_LEN_Q") && op.has("CU_SEQ_LEN_Q"), "seq_len_q", "cu_seq_len_q");
  refuse_together(op, op.has("SEQ_LEN_KV") && op.has("CU_SEQ_LEN_KV"), "seq_len_kv", "cu_seq_len_kv");
}

void infer_common(Inference& op) {
  require_ranks(op);
  const Dims scores = score_dims(op);
  if (std::ranges::min(scores) < 0 || std::ranges::max(scores) > kMaxLength) {
    op.fail(Status::GRAPH_NOT_SUPPORTED, "the scores of {} have dims {}; each must be from 0 to {}", op.describe("Q"),
            scores, kMaxLength);
  }
  for (const char* port : {"Q", "K", "V"}) {
    op.require_type(port,
                    {DataType::HALF, DataType::BFLOAT16, DataType::FLOAT, DataType::FP8_E4M3, DataType::FP8_E5M2});
    if (op.dims(port).back() == 0) op.fail(kMismatch, "{} must have a head size of at least 1", op.describe(port));
  }
  require_extent(op, "K", kFeatureAxis, op.dims("Q").back(), "the head size of Q");
  infer_keys_or_values(op, "K", "PAGE_TABLE_K", scores);
  infer_keys_or_values(op, "V", "PAGE_TABLE_V", scores);
  infer_lengths(op, scores[kBatchAxis]);
  infer_sparsity(op);

  require_scalars(op, {"ATTN_SCALE", "SEED", "OFFSET"});
  for (const char* port : {"BIAS", "DROPOUT_MASK", "DROPOUT_SCALE", "SCORE_MOD", "SCORE_MOD_BPROP"}) {
    if (op.has(port)) op.require_broadcasts_to(port, scores);
  }
  if (op.has("BIAS") && op.tensor("BIAS").data_type == DataType::BOOLEAN) {
    op.fail(Status::GRAPH_NOT_SUPPORTED, "{} is BOOLEAN; mask with a bias of -inf or a score_mod", op.describe("BIAS"));
  }
  if (op.has("SINK_TOKEN")) op.require_dims("SINK_TOKEN", {1, scores[kHeadAxis], 1, 1});

  for (const char* name : {"left_bound", "sliding_window_length"}) {
    if (op.get_or<int64_t>(name, 1) <= 0) {
      op.fail(Status::INVALID_VALUE, "{} is {}; it must be at least 1", name, op.get<int64_t>(name));
    }
  }
  if (op.get_or<int64_t>("right_bound", 0) < 0) {
    op.fail(Status::INVALID_VALUE, "right_bound is {}; it must be at least 0", op.get<int64_t>("right_bound"));
  }

  const double dropped = op.get_or("dropout_probability", 0.0);
  if (!(dropped >= 0 && dropped < 1)) {
    op.fail(Status::ATTRIBUTE_NOT_SET, "the dropout probability is {}; it must be at least 0 and below 1", dropped);
  }
  require_together(op, "dropout_probability", "SEED");
  require_together(op, "dropout_probability", "OFFSET");
  require_together(op, "RNG_DUMP", "dropout_probability");
  require_float_output(op, "RNG_DUMP", scores);
}

Dims score_dims(const NodeReader& op) { return row_dims(op, key_capacity(op)); }

Dims row_dims(const NodeReader& op, int64_t features) {
  Dims dims = op.dims("Q");
  dims.back() = features;
  return dims;
}

void require_scalars(const Inference& op, std::initializer_list<const char*> ports) {
  for (const char* port : ports) {
    if (op.has(port)) op.require_broadcasts_to(port, {1, 1, 1, 1});
  }
}

void require_float_output(Inference& op, std::string_view port, const Dims& dims) {
  if (!op.has(port)) return;
  op.require_dims(port, dims);
  op.default_type(port, DataType::FLOAT);
  op.require_type(port, {DataType::FLOAT});
}

}  // namespace treadle::sdpa

namespace treadle {

extern const OpDef kAttentionScore{
    .name = "attention_score",
    .summary = "The tensor that an attention op hands to its score_mod, score_mod_bprop or mask_mod.",
    .inputs = {"Q", "K", "V", input("BIAS").optional(), input("PAGE_TABLE_K").optional(),
               input("PAGE_TABLE_V").optional()},
    .attributes = {attribute<int64_t>("max_seq_len_kv")},
    .outputs = {"SCORE"},
    .infer =
        [](Inference& op) {
          sdpa::require_ranks(op);
          sdpa::require_float_output(op, "SCORE", sdpa::score_dims(op));
        },
    .decompose =
        [](Lowering& op) {
          // Only the dims of the inputs matter here, so they may be ragged.
          for (const char* port : {"Q", "K", "V", "PAGE_TABLE_K", "PAGE_TABLE_V"}) op.ragged_offsets(port);
          op.out("SCORE", op.builder().placeholder(op.dims("SCORE"), Dtype::kFloat32));
        },
};

}  // namespace treadle
