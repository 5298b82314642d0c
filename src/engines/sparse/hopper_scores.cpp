// Chooses the tiles of kernels/sparse/hopper/scores.cuh.
#include <algorithm>
#include <bit>

#include "engines/sparse/hopper.h"

namespace treadle {
namespace attention::listed {
namespace {

constexpr int kMostColumns = 128;
constexpr int kKeys = kWarpgroupRows;

class ScoresPlan {
 public:
  ScoresPlan(const ListedScores& given, const Target& target)
      : anchor_(given), scratch_(given.attention.batches()), operands_(anchor_.attention, scratch_) {
    constexpr int kMostStages = 4;
    const Attention& attention = anchor_.attention;
    const bool shares_keys = !given.lists.indices && attention.queries.capacity > 1;
    heads_ = std::max(static_cast<int>(std::bit_ceil(static_cast<uint64_t>(attention.heads_per_group()))),
                      shares_keys ? 8 : 16);
    if (shares_keys) {
      queries_ = kMostColumns / heads_;
      warpgroups_ = 2;
      if (bytes_with(2) > target.shared_bytes_per_block) warpgroups_ = 1;
    }
    blocks_per_sm_ = bytes_with(2) <= half_of_shared_memory(target) ? 2 : 1;
    const int room = blocks_per_sm_ == 2 ? half_of_shared_memory(target) : target.shared_bytes_per_block;
    while (stages_ < kMostStages && bytes_with(stages_ + 1) <= room) ++stages_;

    // Runs are short enough to even out a causal mask and to fill the GPU, and long enough to be worth loading Q for.
    constexpr int kRounds = 4;
    constexpr int kShortestRun = 4 * kKeys;
    const int64_t runs = ceil_div(int64_t{kRounds} * blocks_per_sm_ * target.sm_count, tiles());
    run_slots_ = std::max<int64_t>(round_up(ceil_div(given.lists.entries, runs), kKeys), kShortestRun);
  }

  Candidate candidate(const Target& target) const {
    const double scores = static_cast<double>(tiles()) * static_cast<double>(anchor_.lists.entries);
    const double flops = 2 * scores * warpgroups_ * queries_ * heads_ * operands_.features;
    return {.name = format("{}x{}", kKeys, warpgroups_ * queries_ * heads_),
            .microseconds = roofline_microseconds(flops, scores * operands_.features, target),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = bytes_with(stages_)};
  }

  std::vector<Action> emit() const {
    std::vector<Action> actions;
    scratch_.append_copies(actions);
    gpu::ScoresLaunch params{};
    Binder binder(params);
    fill(binder, params, anchor_);
    Operands::require_vectors(binder, params, anchor_.attention);
    params.run_slots = static_cast<int>(run_slots_);
    params.fills_rows = anchor_.fills_rows;
    StructWriter config = operands_.config();
    config.expression("kWeighting", spelling_of(anchor_.weighting)).constant("kStages", stages_);
    config.constant("kHeads", heads_).constant("kQueries", queries_).constant("kWarpgroups", warpgroups_);
    config.constant("kBlocksPerSm", blocks_per_sm_);
    actions.emplace_back(call_of("hopper_key_scores", "hopper/scores.cuh", "HopperScores", config, anchor_.attention,
                                 binder,
                                 {.blocks = tiles() * ceil_div(anchor_.lists.entries, run_slots_),
                                  .threads = warpgroups_ * kWarpgroupThreads,
                                  .shared_bytes = bytes_with(stages_),
                                  .starts_early = true}));
    return actions;
  }

 private:
  int bytes_with(int stages) const {
    const int columns = warpgroups_ * queries_ * heads_;
    return Operands::tile_bytes(columns, operands_.features) + 4 * columns + stages * operands_.stage_bytes(kKeys);
  }

  int64_t tiles() const { return query_runs(anchor_.attention, anchor_.lists, int64_t{warpgroups_} * queries_); }

  ListedScores anchor_;  // With the copies in place of what cannot be gathered.
  Scratch scratch_;
  Operands operands_;
  int heads_ = 0, queries_ = 1, warpgroups_ = 1, stages_ = 1, blocks_per_sm_ = 1;
  int64_t run_slots_ = 0;
};

Offer offer(const Step& step, const Target& target) {
  const auto* anchor = step.anchor<ListedScores>();
  if (anchor == nullptr) return {};
  const Attention& attention = anchor->attention;
  if (const std::string reason = gather_obstacle(attention, anchor->lists.slots()); !reason.empty())
    return {.reason = reason};
  if (attention.heads_per_group() > kMostColumns)
    return decline("{} query heads share a key head, and the most is {}", attention.heads_per_group(), kMostColumns);
  return {{candidate_of(std::make_shared<const ScoresPlan>(*anchor, target), target)}};
}

}  // namespace
}  // namespace attention::listed

extern const Engine kHopperKeyScores{"hopper_key_scores", Engine::Family::kHopper, attention::listed::offer};

}  // namespace treadle
