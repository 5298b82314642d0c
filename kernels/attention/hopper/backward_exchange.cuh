// Where the two consumers of the backward kernel meet: each writes dS^T of its own keys to shared memory, and computes
// half of dQ from the keys of both.
#pragma once

#include "attention/hopper/backward_storage.cuh"

namespace treadle::kernels::attention::hopper {

/// What a consumer has finished. All its places in pipelines follow from this, which saves registers.
struct Progress {
  uint32_t steps = 0;
  uint32_t tiles = 0;  ///< Of those that have steps.
};

/// Staggered consumers write in turn, so that the products of one run under the other's pointwise work. The second
/// consumer then multiplies a step's dS in that step, and the first in its next, which may be of another tile. Either
/// has finished with a stage before its next turn, so the turns are all that guards the two stages.
template <class Config>
class ScoreExchange {
  using Storage = BackwardStorage<Config>;
  using Part = QueryPart<Config>;
  static constexpr bool kIsStaggered = Storage::kIsStaggered;

 public:
  using Operand = RegisterOperand<typename Config::Q, Config::kQueries>;

  TREADLE_DEVICE ScoreExchange(const Storage& shared, int consumer, Progress done)
      : shared_(shared), consumer_(consumer), step_(done.steps), turn_(done.steps + (kIsStaggered ? done.tiles : 0)) {}

  TREADLE_DEVICE void wait_for_turn() const {
    if constexpr (kIsStaggered) {
      if (consumer_ == 0) sync_warpgroup(1);  // Its other warps may still read the stage that it is about to write.
      shared_.written[consumer_ ^ 1].wait((turn_ ^ consumer_ ^ 1) % 2);
    }
  }

  /// As store_fragment, for which the compiler keeps an address for each step of a panel throughout the kernel.
  TREADLE_DEVICE void write(const Operand& d_s) const {
    using Block = decltype(own_block());
    constexpr int kStepBytes = 32;
    constexpr int kPanelSteps = Block::kSwizzle / kStepBytes;
    if constexpr (Config::kCopiesKeys) {
      ptx::bulk_wait_read<0>();
      ptx::sync_warp();
    }
    uint32_t address = kernels::detail::step_address(own_block(), 0);
    ptx::pin(address);
#pragma unroll
    for (int step = 0; step < Operand::kSteps; ++step) {
      ptx::store_matrices((address ^ step % kPanelSteps * kStepBytes) + step / kPanelSteps * Block::kPanelBytes,
                          d_s.steps[step]);
    }
  }

  TREADLE_DEVICE void publish() const {
    ptx::fence_proxy_async();
    pass_turn();
  }

  /// Starts this consumer's half of dS K: for this step, or with `is_behind` for the one before.
  TREADLE_DEVICE void start_queries(typename Part::Sums& d_q, int k_stage, bool is_behind) const {
    if (!kIsStaggered || consumer_ == 1) shared_.written[kIsStaggered].wait(turn_ % 2);
    const auto d_s = shared_.d_s[(step_ - is_behind) % 2];
    const auto k = shared_.k[k_stage];
    if constexpr (Part::kSplitsQueries) {
      wgmma::multiply(d_q, wgmma::transposed(d_s.template columns<kFragmentRows>(Part::first_query(consumer_))),
                      wgmma::transposed(k));
    } else {
      wgmma::multiply(d_q, wgmma::transposed(d_s),
                      wgmma::transposed(k.template columns<Part::kColumns>(Part::first_feature(consumer_))));
    }
  }

  /// After a turn with nothing written, the last step's dS is whole and the other stage is free.
  TREADLE_DEVICE void end_tile() const {
    if constexpr (kIsStaggered) {
      wait_for_turn();
      pass_turn();
    }
  }

  /// Between tiles, results pass through it.
  TREADLE_DEVICE auto own_block() const {
    return shared_.d_s[step_ % 2].template rows<kFragmentRows>(kFragmentRows * consumer_);
  }

 private:
  TREADLE_DEVICE void pass_turn() const { shared_.written[kIsStaggered ? consumer_ : 0].arrive(); }

  const Storage& shared_;
  const int consumer_;
  const uint32_t step_, turn_;
};

}  // namespace treadle::kernels::attention::hopper
