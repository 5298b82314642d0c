// Chooses the tiles and the schedule of Hopper's forward attention kernel.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "engines/attention/block_lists.h"
#include "engines/attention/portable.h"

namespace treadle {
namespace attention {
namespace {

struct Tiling {
  int rows = 0, keys = 0, features = 0, value_features = 0;
  int query_bytes = 2;  ///< Of an element of Q and K.
  int stages = 2, query_stages = 1;
  bool holds_queries = false;  ///< In registers.

  bool has_bias = false;
  int blocks_per_sm = 1;

  int consumers() const { return rows / kWarpgroupRows; }
  int fragment_registers() const {
    return value_features / 2 + keys * 3 / 4 + (holds_queries ? features * query_bytes / 8 : 0);
  }
  int block_bytes() const { return keys * (features * query_bytes + value_features * 2); }
  /// As ForwardStorage lays it out.
  int shared_bytes() const {
    return query_stages * rows * features * query_bytes + stages * block_bytes() + consumers() * kStagingBytes +
           (has_bias ? rows * keys * 2 : 0) + hopper::kSmallSharedBytes;
  }
};

/// The width of the tensor's tile. TMA writes to multiples of 128 bytes, so if it is to fill a tile one
/// row at a time, its panels must be that wide.
int head_class(const TokenTensor& tensor) {
  const int64_t element_bytes = treadle::bytes_of(tensor.view.dtype);
  const int64_t features = tensor.features();
  if (tensor.page_table && tensor.view.dims[kTokenAxis] % 2 != 0)
    return static_cast<int>(round_up(features, 128 / element_bytes));
  if (features > 64 && features <= 96 && element_bytes == 2) return 96;
  return static_cast<int>(round_up(features, 64));
}

/// A tile with few keys is better off with blocks that fit them. The other widths have 16 keys more than a round
/// number, for a window and the tile's own queries, or patches and a class token.
int best_block_width(int64_t keys, int widest) {
  constexpr int kKeysPerOverhead = 64;
  constexpr int kFewKeys = 512;
  const auto cost = [&](int width) { return ceil_div(keys, width) * (width + kKeysPerOverhead); };
  int best = 128;
  for (const int width : {80, 144, 208}) {
    if (keys <= kFewKeys && width <= widest && cost(width) < cost(best)) best = width;
  }
  return best;
}

/// The most keys that a run of so many queries sees.
int64_t keys_seen(const AttentionForward& anchor, int64_t queries) {
  return std::min(anchor.keys.capacity, int64_t{anchor.band.left} + anchor.band.right + queries - 1);
}

bool skips_blocks(const AttentionForward& anchor) { return anchor.block_mask || anchor.block_map; }

/// The most queries that a tile may have, if it is to lie in one block of the map.
int most_queries(const AttentionForward& anchor) {
  return anchor.block_map ? std::gcd(anchor.block_map->query_block, 2 * kWarpgroupRows) : device::kMaxLength;
}

Tiling choose_tiling(const AttentionForward& anchor, int rows, hopper::Packing packing, const Target& target) {
  constexpr int kMostStages = 4;
  const auto query_bytes = static_cast<int>(treadle::bytes_of(anchor.q.view.dtype));
  Tiling tiling{.rows = rows,
                .features = head_class(anchor.k),
                .value_features = head_class(anchor.v),
                .query_bytes = query_bytes};
  const bool has_functions = anchor.score || anchor.weight || anchor.drop_probability;
  const auto fits = [&](const Tiling& tried) {
    constexpr int kReservedBytes = 1024;  // Of each block.
    const int most_registers = (tried.consumers() > 2 ? 128
                                : has_functions       ? 176
                                                      : 192) -
                               16 * (tried.blocks_per_sm - 1);
    return tried.fragment_registers() <= most_registers &&
           (tried.shared_bytes() + kReservedBytes) * tried.blocks_per_sm <=
               target.shared_bytes_per_block + kReservedBytes;
  };
  const auto improve = [&](auto Tiling::* member, auto value) {
    Tiling tried = tiling;
    tried.*member = value;
    if (fits(tried)) tiling = tried;
  };
  tiling.keys = 64;
  // A block map may leave a tile only one warpgroup. Another block's products then run under its exponentials.
  if (anchor.block_map && tiling.consumers() == 1) improve(&Tiling::blocks_per_sm, 2);
  if (!skips_blocks(anchor)) {
    for (const int keys : {80, 96}) improve(&Tiling::keys, keys);
  }
  if (!anchor.block_map || anchor.block_map->key_block % 128 == 0) improve(&Tiling::keys, 128);
  if (tiling.keys == 128 && tiling.consumers() == 2 && !skips_blocks(anchor) && anchor.k.page_table == nullptr) {
    const int widest = tiling.value_features <= 64 ? 208 : 144;
    improve(&Tiling::keys, best_block_width(keys_seen(anchor, rows >> packing.log2), widest));
  }
  improve(&Tiling::has_bias, anchor.score && bias_of(*anchor.score) != nullptr);
  improve(&Tiling::holds_queries, true);

  if (!tiling.holds_queries) improve(&Tiling::query_stages, 2);
  for (int stages = 3; stages <= kMostStages; ++stages) improve(&Tiling::stages, stages);
  improve(&Tiling::query_stages, 2);
  return tiling;
}

Tiling tiling_of(const PortableTile& tile) {
  return {.rows = tile.queries,
          .keys = tile.keys,
          .features = tile.features,
          .value_features = tile.value_features,
          .has_bias = tile.has_bias,
          .blocks_per_sm = tile.blocks_per_sm};
}

int64_t tile_count(const AttentionForward& anchor, hopper::Packing packing, int rows) {
  return anchor.batches() * (anchor.heads() / packing.heads) * ceil_div(anchor.queries.capacity, rows >> packing.log2);
}

/// The packing that needs the fewest tiles. Block masks and dropout's cells are laid out for one head.
hopper::Packing choose_packing(const AttentionForward& anchor, int rows) {
  const int64_t group =
      anchor.block_mask || anchor.drop_probability ? 1 : std::gcd(anchor.heads_per_group(), anchor.heads_per_map());
  hopper::Packing best{1, 0};
  for (int heads = 2; heads <= std::min<int64_t>(group, kWarpgroupRows); ++heads) {
    const hopper::Packing tried{heads, static_cast<int>(std::bit_width(static_cast<unsigned>(heads - 1)))};
    if (group % heads == 0 && tile_count(anchor, tried, rows) <= tile_count(anchor, best, rows)) best = tried;
  }
  return best;
}

/// With small heads or fp8, the exponentials take as long as the products, and a third warpgroup keeps both units
/// busier. Its taller tiles waste too much on short sequences.
bool takes_three_consumers(const AttentionForward& anchor, hopper::Packing packing) {
  constexpr int kLong = 2048;
  const bool is_plain = !anchor.score && !anchor.weight && !anchor.drop_probability && !anchor.block_mask &&
                        !anchor.is_sparse() && anchor.k.page_table == nullptr && anchor.v.page_table == nullptr;
  const int64_t largest_head = is_fp8(anchor.q.view.dtype) ? 128 : 64;
  return is_plain && std::max(anchor.q.features(), anchor.v.features()) <= largest_head &&
         anchor.queries.capacity << packing.log2 >= kLong && keys_seen(anchor, 1) >= kLong;
}

/// Decode is bound by memory, which does best when each SM asks for little at a time.
Tiling for_streaming(Tiling tiling) {
  constexpr int kLargestBlockBytes = 32 * 1024;
  if (tiling.block_bytes() > kLargestBlockBytes) tiling.keys = 64;
  tiling.stages = std::min(tiling.stages, 3);
  return tiling;
}

/// Whether a row is sure to see exactly one key, as the first of a causal mask does. Then Amax_S is 1.
bool has_certain_row(const AttentionForward& anchor) {
  const auto visible =
      anchor.band.over(static_cast<int>(anchor.queries.capacity), static_cast<int>(anchor.keys.capacity));
  return !anchor.has_lengths() && !anchor.score && !anchor.sink && !anchor.block_mask && !anchor.is_sparse() &&
         visible.keys_of({0, 1}).size() == 1;
}

/// The rows of one TMA load of K or V.
int piece_rows(const TokenTensor& tensor, int keys) {
  return tensor.page_table ? 1 << std::countr_zero(static_cast<uint64_t>(tensor.view.dims[kTokenAxis] | keys)) : keys;
}

class ForwardPlan {
 public:
  ForwardPlan(const AttentionForward& given, Dtype type, const Target& target)
      : anchor_(given), scratch_(given.batches()), sm_count_(target.sm_count) {
    const bool multiplies_fp8 = target.is_hopper() && is_fp8(given.q.view.dtype) && is_fp8(given.k.view.dtype);
    scratch_.make_readable(anchor_.q, given.queries, multiplies_fp8 ? given.q.view.dtype : type);
    scratch_.make_readable(anchor_.k, given.keys, multiplies_fp8 ? given.k.view.dtype : type);
    scratch_.make_readable(anchor_.v, given.keys, type);

    if (has_certain_row(anchor_)) certain_amax_ = std::exchange(anchor_.probability_amax, std::nullopt);

    int rows = 2 * kWarpgroupRows;
    packing_ = choose_packing(anchor_, rows);
    if (anchor_.queries.capacity << packing_.log2 <= kWarpgroupRows || rows >> packing_.log2 > most_queries(anchor_)) {
      rows = kWarpgroupRows;
    }
    if (takes_three_consumers(anchor_, packing_)) rows = 3 * kWarpgroupRows;
    if (takes_portable_kernels(target)) portable_ = portable_forward_tile(anchor_, rows, target);
    tiling_ = portable_ ? tiling_of(*portable_) : choose_tiling(anchor_, rows, packing_, target);
    tiles_ = tile_count(anchor_, packing_, tiling_.rows);
    if (anchor_.block_map) lists_.emplace(anchor_, BlockListPlan::Shape{most_queries(anchor_), tiling_.keys}, scratch_);
    if (should_split(target)) {
      if (tiling_.consumers() == 1 && !portable_) tiling_ = for_streaming(tiling_);
      if (portable_) sm_count_ *= tiling_.blocks_per_sm;
      plan_split();
    } else {
      plan_order(target);
    }
  }

  Candidate candidate(const Target& target) const {
    const double flops = 2 * anchor_.visible_scores() * (tiling_.features + tiling_.value_features);
    const int64_t batches = anchor_.batches();
    const double bytes =
        bytes_of(anchor_.q, anchor_.queries, batches) + bytes_of(anchor_.o, anchor_.queries, batches) + key_bytes();
    return {.name = format("{}x{}{}", tiling_.rows, tiling_.keys, split_ ? "_split" : ""),
            .microseconds = roofline_microseconds(flops, bytes, target),
            .numerical_notes = notes_of(NumericalNote_t::TENSOR_CORE),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = shared_bytes()};
  }

  std::vector<Action> emit() const {
    std::vector<Action> actions = preliminaries(anchor_);
    if (certain_amax_) actions.emplace_back(Fill{certain_amax_->address(), 1, std::bit_cast<uint32_t>(1.0F)});
    if (counter_) actions.emplace_back(Fill{*counter_, 1, static_cast<uint32_t>(blocks_)});
    scratch_.append_copies(actions);
    if (lists_) actions.emplace_back(lists_->call(anchor_));

    const Store store = store_for(anchor_.o);
    hopper::ForwardLaunch params{};
    Binder binder(params);
    fill(binder, params, store);
    const Arguments without_maps = binder.arguments();
    if (portable_) {
      bind_for_copies(binder, params, anchor_);
    } else {
      fill_map(binder, params.q_map, params.q, anchor_.q,
               {tiling_.features, tiling_.rows >> packing_.log2, 1 << packing_.log2});
      fill_map(binder, params.k_map, params.k, anchor_.k, {tiling_.features, piece_rows(anchor_.k, tiling_.keys)});
      fill_map(binder, params.v_map, params.v, anchor_.v,
               {tiling_.value_features, piece_rows(anchor_.v, tiling_.keys)});
    }

    Functions functions = Functions::of(anchor_);
    functions.takes_key_pairs = functions.shares_reads = true;
    functions.fetches_bias = tiling_.has_bias;
    StructWriter config = configuration(store);
    const std::string_view family = portable_ ? "portable" : "hopper";
    actions.emplace_back(KernelCall{source_of(format("{}_attention", family), format("{}/forward.cuh", family),
                                              "Forward", functions.source(config)),
                                    {.blocks = blocks_,
                                     .threads = (portable_ ? 1 : 1 + tiling_.consumers()) * kWarpgroupThreads,
                                     .shared_bytes = shared_bytes(),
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

  int shared_bytes() const { return portable_ ? portable_->forward_bytes() : tiling_.shared_bytes(); }
  int64_t head_groups() const { return anchor_.heads() / packing_.heads; }

  /// The most blocks of keys that all the queries of a sequence see between them.
  int64_t key_blocks() const { return ceil_div(keys_seen(anchor_, anchor_.queries.capacity), tiling_.keys); }

  /// Splitting costs a second kernel, and gives each tile the keys of the whole sequence. It pays where sequences have
  /// far more keys than queries, and the tiles are too few, or may be too unequal, to fill the GPU.
  bool should_split(const Target& target) const {
    constexpr int kKeysPerQuery = 8;
    constexpr double kMergeMicroseconds = 6;
    constexpr double kBytesPerSmMicrosecond = 5e4;
    if (skips_blocks(anchor_) || anchor_.v.features() % 4 != 0) return false;
    if (key_blocks() * tiling_.keys < kKeysPerQuery * anchor_.queries.capacity) return false;
    if (tiles_ * key_blocks() > std::numeric_limits<int>::max() / 2) return false;

    const auto tile_bytes = static_cast<double>(key_blocks() * tiling_.block_bytes());
    const double tile = tile_bytes / kBytesPerSmMicrosecond;
    const bool may_be_unequal = anchor_.keys.values && anchor_.batches() > 1 && tiling_.consumers() == 1;
    if (may_be_unequal && tile > 3 * kMergeMicroseconds) return true;
    const double rounds = static_cast<double>(tiles_) / target.sm_count;
    const double memory = std::min(key_bytes(), tile_bytes * static_cast<double>(tiles_)) / kBytesPerMicrosecond;
    return std::max(rounds * tile, memory) + kMergeMicroseconds < std::ceil(rounds) * tile;
  }

  double key_bytes() const {
    return bytes_of(anchor_.k, anchor_.keys, anchor_.batches()) + bytes_of(anchor_.v, anchor_.keys, anchor_.batches());
  }

  /// Neighbouring heads go to neighbouring blocks, which then read whole pages of memory together.
  void plan_split() {
    constexpr int kMostLanes = 8;
    int lanes = std::min(kMostLanes, sm_count_);
    while (head_groups() % lanes != 0 || sm_count_ % lanes > sm_count_ / 16) --lanes;
    blocks_ = std::min<int64_t>(sm_count_ / lanes * lanes, tiles_ * key_blocks());
    const int64_t rows = 2 * blocks_ * tiling_.rows;
    split_ = {scratch_.allocate(blocks_ * static_cast<int64_t>(sizeof(hopper::SplitTile))),
              scratch_.allocate(treadle::bytes_of(Dtype::kFloat32, 2 * rows)),
              scratch_.allocate(treadle::bytes_of(Dtype::kFloat32, rows * anchor_.v.features())), lanes};
  }

  /// Tiles of equal cost are dealt in turn. So are those of a problem that is small enough to sort as a whole. Others
  /// are taken from a counter, which costs a launch to set.
  void plan_order(const Target& target) {
    constexpr int kTailRounds = 3;
    blocks_ = std::min<int64_t>(int64_t{sm_count_} * tiling_.blocks_per_sm, tiles_);
    const bool has_ramp = std::max(anchor_.band.left, anchor_.band.right) >= anchor_.keys.capacity &&
                          std::min(anchor_.band.left, anchor_.band.right) < anchor_.keys.capacity;
    const bool is_predictable = !anchor_.has_lengths() && !skips_blocks(anchor_);

    if (portable_) {  // It has a block for each tile, which the hardware hands out.
      tail_ = is_predictable && !has_ramp ? 0 : kTailRounds * blocks_;
      blocks_ = tiles_;
    } else if (is_predictable && !has_ramp) {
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
    params.packing = packing_;
    params.query_alignment = skips_blocks(anchor_) ? device::kMaskBlock : kWarpgroupRows >> packing_.log2;
    params.key_alignment = anchor_.block_mask                                ? tiling_.keys
                           : anchor_.drop_probability                        ? device::Dropout::kTile
                           : anchor_.score || anchor_.weight || anchor_.mask ? kBiasVector
                                                                             : 1;
    params.table_entries = std::numeric_limits<int>::max();
    for (const TokenTensor* tensor : {&anchor_.k, &anchor_.v}) {
      if (!tensor->page_table) continue;
      const View& table = tensor->page_table->view;
      const int64_t entries = tensor->page_table->offsets ? 0 : span_of(table.dims, table.strides);
      params.table_entries = static_cast<int>(std::min<int64_t>(params.table_entries, entries));
      params.key_alignment = std::max(params.key_alignment, piece_rows(*tensor, tiling_.keys));
    }

    params.tracks_maxima = params.has_row_maxima || (anchor_.probability_amax && !notes_peaks());
  }

  StructWriter configuration(const Store& store) const {
    const auto loader = [](const TokenTensor& tensor) { return tensor.page_table ? "PagedKeys" : "ContiguousKeys"; };
    StructWriter config("Config");
    config.type("Q", anchor_.q.view.dtype).type("K", anchor_.k.view.dtype).type("V", anchor_.v.view.dtype);
    config.constant("kRows", tiling_.rows).constant("kKeys", tiling_.keys);
    config.constant("kFeatures", tiling_.features).constant("kValueFeatures", tiling_.value_features);
    config.constant("kStages", tiling_.stages).constant("kQueryStages", tiling_.query_stages);
    config.constant("kHoldsQueries", tiling_.holds_queries).constant("kBlocksPerSm", tiling_.blocks_per_sm);
    config.constant("kHasBias", tiling_.has_bias).constant("kHasSoftmax", anchor_.has_softmax);
    config.constant("kHasIntervals", anchor_.key_intervals.has_value());
    config.constant("kHasDropout", anchor_.drop_probability.has_value());
    config.constant("kHasAmax", anchor_.output_amax || anchor_.probability_amax).constant("kNotesPeaks", notes_peaks());
    config.type("Schedule", split_ ? "SplitTiles<Config>" : "WholeTiles<Config>");
    config.type("Walk", lists_               ? "ListedKeyWalk<kKeys>"
                        : anchor_.block_mask ? "BlockMaskWalk<kKeys>"
                                             : "BandWalk<kKeys>");
    config.type("KeyLoader", loader(anchor_.k)).type("ValueLoader", loader(anchor_.v));
    return config.type("OutputStore", store.policy);
  }

  AttentionForward anchor_;  // With the copies in place of what TMA cannot read.
  Scratch scratch_;
  int sm_count_;
  std::optional<PortableTile> portable_;
  Tiling tiling_;
  hopper::Packing packing_{};
  int64_t tiles_ = 0, blocks_ = 0, tail_ = 0;
  std::optional<View> certain_amax_;
  std::optional<Address> counter_;
  std::optional<Split> split_;
  std::optional<BlockListPlan> lists_;
};

Offer offer(const Step& step, const Target& target) {
  const auto* anchor = step.anchor<AttentionForward>();
  if (anchor == nullptr) return {};
  const std::optional<Dtype> type = common_16_bit_type({&anchor->q, &anchor->k, &anchor->v});
  if (!type) {
    return decline("Q, K and V are {}, {} and {}, but each must be fp8 or the same 16-bit type",
                   name_of(anchor->q.view.dtype), name_of(anchor->k.view.dtype), name_of(anchor->v.view.dtype));
  }
  if (const std::string reason = obstacle(*anchor); !reason.empty()) return {.reason = reason};
  const auto plan = std::make_shared<const ForwardPlan>(*anchor, *type, target);
  Candidate candidate = plan->candidate(target);
  candidate.emit = [plan] { return plan->emit(); };
  return {{std::move(candidate)}};
}

}  // namespace
}  // namespace attention

extern const Engine kHopperAttention{"hopper_attention", Engine::Family::kHopper, attention::offer};

}  // namespace treadle
