// Chooses the tiles, the schedule and the workspace of Hopper's backward attention kernels.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "engines/attention/block_lists.h"
#include "engines/attention/portable.h"

namespace treadle {
namespace attention {
namespace {

using hopper::kBackwardKeys;

/// One launch of the backward kernel.
struct Pass {
  bool for_keys = true, for_values = true;
  int key_stages = 1, value_stages = 1, query_stages = 2, gradient_stages = 2;
  bool stages_query_sums = true;
};

struct Tiling {
  int queries, features, value_features;
  std::vector<Pass> passes;
  int keys = kBackwardKeys;

  /// As BackwardStorage lays it out.
  int shared_bytes(const Pass& pass) const {
    const int elements = (pass.key_stages * kBackwardKeys + pass.query_stages * queries) * features +
                         (pass.for_keys ? pass.value_stages * kBackwardKeys * value_features : 0) +
                         pass.gradient_stages * queries * value_features + 2 * kBackwardKeys * queries;
    const int floats = pass.query_stages * 2 * queries + (pass.stages_query_sums ? queries * features : 0);
    return 2 * elements + 4 * floats + hopper::kSmallSharedBytes;
  }
};

/// What tells the candidates apart.
struct Variant {
  bool is_ordered = false;
  bool is_lean = false;
  bool has_short_steps = false;   ///< Of 64 queries, where small heads otherwise take 128.
  bool finishes_queries = false;  ///< The last block of keys in the order stores dQ, which saves a pass over it.

  std::string suffix() const {
    return format("{}{}{}", is_ordered ? "_ordered" : "", is_lean ? "_lean" : "", finishes_queries ? "_finishing" : "");
  }
};

bool has_small_heads(const AttentionBackward& anchor) {
  return std::max(anchor.q.features(), anchor.v.features()) <= 64;
}

/// Large heads take two passes, as the registers do not hold dK and dV together.
Tiling choose_tiling(const AttentionBackward& anchor, const Variant& variant) {
  const int64_t features = anchor.q.features();
  const int64_t largest = std::max(features, anchor.v.features());
  const Pass values{.for_keys = false, .stages_query_sums = false};
  if (variant.has_short_steps)
    return {64, 64, 64, {{.key_stages = 2, .value_stages = 2, .query_stages = 4, .gradient_stages = 4}}};
  if (largest <= 64) return {128, 64, 64, {{.key_stages = 2, .value_stages = 2}}};
  if (largest <= 128) return {64, 128, 128, {{.key_stages = 2}}};
  if (features <= 192 && anchor.v.features() <= 128) {
    const bool is_plain = !anchor.score && !anchor.score_gradient && !anchor.weight && !anchor.drop_probability &&
                          !anchor.d_score && anchor.has_softmax && !anchor.rounding;
    if (is_plain) return {64, 192, 128, {{.gradient_stages = 1}}};
    return {64, 192, 128, {{.for_values = false, .gradient_stages = 1}, values}};
  }
  return {64,
          256,
          256,
          {{.for_values = false, .query_stages = 1, .gradient_stages = 1, .stages_query_sums = false}, values}};
}

Tiling tiling_of(const PortableTile& tile) {
  const Pass first{.for_values = !tile.has_two_passes, .query_stages = tile.query_stages};
  Tiling tiling{tile.queries, tile.features, tile.value_features, {first}, tile.keys};
  if (tile.has_two_passes) tiling.passes.push_back({.for_keys = false, .query_stages = tile.query_stages});
  return tiling;
}

/// An item takes all the heads that share its keys, unless that leaves too few items to balance. Then the order of
/// dK's sums would depend on the batch, so a deterministic problem never splits them.
int64_t choose_heads_per_item(const AttentionBackward& anchor, const Target& target) {
  const int64_t group = std::gcd(anchor.heads_per_group(), anchor.heads_per_map());
  if (anchor.is_deterministic) return group;
  const int64_t head_items = anchor.batches() * anchor.heads() * ceil_div(anchor.keys.capacity, kBackwardKeys);
  int64_t heads = std::clamp<int64_t>(2 * head_items / (3 * target.sm_count), 1, group);
  while (group % heads != 0) --heads;
  return heads;
}

class BackwardPlan {
 public:
  BackwardPlan(const AttentionBackward& given, Dtype type, Variant variant, const Target& target)
      : given_(given),
        anchor_(given),
        scratch_(given.batches()),
        portable_(takes_portable_kernels(target) ? portable_backward_tile(given, target) : std::nullopt),
        tiling_(portable_ ? tiling_of(*portable_) : choose_tiling(given, variant)),
        heads_per_item_(choose_heads_per_item(given, target)),
        variant_(variant) {
    for (TokenTensor* tensor : {&anchor_.q, &anchor_.d_o}) scratch_.make_readable(*tensor, given.queries, type);
    if (given.has_softmax) {
      scratch_.make_readable(anchor_.o, given.queries, type);
    } else {
      anchor_.o = anchor_.d_o;
    }
    for (TokenTensor* tensor : {&anchor_.k, &anchor_.v}) scratch_.make_readable(*tensor, given.keys, type);
    for (TokenTensor* gradient : {&anchor_.d_k, &anchor_.d_v}) {
      if (gradient->heads() == item_heads()) continue;
      *gradient = scratch_.allocate(Dtype::kFloat32,
                                    {given.batches(), item_heads(), given.keys.capacity, gradient->features()});
    }
    blocks_ = std::min<int64_t>(target.sm_count, items());

    int64_t query_blocks = dense_query_blocks();
    if (const int64_t packed = given.total_queries / tiling_.queries + given.batches(); packed < query_blocks) {
      query_blocks = packed;
      first_blocks_ = allocate_words(given.batches());
    }
    const int64_t entries = query_blocks * given.heads();
    counters_ = allocate_words(2);
    row_terms_ = allocate_words(entries * 2 * tiling_.queries);
    turns_ = allocate_words(entries * hopper::kTurnsPerEntry);
    query_sums_ = allocate_words(entries * tiling_.queries * tiling_.features);
    if (given.block_map)
      lists_.emplace(given, BlockListPlan::Shape{tiling_.queries, tiling_.keys, true, variant.is_ordered}, scratch_);
  }

  Candidate candidate(const Target& target) const {
    // Tiles with different lists do not reach a block of queries in their order, and then wait for each other.
    // The portable kernel has no other warp to do the waiting.
    const double cost_of_order = lists_ || portable_ ? 2 : 1.06;
    const double flops = 2 * anchor_.visible_scores() * (3 * tiling_.features + 2 * tiling_.value_features);
    const double query_bytes = bytes_of(anchor_.q, anchor_.queries, anchor_.batches());
    const double main =
        roofline_microseconds(flops, 4 * query_bytes, target) * (variant_.is_ordered ? cost_of_order : 1);
    const double passes = roofline_microseconds(0, (variant_.is_ordered ? 5 : 7) * query_bytes, target);
    return {.name = format("{}x{}{}", tiling_.queries, tiling_.keys, variant_.suffix()),
            .microseconds = main + passes,
            .numerical_notes = notes_of(NumericalNote_t::TENSOR_CORE) |
                               (variant_.is_ordered ? 0 : notes_of(NumericalNote_t::NONDETERMINISTIC)),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = shared_bytes(tiling_.passes.front())};
  }

  std::vector<Action> emit() const {
    std::vector<Action> actions = preliminaries(anchor_);
    scratch_.append_copies(actions);
    if (lists_) actions.emplace_back(lists_->call(anchor_));
    hopper::BackwardLaunch params{};
    Binder binder(params);
    fill(binder, params);
    const Arguments arguments = binder.arguments();
    actions.emplace_back(prepare_call(arguments));
    for (const Pass& pass : tiling_.passes) actions.emplace_back(main_call(pass));
    if (!variant_.finishes_queries) actions.emplace_back(finish_call(arguments));
    if (given_.d_k.heads() != item_heads()) actions.emplace_back(sum_heads_call(anchor_.d_k, given_.d_k));
    if (given_.d_v.heads() != item_heads()) actions.emplace_back(sum_heads_call(anchor_.d_v, given_.d_v));
    return actions;
  }

 private:
  int64_t item_heads() const { return anchor_.heads() / heads_per_item_; }
  int64_t items() const { return anchor_.batches() * item_heads() * ceil_div(anchor_.keys.capacity, tiling_.keys); }
  int shared_bytes(const Pass& pass) const {
    return portable_ ? portable_->backward_bytes() : tiling_.shared_bytes(pass);
  }
  /// The portable kernels have a warp for each 16 keys.
  int portable_threads() const { return 2 * tiling_.keys; }
  int64_t dense_query_blocks() const { return anchor_.batches() * ceil_div(anchor_.queries.capacity, tiling_.queries); }
  Address allocate_words(int64_t count) { return scratch_.allocate(count * 4); }

  /// Interleaving heads sets how far each block of keys trails the one before it. It should be far enough not to wait
  /// for its turn at dQ, and near enough to find Q, dO and dQ in L2.
  int section() const {
    const double kLagSteps = 15 / 10.0;
    const double steps = anchor_.visible_scores() / (static_cast<double>(items()) * tiling_.keys * tiling_.queries) + 1;
    return static_cast<int>(std::ceil(kLagSteps * static_cast<double>(blocks_) / steps));
  }

  void fill(Binder& binder, hopper::BackwardLaunch& params, int counter = 0) const {
    constexpr int kTailRounds = 2;
    constexpr int kLongestTrain = 4;
    binder.fill(params, anchor_);
    binder.fill(params.o, anchor_.o, kVectorBytes);
    binder.fill(params.d_o, anchor_.d_o, kVectorBytes);
    binder.fill(params.d_q, anchor_.d_q, store_for(anchor_.d_q).alignment);
    binder.fill(params.d_k, anchor_.d_k, store_for(anchor_.d_k).alignment);
    binder.fill(params.d_v, anchor_.d_v, store_for(anchor_.d_v).alignment);
    binder.point(params.order.counter, {kScratch, counters_.offset + counter * int64_t{sizeof(int)}}, sizeof(int));
    params.order.heads = static_cast<int>(item_heads());
    params.order.section = section();
    params.order.tail = static_cast<int>(kTailRounds * blocks_);
    const int64_t tail_heads = ceil_div(params.order.tail, ceil_div(anchor_.keys.capacity, tiling_.keys));
    params.order.train = static_cast<int>(std::min<int64_t>(ceil_div(tail_heads, section()), kLongestTrain));
    params.heads_per_item = static_cast<int>(heads_per_item_);
    if (first_blocks_) binder.point(params.first_blocks, *first_blocks_, sizeof(int));
    binder.point(params.row_terms, row_terms_, kVectorBytes);
    binder.point(params.d_q_sums, query_sums_, kVectorBytes);
    binder.point(params.turns, turns_, sizeof(int));
    if (lists_) lists_->fill(binder, params.lists);
  }

  StructWriter shapes() const {
    StructWriter config =
        StructWriter("Config").constant("kQueries", tiling_.queries).constant("kFeatures", tiling_.features);
    return config.constant("kFinishesQueries", variant_.finishes_queries)
        .type("QueryStore", store_for(anchor_.d_q).policy);
  }

  Launch pass_launch(Arguments arguments, int shared_bytes) const {
    return {.blocks = dense_query_blocks() * anchor_.heads(),
            .threads = hopper::kPassThreads,
            .shared_bytes = shared_bytes,
            .starts_early = true,
            .arguments = std::move(arguments)};
  }

  KernelCall prepare_call(const Arguments& arguments) const {
    StructWriter config = shapes().type("Q", anchor_.q.view.dtype).constant("kValueFeatures", tiling_.value_features);
    config.constant("kHasScore", anchor_.score.has_value()).constant("kIsOrdered", variant_.is_ordered);
    config.constant("kHasDStats", anchor_.d_stats.has_value()).constant("kHasSoftmax", anchor_.has_softmax);
    config.constant("kHasLists", lists_.has_value());
    return {source_of("attention_prepare", "hopper/backward_passes.cuh", "PrepareBackward", config.str()),
            pass_launch(arguments, 0)};
  }

  KernelCall finish_call(const Arguments& arguments) const {
    const Functions functions{.scalars = &anchor_.scalars};
    StructWriter config = shapes();
    if (portable_) {
      Launch launch = pass_launch(functions.appended_to(arguments), 0);
      launch.threads = portable_threads();
      config.constant("kKeys", tiling_.keys);
      return {
          source_of("portable_attention_finish", "portable/query_sums.cuh", "FinishQueries", functions.source(config)),
          std::move(launch)};
    }
    return {
        source_of("hopper_attention_finish", "hopper/backward_passes.cuh", "FinishQueries", functions.source(config)),
        pass_launch(functions.appended_to(arguments), hopper::kBackwardConsumers * kStagingBytes)};
  }

  KernelCall main_call(const Pass& pass) const {
    hopper::BackwardLaunch params{};
    Binder binder(params);
    fill(binder, params, pass.for_keys ? 0 : 1);
    const int key_columns =
        tiling_.queries > kWarpgroupRows ? tiling_.features : tiling_.features / hopper::kBackwardConsumers;
    if (portable_) {
      bind_for_copies(binder, params, anchor_);
    } else {
      fill_map(binder, params.q_map, params.q, anchor_.q, {tiling_.features, tiling_.queries});
      fill_map(binder, params.d_o_map, params.d_o, anchor_.d_o, {tiling_.value_features, tiling_.queries});
      fill_map(binder, params.k_map, params.k, anchor_.k, {key_columns, kBackwardKeys});
      fill_map(binder, params.v_map, params.v, anchor_.v, {tiling_.value_features, kBackwardKeys});
    }

    StructWriter config = shapes().type("Q", anchor_.q.view.dtype).constant("kValueFeatures", tiling_.value_features);
    config.constant("kForKeys", pass.for_keys).constant("kForValues", pass.for_values);
    config.constant("kKeyStages", pass.key_stages).constant("kValueStages", pass.value_stages);
    config.constant("kQueryStages", pass.query_stages).constant("kGradientStages", pass.gradient_stages);
    config.constant("kHasAmax", anchor_.score_gradient_amax.has_value());
    config.constant("kIsOrdered", variant_.is_ordered).constant("kHasDropout", anchor_.drop_probability.has_value());
    config.constant("kHasDScore", anchor_.d_score.has_value()).constant("kHasSoftmax", anchor_.has_softmax);
    config.constant("kHasIntervals", anchor_.key_intervals.has_value());
    config.type("Walk", lists_ ? "ListedQueryWalk" : "QueryWalk").constant("kIsLean", variant_.is_lean);
    config.constant("kHasIdleSteps", anchor_.block_map && anchor_.block_map->key_block % kBackwardKeys != 0);
    config.type("StoredProbability", anchor_.rounding.probabilities).type("StoredGradient", anchor_.rounding.gradients);
    config.type("DScore", anchor_.d_score ? anchor_.d_score->view.dtype : Dtype::kFloat32);
    config.type("QuerySums", pass.stages_query_sums ? "StagedQuerySums<Config>" : "DirectQuerySums<Config>");
    config.type("KeyStore", store_for(anchor_.d_k).policy).type("ValueStore", store_for(anchor_.d_v).policy);
    Functions functions = Functions::of(anchor_);
    functions.shares_reads = true;
    if (portable_) config.constant("kKeys", tiling_.keys);
    const std::string_view family = portable_ ? "portable" : "hopper";
    return {source_of(format("{}_attention_backward", family), format("{}/backward.cuh", family), "Backward",
                      functions.source(config)),
            {.blocks = portable_ ? items() : blocks_,
             .threads = portable_ ? portable_threads() : (1 + hopper::kBackwardConsumers) * kWarpgroupThreads,
             .shared_bytes = shared_bytes(pass),
             .starts_early = true,
             .arguments = functions.appended_to(binder.arguments())}};
  }

  KernelCall sum_heads_call(const TokenTensor& parts, const TokenTensor& result) const {
    hopper::HeadSumProblem params{.heads = static_cast<int>(result.heads()),
                                  .parts_per_head = static_cast<int>(parts.heads() / result.heads()),
                                  .features = static_cast<int>(result.features()),
                                  .blocks_per_sequence = static_cast<int>(
                                      ceil_div(anchor_.keys.capacity * result.features(), hopper::kPassThreads))};
    Binder binder(params);
    binder.fill(params.parts, parts);
    binder.fill(params.result, result);
    binder.fill(params.keys, anchor_.keys);
    return {source_of("attention_sum_heads", "hopper/backward_passes.cuh", "SumHeads",
                      StructWriter("Config").type("Result", result.view.dtype).str()),
            {.blocks = anchor_.batches() * params.heads * params.blocks_per_sequence,
             .threads = hopper::kPassThreads,
             .starts_early = true,
             .arguments = binder.arguments()}};
  }

  const AttentionBackward& given_;
  AttentionBackward anchor_;  // With scratch memory in place of what the kernel cannot read or write itself.
  Scratch scratch_;
  std::optional<PortableTile> portable_;
  Tiling tiling_;
  int64_t heads_per_item_;
  Variant variant_;
  int64_t blocks_ = 0;
  std::optional<Address> first_blocks_;
  std::optional<BlockListPlan> lists_;
  Address counters_, row_terms_, turns_, query_sums_;
};

/// The likeliest first.
std::vector<Variant> variants_of(const AttentionBackward& anchor) {
  const bool needs_registers = anchor.score || anchor.score_gradient || anchor.weight || anchor.is_sparse() ||
                               !anchor.has_softmax || anchor.rounding;
  std::vector<Variant> variants{{.is_lean = true}};
  if (!needs_registers) variants.insert(variants.begin(), Variant{});
  if (has_small_heads(anchor)) {
    if (!anchor.has_softmax) variants.clear();  // A long step has no registers for SiLU's slopes.
    variants.insert(needs_registers ? variants.begin() : variants.end(), {.is_lean = true, .has_short_steps = true});
  }
  if (anchor.block_map || !choose_tiling(anchor, {}).passes.front().stages_query_sums) return variants;
  for (Variant variant : std::vector(variants)) {
    variant.finishes_queries = true;
    if (variant.is_lean) variants.push_back(variant);
  }
  return variants;
}

Offer offer(const Step& step, const Target& target) {
  const auto* anchor = step.anchor<AttentionBackward>();
  if (anchor == nullptr) return {};
  const std::optional<Dtype> type = common_16_bit_type({&anchor->q, &anchor->k, &anchor->v, &anchor->o, &anchor->d_o});
  if (!type) return decline("Q, K, V, O and dO must each be fp8 or the same 16-bit type");
  if (const std::string reason = obstacle(*anchor); !reason.empty()) return {.reason = reason};
  Offer result;
  double handicap = 1;
  for (Variant variant : target.is_hopper() ? variants_of(*anchor) : std::vector<Variant>(1)) {
    for (const bool is_ordered : {true, false}) {
      if (!is_ordered && (anchor->is_deterministic || variant.finishes_queries)) continue;
      variant.is_ordered = is_ordered;
      const auto plan = std::make_shared<const BackwardPlan>(*anchor, *type, variant, target);
      result.candidates.push_back(plan->candidate(target));
      result.candidates.back().microseconds *= handicap;
      result.candidates.back().emit = [plan] { return plan->emit(); };
    }
    handicap += kHandicapOfRank;
  }
  return with_sums_noted(*anchor, std::move(result));
}

}  // namespace
}  // namespace attention

extern const Engine kHopperAttentionBackward{"hopper_attention_backward", Engine::Family::kHopper, attention::offer};

}  // namespace treadle
