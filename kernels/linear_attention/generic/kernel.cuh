// Linear attention a token at a time, for any GPU, type and layout. The rows of a state do not depend on each other, so
// a block keeps some of them in registers for a whole sequence. A step of decoding reads and writes each state once.
//
// Config has the element type of each tensor, which may be Absent; Real; Gates; kWidth; kStatesAreAligned; and the
// anchor's flags. Its tensors RowDecay and ColumnDecay are both the log decay, and at most one is present.
#pragma once

#include "linear_attention/generic/state.cuh"
#include "linear_attention/generic/tiles.cuh"

namespace treadle::kernels::linear {

template <class Config>
class Generic {
 public:
  struct Params {
    ForwardProblem problem;
    Operands<typename Config::Gates> gates;
  };
  static constexpr int kThreads = GenericShape::kThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& params) {
    const ForwardProblem& p = params.problem;
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int slices = ceil_div(p.rows, kBlockRows);
    const int state = ptx::block_index() / slices;
    if (state / p.heads < p.sequences.count)
      Generic(params, ptx::block_index() % slices * kBlockRows).run_sequence(state / p.heads, state % p.heads);
    clear_unused_tokens<typename Config::O, kThreads>(p.sequences, p.o);
    clear_unused_tokens<typename Config::Recalled, kThreads>(p.sequences, p.recalled);
  }

 private:
  using Real = typename Config::Real;
  using State = StateRows<Real, Config::kWidth>;
  using Rows = typename State::Rows;
  static constexpr int kBlockRows = GenericShape{Config::kWidth}.rows();
  static constexpr int kTokens = GenericShape{Config::kWidth}.tokens();
  static constexpr bool kComputesGates = !kIsSame<typename Config::Gates, NoGates>;
  static constexpr bool kDecaysColumns = kIsPresent<typename Config::ColumnDecay>;
  static constexpr int kStateRun = Config::kStatesAreAligned ? GenericShape::kVector : 1;
  template <class T>
  using ColumnTile = TokenTile<T, Real, Config::kWidth, kTokens>;
  template <class T>
  using RowTile = TokenTile<T, Real, kBlockRows, kTokens>;

  TREADLE_DEVICE Generic(const Params& params, int first_row)
      : p_(params.problem), gate_operands_(params.gates), first_row_(first_row) {}

  TREADLE_DEVICE void run_sequence(int sequence, int head) {
    const StatePlace place = place_of(p_, sequence, head, first_row_);
    if constexpr (kIsPresent<typename Config::InitialState>)
      state_.template load<typename Config::InitialState, kStateRun>(p_.initial_state, place);
    const auto [start, length] = span_of(p_.sequences, sequence);
    const Walk walk = Config::kIsReversed ? Walk{head, start + length - 1, -1, length} : Walk{head, start, 1, length};
    fetch(walk, 0);
    for (int first = 0; first < length; first += kTokens) {
      if (first > 0) ptx::sync_block();
      publish(length - first);
      ptx::sync_block();
      fetch(walk, first + kTokens);
#pragma unroll 1
      for (int i = 0; i < min(kTokens, length - first); ++i) take_token(i, walk.token(first + i), head);
    }
    if constexpr (kIsPresent<typename Config::FinalState>)
      state_.template store<typename Config::FinalState, kStateRun>(p_.final_state, place);
  }

  TREADLE_DEVICE void fetch(const Walk& walk, int first) {
    for_each_own_token<kTokens>(walk.length - first, [&](int i, int place) {
      const int token = walk.token(first + place);
      const auto fetch_all = [&](auto&... tiles) { (tiles.fetch(i, token, walk.head), ...); };
      fetch_all(q_, k_, probe_, extra_k_, v_, extra_v_, skip_);
      if constexpr (kComputesGates)
        gates_.fetch(i, token, walk.head, gate_operands_, p_.columns);
      else
        fetch_all(column_decay_, row_decay_, strength_);
    });
  }

  TREADLE_DEVICE void publish(int tokens) {
    for_each_own_token<kTokens>(tokens, [&](int i, int place) {
      if constexpr (kComputesGates && kDecaysColumns) gates_.evaluate(i, column_decay_, strength_);
      if constexpr (kComputesGates && !kDecaysColumns) gates_.evaluate(i, row_decay_, strength_);
      const auto unchanged = [](Real x) { return x; };
      const auto publish_all = [&](auto function, const auto&... tiles) { (tiles.publish(i, place, function), ...); };
      publish_all(unchanged, probe_, extra_k_, v_, extra_v_, strength_, skip_);
      publish_all([](Real x) { return ptx::exp(x); }, column_decay_, row_decay_);
      k_.template publish<Config::kNormalizes>(i, place, unchanged);
      q_.template publish<Config::kNormalizes>(i, place, [&](Real x) { return x * Real(p_.scale); });
    });
  }

  /// `i` is its place in the tiles.
  TREADLE_DEVICE void take_token(int i, int token, int head) {
    if constexpr (!Config::kIsReversed) {
      keep_checkpoint(token, head);
      decay(i);
    }
    Rows recalled{};
    if constexpr (kIsPresent<typename Config::Probe>) recalled = state_.times(State::columns_of(probe_, i));
    if constexpr (Config::kReadsFirst) read(i, token, head);
    if constexpr (kIsPresent<typename Config::ExtraK>)
      state_.add(State::rows_of(extra_v_, i), State::columns_of(extra_k_, i));
    const auto k = State::columns_of(k_, i);
    if constexpr (!kIsPresent<typename Config::Probe> && (Config::kErases || kIsPresent<typename Config::Recalled>))
      recalled = state_.times(k);
    if constexpr (Config::kErases || kIsPresent<typename Config::V>) {
      state_.add(make_vec<State::kRows>([&](int r) {
                   Real written = Config::kErases ? -recalled[r] : 0;
                   if constexpr (kIsPresent<typename Config::V>) written += v_.at(i, State::row(r));
                   if constexpr (kIsPresent<typename Config::Strength>) written *= strength_.at(i, State::row(r));
                   return written;
                 }),
                 k);
    }
    if constexpr (kIsPresent<typename Config::Recalled>) store<Real>(p_.recalled, token, head, recalled);
    if constexpr (!Config::kReadsFirst) read(i, token, head);
    if constexpr (Config::kIsReversed) {
      decay(i);
      keep_checkpoint(token, head);
    }
  }

  TREADLE_DEVICE void read(int i, int token, int head) {
    if constexpr (kIsPresent<typename Config::O>) {
      Rows o = state_.times(State::columns_of(q_, i));
      if constexpr (kIsPresent<typename Config::Skip>)
        o = make_vec<State::kRows>([&](int r) { return o[r] + skip_.at(i, State::row(r)) * v_.at(i, State::row(r)); });
      store<typename Config::O>(p_.o, token, head, o);
    }
  }

  TREADLE_DEVICE void keep_checkpoint(int token, int head) const {
    if constexpr (Config::kHasCheckpoints) {
      if (p_.checkpoint_interval.remainder(token) != 0) return;
      const StatePlace place{p_.checkpoint_interval.quotient(token), head, first_row_, p_.rows, p_.columns};
      state_.template store<Real, kStateRun>(p_.checkpoints, place);
    }
  }

  TREADLE_DEVICE void decay(int token) {
    if constexpr (kIsPresent<typename Config::RowDecay>) {
      const auto factors = State::rows_of(row_decay_, token);
      state_.for_each([&](Real& element, int r, int) { element *= factors[r]; });
    } else if constexpr (kDecaysColumns) {
      const auto factors = State::columns_of(column_decay_, token);
      state_.for_each([&](Real& element, int, int i) { element *= factors[i]; });
    }
  }

  /// All lanes of a row have its value; lane r stores that of row r.
  template <class T>
  TREADLE_DEVICE void store(const Tokens& tensor, int token, int head, const Rows& values) const {
    static_assert(State::kRows == 2);
    const int lane = ptx::thread_index() % State::kLanes;
    const int row = first_row_ + State::row(lane);
    if (lane < State::kRows && row < p_.rows)
      store_element(tensor.data, tensor.offset_of(token, head) + row * tensor.feature_stride,
                    convert<T>(lane == 0 ? values[0] : values[1]));
  }

  const ForwardProblem& p_;
  const Operands<typename Config::Gates>& gate_operands_;
  int first_row_;
  State state_;
  SharedAllocator shared_;
  ColumnTile<typename Config::Q> q_{shared_, p_.q, 0};
  ColumnTile<typename Config::K> k_{shared_, p_.k, 0};
  ColumnTile<typename Config::Probe> probe_{shared_, p_.probe, 0};
  ColumnTile<typename Config::ExtraK> extra_k_{shared_, p_.extra_k, 0};
  ColumnTile<typename Config::ColumnDecay> column_decay_{shared_, p_.log_decay, 0};
  RowTile<typename Config::V> v_{shared_, p_.v, first_row_};
  RowTile<typename Config::ExtraV> extra_v_{shared_, p_.extra_v, first_row_};
  RowTile<typename Config::Strength> strength_{shared_, p_.strength, first_row_};
  RowTile<typename Config::RowDecay> row_decay_{shared_, p_.log_decay, first_row_};
  RowTile<typename Config::Skip> skip_{shared_, p_.skip, first_row_};
  ComputedGates<typename Config::Gates, Real, kDecaysColumns ? Config::kWidth : 1, kTokens> gates_;
};

}  // namespace treadle::kernels::linear
