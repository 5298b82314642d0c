// Native sparse attention: a gated sum of attention over compressed keys, over the blocks that this finds the most
// important, and over a sliding window.
#include <array>
#include <cmath>

#include "graph/ops/sparse/compression.h"
#include "graph/ops/sparse/passes.h"

namespace treadle {
namespace sparse {
namespace {

enum Branch : uint8_t { kCompressed, kSelected, kWindow, kBranches };

struct Sizes {
  int64_t block_size, block_count, stride, span, window;

  explicit Sizes(const NodeReader& op)
      : block_size(bounded(op, "block_size", 64)),
        block_count(bounded(op, "block_count", 16)),
        stride(bounded(op, "compress_stride", block_size)),
        span(bounded(op, "compress_size", stride)),
        window(bounded(op, "window_size", 512, 0)) {}

  /// Without a window, that branch is left out.
  int64_t branches() const { return window > 0 ? kBranches : kWindow; }
};

/// The branches' tensors lie one after another along a further axis.
Dims saved_dims(const NodeReader& op, int64_t features) {
  Dims dims = sdpa::row_dims(op, features);
  dims.insert(dims.begin(), Sizes(op).branches());
  return dims;
}

View of_branch(View saved, int branch) {
  saved.offset += branch * saved.strides[0];
  saved.dims.erase(saved.dims.begin());
  saved.strides.erase(saved.strides.begin());
  return saved;
}

void infer_inputs(Inference& op) {
  infer_batch(op);
  const Sizes sizes(op);
  if (sizes.block_size % sizes.stride != 0 || sizes.span % sizes.stride != 0) {
    op.fail(Status::INVALID_VALUE, "compress_stride is {}, but must divide block_size, {}, and compress_size, {}",
            sizes.stride, sizes.block_size, sizes.span);
  }
  if (sizes.block_count * sizes.block_size > kernels::attention::kMaxLength)
    op.fail(Status::INVALID_VALUE, "{} blocks of {} keys are too many", sizes.block_count, sizes.block_size);
  require_real(op, {"GATES", "K_COMPRESSED", "V_COMPRESSED", "K_WINDOW", "V_WINDOW"});
  op.require_dims("GATES", sdpa::row_dims(op, kBranches));
  for (const char* port : {"K", "V"}) {
    Dims dims = op.dims(port);
    op.require_dims(format("{}_WINDOW", port), dims);
    dims[kTokenAxis] = Compression::extent(dims[kTokenAxis], sizes.stride, sizes.span, op.has("CU_SEQ_LEN_KV"));
    op.require_dims(format("{}_COMPRESSED", port), dims);
  }
}

/// What both passes are made of.
class Layer : public Sizes {
 public:
  explicit Layer(Lowering& op)
      : Sizes(op),
        batch(Batch::of(op)),
        compression(op.builder(), batch.keys, stride, span),
        op_(op),
        builder_(op.builder()),
        q_(op.raw("Q")) {
    for (const int side : {0, 1}) {
      const std::string port = side == 0 ? "K" : "V";
      const Value tokens = op.raw(port);
      sources_[kSelected][side] = tokens;
      sources_[kCompressed][side] =
          op.has(port + "_COMPRESSED") ? op.raw(port + "_COMPRESSED") : compression.pool(tokens);
      sources_[kWindow][side] = op.has(port + "_WINDOW") ? op.raw(port + "_WINDOW") : tokens;
    }
  }

  const Sequences& keys_of(int branch) const { return branch == kCompressed ? compression.sequences() : batch.keys; }
  Value gate(int branch) const { return slice(cast(op_.raw("GATES"), Dtype::kFloat32), kFeatureAxis, branch, 1); }

  void describe(int branch, Attention& attention) const {
    describe_attention(op_, attention, {batch.queries, keys_of(branch)}, q_, sources_[branch][0], sources_[branch][1]);
    if (branch != kCompressed) attention.band = kCausal;
    if (branch == kWindow) attention.band.left = static_cast<int>(window);
  }

  /// Hides the compressed keys that have not ended at a query, and skips the blocks that have only such.
  void mask_compressed(Attention& attention) const {
    using kernels::attention::BlockKind;
    using kernels::attention::kMaskBlock;
    const Dims dims = attention.score_dims();
    const Value diagonal =
        builder_.load(builder_.stored(reshape(batch.diagonal(builder_), {dims[kBatchAxis], 1, 1, 1})));
    const auto is_seen = [&](Value query, Value key) { return compression.has_ended(key, query + diagonal); };
    const Value kept = is_seen(builder_.coordinate(dims, kTokenAxis), builder_.coordinate(dims, kFeatureAxis));
    attention.mask = builder_.function(dims, {}, {broadcast(cast(kept, Dtype::kFloat32), dims)});
    if (dims[kTokenAxis] <= kMaskBlock || dims.back() == 0) return;

    const Dims map{dims[kBatchAxis], 1, ceil_div(dims[kTokenAxis], kMaskBlock), ceil_div(dims.back(), kMaskBlock)};
    const Value query = builder_.coordinate(map, kTokenAxis) * kMaskBlock;
    const Value key = builder_.coordinate(map, kFeatureAxis) * kMaskBlock;
    const auto code = [](BlockKind kind) { return static_cast<int>(kind); };
    const Value some =
        select(is_seen(query, key + (kMaskBlock - 1)), code(BlockKind::kFull), code(BlockKind::kPartial));
    const Value kinds = select(is_seen(query + (kMaskBlock - 1), key), some, code(BlockKind::kEmpty));
    attention.block_map = {builder_.stored(cast(kinds, Dtype::kUint8)).broadcast_to(map), kMaskBlock, kMaskBlock};
  }

  /// Of each query, among the keys.
  Value positions() const { return batch.queries.place(builder_) + batch.queries.for_tokens(batch.diagonal(builder_)); }

  /// The blocks that each query has reached.
  Value blocks_reached(Value positions) const { return (positions + number(block_size)) / number(block_size); }

  KeyLists selected(Value indices, Value positions) const {
    return lists_of(batch, op_.dims("K")[kHeadAxis], indices, blocks_reached(positions), block_size);
  }

  Value choose_blocks(const View& stats, Value positions) const {
    const Batch compressed{batch.queries, keys_of(kCompressed)};
    const Value counts = builder_.load(builder_.stored(compression.count_within(positions + 1)));
    const Value reached =
        builder_.load(builder_.stored(select(batch.queries.is_used(builder_), blocks_reached(positions), 0)));
    const kernels::ForcedColumns forced{static_cast<int>(bounded(op_, "initial_blocks", 1, 0)),
                                        static_cast<int>(bounded(op_, "local_blocks", 2, 0))};
    // Then a block has one compressed key, and only a query's own block, which is forced, may lack a score.
    std::optional<int64_t> blocks;
    if (stride == block_size && span == block_size && forced.last > 0)
      blocks = ceil_div(batch.keys.lengths.capacity, block_size);
    const auto choose = [&](const Pass& pass) {
      const Value scores = pass.scores(compressed.keys, sources_[kCompressed][0], Weighting::kSoftmax,
                                       builder_.load(stats), counts, blocks);
      const Value importance = blocks ? scores : compression.to_blocks(scores, block_size);
      return top_k(builder_.load(builder_.stored(importance, row_major_strides(importance.dims()))), block_count,
                   pass.part_of(reached), false, forced);
    };
    return choose_in_passes(op_, compressed, choose).indices;
  }

  const Batch batch;
  const Compression compression;

 private:
  Value number(int64_t value) const { return builder_.integer_parameter(value, Dtype::kInt32); }

  Lowering& op_;
  Builder& builder_;
  Value q_;
  std::array<std::array<Value, 2>, kBranches> sources_;
};

bool is_training(const NodeReader& op) { return op.flag("is_training"); }

void infer_forward(Inference& op) {
  infer_inputs(op);
  for (const char* name : {"initial_blocks", "local_blocks"}) bounded(op, name, 0, 0);
  bounded(op, "queries_per_pass", 1);
  op.shape_like("O", "Q", sdpa::row_dims(op, op.dims("V").back()));
  op.require_dims("BLOCK_INDICES", list_dims(op, Sizes(op).block_count));
  op.default_type("BLOCK_INDICES", DataType::INT32);
  op.require_type("BLOCK_INDICES", {DataType::INT32, DataType::INT64});
  op.require_dims("BRANCH_O", saved_dims(op, op.dims("V").back()));
  op.default_type("BRANCH_O", op.tensor("Q").data_type);
  sdpa::require_float_output(op, "BRANCH_STATS", saved_dims(op, 1));
}

void decompose_forward(Lowering& op) {
  Builder& builder = op.builder();
  const Layer layer(op);
  const auto saved = [&](std::string_view port, Dtype dtype, int64_t features) {
    return op.has(port) ? sdpa::real_destination(op, port) : temporary(builder, dtype, saved_dims(op, features));
  };
  const View outputs = saved("BRANCH_O", op.tensor("Q").dtype, op.dims("V").back());
  const View stats = saved("BRANCH_STATS", Dtype::kFloat32, 1);
  const auto describe = [&](int branch, AttentionForward& attention) {
    layer.describe(branch, attention);
    attention.o = layer.batch.queries.result(builder, of_branch(outputs, branch));
    attention.stats = layer.batch.queries.result(builder, of_branch(stats, branch), -INFINITY);
  };

  const auto compressed = std::make_shared<AttentionForward>();
  describe(kCompressed, *compressed);
  layer.mask_compressed(*compressed);
  builder.run(compressed);

  const Value positions = layer.positions();
  const Value indices = layer.choose_blocks(of_branch(stats, kCompressed), positions);
  const auto selected = std::make_shared<ListedForward>();
  describe(kSelected, selected->attention);
  selected->lists = layer.selected(indices, positions);
  builder.run(selected);
  op.out("BLOCK_INDICES", indices);

  if (layer.window > 0) {
    const auto window = std::make_shared<AttentionForward>();
    describe(kWindow, *window);
    builder.run(window);
  }

  Value total;
  for (int branch = 0; branch < layer.branches(); ++branch) {
    const Value gated = cast(builder.load(of_branch(outputs, branch)), Dtype::kFloat32) * layer.gate(branch);
    total = total ? total + gated : gated;
  }
  op.out("O", total);
}

void infer_backward(Inference& op) {
  infer_inputs(op);
  require_real(op, {"dO", "BRANCH_O"});
  op.require_dims("dO", sdpa::row_dims(op, op.dims("V").back()));
  op.require_dims("BLOCK_INDICES", list_dims(op, Sizes(op).block_count));
  op.require_type("BLOCK_INDICES", {DataType::INT32, DataType::INT64});
  op.require_dims("BRANCH_O", saved_dims(op, op.dims("V").back()));
  op.require_dims("BRANCH_STATS", saved_dims(op, 1));
  op.require_type("BRANCH_STATS", {DataType::FLOAT});
  for (const char* port : {"Q", "K", "V", "GATES", "K_COMPRESSED", "V_COMPRESSED", "K_WINDOW", "V_WINDOW"}) {
    if (op.has(port)) op.shape_like(format("d{}", port), port);
  }
}

struct Gradients {
  Value q;
  std::array<Value, 2> keys_and_values;
};

Gradients differentiate_branch(Lowering& op, const Layer& layer, int branch) {
  Builder& builder = op.builder();
  const Sequences& queries = layer.batch.queries;
  const Sequences& keys = layer.keys_of(branch);
  const Dtype dtype = op.tensor("Q").dtype;
  const View o = of_branch(op.view("BRANCH_O"), branch);
  const TokenTensor stats = queries.of(of_branch(op.view("BRANCH_STATS"), branch));
  const Value d_o = cast(cast(op.raw("dO"), Dtype::kFloat32) * layer.gate(branch), dtype);
  const View d_q = temporary(builder, dtype, op.dims("Q"));
  const auto for_keys = [&](std::string_view port) {
    Dims dims = op.dims(port);
    dims[kTokenAxis] = keys.tokens;
    return temporary(builder, Dtype::kFloat32, dims);
  };
  const View d_k = for_keys("K");
  const View d_v = for_keys("V");
  const auto run = [&](const auto& anchor) {
    anchor->d_o = queries.of(d_o);
    anchor->d_q = queries.result(builder, d_q);
    anchor->d_k = keys.result(builder, d_k);
    anchor->d_v = keys.result(builder, d_v);
    builder.run(anchor);
  };

  if (branch == kSelected) {
    const auto anchor = std::make_shared<ListedBackward>();
    layer.describe(branch, anchor->attention);
    anchor->lists = layer.selected(op.raw("BLOCK_INDICES"), layer.positions());
    anchor->row_terms = stats;
    anchor->deltas = queries.of(deltas_of(d_o, builder.load(o)));
    anchor->total_keys = keys.tokens;
    run(anchor);
  } else {
    const auto anchor = std::make_shared<AttentionBackward>();
    layer.describe(branch, *anchor);
    if (branch == kCompressed) layer.mask_compressed(*anchor);
    anchor->o = queries.of(o);
    anchor->stats = stats;
    anchor->total_queries = op.dims("Q")[kBatchAxis] * queries.tokens;
    run(anchor);
  }
  return {cast(builder.load(d_q), Dtype::kFloat32), {builder.load(d_k), builder.load(d_v)}};
}

void decompose_backward(Lowering& op) {
  Builder& builder = op.builder();
  const Layer layer(op);
  const Value zero = builder.constant(0, Dtype::kFloat32);
  std::array<Gradients, kBranches> parts;
  std::vector<std::pair<int64_t, Value>> of_gates;
  for (int branch = 0; branch < kBranches; ++branch) {
    const bool exists = branch < layer.branches();
    parts[branch] = exists ? differentiate_branch(op, layer, branch) : Gradients{zero, {zero, zero}};
    of_gates.emplace_back(
        1, exists ? deltas_of(op.raw("dO"), builder.load(of_branch(op.view("BRANCH_O"), branch))) : zero);
  }
  op.out_in_pieces("dGATES", kFeatureAxis, of_gates);
  op.out("dQ", parts[kCompressed].q + parts[kSelected].q + parts[kWindow].q);
  for (const int side : {0, 1}) {
    const std::string port = side == 0 ? "dK" : "dV";
    const auto part = [&](Branch branch) { return parts[branch].keys_and_values[side]; };
    Value total = part(kSelected);
    if (!op.has(port + "_COMPRESSED")) total = total + layer.compression.pool_backward(part(kCompressed));
    if (!op.has(port + "_WINDOW")) total = total + part(kWindow);
    op.out(port, total);
    op.out(port + "_COMPRESSED", part(kCompressed));
    op.out(port + "_WINDOW", part(kWindow));
  }
}

std::vector<InputDef> inputs(const std::vector<InputDef>& own) {
  return with_batch_inputs(
      sdpa::joined({"Q", "K", "V", "GATES", input("K_COMPRESSED").optional(), input("V_COMPRESSED").optional(),
                    input("K_WINDOW").optional(), input("V_WINDOW").optional()},
                   own));
}

std::vector<AttributeDef> attributes(const std::vector<AttributeDef>& own) {
  return with_batch_attributes(sdpa::joined(
      {attribute<int64_t>("block_size"), attribute<int64_t>("block_count"), attribute<int64_t>("window_size"),
       attribute<int64_t>("compress_stride"), attribute<int64_t>("compress_size")},
      own));
}

std::vector<std::string_view> setters(const std::vector<std::string_view>& own) {
  return with_batch_setters(sdpa::joined(
      {"set_block_size(block_size)", "set_block_count(block_count)", "set_window_size(window_size)",
       "set_compress_stride(compress_stride)", "set_compress_size(compress_size)", "set_k_compressed(K_COMPRESSED)",
       "set_v_compressed(V_COMPRESSED)", "set_k_window(K_WINDOW)", "set_v_window(V_WINDOW)"},
      own));
}

constexpr std::string_view kOptions =
    "block_size=64, block_count=16, window_size=512, compress_stride=None, compress_size=None, k_compressed=None, "
    "v_compressed=None, k_window=None, v_window=None";
const std::string kForwardPython = with_batch_parameters(
    format("native_sparse_attention(q, k, v, gates, {}, initial_blocks=1, local_blocks=2, is_training=False, "
           "queries_per_pass=None",
           kOptions));
const std::string kBackwardPython = with_batch_parameters(
    format("native_sparse_attention_backward(q, k, v, gates, dO, block_indices, branch_o, branch_stats, {}", kOptions));

}  // namespace
}  // namespace sparse

extern const OpDef kNativeSparseAttention{
    .name = "native_sparse_attention",
    .summary =
        "Causal attention in three branches, weighted by GATES [B, H, Sq, 3]: over compressed keys, over the "
        "block_count blocks that those find the most important, and over a window. Compressed keys and values that are "
        "not given are means. BRANCH_O and BRANCH_STATS are for the backward pass. See docs/listed_attention.md.",
    .inputs = sparse::inputs({}),
    .attributes = sparse::attributes({attribute<int64_t>("initial_blocks"), attribute<int64_t>("local_blocks"),
                                      attribute<bool>("is_training"), attribute<int64_t>("queries_per_pass")}),
    .outputs = {"O", "BLOCK_INDICES", output("BRANCH_O").when(sparse::is_training),
                output("BRANCH_STATS").when(sparse::is_training)},
    .spellings = {.python = {sparse::kForwardPython},
                  .cpp_class = "Native_sparse_attention_attributes",
                  .cpp_calls = {"native_sparse_attention(Q, K, V, GATES)"},
                  .cpp_setters =
                      sparse::setters({"set_initial_blocks(initial_blocks)", "set_local_blocks(local_blocks)",
                                       "set_is_training(is_training)", "set_queries_per_pass(queries_per_pass)"})},
    .infer = sparse::infer_forward,
    .decompose = sparse::decompose_forward,
};

extern const OpDef kNativeSparseAttentionBackward{
    .name = "native_sparse_attention_backward",
    .summary = "The gradients of native_sparse_attention. The choice of blocks has none.",
    .inputs = sparse::inputs({"dO", "BLOCK_INDICES", "BRANCH_O", "BRANCH_STATS"}),
    .attributes = sparse::attributes({}),
    .outputs = {"dQ", "dK", "dV", "dGATES",
                output("dK_COMPRESSED").when([](const NodeReader& op) { return op.has("K_COMPRESSED"); }),
                output("dV_COMPRESSED").when([](const NodeReader& op) { return op.has("V_COMPRESSED"); }),
                output("dK_WINDOW").when([](const NodeReader& op) { return op.has("K_WINDOW"); }),
                output("dV_WINDOW").when([](const NodeReader& op) { return op.has("V_WINDOW"); })},
    .spellings = {.python = {sparse::kBackwardPython},
                  .cpp_class = "Native_sparse_attention_backward_attributes",
                  .cpp_calls = {"native_sparse_attention_backward(Q, K, V, GATES, dO, BLOCK_INDICES, BRANCH_O, "
                                "BRANCH_STATS)"},
                  .cpp_setters = sparse::setters({})},
    .infer = sparse::infer_backward,
    .decompose = sparse::decompose_backward,
};

}  // namespace treadle
