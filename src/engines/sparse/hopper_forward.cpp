// Chooses the tiles and the schedule of kernels/sparse/hopper/forward.cuh, for lists and for sdpa's large heads.
#include <algorithm>
#include <cmath>
#include <limits>

#include "engines/sparse/tile_union.h"

namespace treadle {
namespace attention::listed {
namespace {

constexpr int kMostConsumerFeatures = 256;

struct Tiling {
  Operands operands;
  int keys = 64, stages = 2, consumers = 1, blocks_per_sm = 1;

  /// As ForwardStorage lays it out.
  int shared_bytes() const {
    return Operands::tile_bytes(kWarpgroupRows, operands.features) + stages * operands.stage_bytes(keys) +
           (consumers == 2 ? gpu::hand_over_bytes(keys) : 0) + hopper::kSmallSharedBytes;
  }

  Tiling(const Operands& given, const Target& target) : operands(given) {
    constexpr int kMostStages = 4;
    constexpr int kLeastStagingFeatures = 128;
    if (operands.value_features > kMostConsumerFeatures) {
      consumers = 2;
      operands.value_features = round_up(operands.value_features, 2 * gpu::kPanelColumns);
      if (operands.shares_values) operands.features = std::max(operands.features, operands.value_features);
    }
    int room = target.shared_bytes_per_block;
    if (shared_bytes() > room) {
      keys = 32;
      operands.value_features = std::max(operands.value_features, kLeastStagingFeatures);
    }
    // A block does one thing at a time, so a second one fills its gaps, if the registers allow it.
    if (operands.value_features <= kMostConsumerFeatures / 2 && shared_bytes() <= half_of_shared_memory(target)) {
      blocks_per_sm = 2;
      room = half_of_shared_memory(target);
    }
    stages = std::min(stages + (room - shared_bytes()) / operands.stage_bytes(keys), kMostStages);
  }
};

class ForwardPlan {
 public:
  ForwardPlan(const AttentionForward& given, const KeyLists* lists, bool splits, const Target& target)
      : attention_(given),
        lists_(lists),
        scratch_(given.batches()),
        tiling_(Operands(attention_, scratch_), target),
        packing_(packing_of(given, lists != nullptr)),
        room_(int64_t{target.sm_count} * tiling_.blocks_per_sm),
        blocks_(std::min(room_, tiles())) {
    if (splits) {
      // The tiles of a group read the same keys at the same time, so that all but one find them in L2.
      lanes_ = static_cast<int>(sharers() <= std::max<int64_t>(room_ / 16, 2) && sharers() <= room_ ? sharers() : 1);
      blocks_ = std::min(room_ / lanes_ * lanes_, tiles() * key_blocks());
      const int64_t rows = 2 * blocks_ * kWarpgroupRows;
      split_ = {scratch_.allocate(blocks_ * static_cast<int64_t>(sizeof(hopper::SplitTile))),
                scratch_.allocate(treadle::bytes_of(Dtype::kFloat32, 2 * rows)),
                scratch_.allocate(treadle::bytes_of(Dtype::kFloat32, rows * given.v.features()))};
    } else if (tiles() > blocks_) {
      counter_ = scratch_.allocate(sizeof(int));
    }
  }

  /// Splitting gives each tile the keys of its whole sequence, so it is for few queries.
  bool may_split() const {
    constexpr int kKeysPerQuery = 8;
    return !attention_.is_deterministic && attention_.v.features() % 4 == 0 && key_blocks() > 1 &&
           tiles() <= std::numeric_limits<int>::max() / 2 / key_blocks() &&
           attention_.keys.capacity >= kKeysPerQuery * attention_.queries.capacity;
  }

  Candidate candidate(const Target& target) const {
    constexpr double kMergeMicroseconds = 6;
    constexpr double kBytesPerSmMicrosecond = 4e4;
    constexpr double kTypicalShare = 0.7;        // Of the longest sequence.
    constexpr double kSplitListSlowdown = 1.25;  // Blocks that are far apart share less in L2.
    const int64_t streamed = key_blocks() * tiling_.operands.stage_bytes(tiling_.keys);
    const double tile = static_cast<double>(streamed * tiling_.blocks_per_sm) / kBytesPerSmMicrosecond;
    const bool may_be_unequal = lists_ == nullptr && attention_.keys.values && attention_.batches() > 1;
    const double rounds = static_cast<double>(tiles()) / static_cast<double>(room_);
    const double share = may_be_unequal ? kTypicalShare : lists_ != nullptr ? kSplitListSlowdown : 1;
    const double busiest = split_ ? rounds * share : std::ceil(rounds);
    return {.name = format("64x{}{}", tiling_.keys, split_ ? "_split" : ""),
            .microseconds = roofline_microseconds(0, 0, target) + busiest * tile + (split_ ? kMergeMicroseconds : 0),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = tiling_.shared_bytes()};
  }

  std::vector<Action> emit() const {
    std::vector<Action> actions;
    if (counter_) actions.emplace_back(Fill{*counter_, 1, static_cast<uint32_t>(blocks_)});
    scratch_.append_copies(actions);
    gpu::GatherLaunch params{};
    Binder binder(params);
    fill_launch(binder, params);
    Operands::require_vectors(binder, params, attention_);
    if (lists_ != nullptr) fill(binder, params.key_lists, attention_, *lists_);

    StructWriter config = tiling_.operands.config();
    config.constant("kRows", kWarpgroupRows).constant("kKeys", tiling_.keys).constant("kStages", tiling_.stages);
    config.constant("kConsumers", tiling_.consumers).constant("kBlocksPerSm", tiling_.blocks_per_sm);
    config.type("Keys", lists_ != nullptr ? "ListedKeys<kKeys>" : "BandKeys<kKeys>");
    config.type("Schedule", split_ ? "hopper::SplitTiles<Config>" : "hopper::WholeTiles<Config>");
    config.type("OutputStore", "hopper::" + store_for(attention_.o).policy);
    actions.emplace_back(call_of("hopper_gathered_attention", "hopper/forward.cuh", "HopperForward", config, attention_,
                                 binder,
                                 {.blocks = blocks_,
                                  .threads = (1 + tiling_.consumers) * kWarpgroupThreads,
                                  .shared_bytes = tiling_.shared_bytes(),
                                  .starts_early = true}));
    if (split_) actions.emplace_back(merge_call());
    return actions;
  }

  int64_t tiles() const {
    return attention_.batches() * head_groups() *
           ceil_div(attention_.queries.capacity, kWarpgroupRows >> packing_.log2);
  }

 private:
  struct Split {
    Address tiles, softmax, sums;
  };

  int64_t head_groups() const { return attention_.heads() / packing_.heads; }
  int64_t sharers() const { return attention_.heads_per_group() / packing_.heads; }
  int64_t key_blocks() const {
    const int64_t band = int64_t{attention_.band.left} + attention_.band.right + attention_.queries.capacity;
    return ceil_div(lists_ != nullptr ? lists_->slots() : std::min(attention_.keys.capacity, band), tiling_.keys);
  }

  void fill_launch(Binder& binder, hopper::ForwardLaunch& params) const {
    AttentionForward scheduled = attention_;
    if (lists_ != nullptr) {
      scheduled.keys = {lists_->slots()};
      scheduled.band = {};
    }
    binder.fill(params, scheduled);
    binder.fill(params.o, attention_.o, store_for(attention_.o).alignment);
    params.order = {.heads = static_cast<int>(head_groups()), .section = static_cast<int>(sharers()), .train = 1};
    if (counter_) binder.point(params.order.counter, *counter_, sizeof(int));
    if (split_) {
      params.split = {.rows = kWarpgroupRows, .lanes = lanes_};
      binder.point(params.split.tiles, split_->tiles, kVectorBytes);
      binder.point(params.split.softmax, split_->softmax, kVectorBytes);
      binder.point(params.split.sums, split_->sums, kVectorBytes);
    }
    params.packing = packing_;
    params.query_alignment = params.key_alignment = 1;
    params.tracks_maxima = params.has_row_maxima;
  }

  KernelCall merge_call() const {
    hopper::ForwardLaunch params{};
    Binder binder(params);
    fill_launch(binder, params);
    return attention::merge_call(attention_, params, binder.arguments(), blocks_);
  }

  AttentionForward attention_;  // With the copies in place of what cannot be gathered.
  const KeyLists* lists_;
  Scratch scratch_;
  Tiling tiling_;
  hopper::Packing packing_;
  int64_t room_, blocks_;
  int lanes_ = 1;
  std::optional<Address> counter_;
  std::optional<Split> split_;
};

class UnitedPlan {
 public:
  UnitedPlan(const AttentionForward& given, const KeyLists& lists, const Target& target)
      : attention_(given),
        lists_(lists),
        scratch_(given.batches()),
        frame_(TileUnion::Task::kForward, attention_, lists, Operands(attention_, scratch_), target) {}

  Candidate candidate(const Target& target) const {
    return {.name = "united",
            .microseconds = roofline_microseconds(0, 0, target) + frame_.microseconds(),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = frame_.shared_bytes()};
  }

  std::vector<Action> emit() const {
    std::vector<Action> actions;
    scratch_.append_copies(actions);
    gpu::UnionLaunch<gpu::ListForward> params{};
    Binder binder(params);
    binder.fill(params, attention_);
    binder.fill(params.o, attention_.o, store_for(attention_.o).alignment);
    fill(binder, params.lists, attention_, lists_);
    frame_.fill(binder, params);
    actions.emplace_back(call_of("hopper_united_attention", "hopper/union_forward.cuh", "UnionForward",
                                 frame_.config().type("OutputStore", "hopper::" + store_for(attention_.o).policy),
                                 attention_, binder, frame_.launch()));
    return actions;
  }

 private:
  AttentionForward attention_;
  const KeyLists& lists_;
  Scratch scratch_;
  TileUnion frame_;
};

Offer offer_for(const AttentionForward& attention, const KeyLists* lists, const Target& target) {
  const int64_t slots = lists != nullptr ? lists->slots() : attention.keys.capacity;
  if (const std::string reason = gather_obstacle(attention, slots); !reason.empty()) return {.reason = reason};
  if (attention.v.features() > 2 * int64_t{kMostConsumerFeatures})
    return decline("V has {} features, and the most is {}", attention.v.features(), 2 * kMostConsumerFeatures);
  const auto whole = std::make_shared<const ForwardPlan>(attention, lists, false, target);
  if (whole->tiles() > std::numeric_limits<int>::max() / 2) return decline("it has too many tiles to number");
  Offer offer{{candidate_of(whole, target)}};
  if (whole->may_split())
    offer.candidates.push_back(
        candidate_of(std::make_shared<const ForwardPlan>(attention, lists, true, target), target));
  if (lists != nullptr && TileUnion::suits(attention, *lists))
    offer.candidates.push_back(candidate_of(std::make_shared<const UnitedPlan>(attention, *lists, target), target));
  return offer;
}

Offer offer(const Step& step, const Target& target) {
  if (const auto* anchor = step.anchor<ListedForward>()) return offer_for(anchor->attention, &anchor->lists, target);
  const auto* dense = step.anchor<AttentionForward>();
  if (dense == nullptr || std::max(dense->k.features(), dense->v.features()) <= kLargestHead) return {};
  if (dense->score || dense->weight || dense->drop_probability || dense->block_mask || dense->is_sparse() ||
      !dense->has_softmax || dense->output_amax || dense->probability_amax) {
    return decline("it takes only a band mask and a softmax, with no score function, dropout or amax");
  }
  return offer_for(*dense, nullptr, target);
}

}  // namespace
}  // namespace attention::listed

extern const Engine kHopperGatheredAttention{"hopper_gathered_attention", Engine::Family::kHopper,
                                             attention::listed::offer};

}  // namespace treadle
