#include "engines/attention/decode.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

namespace treadle::attention {
namespace {

using hopper::DecodeLaunch;
using kernels::Divisor;

constexpr int kSide = DecodeLaunch::kStepSide;
constexpr int kStoredFeatures = 4;
/// Each lane of the merging kernel holds a 32nd of them.
constexpr int kMostShares = 160;

int64_t rows_of(const AttentionForward& anchor) { return anchor.queries.capacity << choose_packing(anchor).log2; }

bool can_decode(const AttentionForward& anchor) {
  const Dtype type = anchor.q.view.dtype;
  const bool has_options = anchor.weight || anchor.drop_probability || anchor.block_mask || anchor.is_sparse() ||
                           !anchor.has_softmax || anchor.probability_amax || anchor.output_amax;
  const bool reads = is_16_bit_float(type) && anchor.k.view.dtype == anchor.v.view.dtype && is_readable(anchor.q) &&
                     is_readable(anchor.k) && is_readable(anchor.v);
  const bool steps_are_runs = piece_rows(anchor.k, kSide) == kSide && piece_rows(anchor.v, kSide) == kSide;
  return !anchor.is_deterministic && rows_of(anchor) <= kSide && steps_are_runs && !has_options && reads &&
         bits_of(anchor.o.view.dtype) >= 16 && bits_of(anchor.o.view.dtype) <= 32 && is_readable(anchor.o) &&
         anchor.batches() * anchor.heads() * ceil_div(anchor.keys.capacity, kSide) <
             std::numeric_limits<int>::max() / 2;
}

/// As DecodeStorage lays it out.
struct DecodeTiling {
  int features, value_features;
  int element_bytes;  ///< Of K and V.
  int rows;           ///< That a stage has room for the sums of.
  int warps = 8, stages = 2;

  DecodeTiling(const AttentionForward& anchor, const Target& target)
      : features(static_cast<int>(round_up(anchor.k.features(), 64))),
        value_features(static_cast<int>(round_up(anchor.v.features(), 64))),
        element_bytes(static_cast<int>(treadle::bytes_of(anchor.k.view.dtype))),
        rows(element_bytes == 1 && rows_of(anchor) <= kSide / 2 ? kSide / 2 : kSide) {
    constexpr int kMostStages = 4;
    if (shared_bytes() > target.shared_bytes_per_block) warps = 4;
    stages = kMostStages;
    while (shared_bytes() > target.shared_bytes_per_block) --stages;
  }

  int shared_bytes() const {
    const int stage =
        kSide * features * 2 + std::max(kSide * (features + value_features) * element_bytes, rows * value_features * 4);
    return warps * (stages * stage + DecodeLaunch::kSmallBytesPerWarp);
  }
};

/// Leaves `early` empty unless the pools are alike, and their first pages are runs of memory whose every byte is
/// wanted.
void fill_early_pages(Binder& binder, hopper::EarlyPages& early, const AttentionForward& anchor) {
  constexpr int kLargestChunk = 32 * 1024, kMostBlocks = 1024;
  const View &k = anchor.k.view, &v = anchor.v.view;
  const auto& lengths = anchor.keys.values;
  if (!anchor.k.page_table || !anchor.v.page_table || table_entries(anchor) == 0) return;
  if (!lengths || anchor.keys.is_cumulative || (anchor.batches() > 1 && lengths->strides[0] != 1)) return;
  if (anchor.band.left < anchor.keys.capacity + anchor.queries.capacity) return;
  const View &k_table = anchor.k.page_table->view, &v_table = anchor.v.page_table->view;
  const Dims page = reduced(k.dims, axis_bit(kBatchAxis));
  const int64_t pitch = treadle::bytes_of(k.dtype, k.strides[kBatchAxis]);
  if (page != reduced(v.dims, axis_bit(kBatchAxis)) || k.strides != v.strides || !is_dense(page, k.strides)) return;
  if (k_table.strides != v_table.strides || k_table.strides[kTokenAxis] != 1 || !std::in_range<int>(pitch)) return;

  int64_t chunk = treadle::bytes_of(k.dtype, volume(page));
  for (; chunk > kLargestChunk && chunk % (2 * kVectorBytes) == 0; chunk /= 2) ++early.chunks_log2;
  const int64_t chunks = anchor.batches() * (anchor.keys.capacity / page[kTokenAxis]) << early.chunks_log2;
  early.batches = Divisor::of(anchor.batches());
  early.blocks = static_cast<int>(std::min<int64_t>(chunks, kMostBlocks));
  early.table_pitch = static_cast<int>(k_table.strides[kBatchAxis]);
  early.page_keys = static_cast<int>(page[kTokenAxis]);
  early.page_pitch = static_cast<int>(pitch);
  early.chunk_bytes = static_cast<int>(chunk);
  binder.point(early.lengths, lengths->address(), sizeof(int));
  binder.point(early.k_table, k_table.address(), sizeof(int));
  binder.point(early.v_table, v_table.address(), sizeof(int));
  binder.point(early.k, k.address(), kVectorBytes);
  binder.point(early.v, v.address(), kVectorBytes);
}

class DecodePlan {
 public:
  DecodePlan(const AttentionForward& anchor, const Target& target)
      : anchor_(anchor),
        tiling_(anchor, target),
        scratch_(anchor.batches()),
        packing_(choose_packing(anchor)),
        rows_(static_cast<int>(rows_of(anchor))),
        steps_(ceil_div(keys_seen(anchor, anchor.queries.capacity), kSide)) {
    const int64_t warps = int64_t{target.sm_count} * tiling_.warps;
    team_ = tiling_.warps;
    while (team_ > 1 && (tiles() * team_ > warps || team_ >= 2 * steps_)) team_ /= 2;
    teams_ = tiles();
    if (should_split(target)) plan_shares(warps);
  }

  Candidate candidate(const Target& target) const {
    return {.name = format("decoding{}", shares_ > 0 ? "_split" : ""),
            .microseconds = roofline_microseconds(0, tile_bytes() * static_cast<double>(tiles()), target),
            .numerical_notes = notes_of(NumericalNote_t::TENSOR_CORE),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = tiling_.shared_bytes()};
  }

  std::vector<Action> emit() const {
    DecodeLaunch params{};
    Binder binder(params);
    fill(binder, params);
    Functions functions = Functions::of(anchor_);
    functions.takes_key_pairs = functions.shares_reads = true;
    StructWriter config = configuration();
    std::vector<Action> actions;
    actions.emplace_back(KernelCall{source_of("hopper_decode", "hopper/decode.cuh", "Decode", functions.source(config)),
                                    {.blocks = ceil_div(teams_ * team_, tiling_.warps),
                                     .threads = tiling_.warps * 32,
                                     .shared_bytes = tiling_.shared_bytes(),
                                     .starts_early = true,
                                     .arguments = functions.appended_to(binder.arguments())}});
    if (shares_ > 0) actions.emplace_back(merge_call(binder.arguments()));
    return actions;
  }

 private:
  int64_t head_groups() const { return anchor_.heads() / packing_.heads; }
  int64_t tiles() const { return anchor_.batches() * head_groups(); }
  double tile_bytes() const {
    return static_cast<double>(steps_ * kSide *
                               treadle::bytes_of(anchor_.k.view.dtype, anchor_.k.features() + anchor_.v.features()));
  }

  /// Splitting costs a second kernel. It pays if the tiles are too few, or may be too unequal, to keep memory busy.
  bool should_split(const Target& target) const {
    constexpr double kMergeMicroseconds = 1.5, kBytesPerSmMicrosecond = 4.6e4;
    constexpr double kLongestUnequalTile = 12;
    constexpr int kFewSteps = 16;
    const double rate = kBytesPerSmMicrosecond * team_ / tiling_.warps;
    const double tile = tile_bytes() / rate;
    const double memory = tile_bytes() * static_cast<double>(tiles()) / kBytesPerMicrosecond;
    if (tiles() * team_ > int64_t{target.sm_count} * tiling_.warps) return steps_ > kFewSteps;
    if (anchor_.keys.values && anchor_.batches() > 1 && tile > kLongestUnequalTile) return true;
    return tile > std::max(memory, kMergeMicroseconds) + kMergeMicroseconds;
  }

  /// Small teams let a block take neighbouring heads, and so read whole pages of memory. Large ones leave less to
  /// merge.
  void plan_shares(int64_t warps) {
    constexpr int kMostLanes = 8, kFewestRounds = 8;
    lanes_ = kMostLanes;
    while (head_groups() % lanes_ != 0) --lanes_;
    // A team's warps wait for each other where a tile ends, which a single sequence does only once for each.
    const int largest = anchor_.batches() == 1 ? tiling_.warps : tiling_.element_bytes == 2 ? 4 : 2;
    team_ = static_cast<int>(std::clamp<int64_t>(steps_ / kFewestRounds, 2, largest));
    team_ = std::min(std::max({team_, rows_ / 2, tiling_.warps / lanes_}), tiling_.warps);
    team_ = static_cast<int>(std::bit_floor(static_cast<unsigned>(team_)));
    while (lanes_ > warps / team_ || head_groups() % lanes_ != 0) --lanes_;
    shares_ = std::min({warps / team_ / lanes_, tiles() / lanes_ * ceil_div(steps_, team_), int64_t{kMostShares}});
    teams_ = shares_ * lanes_;
    const int64_t rows = 2 * teams_ * rows_;
    softmax_ = scratch_.allocate(treadle::bytes_of(Dtype::kFloat32, 2 * rows));
    sums_ = scratch_.allocate(treadle::bytes_of(Dtype::kFloat32, rows * anchor_.v.features()));
  }

  bool has_sink_or_statistics() const {
    return anchor_.sink || anchor_.stats || anchor_.score_max || anchor_.score_sum_exp;
  }

  void fill(Binder& binder, DecodeLaunch& params) const {
    binder.fill(params, anchor_);
    binder.fill(params.q, anchor_.q, kVectorBytes);
    binder.fill(params.k, anchor_.k, anchor_.heads(), kVectorBytes);
    binder.fill(params.v, anchor_.v, anchor_.heads(), kVectorBytes);
    binder.fill(params.o, anchor_.o, static_cast<int>(treadle::bytes_of(anchor_.o.view.dtype, kStoredFeatures)));
    params.packing = packing_;
    params.rows = rows_;
    params.team_log2 = std::countr_zero(static_cast<unsigned>(team_));
    params.head_groups = Divisor::of(head_groups());
    params.groups[0] = Divisor::of(params.k.group);
    params.groups[1] = Divisor::of(params.v.group);
    params.page_rows[0] = Divisor::of(anchor_.k.page_table ? params.k.page_size : device::kMaxLength);
    params.page_rows[1] = Divisor::of(anchor_.v.page_table ? params.v.page_size : device::kMaxLength);
    const bool is_paged = anchor_.k.page_table || anchor_.v.page_table;
    params.key_alignment = is_paged ? kSide : anchor_.score ? 2 : 1;
    params.table_sectors = static_cast<int>(ceil_div(table_entries(anchor_), 8));
    fill_early_pages(binder, params.early, anchor_);
    if (shares_ == 0) return;
    params.lanes = Divisor::of(lanes_);
    params.shares = Divisor::of(shares_);
    params.tiles_per_lane = static_cast<int>(head_groups() / lanes_);
    binder.point(params.parts.softmax, softmax_, kVectorBytes);
    binder.point(params.parts.sums, sums_, kVectorBytes);
  }

  StructWriter configuration() const {
    StructWriter config("Config");
    config.type("Q", anchor_.q.view.dtype).type("K", anchor_.k.view.dtype).type("V", anchor_.v.view.dtype);
    config.type("O", anchor_.o.view.dtype).constant("kWarps", tiling_.warps).constant("kStages", tiling_.stages);
    config.constant("kRows", tiling_.rows)
        .constant("kFeatures", tiling_.features)
        .constant("kValueFeatures", tiling_.value_features);
    return config.constant("kHasSinkOrStatistics", has_sink_or_statistics())
        .type("Schedule", shares_ > 0 ? "EqualShares" : "OwnTile");
  }

  KernelCall merge_call(Arguments arguments) const {
    const Functions functions{.scalars = &anchor_.scalars};
    StructWriter config = StructWriter("Config").type("O", anchor_.o.view.dtype);
    config.constant("kHasSinkOrStatistics", has_sink_or_statistics())
        .constant("kParts", shares_ <= 3 * 32 ? 3 : kMostShares / 32);
    const int64_t warps = teams_ * rows_ * ceil_div(anchor_.v.features(), DecodeLaunch::kMergedFeatures);
    return {source_of("decode_merge", "hopper/decode_merge.cuh", "DecodeMerge", functions.source(config)),
            {.blocks = ceil_div(warps, DecodeLaunch::kMergeThreads / 32),
             .threads = DecodeLaunch::kMergeThreads,
             .starts_early = true,
             .arguments = functions.appended_to(std::move(arguments))}};
  }

  const AttentionForward& anchor_;
  DecodeTiling tiling_;
  Scratch scratch_;
  hopper::Packing packing_;
  int rows_;
  int64_t steps_;  // The most in a tile.
  int team_ = 1, lanes_ = 1;
  int64_t teams_ = 0, shares_ = 0;
  Address softmax_, sums_;
};

}  // namespace

std::optional<Candidate> decode_candidate(const AttentionForward& anchor, const Target& target) {
  if (!can_decode(anchor)) return std::nullopt;
  const auto plan = std::make_shared<const DecodePlan>(anchor, target);
  Candidate candidate = plan->candidate(target);
  candidate.emit = [plan] { return plan->emit(); };
  return candidate;
}

}  // namespace treadle::attention
