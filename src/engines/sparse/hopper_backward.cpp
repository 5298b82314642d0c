// Plans the gradients over lists of keys on Hopper: by queries, or for lists of whole tiles by keys.
#include <algorithm>

#include "engines/sparse/tile_union.h"

namespace treadle {
namespace attention::listed {
namespace {

constexpr int kKeys = kWarpgroupRows;

/// What both ways have in common: the operands, and the fp32 sums of dK and dV.
class BackwardPlan {
 protected:
  explicit BackwardPlan(const ListedBackward& given)
      : anchor_(given), scratch_(given.attention.batches()), operands_(anchor_.attention, scratch_) {
    if (anchor_.d_o) scratch_.make_readable(*anchor_.d_o, anchor_.attention.queries, operands_.type);
    operands_.shares_values = !anchor_.d_v;
    first_sum_ = scratch_.allocate(0);
    key_sums_ = allocate_sums(anchor_.d_k, operands_.features);
    if (anchor_.d_v) value_sums_ = allocate_sums(*anchor_.d_v, operands_.value_features);
  }

  /// Of all HeadTiles together.
  double gathered_keys() const {
    return static_cast<double>(head_tiles(anchor_.attention, anchor_.lists, kWarpgroupRows)) *
           static_cast<double>(round_up(anchor_.lists.slots(), kKeys));
  }

  /// As many as fit beside `fixed_bytes`, and at least one.
  static int stages_in(int room, int fixed_bytes, int stage_bytes, int most) {
    return std::clamp((room - fixed_bytes) / stage_bytes, 1, most);
  }

  void fill_problem(Binder& binder, gpu::ListBackward& params) const {
    fill(binder, params, anchor_);
    Operands::require_vectors(binder, params, anchor_.attention);
    if (anchor_.d_o) binder.fill(params.d_o, *anchor_.d_o, kVectorBytes);
    binder.fill(params.d_q, anchor_.d_q, store_for(anchor_.d_q).alignment);
  }

  void fill_launch(Binder& binder, gpu::BackwardLaunch& params) const {
    const Attention& attention = anchor_.attention;
    fill_problem(binder, params);
    binder.fill(params.key_sums, key_sums_, attention.heads(), kVectorBytes);
    if (value_sums_) binder.fill(params.value_sums, *value_sums_, attention.heads(), kVectorBytes);
  }

  StructWriter config(int stages) const {
    StructWriter config = operands_.config();
    config.expression("kWeighting", spelling_of(anchor_.weighting))
        .constant("kKeys", kKeys)
        .constant("kStages", stages);
    return config.type("QueryStore", "hopper::" + store_for(anchor_.d_q).policy);
  }

  /// Everything in the scratch memory from the sums on starts as zeros.
  std::vector<Action> around(const std::vector<KernelCall>& calls) const {
    std::vector<Action> actions{Fill{first_sum_, (scratch_.bytes() - first_sum_.offset) / 4}};
    scratch_.append_copies(actions);
    actions.insert(actions.end(), calls.begin(), calls.end());
    actions.emplace_back(finishing_call(key_sums_, anchor_.d_k));
    if (value_sums_ && anchor_.d_v) actions.emplace_back(finishing_call(*value_sums_, *anchor_.d_v));
    return actions;
  }

  ListedBackward anchor_;  // With the copies in place of what cannot be gathered.
  Scratch scratch_;
  Operands operands_;

 private:
  /// Packed as the result is.
  TokenTensor allocate_sums(const TokenTensor& result, int columns) {
    const Dims& dims = result.view.dims;
    TokenTensor sums = scratch_.allocate(
        Dtype::kFloat32, {result.offsets ? 1 : dims[kBatchAxis], result.heads(), anchor_.total_keys, columns});
    sums.offsets = result.offsets;
    sums.offset_multiplier = columns;
    return sums;
  }

  /// Packed sequences are taken as one.
  KernelCall finishing_call(TokenTensor sums, TokenTensor result) const {
    const bool is_packed = result.offsets.has_value();
    const int64_t keys = is_packed ? anchor_.total_keys : anchor_.attention.keys.capacity;
    sums.offsets = result.offsets = std::nullopt;
    gpu::KeySumProblem params{
        .heads = static_cast<int>(result.heads()),
        .keys = static_cast<int>(keys),
        .features = static_cast<int>(result.features()),
        .blocks_per_sequence = static_cast<int>(ceil_div(keys * sums.features() / 4, gpu::KeySumProblem::kThreads))};
    Binder binder(params);
    binder.fill(params.sums, sums, kVectorBytes);
    binder.fill(params.result, result);
    return {kernel_source("hopper_key_sums", "sparse/hopper/key_sums.cuh",
                          StructWriter("Config").type("Result", result.view.dtype).str(),
                          "attention::listed::KeySums<Config>"),
            {.blocks = (is_packed ? 1 : anchor_.attention.batches()) * params.heads * params.blocks_per_sequence,
             .threads = gpu::KeySumProblem::kThreads,
             .starts_early = true,
             .arguments = binder.arguments()}};
  }

  Address first_sum_;
  TokenTensor key_sums_;
  std::optional<TokenTensor> value_sums_;
};

class ByQueries : BackwardPlan {
 public:
  ByQueries(const ListedBackward& given, const Target& target)
      : BackwardPlan(given),
        stages_(stages_in(target.shared_bytes_per_block, resident_bytes(), operands_.stage_bytes(kKeys), 3)) {}

  int shared_bytes() const { return resident_bytes() + stages_ * operands_.stage_bytes(kKeys); }

  Candidate candidate(const Target& target) const {
    const int added = operands_.features + (anchor_.d_v ? operands_.value_features : 0);
    const double flops =
        2.0 * kWarpgroupRows * gathered_keys() * (3 * operands_.features + 2 * operands_.value_features);
    return {.name = "by_queries",
            .microseconds = roofline_microseconds(flops, 4 * gathered_keys() * added, target),
            .numerical_notes = notes_of(NumericalNote_t::NONDETERMINISTIC),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = shared_bytes()};
  }

  std::vector<Action> emit() const {
    gpu::BackwardLaunch params{};
    Binder binder(params);
    fill_launch(binder, params);
    return around({call_of("hopper_gathered_backward", "hopper/backward.cuh", "HopperBackward", config(stages_),
                           anchor_.attention, binder,
                           {.blocks = head_tiles(anchor_.attention, anchor_.lists, kWarpgroupRows),
                            .threads = 3 * kWarpgroupThreads,
                            .shared_bytes = shared_bytes(),
                            .starts_early = true})});
  }

 private:
  /// As BackwardStorage lays it out.
  int resident_bytes() const {
    return Operands::tile_bytes(kWarpgroupRows,
                                operands_.features + (anchor_.d_o ? operands_.value_features : 0) + 2 * kKeys);
  }

  int stages_;
};

class ByKeys : BackwardPlan {
 public:
  /// An ordered plan gives each tile of keys to one block, which is slow for a tile that most queries list.
  ByKeys(const ListedBackward& given, bool is_ordered, const Target& target)
      : BackwardPlan(given),
        target_(target),
        is_ordered_(is_ordered),
        packing_(packing_of(given.attention, false)),
        listings_(scratch_.allocate(listing_bytes(given.attention))) {}

  static bool suits(const ListedBackward& anchor) {
    constexpr int kMostFeatures = 192;
    constexpr int64_t kMostEntries = 1 << 16;  // See Sight.
    constexpr int64_t kSmallBytes = 1 << 20;
    const Attention& attention = anchor.attention;
    // The listings grow with the square of the length, but reach the size of Q only at millions of tokens.
    const int64_t tokens = anchor.total_keys * (attention.k.offsets ? 1 : attention.batches());
    const int64_t room = treadle::bytes_of(attention.q.view.dtype, tokens * attention.heads() * attention.q.features());
    return anchor.d_v && anchor.lists.block_size % kKeys == 0 && anchor.lists.entries <= kMostEntries &&
           std::max(attention.k.features(), attention.v.features()) <= kMostFeatures &&
           listing_bytes(attention) <= std::max(room, kSmallBytes);
  }

  Candidate candidate(const Target& target) const {
    constexpr double kOrderedSlowdown = 1.5;
    const double rows =
        kWarpgroupRows + 2.0 * (1 << packing_.log2);  // For dQ, and twice as many products for the rest.
    const double flops = 2 * rows * gathered_keys() * (operands_.features + operands_.value_features);
    return {.name = is_ordered_ ? "by_keys_ordered" : "by_keys",
            .microseconds = roofline_microseconds(flops * (is_ordered_ ? kOrderedSlowdown : 1), 0, target),
            .numerical_notes = is_ordered_ ? 0 : notes_of(NumericalNote_t::NONDETERMINISTIC),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = key_shared_bytes()};
  }

  std::vector<Action> emit() const {
    const Attention& attention = anchor_.attention;
    gpu::KeyMajorLaunch params{};
    Binder binder(params);
    fill_launch(binder, params);
    params.listings = {.tiles = static_cast<int>(key_tiles(attention)), .pitch = static_cast<int>(pitch(attention))};
    binder.point(params.listings.words, listings_, sizeof(uint32_t));
    params.packing = packing_;
    params.run_queries = static_cast<int>(run_queries());

    const int64_t lists = attention.batches() * attention.k.heads();
    const int64_t marks = attention.queries.capacity * (anchor_.lists.slots() / kKeys);
    const int64_t runs = ceil_div(attention.queries.capacity, run_queries());
    return around(
        {call_of("hopper_mark_listings", "hopper/listings.cuh", "MarkListings", StructWriter("Config"), attention,
                 binder,
                 {.blocks = lists * ceil_div(marks, gpu::KeyMajorLaunch::kMarkingThreads),
                  .threads = gpu::KeyMajorLaunch::kMarkingThreads,
                  .starts_early = true}),
         call_of("hopper_key_gradients", "hopper/key_gradients.cuh", "HopperKeyGradients", config(key_stages()),
                 attention, binder,
                 {.blocks = attention.batches() * (attention.heads() / packing_.heads) * runs * key_tiles(attention),
                  .threads = 3 * kWarpgroupThreads,
                  .shared_bytes = key_shared_bytes(),
                  .starts_early = true}),
         TileUnion::suits(attention, anchor_.lists) ? united_query_gradient_call() : query_gradient_call(binder)});
  }

 private:
  static constexpr int kTermBytes = 2 * kKeys * 4;
  static constexpr int kHandOverBytes = gpu::hand_over_bytes(kKeys) + hopper::kSmallSharedBytes;

  static int64_t key_tiles(const Attention& attention) { return ceil_div(attention.keys.capacity, kKeys); }
  static int64_t pitch(const Attention& attention) { return 1 + ceil_div(attention.queries.capacity, 32); }
  static int64_t listing_bytes(const Attention& attention) {
    return 4 * attention.batches() * attention.k.heads() * key_tiles(attention) * pitch(attention);
  }

  int key_resident_bytes() const { return kHandOverBytes + operands_.stage_bytes(kKeys); }
  int key_stages() const {
    return stages_in(target_.shared_bytes_per_block, key_resident_bytes(), operands_.stage_bytes(kKeys) + kTermBytes,
                     6);
  }
  int key_shared_bytes() const {
    return key_resident_bytes() + key_stages() * (operands_.stage_bytes(kKeys) + kTermBytes);
  }

  /// A run's rows fit half of L2, and a run that is all listed takes at most half of an SM's share of the work.
  int64_t run_queries() const {
    constexpr int64_t kShortest = 256;
    const Attention& attention = anchor_.attention;
    if (is_ordered_) return round_up(attention.queries.capacity, 32);
    const int query_bytes = Operands::tile_bytes(packing_.heads, operands_.features + operands_.value_features);
    const auto share = static_cast<int64_t>(gathered_keys() / kKeys / target_.sm_count);
    return round_up(std::max(std::min(target_.l2_bytes / 2 / query_bytes, share / 2), kShortest), 32);
  }

  KernelCall united_query_gradient_call() const {
    const TileUnion frame(TileUnion::Task::kQueryGradient, anchor_.attention, anchor_.lists, operands_, target_);
    gpu::UnionLaunch<gpu::ListBackward> params{};
    Binder binder(params);
    fill_problem(binder, params);
    frame.fill(binder, params);
    return call_of("hopper_united_query_gradient", "hopper/union_query_gradient.cuh", "UnionQueryGradient",
                   frame.config().type("QueryStore", "hopper::" + store_for(anchor_.d_q).policy), anchor_.attention,
                   binder, frame.launch());
  }

  KernelCall query_gradient_call(const Binder& binder) const {
    const int resident = Operands::tile_bytes(kWarpgroupRows, operands_.features + operands_.value_features);
    const int stage = operands_.stage_bytes(kKeys);
    const bool shares_sm = operands_.features <= 128 && resident + 2 * stage <= half_of_shared_memory(target_);
    const int stages =
        stages_in(shares_sm ? half_of_shared_memory(target_) : target_.shared_bytes_per_block, resident, stage, 4);
    return call_of("hopper_query_gradient", "hopper/query_gradient.cuh", "HopperQueryGradient",
                   config(stages).constant("kBlocksPerSm", shares_sm ? 2 : 1), anchor_.attention, binder,
                   {.blocks = head_tiles(anchor_.attention, anchor_.lists, kWarpgroupRows),
                    .threads = 2 * kWarpgroupThreads,
                    .shared_bytes = resident + stages * stage,
                    .starts_early = true});
  }

  Target target_;
  bool is_ordered_;
  hopper::Packing packing_;
  Address listings_;
};

Offer offer(const Step& step, const Target& target) {
  const auto* anchor = step.anchor<ListedBackward>();
  if (anchor == nullptr) return {};
  const Attention& attention = anchor->attention;
  if (const std::string reason = gather_obstacle(attention, anchor->lists.slots()); !reason.empty())
    return {.reason = reason};
  if (anchor->d_o && anchor->d_o->view.dtype != attention.q.view.dtype)
    return decline("dO is {}, but must have the type of Q", name_of(anchor->d_o->view.dtype));
  const auto by_queries = std::make_shared<const ByQueries>(*anchor, target);
  if (by_queries->shared_bytes() > target.shared_bytes_per_block)
    return decline("its tiles would take {} bytes of shared memory", by_queries->shared_bytes());
  Offer offer{{candidate_of(by_queries, target)}};
  if (!ByKeys::suits(*anchor)) return offer;
  offer.candidates.push_back(candidate_of(std::make_shared<const ByKeys>(*anchor, false, target), target));
  // Only then does each sum get a single addition.
  if (attention.heads_per_group() <= kWarpgroupRows)
    offer.candidates.push_back(candidate_of(std::make_shared<const ByKeys>(*anchor, true, target), target));
  return offer;
}

}  // namespace
}  // namespace attention::listed

extern const Engine kHopperGatheredBackward{"hopper_gathered_backward", Engine::Family::kHopper,
                                            attention::listed::offer};

}  // namespace treadle
