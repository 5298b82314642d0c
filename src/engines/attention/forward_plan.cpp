// Chooses the schedule and the workspace of the forward attention kernels.
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "engines/attention/block_lists.h"
#include "engines/attention/plan.h"
#include "engines/attention/survey.h"

namespace treadle::attention {
namespace {

/// Whether a row is sure to see exactly one key, as the first of a causal mask does. Then Amax_S is 1.
bool has_certain_row(const AttentionForward& anchor) {
  const auto visible =
      anchor.band.over(static_cast<int>(anchor.queries.capacity), static_cast<int>(anchor.keys.capacity));
  return !anchor.has_lengths() && !anchor.score && !anchor.sink && !anchor.block_mask && !anchor.is_sparse() &&
         visible.keys_of({0, 1}).size() == 1;
}

class ForwardPlan {
 public:
  ForwardPlan(const ForwardFamily& family, const AttentionForward& given, Dtype type, const ForwardVariant& variant,
              const Target& target)
      : family_(family), anchor_(given), type_(type), scratch_(given.batches()), is_paired_(variant.is_paired) {
    const bool multiplies_fp8 = family.multiplies_fp8 && is_fp8(given.q.view.dtype) && is_fp8(given.k.view.dtype);
    scratch_.make_readable(anchor_.q, given.queries, multiplies_fp8 ? given.q.view.dtype : type);
    const auto stays_fp8 = [&](const TokenTensor& tensor) { return variant.widens && can_widen(given, tensor); };
    scratch_.make_readable(anchor_.k, given.keys, multiplies_fp8 || stays_fp8(given.k) ? given.k.view.dtype : type);
    scratch_.make_readable(anchor_.v, given.keys, stays_fp8(given.v) ? given.v.view.dtype : type);

    if (has_certain_row(anchor_)) certain_amax_ = std::exchange(anchor_.probability_amax, std::nullopt);

    packing_ = choose_packing(anchor_);
    tiling_ = family.choose_tiling(anchor_, variant, target);
    tiles_ = tile_count(anchor_, packing_, tiling_.rows);
    if (anchor_.block_map) {
      lists_.emplace(anchor_, BlockListPlan::Shape{most_queries(anchor_), tiling_.keys}, scratch_);
      if (tiles_ > resident_blocks(target)) survey_.emplace(anchor_, lists_->sizes(), tiling_, scratch_);
    }
    if (should_split(target)) {
      tiling_ = family.for_splitting(tiling_);
      plan_split(target);
    } else {
      plan_order(target);
    }
  }

  Candidate candidate(const Target& target) const {
    const double flops = 2 * anchor_.visible_scores() * (tiling_.features + tiling_.value_features);
    const int64_t batches = anchor_.batches();
    const double bytes =
        bytes_of(anchor_.q, anchor_.queries, batches) + bytes_of(anchor_.o, anchor_.queries, batches) + key_bytes();
    return {.name = format("{}x{}{}{}{}", tiling_.rows, tiling_.keys,
                           is_paired_ && tiling_.blocks_per_sm > 1 ? "_paired" : "",
                           tiling_.widens() ? "_widening" : "", split_ ? "_split" : ""),
            .microseconds = roofline_microseconds(flops, bytes, target),
            .numerical_notes = notes_of(NumericalNote_t::TENSOR_CORE),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = family_.block_size(tiling_).shared_bytes};
  }

  std::vector<Action> emit() const {
    std::vector<Action> actions = preliminaries(anchor_);
    if (certain_amax_) actions.emplace_back(Fill{certain_amax_->address(), 1, std::bit_cast<uint32_t>(1.0F)});
    if (counter_ && !survey_) actions.emplace_back(Fill{*counter_, 1, static_cast<uint32_t>(blocks_)});
    scratch_.append_copies(actions);
    if (lists_) actions.emplace_back(lists_->call(anchor_));

    const Store store = store_for(anchor_.o);
    hopper::ForwardLaunch params{};
    Binder binder(params);
    fill(binder, params, store);
    const Arguments without_maps = binder.arguments();
    if (survey_) actions.emplace_back(survey_->call(anchor_, without_maps));
    family_.bind_loads(binder, params, anchor_, tiling_);

    Functions functions = Functions::of(anchor_);
    functions.takes_key_pairs = functions.shares_reads = true;
    functions.fetches_bias = tiling_.has_bias;
    if (has_mask_bits()) functions.mask = nullptr;
    StructWriter config = configuration(store);
    const BlockSize block = family_.block_size(tiling_);
    actions.emplace_back(
        KernelCall{source_of(format("{}_attention", family_.name), format("{}/forward.cuh", family_.name), "Forward",
                             functions.source(config)),
                   {.blocks = blocks_,
                    .threads = block.threads,
                    .shared_bytes = block.shared_bytes,
                    .starts_early = true,
                    .arguments = functions.appended_to(binder.arguments())}});
    if (split_) actions.emplace_back(merge_call(anchor_, params, without_maps, blocks_));
    return actions;
  }

 private:
  struct Split {
    Address tiles, softmax, sums;
    int lanes;
  };

  /// The cheap way to Amax_S. Where dropout hides probabilities, or another kernel finishes rows, it takes exact
  /// maxima.
  bool notes_peaks() const {
    return anchor_.probability_amax && !split_ && !anchor_.weight && !anchor_.drop_probability;
  }

  bool has_mask_bits() const { return survey_ && survey_->stores_masks(); }
  int resident_blocks(const Target& target) const { return target.sm_count * tiling_.blocks_per_sm; }
  int64_t head_groups() const { return anchor_.heads() / packing_.heads; }

  /// The most blocks of keys that all the queries of a sequence see between them.
  int64_t key_blocks() const { return ceil_div(keys_seen(anchor_, anchor_.queries.capacity), tiling_.keys); }

  /// Splitting costs a second kernel, and gives each tile the keys of the whole sequence. It pays where sequences have
  /// far more keys than queries, and the tiles are too few, or may be too unequal, to fill the GPU.
  bool should_split(const Target& target) const {
    constexpr int kKeysPerQuery = 8;
    constexpr double kMergeMicroseconds = 6;
    constexpr double kBytesPerSmMicrosecond = 5e4;
    if (anchor_.is_deterministic || skips_blocks(anchor_) || anchor_.v.features() % 4 != 0) return false;
    if (key_blocks() * tiling_.keys < kKeysPerQuery * anchor_.queries.capacity) return false;
    if (tiles_ * key_blocks() > std::numeric_limits<int>::max() / 2) return false;

    const auto tile_bytes = static_cast<double>(key_blocks() * tiling_.block_bytes());
    const double tile = tile_bytes / kBytesPerSmMicrosecond;
    const bool may_be_unequal = anchor_.keys.values && anchor_.batches() > 1 && tiling_.consumers() == 1;
    if (may_be_unequal && tile > 3 * kMergeMicroseconds) return true;
    const double rounds = static_cast<double>(tiles_) / target.sm_count;
    // Tiles that share keys read them at different times, and so mostly from memory again unless L2 holds them all.
    constexpr double kShareReadAgain = 0.8;
    const double bytes = tile_bytes * static_cast<double>(tiles_);
    const bool fits_l2 = key_bytes() <= static_cast<double>(target.l2_bytes) / 2;
    const double memory =
        std::max(std::min(key_bytes(), bytes), fits_l2 ? 0 : kShareReadAgain * bytes) / kBytesPerMicrosecond;
    return std::max(rounds * tile, memory) + kMergeMicroseconds < std::ceil(rounds) * tile;
  }

  double key_bytes() const {
    return bytes_of(anchor_.k, anchor_.keys, anchor_.batches()) + bytes_of(anchor_.v, anchor_.keys, anchor_.batches());
  }

  /// Neighbouring heads go to neighbouring blocks, which then read whole pages of memory together.
  void plan_split(const Target& target) {
    constexpr int kMostLanes = 8;
    const int resident = resident_blocks(target);
    int lanes = std::min(kMostLanes, resident);
    while (head_groups() % lanes != 0 || resident % lanes > resident / 16) --lanes;
    blocks_ = std::min<int64_t>(resident / lanes * lanes, tiles_ * key_blocks());
    const int64_t rows = 2 * blocks_ * tiling_.rows;
    split_ = {scratch_.allocate(blocks_ * static_cast<int64_t>(sizeof(hopper::SplitTile))),
              scratch_.allocate(treadle::bytes_of(Dtype::kFloat32, 2 * rows)),
              scratch_.allocate(treadle::bytes_of(Dtype::kFloat32, rows * anchor_.v.features())), lanes};
  }

  /// Tiles of equal cost are dealt in turn. So are those of a problem that is small enough to sort as a whole. Others
  /// are taken from a counter, which costs a launch to set.
  void plan_order(const Target& target) {
    constexpr int kTailRounds = 3;
    blocks_ = std::min<int64_t>(resident_blocks(target), tiles_);
    const bool is_predictable = !anchor_.has_lengths() && !skips_blocks(anchor_);

    if (!family_.is_persistent) {
      tail_ = is_predictable && !has_ramp(anchor_) ? 0 : kTailRounds * blocks_;
      blocks_ = tiles_;
    } else if (is_predictable && !has_ramp(anchor_)) {
      tail_ = 0;
    } else if (tiles_ == blocks_ || (is_predictable && key_bytes() <= static_cast<double>(target.l2_bytes) / 2)) {
      tail_ = tiles_;
    } else {
      tail_ = kTailRounds * blocks_;
      counter_ = scratch_.allocate(sizeof(int));
    }
  }

  void fill(Binder& binder, hopper::ForwardLaunch& params, const Store& store) const {
    binder.fill(params, anchor_);
    binder.fill(params.o, anchor_.o, store.alignment);
    params.order.heads = static_cast<int>(head_groups());
    params.order.section = 1;
    params.order.tail = static_cast<int>(tail_);
    params.order.train = 1;
    if (counter_) binder.point(params.order.counter, *counter_, sizeof(int));
    if (split_) {
      binder.point(params.split.tiles, split_->tiles, kVectorBytes);
      binder.point(params.split.softmax, split_->softmax, kVectorBytes);
      binder.point(params.split.sums, split_->sums, kVectorBytes);
      params.split.rows = tiling_.rows;
      params.split.lanes = split_->lanes;
    }
    if (lists_) lists_->fill(binder, params.lists);
    if (survey_) survey_->fill(binder, params.survey, blocks_);
    params.packing = packing_;
    params.query_alignment = skips_blocks(anchor_) ? device::kMaskBlock : kWarpgroupRows >> packing_.log2;
    params.key_alignment = anchor_.block_mask                                ? tiling_.keys
                           : anchor_.drop_probability                        ? device::Dropout::kTile
                           : anchor_.score || anchor_.weight || anchor_.mask ? kBiasVector
                                                                             : 1;
    params.table_entries = table_entries(anchor_);
    for (const TokenTensor* tensor : {&anchor_.k, &anchor_.v}) {
      if (tensor->page_table) params.key_alignment = std::max(params.key_alignment, piece_rows(*tensor, tiling_.keys));
    }
    params.tracks_maxima = params.has_row_maxima || (anchor_.probability_amax && !notes_peaks());
  }

  StructWriter configuration(const Store& store) const {
    const auto loader = [](const TokenTensor& tensor) { return tensor.page_table ? "PagedKeys" : "ContiguousKeys"; };
    StructWriter config("Config");
    config.type("Q", anchor_.q.view.dtype).type("StoredK", anchor_.k.view.dtype).type("StoredV", anchor_.v.view.dtype);
    config.type("K", tiling_.widens_keys ? type_ : anchor_.k.view.dtype).type("V", type_);
    config.constant("kWideStages", tiling_.wide_stages).constant("kHasStorer", tiling_.storer_bytes > 0);
    config.constant("kHasSink", anchor_.sink.has_value());
    config.constant("kRows", tiling_.rows).constant("kKeys", tiling_.keys);
    config.constant("kFeatures", tiling_.features).constant("kValueFeatures", tiling_.value_features);
    config.constant("kStages", tiling_.stages).constant("kQueryStages", tiling_.query_stages);
    config.constant("kHeldFeatures", tiling_.held_features).constant("kBlocksPerSm", tiling_.blocks_per_sm);
    config.constant("kHasBias", tiling_.has_bias).constant("kHasSoftmax", anchor_.has_softmax);
    config.constant("kHasIntervals", anchor_.key_intervals && !has_mask_bits())
        .constant("kHasMaskBits", has_mask_bits());
    config.constant("kHasDropout", anchor_.drop_probability.has_value());
    config.constant("kHasAmax", anchor_.output_amax || anchor_.probability_amax).constant("kNotesPeaks", notes_peaks());
    config.type("Schedule", split_ ? "SplitTiles<Config>" : "WholeTiles<Config>");
    config.type("Walk", lists_               ? "ListedKeyWalk<kKeys>"
                        : anchor_.block_mask ? "BlockMaskWalk<kKeys>"
                                             : "BandWalk<kKeys>");
    config.type("KeyLoader", loader(anchor_.k)).type("ValueLoader", loader(anchor_.v));
    return config.type("OutputStore", store.policy);
  }

  const ForwardFamily& family_;
  AttentionForward anchor_;  // With the copies in place of what TMA cannot read.
  Dtype type_;               // Of V in its product.
  Scratch scratch_;
  bool is_paired_;
  ForwardTiling tiling_;
  hopper::Packing packing_{};
  int64_t tiles_ = 0, blocks_ = 0, tail_ = 0;
  std::optional<View> certain_amax_;
  std::optional<Address> counter_;
  std::optional<Split> split_;
  std::optional<BlockListPlan> lists_;
  std::optional<SurveyPlan> survey_;
};

}  // namespace

Offer offer_forward(const ForwardFamily& family, const Step& step, const Target& target) {
  const auto* anchor = step.anchor<AttentionForward>();
  if (anchor == nullptr) return {};
  const std::optional<Dtype> type = common_16_bit_type({&anchor->q, &anchor->k, &anchor->v});
  if (!type) {
    return decline("Q, K and V are {}, {} and {}, but each must be fp8 or the same 16-bit type",
                   name_of(anchor->q.view.dtype), name_of(anchor->k.view.dtype), name_of(anchor->v.view.dtype));
  }
  if (const std::string reason = obstacle(*anchor); !reason.empty()) return {.reason = reason};
  Offer result;
  for (const ForwardVariant& variant : family.variants(*anchor, target)) {
    const auto plan = std::make_shared<const ForwardPlan>(family, *anchor, *type, variant, target);
    Candidate candidate = plan->candidate(target);
    if (std::ranges::count(result.candidates, candidate.name, &Candidate::name) != 0) continue;
    if (!result.candidates.empty())
      candidate.microseconds = result.candidates.back().microseconds * (1 + kHandicapOfRank);
    candidate.emit = [plan] { return plan->emit(); };
    result.candidates.push_back(std::move(candidate));
  }
  return result;
}

}  // namespace treadle::attention
