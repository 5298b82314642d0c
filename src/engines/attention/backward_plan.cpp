// Chooses the schedule, the workspace and the passes of the backward attention kernels.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "engines/attention/block_lists.h"
#include "engines/attention/plan.h"

namespace treadle::attention {
namespace {

std::string_view suffix_of(SumOrder order) {
  return order == SumOrder::kKeys ? "_ordered" : order == SumOrder::kChained ? "_chained" : "";
}

/// Whether TMA can store the result from tiles of a 16-bit type.
bool is_copyable(const TokenTensor& tensor) { return is_16_bit_float(tensor.view.dtype) && is_readable(tensor); }

/// The items of so many heads, and their lengths in steps. An item's start and end take about one step more.
struct Items {
  double count, mean, longest;
  bool are_even;

  Items(int64_t heads, const AttentionBackward& anchor, const BackwardTiling& tiling) {
    const int64_t sequences = anchor.batches() * anchor.heads() / heads;
    const int64_t reach =
        std::min(anchor.queries.capacity, int64_t{anchor.band.left} + anchor.band.right + tiling.keys - 1);
    count = static_cast<double>(sequences * ceil_div(anchor.keys.capacity, tiling.keys));
    mean = anchor.visible_scores() / (count * tiling.keys * tiling.queries) + 1;
    longest = static_cast<double>(heads * ceil_div(reach, tiling.queries) + 1);
    const bool is_triangular = (anchor.band.left < anchor.keys.capacity || anchor.band.right < anchor.keys.capacity) &&
                               2 * reach > anchor.keys.capacity && 2 * anchor.keys.capacity > reach;
    are_even = !is_triangular && !anchor.has_lengths() && !anchor.block_map;
  }
};

/// The tiles of a map that stands alone, with no mask to refine it, are likely to be scattered. They then drift apart,
/// and find the Q, dO and dQ of their heads in L2 only if all of those fit.
double cost_of_misses(int64_t heads, const AttentionBackward& anchor, const BackwardTiling& tiling,
                      const Target& target) {
  if (!anchor.block_map || anchor.mask || anchor.key_intervals) return 1;
  const int64_t bytes = heads * anchor.queries.capacity * (6 * tiling.features + 2 * tiling.value_features);
  return 2 * bytes > target.l2_bytes ? 1.4 : 1;
}

/// For items of so many heads: the time of the busiest SM, and of the sums over items that share their keys.
double microseconds_with(int64_t heads, const AttentionBackward& anchor, const BackwardTiling& tiling,
                         const Target& target) {
  const Items items(heads, anchor, tiling);
  const double rounds = items.count / target.sm_count;
  constexpr double kAlone = 0.75;  // The longest items end when few others compete with them for power and for L2.
  const double steps =
      items.are_even ? std::ceil(rounds) * items.longest : std::max(rounds * items.mean, kAlone * items.longest);
  const double step_flops = 2.0 * tiling.keys * tiling.queries * (3 * tiling.features + 2 * tiling.value_features);
  const double main = roofline_microseconds(steps * step_flops * target.sm_count, 0, target) *
                      cost_of_misses(heads, anchor, tiling, target);
  if (heads == anchor.heads_per_group()) return main;
  const double part_bytes = items.count * tiling.keys * (tiling.features + tiling.value_features) * sizeof(float);
  return main + roofline_microseconds(0, 2 * part_bytes, target);
}

/// An item takes all the heads that share its keys, unless more items balance better. Then the order of dK's sums
/// would depend on the batch, so a deterministic problem never splits them.
struct HeadsPerItem {
  int64_t best;
  /// Of the group whole and split, which have different kernels, the one that lost; 0 if it is not worth a plan.
  int64_t second = 0;
  double second_delay = 0;  ///< In microseconds.

  HeadsPerItem(const AttentionBackward& anchor, const BackwardTiling& tiling, const Target& target)
      : best(std::gcd(anchor.heads_per_group(), anchor.heads_per_map())) {
    constexpr double kShortest = 50;
    const int64_t group = best;
    const auto time = [&](int64_t heads) { return microseconds_with(heads, anchor, tiling, target); };
    int64_t part = 0;
    for (int64_t heads = group / 2; heads > 0 && !anchor.is_deterministic; --heads) {
      if (group % heads == 0 && (part == 0 || time(heads) < time(part))) part = heads;
    }
    if (part == 0) return;
    if (time(part) < time(group)) best = part;
    if (time(best) < kShortest) return;
    second = best == group ? part : group;
    second_delay = time(second) - time(best);
  }
};

constexpr int kLineWords = 32;  // The kernels move the sums of dQ up to the start of a line.

class BackwardPlan {
 public:
  BackwardPlan(const BackwardFamily& family, const AttentionBackward& given, Dtype type, BackwardVariant variant,
               BackwardTiling tiling, int64_t heads_per_item, const Target& target)
      : family_(family),
        given_(given),
        anchor_(given),
        scratch_(given.batches()),
        tiling_(std::move(tiling)),
        heads_per_item_(heads_per_item),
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
    tiling_.copies_keys = tiling_.copies_keys && is_copyable(anchor_.d_k) && is_copyable(anchor_.d_v);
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
    query_sums_ = allocate_words(entries * tiling_.queries * tiling_.features + kLineWords);
    if (given.block_map)
      lists_.emplace(given, BlockListPlan::Shape{tiling_.queries, tiling_.keys, true, is_ordered()}, scratch_);
    if (chooses_order()) listed_order_ = scratch_.allocate(sizeof(hopper::ListedOrder));
  }

  Candidate candidate(const Target& target) const {
    // Turns cost little if senders do the waiting, and the tiles reach a block of queries in their order.
    const double cost_of_order = tiling_.passes.front().has_senders && !lists_ ? 1.02 : 2;
    const bool is_repeatable = variant_.order == SumOrder::kKeys;
    const double flops = 2 * anchor_.visible_scores() * (3 * tiling_.features + 2 * tiling_.value_features);
    const double query_bytes = bytes_of(anchor_.q, anchor_.queries, anchor_.batches());
    const double main = roofline_microseconds(flops, 4 * query_bytes, target) * (is_repeatable ? cost_of_order : 1);
    const double passes = roofline_microseconds(
        0, (2 + (is_ordered() ? 0 : 2) + (tiling_.finishes_queries ? 0 : 3)) * query_bytes, target);
    return {.name = format("{}x{}{}", tiling_.queries, tiling_.keys, suffix_of(variant_.order)),
            .microseconds = main + passes,
            .numerical_notes = notes_of(NumericalNote_t::TENSOR_CORE) |
                               (is_repeatable ? 0 : notes_of(NumericalNote_t::NONDETERMINISTIC)),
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
    if (!tiling_.finishes_queries) actions.emplace_back(finish_call(arguments));
    if (given_.d_k.heads() != item_heads()) actions.emplace_back(sum_heads_call(anchor_.d_k, given_.d_k));
    if (given_.d_v.heads() != item_heads()) actions.emplace_back(sum_heads_call(anchor_.d_v, given_.d_v));
    return actions;
  }

 private:
  bool is_ordered() const { return variant_.order != SumOrder::kAny; }
  bool chooses_order() const { return lists_ && variant_.order == SumOrder::kChained; }
  int64_t item_heads() const { return anchor_.heads() / heads_per_item_; }
  int64_t items() const { return anchor_.batches() * item_heads() * ceil_div(anchor_.keys.capacity, tiling_.keys); }
  int64_t dense_query_blocks() const { return anchor_.batches() * ceil_div(anchor_.queries.capacity, tiling_.queries); }
  Address allocate_words(int64_t count) { return scratch_.allocate(count * 4); }

  void fill_order(hopper::BackwardLaunch& params) const {
    const Items lengths(heads_per_item_, anchor_, tiling_);
    const int64_t sequences = anchor_.batches() * item_heads();
    params.items = {.heads = static_cast<int>(item_heads()),
                    .sequences = static_cast<int>(sequences),
                    .key_tiles = static_cast<int>(items() / sequences),
                    .blocks = static_cast<int>(blocks_),
                    .are_even = lengths.are_even,
                    .has_lengths = anchor_.has_lengths()};
    params.order = params.items.order(static_cast<float>(lengths.mean));
  }

  /// The last blocks of keys of a sequence have shorter sweeps and wait for the others, so they must be few. Sweeps
  /// change the order of dK's sums, which in a deterministic problem must not depend on the longest sequence.
  std::string walk() const {
    constexpr int kLagSteps = 2, kFewestWindows = 16, kNarrowTiles = 4;
    if (lists_) return "ListedQueryWalk";
    const int heads = kLagSteps * tiling_.queries / tiling_.keys;
    const int64_t widest =
        anchor_.is_deterministic ? int64_t{kNarrowTiles} * tiling_.keys : anchor_.keys.capacity / kFewestWindows;
    const bool slides = anchor_.band.left + int64_t{anchor_.band.right} <= widest;
    const bool sweeps =
        slides && tiling_.passes.front().key_stages > 1 && heads_per_item_ > heads && heads_per_item_ % heads == 0;
    return sweeps ? format("SweepingQueryWalk<{}>", heads) : "QueryWalk";
  }

  void fill(Binder& binder, hopper::BackwardLaunch& params, int counter = 0) const {
    binder.fill(params, anchor_);
    binder.fill(params.o, anchor_.o, kVectorBytes);
    binder.fill(params.d_o, anchor_.d_o, kVectorBytes);
    binder.fill(params.d_q, anchor_.d_q, store_for(anchor_.d_q).alignment);
    binder.fill(params.d_k, anchor_.d_k, store_for(anchor_.d_k).alignment);
    binder.fill(params.d_v, anchor_.d_v, store_for(anchor_.d_v).alignment);
    fill_order(params);
    binder.point(params.order.counter, {kScratch, counters_.offset + counter * int64_t{sizeof(int)}}, sizeof(int));
    params.heads_per_item = static_cast<int>(heads_per_item_);
    params.item_of_head = kernels::Divisor::of(heads_per_item_);
    params.adds_in_order = variant_.order == SumOrder::kKeys;
    if (first_blocks_) binder.point(params.first_blocks, *first_blocks_, sizeof(int));
    binder.point(params.row_terms, row_terms_, kVectorBytes);
    binder.point(params.d_q_sums, query_sums_, kVectorBytes);
    binder.point(params.turns, turns_, sizeof(int));
    if (lists_) lists_->fill(binder, params.lists);
    if (chooses_order()) binder.point(params.listed_order, listed_order_, alignof(hopper::ListedOrder));
  }

  StructWriter shapes() const {
    StructWriter config("Config");
    config.constant("kQueries", tiling_.queries)
        .constant("kKeys", tiling_.keys)
        .constant("kFeatures", tiling_.features);
    return config.constant("kFinishesQueries", tiling_.finishes_queries)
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
    config.constant("kHasScore", anchor_.score.has_value()).constant("kIsOrdered", is_ordered());
    config.constant("kHasDStats", anchor_.d_stats.has_value()).constant("kHasSoftmax", anchor_.has_softmax);
    config.constant("kHasLists", lists_.has_value()).constant("kChoosesOrder", chooses_order());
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
    config.constant("kIsOrdered", is_ordered()).constant("kHasSoftmax", anchor_.has_softmax);
    config.constant("kChoosesOrder", chooses_order() && pass.has_senders);
    config.constant("kForKeys", pass.for_keys).constant("kForValues", pass.for_values);
    config.constant("kKeyStages", pass.key_stages).constant("kValueStages", pass.value_stages);
    config.constant("kQueryStages", pass.query_stages).constant("kGradientStages", pass.gradient_stages);
    config.constant("kHasAmax", anchor_.score_gradient_amax.has_value());
    config.constant("kHasDropout", anchor_.drop_probability.has_value());
    config.constant("kHasDScore", anchor_.d_score.has_value());
    config.constant("kHasIntervals", anchor_.key_intervals.has_value());
    config.type("Walk", walk());
    config.constant("kHasIdleSteps", anchor_.block_map && anchor_.block_map->key_block % tiling_.keys != 0);
    config.type("StoredProbability", anchor_.rounding.probabilities).type("StoredGradient", anchor_.rounding.gradients);
    config.type("DScore", anchor_.d_score ? anchor_.d_score->view.dtype : Dtype::kFloat32);
    config.constant("kHasSenders", pass.has_senders).constant("kCopiesKeys", tiling_.copies_keys);
    config.type("KeyStore", store_for(anchor_.d_k).policy).type("ValueStore", store_for(anchor_.d_v).policy);
    Functions functions = Functions::of(anchor_);
    functions.shares_reads = true;
    functions.fetches_bias = tiling_.fetches_bias;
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
    const int width = result.features() % 4 == 0 ? 4 : 1;
    hopper::HeadSumProblem params{.heads = static_cast<int>(result.heads()),
                                  .parts_per_head = static_cast<int>(parts.heads() / result.heads()),
                                  .features = static_cast<int>(result.features()),
                                  .blocks_per_sequence = static_cast<int>(ceil_div(
                                      anchor_.keys.capacity * result.features() / width, hopper::kPassThreads))};
    Binder binder(params);
    binder.fill(params.parts, parts, width * int{sizeof(float)});
    binder.fill(params.result, result);
    binder.fill(params.keys, anchor_.keys);
    return {source_of("attention_sum_heads", "hopper/backward_passes.cuh", "SumHeads",
                      StructWriter("Config").type("Result", result.view.dtype).constant("kWidth", width).str()),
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
  Address counters_, row_terms_, turns_, query_sums_, listed_order_;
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
    std::optional<BackwardTiling> tiling = family.choose_tiling(*anchor, variant, target);
    if (!tiling) return decline("shared memory holds no whole block of the block map");
    for (const SumOrder order : {SumOrder::kChained, SumOrder::kKeys, SumOrder::kAny}) {
      variant.order = order;
      tiling->finishes_queries =
          order != SumOrder::kAny && tiling->passes.front().has_senders && is_copyable(anchor->d_q);
      if (anchor->is_deterministic && order != SumOrder::kKeys) continue;
      const bool lacks_tickets = anchor->block_map && anchor->keys.capacity / tiling->keys >= hopper::kMostTickets;
      if (order == SumOrder::kChained && (!tiling->finishes_queries || lacks_tickets)) continue;
      const auto add = [&](int64_t count, std::string_view suffix, double delay) {
        const auto plan = std::make_shared<const BackwardPlan>(family, *anchor, *type, variant, *tiling, count, target);
        Candidate& candidate = result.candidates.emplace_back(plan->candidate(target));
        candidate.name += suffix;
        candidate.microseconds = candidate.microseconds * handicap + delay;
        candidate.emit = [plan] { return plan->emit(); };
      };
      const HeadsPerItem heads(*anchor, *tiling, target);
      add(heads.best, "", 0);
      if (heads.second > 0 && handicap == 1)
        add(heads.second, heads.second < heads.best ? "_split" : "_whole", heads.second_delay);
    }
    handicap += kHandicapOfRank;
  }
  return with_sums_noted(*anchor, std::move(result));
}

}  // namespace treadle::attention
