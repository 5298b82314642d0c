// The options that make attention sparse, and the ops that make a block map.
#include <algorithm>

#include "graph/ops/attention/common.h"

namespace treadle {
namespace sdpa {
namespace {

using kernels::attention::BlockKind;
using kernels::attention::kMaskBlock;
using kernels::attention::kMaxLength;
using kernels::attention::kSmallestBlock;

struct BlockSize {
  int queries, keys;
};

BlockSize block_size_of(const NodeReader& op) {
  const auto size = [&](std::string_view name) {
    const auto given = op.get_or<int64_t>(name, kMaskBlock);
    if (given <= 0 || given % kSmallestBlock != 0) {
      op.fail(Status::INVALID_VALUE, "{} is {}; it must be a positive multiple of {}", name, given, kSmallestBlock);
    }
    return static_cast<int>(std::min<int64_t>(given, kMaxLength));
  };
  return {size("query_block_size"), size("key_block_size")};
}

Value kind(Builder& builder, BlockKind value) { return builder.constant(static_cast<int>(value), Dtype::kInt32); }

void require_intervals(const Inference& op) {
  op.require_rank("KEY_INTERVALS", 4, 4);
  op.require_type("KEY_INTERVALS", {DataType::INT32});
  if (op.dims("KEY_INTERVALS").back() % 2 == 0) {
    op.fail(kMismatch, "{} must have an odd number of bounds for each query", op.describe("KEY_INTERVALS"));
  }
}

/// Counts the scores that the intervals keep in each block. The last row stands in for those beyond it.
Value map_of_intervals(Value bounds, int64_t keys, BlockSize size) {
  constexpr int kRowAxis = 4, kBoundAxis = 5;
  Builder& builder = *bounds.builder;
  const Dims given = bounds.dims();
  const int64_t queries = given[kTokenAxis];
  const int64_t rows = std::min<int64_t>(size.queries, queries);
  const Dims map{given[kBatchAxis], given[kHeadAxis], ceil_div(queries, size.queries), ceil_div(keys, size.keys)};
  const Dims box{map[0], map[1], map[2], map[3], rows, given.back()};
  const auto number = [&](int64_t value) { return builder.integer_parameter(value, Dtype::kInt32); };

  const View view = builder.stored(bounds);
  const Dims& steps = view.strides;
  const Value query = minimum(builder.index(box, {0, 0, size.queries, 0, 1, 0}), number(queries - 1));
  const Value offset = builder.index(box, {steps[kBatchAxis], steps[kHeadAxis], 0, 0, 0, steps.back()}) +
                       query * builder.integer_parameter(steps[kTokenAxis], Dtype::kInt64);
  const Value bound = builder.gather(view, offset, builder.constant(1, Dtype::kBool));
  const Value first = builder.index({1, 1, 1, map[3], 1, 1}, {0, 0, 0, size.keys, 0, 0});
  const Value past = minimum(first + number(size.keys), number(keys));
  const Value before = cast(minimum(maximum(bound, first), past) - first, Dtype::kInt64);
  const Value kept = sum(broadcast(select(equal(builder.coordinate(box, kBoundAxis) % 2.0, 0.0), before, -before), box),
                         axis_bit(kRowAxis) | axis_bit(kBoundAxis));
  const Value all = cast(past - first, Dtype::kInt64) * number(rows);
  const Value some = select(equal(kept, all), kind(builder, BlockKind::kFull), kind(builder, BlockKind::kPartial));
  return reshape(cast(select(equal(kept, 0.0), kind(builder, BlockKind::kEmpty), some), Dtype::kUint8), map);
}

void require_map_output(Inference& op, const Dims& dims) {
  op.require_dims("MAP", dims);
  op.default_type("MAP", DataType::UINT8);
  op.require_type("MAP", {DataType::UINT8});
}

int64_t extent_of(const NodeReader& op, std::string_view name, int64_t fallback) {
  const auto extent = op.get_or<int64_t>(name, fallback);
  if (extent < 0 || extent > kMaxLength) {
    op.fail(Status::INVALID_VALUE, "{} is {}; it must be from 0 to {}", name, extent, kMaxLength);
  }
  return extent;
}

void infer_map_of_intervals(Inference& op) {
  require_intervals(op);
  const Dims& given = op.dims("KEY_INTERVALS");
  const BlockSize size = block_size_of(op);
  require_map_output(op, {given[kBatchAxis], given[kHeadAxis], ceil_div(given[kTokenAxis], size.queries),
                          ceil_div(extent_of(op, "keys", 0), size.keys)});
}

struct ListPorts {
  const char *indices, *counts;
  BlockKind kind;
};

constexpr ListPorts kLists[] = {{"INDICES", "COUNTS", BlockKind::kPartial},
                                {"FULL_INDICES", "FULL_COUNTS", BlockKind::kFull}};

void infer_map_of_lists(Inference& op) {
  op.require_rank("INDICES", 4, 4);
  Dims dims = op.dims("INDICES");
  const Dims rows = reduced(dims, axis_bit(kFeatureAxis));
  for (const ListPorts& list : kLists) {
    if (op.has(list.indices)) {
      op.require_rank(list.indices, 4, 4);
      op.require_type(list.indices, {DataType::INT32, DataType::INT64});
      op.require_dims(list.indices, {rows[0], rows[1], rows[2], op.dims(list.indices).back()});
    }
    if (!op.has(list.counts)) continue;
    if (!op.has(list.indices)) op.fail(Status::ATTRIBUTE_NOT_SET, "{} needs {} too", list.counts, list.indices);
    op.require_type(list.counts, {DataType::INT32, DataType::INT64});
    if (const Dims& counts = op.dims(list.counts); counts != rows && counts != Dims{rows[0], rows[1], rows[2]}) {
      op.fail(kMismatch, "{} must have dims {}, or those without the last", op.describe(list.counts), rows);
    }
  }
  dims.back() = extent_of(op, "key_blocks", dims.back());
  require_map_output(op, dims);
}

void decompose_map_of_lists(Lowering& op) {
  Builder& builder = op.builder();
  const View map = op.destination("MAP");
  const Dims rows = reduced(map.dims, axis_bit(kFeatureAxis));
  const auto number = [&](int64_t value) { return builder.integer_parameter(value, Dtype::kInt64); };
  builder.store(kind(builder, BlockKind::kEmpty), map);
  for (const ListPorts& list : kLists) {
    if (!op.has(list.indices)) continue;
    const Value index = op.raw(list.indices);
    Value is_listed = index >= 0.0 && index < number(map.dims.back());
    if (op.has(list.counts)) {
      is_listed = is_listed && builder.coordinate(index.dims(), kFeatureAxis) < reshape(op.raw(list.counts), rows);
    }
    const Value offset = builder.index(rows, map.strides) + index * number(map.strides.back());
    builder.scatter(kind(builder, list.kind), map, offset, is_listed);
  }
}

}  // namespace

void infer_sparsity(Inference& op) {
  const Dims scores = score_dims(op);
  const BlockSize size = block_size_of(op);
  if (op.has("BLOCK_MASK") && (op.has("BLOCK_MAP") || op.has("KEY_INTERVALS"))) {
    op.fail(Status::INVALID_VALUE, "block_mask cannot be given with a block_map or key_intervals");
  }
  if (op.has("MASK_MOD")) op.require_broadcasts_to("MASK_MOD", scores);
  if (op.has("KEY_INTERVALS")) {
    require_intervals(op);
    op.require_broadcasts_to("KEY_INTERVALS", row_dims(op, op.dims("KEY_INTERVALS").back()));
  }
  if (!op.has("BLOCK_MAP")) return;
  op.require_rank("BLOCK_MAP", 4, 4);
  op.require_type("BLOCK_MAP", {DataType::UINT8, DataType::BOOLEAN, DataType::INT8, DataType::INT32});
  const Dims& map = op.dims("BLOCK_MAP");
  const int64_t query_blocks = ceil_div(scores[kTokenAxis], size.queries);
  const int64_t key_blocks = ceil_div(scores.back(), size.keys);
  if ((map[kBatchAxis] != 1 && map[kBatchAxis] != scores[kBatchAxis]) || map[kHeadAxis] == 0 ||
      scores[kHeadAxis] % map[kHeadAxis] != 0 || map[kTokenAxis] < query_blocks || map.back() < key_blocks) {
    op.fail(kMismatch, "{} must have dims [1 or {}, a divisor of {}, at least {}, at least {}] for blocks of {} x {}",
            op.describe("BLOCK_MAP"), scores[kBatchAxis], scores[kHeadAxis], query_blocks, key_blocks, size.queries,
            size.keys);
  }
}

void lower_sparsity(Lowering& op, Attention& attention) {
  Builder& builder = op.builder();
  const Dims dims = score_dims(op);
  const BlockSize size = block_size_of(op);
  if (op.has("MASK_MOD")) {
    const Value kept = cast(cast(op.raw("MASK_MOD"), Dtype::kBool), Dtype::kFloat32);
    attention.mask = builder.function(dims, {op.raw("MASK_MOD_ARGUMENT")}, {broadcast(kept, dims)});
    if (attention.mask->count(Term::Kind::kAnchor) != 0) {
      op.fail(Status::INVALID_VALUE, "a mask_mod may use its argument only in gen_index; a score_mod sees the scores");
    }
  }
  std::optional<Value> map;
  if (op.has("BLOCK_MAP")) map = op.raw("BLOCK_MAP");
  if (op.has("KEY_INTERVALS")) {
    Dims rows = op.dims("KEY_INTERVALS");
    attention.key_intervals = op.view("KEY_INTERVALS").broadcast_to(row_dims(op, rows.back()));
    rows[kTokenAxis] = dims[kTokenAxis];
    if (!map && volume(dims) != 0) {
      map = map_of_intervals(broadcast(op.raw("KEY_INTERVALS"), rows), dims.back(), size);
      if (attention.mask) map = minimum(*map, kind(builder, BlockKind::kPartial));
    }
  }
  if (!map) return;
  const View view = builder.stored(cast(*map, Dtype::kUint8));
  attention.block_map = {view.broadcast_to(view.dims), size.queries, size.keys};
}

}  // namespace sdpa

extern const OpDef kBlockMapOfLists{
    .name = "block_map_of_lists",
    .summary =
        "A block_map for sdpa, from the blocks of keys that each block of queries lists: indices [B, H, query blocks, "
        "n] are the partial ones and full_indices the full ones. An index that is out of range or past its row's count "
        "is ignored. See docs/sparse_attention.md.",
    .inputs = {"INDICES", input("COUNTS").optional(), input("FULL_INDICES").optional(),
               input("FULL_COUNTS").optional()},
    .attributes = {attribute<int64_t>("key_blocks")},
    .outputs = {"MAP"},
    .spellings = {.python = {"block_map_of_lists(indices, counts=None, full_indices=None, full_counts=None, "
                             "key_blocks=None, ...)"},
                  .cpp_class = "Block_map_of_lists_attributes",
                  .cpp_calls = {"block_map_of_lists(INDICES)"},
                  .cpp_setters = {"set_counts(COUNTS)", "set_full_indices(FULL_INDICES)",
                                  "set_full_counts(FULL_COUNTS)", "set_key_blocks(key_blocks)"}},
    .infer = sdpa::infer_map_of_lists,
    .decompose = sdpa::decompose_map_of_lists,
};

extern const OpDef kBlockMapOfIntervals{
    .name = "block_map_of_intervals",
    .summary =
        "The block_map that sdpa derives from key_intervals over so many keys, for a mask that serves many calls. See "
        "docs/sparse_attention.md.",
    .inputs = {"KEY_INTERVALS"},
    .attributes = {required<int64_t>("keys"), attribute<int64_t>("query_block_size"),
                   attribute<int64_t>("key_block_size")},
    .outputs = {"MAP"},
    .spellings = {.python = {"block_map_of_intervals(key_intervals, keys, query_block_size=None, key_block_size=None, "
                             "...)"},
                  .cpp_class = "Block_map_of_intervals_attributes",
                  .cpp_calls = {"block_map_of_intervals(KEY_INTERVALS)"},
                  .cpp_setters = {"set_keys(keys)", "set_query_block_size(query_block_size)",
                                  "set_key_block_size(key_block_size)"}},
    .infer = sdpa::infer_map_of_intervals,
    .decompose =
        [](Lowering& op) {
          op.out("MAP",
                 sdpa::map_of_intervals(op.raw("KEY_INTERVALS"), op.get<int64_t>("keys"), sdpa::block_size_of(op)));
        },
};

}  // namespace treadle
