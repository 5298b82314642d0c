// Chooses the schedule, the workspace and the passes of the backward attention kernels.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "engines/attention/block_lists.h"
#include "engines/attention/plan.h"

namespace treadle::attention {
namespace {

std::string suffix_of(const BackwardVariant& variant) {
  return format("{}{}{}", variant.is_ordered ? "_ordered" : "", variant.is_lean ? "_lean" : "",
                variant.finishes_queries ? "_finishing" : "");
}

/// An item takes all the heads that share its keys, unless that leaves too few items to balance. Then the order of
/// dK's sums would depend on the batch, so a deterministic problem never splits them.
int64_t choose_heads_per_item(const AttentionBackward& anchor, const Target& target) {
  const int64_t group = std::gcd(anchor.heads_per_group(), anchor.heads_per_map());
  if (anchor.is_deterministic) return group;
  const int64_t head_items = anchor.batches() * anchor.heads() * ceil_div(anchor.keys.capacity, hopper::kBackwardKeys);
  int64_t heads = std::clamp<int64_t>(2 * head_items / (3 * target.sm_count), 1, group);
  while (group % heads != 0) --heads;
  return heads;
}

class BackwardPlan {
 public:
  BackwardPlan(const BackwardFamily& family, const AttentionBackward& given, Dtype type, BackwardVariant variant,
               BackwardTiling tiling, const Target& target)
      : family_(family),
        given_(given),
        anchor_(given),
        scratch_(given.batches()),
        tiling_(std::move(tiling)),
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
    const double cost_of_order = lists_ ? 2 : family_.cost_of_order;
    const double flops = 2 * anchor_.visible_scores() * (3 * tiling_.features + 2 * tiling_.value_features);
    const double query_bytes = bytes_of(anchor_.q, anchor_.queries, anchor_.batches());
    const double main =
        roofline_microseconds(flops, 4 * query_bytes, target) * (variant_.is_ordered ? cost_of_order : 1);
    const double passes = roofline_microseconds(0, (variant_.is_ordered ? 5 : 7) * query_bytes, target);
    return {.name = format("{}x{}{}", tiling_.queries, tiling_.keys, suffix_of(variant_)),
            .microseconds = main + passes,
            .numerical_notes = notes_of(NumericalNote_t::TENSOR_CORE) |
                               (variant_.is_ordered ? 0 : notes_of(NumericalNote_t::NONDETERMINISTIC)),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = family_.block_size(tiling_, tiling_.passes.front()).shared_bytes};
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
    for (const BackwardPass& pass : tiling_.passes) actions.emplace_back(main_call(pass));
    if (!variant_.finishes_queries) actions.emplace_back(finish_call(arguments));
    if (given_.d_k.heads() != item_heads()) actions.emplace_back(sum_heads_call(anchor_.d_k, given_.d_k));
    if (given_.d_v.heads() != item_heads()) actions.emplace_back(sum_heads_call(anchor_.d_v, given_.d_v));
    return actions;
  }

 private:
  int64_t item_heads() const { return anchor_.heads() / heads_per_item_; }
  int64_t items() const { return anchor_.batches() * item_heads() * ceil_div(anchor_.keys.capacity, tiling_.keys); }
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
    StructWriter config("Config");
    config.constant("kQueries", tiling_.queries)
        .constant("kKeys", tiling_.keys)
        .constant("kFeatures", tiling_.features);
    return config.constant("kFinishesQueries", variant_.finishes_queries)
        .type("QueryStore", store_for(anchor_.d_q).policy);
  }

  Launch pass_launch(Arguments arguments, BlockSize block) const {
    return {.blocks = dense_query_blocks() * anchor_.heads(),
            .threads = block.threads,
            .shared_bytes = block.shared_bytes,
            .starts_early = true,
            .arguments = std::move(arguments)};
  }

  KernelCall prepare_call(const Arguments& arguments) const {
    StructWriter config = shapes().type("Q", anchor_.q.view.dtype).constant("kValueFeatures", tiling_.value_features);
    config.constant("kHasScore", anchor_.score.has_value()).constant("kIsOrdered", variant_.is_ordered);
    config.constant("kHasDStats", anchor_.d_stats.has_value()).constant("kHasSoftmax", anchor_.has_softmax);
    config.constant("kHasLists", lists_.has_value());
    return {source_of("attention_prepare", "hopper/backward_passes.cuh", "PrepareBackward", config.str()),
            pass_launch(arguments, {hopper::kPassThreads, 0})};
  }

  KernelCall finish_call(const Arguments& arguments) const {
    const Functions functions{.scalars = &anchor_.scalars};
    StructWriter config = shapes();
    return {source_of(format("{}_attention_finish", family_.name), family_.finish_header, "FinishQueries",
                      functions.source(config)),
            pass_launch(functions.appended_to(arguments), family_.finish_block_size(tiling_))};
  }

  KernelCall main_call(const BackwardPass& pass) const {
    hopper::BackwardLaunch params{};
    Binder binder(params);
    fill(binder, params, pass.for_keys ? 0 : 1);
    family_.bind_loads(binder, params, anchor_, tiling_);

    StructWriter config = shapes().type("Q", anchor_.q.view.dtype).constant("kValueFeatures", tiling_.value_features);
    config.constant("kForKeys", pass.for_keys).constant("kForValues", pass.for_values);
    config.constant("kKeyStages", pass.key_stages).constant("kValueStages", pass.value_stages);
    config.constant("kQueryStages", pass.query_stages).constant("kGradientStages", pass.gradient_stages);
    config.constant("kHasAmax", anchor_.score_gradient_amax.has_value());
    config.constant("kIsOrdered", variant_.is_ordered).constant("kHasDropout", anchor_.drop_probability.has_value());
    config.constant("kHasDScore", anchor_.d_score.has_value()).constant("kHasSoftmax", anchor_.has_softmax);
    config.constant("kHasIntervals", anchor_.key_intervals.has_value());
    config.type("Walk", lists_ ? "ListedQueryWalk" : "QueryWalk").constant("kIsLean", variant_.is_lean);
    config.constant("kHasIdleSteps", anchor_.block_map && anchor_.block_map->key_block % tiling_.keys != 0);
    config.type("StoredProbability", anchor_.rounding.probabilities).type("StoredGradient", anchor_.rounding.gradients);
    config.type("DScore", anchor_.d_score ? anchor_.d_score->view.dtype : Dtype::kFloat32);
    config.type("QuerySums", pass.stages_query_sums ? "StagedQuerySums<Config>" : "DirectQuerySums<Config>");
    config.type("KeyStore", store_for(anchor_.d_k).policy).type("ValueStore", store_for(anchor_.d_v).policy);
    Functions functions = Functions::of(anchor_);
    functions.shares_reads = true;
    const BlockSize block = family_.block_size(tiling_, pass);
    return {source_of(format("{}_attention_backward", family_.name), format("{}/backward.cuh", family_.name),
                      "Backward", functions.source(config)),
            {.blocks = family_.is_persistent ? blocks_ : items(),
             .threads = block.threads,
             .shared_bytes = block.shared_bytes,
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

  const BackwardFamily& family_;
  const AttentionBackward& given_;
  AttentionBackward anchor_;  // With scratch memory in place of what the kernel cannot read or write itself.
  Scratch scratch_;
  BackwardTiling tiling_;
  int64_t heads_per_item_;
  BackwardVariant variant_;
  int64_t blocks_ = 0;
  std::optional<Address> first_blocks_;
  std::optional<BlockListPlan> lists_;
  Address counters_, row_terms_, turns_, query_sums_;
};

}  // namespace

Offer offer_backward(const BackwardFamily& family, const Step& step, const Target& target) {
  const auto* anchor = step.anchor<AttentionBackward>();
  if (anchor == nullptr) return {};
  const std::optional<Dtype> type = common_16_bit_type({&anchor->q, &anchor->k, &anchor->v, &anchor->o, &anchor->d_o});
  if (!type) return decline("Q, K, V, O and dO must each be fp8 or the same 16-bit type");
  if (const std::string reason = obstacle(*anchor); !reason.empty()) return {.reason = reason};
  Offer result;
  double handicap = 1;
  for (BackwardVariant variant : family.variants(*anchor)) {
    const std::optional<BackwardTiling> tiling = family.choose_tiling(*anchor, variant, target);
    if (!tiling) return decline("shared memory holds no whole block of the block map");
    for (const bool is_ordered : {true, false}) {
      if (!is_ordered && (anchor->is_deterministic || variant.finishes_queries)) continue;
      variant.is_ordered = is_ordered;
      const auto plan = std::make_shared<const BackwardPlan>(family, *anchor, *type, variant, *tiling, target);
      result.candidates.push_back(plan->candidate(target));
      result.candidates.back().microseconds *= handicap;
      result.candidates.back().emit = [plan] { return plan->emit(); };
    }
    handicap += kHandicapOfRank;
  }
  return with_sums_noted(*anchor, std::move(result));
}

}  // namespace treadle::attention
