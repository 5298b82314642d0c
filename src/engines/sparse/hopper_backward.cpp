// Plans the gradients over lists of keys on Hopper: kernels/sparse/hopper/backward.cuh.
#include <algorithm>

#include "engines/sparse/hopper.h"

namespace treadle {
namespace attention::listed {
namespace {

constexpr int kKeys = kWarpgroupRows;

class BackwardPlan {
 public:
  BackwardPlan(const ListedBackward& given, const Target& target)
      : anchor_(given), scratch_(given.attention.batches()), operands_(anchor_.attention, scratch_) {
    constexpr int kMostStages = 3;
    if (anchor_.d_o) scratch_.make_readable(*anchor_.d_o, anchor_.attention.queries, operands_.type);
    operands_.shares_values = !anchor_.d_v;
    while (stages_ < kMostStages && bytes_with(stages_ + 1) <= target.shared_bytes_per_block) ++stages_;
    first_sum_ = scratch_.allocate(0);
    key_sums_ = allocate_sums(anchor_.d_k, operands_.features);
    if (anchor_.d_v) value_sums_ = allocate_sums(*anchor_.d_v, operands_.value_features);
  }

  int shared_bytes() const { return bytes_with(stages_); }

  Candidate candidate(const Target& target) const {
    const double keys = static_cast<double>(head_tiles(anchor_.attention, kWarpgroupRows)) *
                        static_cast<double>(round_up(anchor_.lists.slots(), kKeys));
    const int added = operands_.features + (anchor_.d_v ? operands_.value_features : 0);
    const double flops = 2.0 * kWarpgroupRows * keys * (3 * operands_.features + 2 * operands_.value_features);
    return {.name = "by_queries",
            .microseconds = roofline_microseconds(flops, 4 * keys * added, target),
            .numerical_notes = notes_of(NumericalNote_t::NONDETERMINISTIC),
            .scratch_bytes = scratch_.bytes(),
            .shared_bytes = shared_bytes()};
  }

  std::vector<Action> emit() const {
    const Attention& attention = anchor_.attention;
    std::vector<Action> actions{Fill{first_sum_, (scratch_.bytes() - first_sum_.offset) / 4}};
    scratch_.append_copies(actions);
    const Store store = store_for(anchor_.d_q);
    gpu::BackwardLaunch params{};
    Binder binder(params);
    fill(binder, params, anchor_);
    Operands::require_vectors(binder, params, attention);
    if (anchor_.d_o) binder.fill(params.d_o, *anchor_.d_o, kVectorBytes);
    binder.fill(params.d_q, anchor_.d_q, store.alignment);
    binder.fill(params.key_sums, key_sums_, attention.heads(), kVectorBytes);
    if (value_sums_) binder.fill(params.value_sums, *value_sums_, attention.heads(), kVectorBytes);

    StructWriter config = operands_.config();
    config.expression("kWeighting", spelling_of(anchor_.weighting)).type("QueryStore", "hopper::" + store.policy);
    config.constant("kKeys", kKeys).constant("kStages", stages_).constant("kAddsKeyGradients", true);
    actions.emplace_back(call_of("hopper_gathered_backward", "hopper/backward.cuh", "HopperBackward", config, attention,
                                 binder,
                                 {.blocks = head_tiles(attention, kWarpgroupRows),
                                  .threads = 3 * kWarpgroupThreads,
                                  .shared_bytes = shared_bytes(),
                                  .starts_early = true}));
    actions.emplace_back(finishing_call(key_sums_, anchor_.d_k));
    if (value_sums_ && anchor_.d_v) actions.emplace_back(finishing_call(*value_sums_, *anchor_.d_v));
    return actions;
  }

 private:
  /// As BackwardStorage lays it out.
  int bytes_with(int stages) const {
    const int resident = operands_.features + (anchor_.d_o ? operands_.value_features : 0) + 2 * kKeys;
    return Operands::tile_bytes(kWarpgroupRows, resident) + stages * operands_.stage_bytes(kKeys);
  }

  /// Packed as the result is.
  TokenTensor allocate_sums(const TokenTensor& result, int columns) {
    const Dims& dims = result.view.dims;
    TokenTensor sums = scratch_.allocate(
        Dtype::kFloat32, {result.offsets ? 1 : dims[kBatchAxis], result.heads(), anchor_.total_keys, columns});
    sums.offsets = result.offsets;
    sums.offset_multiplier = columns;
    return sums;
  }

  KernelCall finishing_call(const TokenTensor& sums, const TokenTensor& result) const {
    const SequenceLengths& keys = anchor_.attention.keys;
    gpu::KeySumProblem params{.heads = static_cast<int>(result.heads()),
                              .features = static_cast<int>(result.features()),
                              .blocks_per_sequence = static_cast<int>(
                                  ceil_div(keys.capacity * sums.features() / 4, gpu::KeySumProblem::kThreads))};
    Binder binder(params);
    binder.fill(params.sums, sums, kVectorBytes);
    binder.fill(params.result, result);
    binder.fill(params.keys, keys);
    return {kernel_source("hopper_key_sums", "sparse/hopper/key_sums.cuh",
                          StructWriter("Config").type("Result", result.view.dtype).str(),
                          "attention::listed::KeySums<Config>"),
            {.blocks = anchor_.attention.batches() * params.heads * params.blocks_per_sequence,
             .threads = gpu::KeySumProblem::kThreads,
             .starts_early = true,
             .arguments = binder.arguments()}};
  }

  ListedBackward anchor_;  // With the copies in place of what cannot be gathered.
  Scratch scratch_;
  Operands operands_;
  int stages_ = 1;
  Address first_sum_;
  TokenTensor key_sums_;
  std::optional<TokenTensor> value_sums_;
};

Offer offer(const Step& step, const Target& target) {
  const auto* anchor = step.anchor<ListedBackward>();
  if (anchor == nullptr) return {};
  const Attention& attention = anchor->attention;
  if (const std::string reason = gather_obstacle(attention, anchor->lists.slots()); !reason.empty())
    return {.reason = reason};
  if (anchor->d_o && anchor->d_o->view.dtype != attention.q.view.dtype)
    return decline("dO is {}, but must have the type of Q", name_of(anchor->d_o->view.dtype));
  const auto plan = std::make_shared<const BackwardPlan>(*anchor, target);
  if (plan->shared_bytes() > target.shared_bytes_per_block)
    return decline("its tiles would take {} bytes of shared memory", plan->shared_bytes());
  return {{candidate_of(plan, target)}};
}

}  // namespace
}  // namespace attention::listed

extern const Engine kHopperGatheredBackward{"hopper_gathered_backward", Engine::Family::kHopper,
                                            attention::listed::offer};

}  // namespace treadle
