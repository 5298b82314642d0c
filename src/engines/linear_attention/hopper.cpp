#include "engines/linear_attention/hopper.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace treadle::linear {
namespace {

using attention::kVectorBytes;
using attention::kWarpgroupThreads;

/// [1, heads, tokens, features].
TokenTensor as_one_batch(const View& view) {
  return {view.permute({1, 0, 2}).broadcast_to({1, view.dims[1], view.dims[0], view.dims[2]})};
}

View from_one_batch(View view) {
  view.dims.erase(view.dims.begin());
  view.strides.erase(view.strides.begin());
  return view.permute({1, 0, 2});
}

bool has_aligned_pairs(const Walk& walk) {
  return has_aligned_runs(walk.first_state, 2) && has_aligned_runs(walk.last_state, 2);
}

int64_t slots_of(const Sequences& sequences) { return sequences.tokens / hopper::kChunkTokens + sequences.count; }

}  // namespace

std::string obstacle(const Recurrence& recurrence, std::initializer_list<View> others) {
  if (recurrence.real != Dtype::kFloat32) return "it computes in fp32 only";
  std::vector<View> tensors{recurrence.k, *recurrence.q, *recurrence.v};
  tensors.insert(tensors.end(), others);
  for (const View& view : tensors) {
    if (!is_16_bit_float(view.dtype) || view.dtype != recurrence.k.dtype)
      return format("tensor '{}' is {}, but queries, keys, values and results must all be fp16 or all bf16", view.name,
                    name_of(view.dtype));
    if (bytes_of(view.dtype, view.dims[2]) % kVectorBytes != 0)
      return format("tensor '{}' has a head size of {}, which is no multiple of 8", view.name, view.dims[2]);
  }
  if (recurrence.columns() > hopper::kMostColumns)
    return format("the keys have a head size of {}, and the most is {}", recurrence.columns(), hopper::kMostColumns);
  if (recurrence.sequences.count == 0 || recurrence.sequences.tokens == 0) return "there are no tokens";
  // Tensor maps count vectors from the start of a tensor in 32 bits, and a grid its blocks.
  constexpr int64_t kMost = std::numeric_limits<int>::max();
  const int64_t vectors = recurrence.heads * std::max(recurrence.rows, recurrence.columns()) / 8;
  if (std::max(recurrence.sequences.tokens + 1, slots_of(recurrence.sequences)) > kMost / vectors / 2)
    return "it is too large to number with 32 bits";
  return {};
}

Chunked::Chunked(const Recurrence& recurrence, const Target& target)
    : recurrence_(recurrence),
      shape_{static_cast<int>(round_up(recurrence.columns(), hopper::kSlice)), recurrence.erases,
             !recurrence.has_one_decay()},
      shared_bytes_(target.shared_bytes_per_block),
      sm_count_(target.sm_count),
      q_(readable(*recurrence.q)),
      k_(readable(recurrence.k)) {}

int64_t Chunked::slots() const { return slots_of(recurrence_.sequences); }

bool Chunked::fills_its_chunks() const {
  constexpr int kLeastTokensPerSlot = 12;
  return recurrence_.sequences.tokens >= kLeastTokensPerSlot * slots();
}

double Chunked::walk_microseconds(ScanOptions options, int walks, double bytes) const {
  // Measured on an H100. A walk for gradients also stores its states.
  constexpr double kBlockStart = 2.5, kStep = 1.15, kSecondSlice = 0.6, kSolvingStep = 4, kForGradients = 1.35;
  constexpr double kPlainStep = 0.85, kPlainSolvingStep = 1.75;  // Without erasing.
  constexpr double kBytesPerMicrosecond = 2.6e6;
  const double walking = (shape_.erases ? kStep : kPlainStep) + (options.slices - 1) * kSecondSlice;
  const double solving = shape_.erases ? kSolvingStep : kPlainSolvingStep;
  const double step = options.solves ? solving : walking * (walks > 1 ? kForGradients : 1);
  const auto chunks =
      static_cast<double>(ceil_div(recurrence_.sequences.tokens, recurrence_.sequences.count * hopper::kChunkTokens));
  const int64_t blocks = walks * scan_blocks(options);
  const auto wave_of = [&](int64_t some) {
    const double share = static_cast<double>(some) / static_cast<double>(blocks);
    return some == 0 ? 0 : kBlockStart + std::max(chunks * step, share * bytes / kBytesPerMicrosecond);
  };
  const int64_t full_waves = blocks / sm_count_;
  return static_cast<double>(full_waves) * wave_of(sm_count_) + wave_of(blocks % sm_count_);
}

int64_t Chunked::scan_blocks(ScanOptions options) const {
  return recurrence_.sequences.count * recurrence_.heads * slices() / options.slices;
}

int Chunked::scan_stages(ScanOptions options) const {
  constexpr int kMostStages = 4;
  const int room = shared_bytes_ - hopper::kBarrierBytes - (options.solves ? shape_.solver_bytes() : 0);
  return std::min(room / shape_.scan_stage_bytes(options.slices), kMostStages);
}

int Chunked::scan_shared_bytes(ScanOptions options) const {
  return scan_stages(options) * shape_.scan_stage_bytes(options.slices) + hopper::kBarrierBytes +
         (options.solves ? shape_.solver_bytes() : 0);
}

View Chunked::readable(const View& view) {
  TokenTensor tensor = as_one_batch(view);
  scratch_.make_readable(tensor, {recurrence_.sequences.tokens}, view.dtype);
  return from_one_batch(tensor.view);
}

View Chunked::allocate_tokens(int64_t features) {
  return scratch_.allocate(k_.dtype, {recurrence_.sequences.tokens, recurrence_.heads, features}).view;
}

void Chunked::fill_map(Binder& binder, hopper::MappedTokens& member, const View& view) const {
  kernels::attention::Tokens strides{};
  attention::fill_map(binder, member.map, strides, as_one_batch(view), {hopper::kSlice, hopper::kChunkTokens});
  member.token_stride = strides.token_stride;
  member.sharers = kernels::Divisor::of(recurrence_.heads / view.dims[1]);
}

void Chunked::fill_problem(Binder& binder, hopper::ChunkedProblem& member, int64_t heads_per_block) const {
  fill(binder, member, recurrence_);
  fill_map(binder, member.queries, q_);
  fill_map(binder, member.keys, k_);
  if (records_) binder.point(member.records, *records_, kVectorBytes);
  member.heads_per_block = static_cast<int>(heads_per_block);
}

void Chunked::fill_pass(Binder& binder, hopper::Pass& member, const Walk& walk, bool states_are_aligned) const {
  fill_map(binder, member.values, walk.values);
  fill(binder, member.result, walk.result, recurrence_.heads, kVectorBytes);
  fill(binder, member.first_state, walk.first_state, states_are_aligned ? 2 : 1);
  fill(binder, member.last_state, walk.last_state, states_are_aligned ? 2 : 1);
  if (walk.chunk_states) binder.point(member.chunk_states, *walk.chunk_states, kVectorBytes);
}

StructWriter Chunked::config() const {
  StructWriter config("Config");
  config.type("T", k_.dtype).constant("kColumns", shape_.columns).constant("kErases", shape_.erases);
  return config.constant("kDecaysColumns", shape_.decays_columns).constant("kNormalizes", recurrence_.normalizes);
}

KernelCall Chunked::prepare() const {
  // More heads would save little more, and leave too few blocks.
  constexpr int64_t kMostHeads = 4;
  const int64_t heads = recurrence_.heads;
  const int64_t sharers = std::gcd(heads / q_.dims[1], heads / k_.dims[1]);
  int64_t heads_per_block = shape_.decays_columns ? 1 : kMostHeads;
  while (sharers % heads_per_block != 0) --heads_per_block;

  hopper::ChunkedProblem params{};
  Binder binder(params);
  fill_problem(binder, params, heads_per_block);
  return {kernel_source("linear_attention_prepare", "linear_attention/hopper/prepare.cuh", config().str(),
                        "linear::hopper::Prepare<Config>"),
          {.blocks = slots() * heads / heads_per_block,
           .threads = kWarpgroupThreads,
           .shared_bytes = shape_.prepare_bytes(),
           .starts_early = true,
           .arguments = binder.arguments()}};
}

std::vector<Action> Chunked::preparations() const {
  std::vector<Action> actions;
  scratch_.append_copies(actions);
  if (records_) actions.emplace_back(prepare());
  return actions;
}

KernelCall Chunked::scan(ScanOptions options, const Walk& forward, const std::optional<Walk>& reverse) const {
  const bool is_aligned = has_aligned_pairs(forward) && (!reverse || has_aligned_pairs(*reverse));
  hopper::ScanProblem params{};
  Binder binder(params);
  fill_problem(binder, params, 1);
  fill_pass(binder, params.forward, forward, is_aligned);
  if (reverse) fill_pass(binder, params.reverse, *reverse, is_aligned);

  const int cluster = !options.solves && slices() == 2 * options.slices ? 2 : 1;
  StructWriter settings = config();
  settings.constant("kClusterSize", cluster);
  settings.constant("kSlices", options.slices)
      .constant("kStages", scan_stages(options))
      .constant("kSolves", options.solves);
  settings.constant("kIsForGradients", reverse.has_value()).constant("kStatesAreAligned", is_aligned);
  settings.type("InitialState", element_of(forward.first_state)).type("FinalState", element_of(forward.last_state));
  settings.type("FinalGradient", element_of(reverse ? reverse->first_state : std::nullopt));
  settings.type("InitialGradient", element_of(reverse ? reverse->last_state : std::nullopt));
  return {kernel_source("linear_attention_scan", "linear_attention/hopper/scan.cuh", settings.str(),
                        "linear::hopper::Scan<Config>"),
          {.blocks = scan_blocks(options) * (reverse ? 2 : 1),
           .threads = (1 + options.slices) * kWarpgroupThreads,
           .cluster = cluster,
           .shared_bytes = scan_shared_bytes(options),
           .starts_early = true,
           .arguments = binder.arguments()}};
}

}  // namespace treadle::linear
