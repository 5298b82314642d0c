// Linear attention a token at a time, for any GPU, type and layout. The rows of a state do not depend on each other, so
// a block keeps some of them in registers for a whole sequence. A step of decoding reads and writes each state once.
//
// Config has the element type of each tensor, which may be Absent; Real; kWidth; kStatesAreAligned; and the anchor's
// flags. Its tensors RowDecay and ColumnDecay are both the log decay, and at most one is present.
#pragma once

#include "linear_attention/sequences.cuh"
#include "primitives/shared.cuh"

namespace treadle::kernels::linear {

inline constexpr int kGenericWarps = GenericShape::kThreads / kWarpThreads;

/// The tokens of one head of a sequence, in the order in which they are taken.
struct Walk {
  int head, first, step, length;

  TREADLE_DEVICE int token(int position) const { return first + position * step; }
};

/// kFeatures features of kTokens tokens, on their way through registers to shared memory. A warp takes whole tokens.
template <class T, class Real, int kFeatures, int kTokens>
class TokenTile {
 public:
  TREADLE_DEVICE TokenTile(SharedAllocator& allocator, const Tokens& tensor, int first_feature)
      : shared_(allocator.take<Shared>()), tensor_(tensor), first_feature_(first_feature) {}

  TREADLE_DEVICE void fetch(const Walk& walk, int first_position) {
    if constexpr (kIsPresent<T>) {
#pragma unroll
      for (int i = 0; i < kPerWarp; ++i) {
        const int position = first_position + token_of(i);
        const int64_t offset = tensor_.offset_of(walk.token(position), walk.head);
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
          const int feature = first_feature_ + feature_of(j);
          const bool exists = position < walk.length && feature < tensor_.features;
          held_[i][j] = exists ? load_element<T>(tensor_.data, offset + feature * tensor_.feature_stride) : T{};
        }
      }
    }
  }

  /// Stores `function` of what was fetched.
  template <bool kNormalizes = false, class Function>
  TREADLE_DEVICE void publish(Function function) const {
    if constexpr (kIsPresent<T>) {
#pragma unroll
      for (int i = 0; i < kPerWarp; ++i) {
        const auto values = make_vec<kPerLane>([&](int j) { return convert<Real>(held_[i][j]); });
        Real factor = 1;
        if constexpr (kNormalizes) {
          Real squares = 0;
#pragma unroll
          for (int j = 0; j < kPerLane; ++j) squares += values[j] * values[j];
          factor = ptx::rsqrt(reduce_lanes(squares, [](Real a, Real b) { return a + b; }) + Real(kLengthEpsilon));
        }
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
          if (feature_of(j) < kFeatures)
            shared_.store(token_of(i) * kFeatures + feature_of(j), function(values[j] * factor));
        }
      }
    }
  }
  template <bool kNormalizes = false>
  TREADLE_DEVICE void publish() const {
    publish<kNormalizes>([](Real x) { return x; });
  }

  TREADLE_DEVICE Real at(int token, int feature) const { return shared_.load(token * kFeatures + feature); }

  /// Neighbouring features, from a multiple of their number.
  TREADLE_DEVICE Vec<Real, GenericShape::kVector> vector_at(int token, int feature) const {
    Pieces<Real, GenericShape::kVector> raw;
    const uint32_t address = shared_.address_of(token * kFeatures + feature);
#pragma unroll
    for (int i = 0; i < raw.kCount; ++i)
      raw.pieces[i] = ptx::load_shared<typename decltype(raw)::Type>(address + i * raw.kBytes);
    return raw.values();
  }

 private:
  static constexpr int kPerWarp = kTokens / kGenericWarps;
  static constexpr int kPerLane = ceil_div(kFeatures, kWarpThreads);
  using Shared = SharedArray<Real, kIsPresent<T> ? kTokens * kFeatures : 0>;

  static TREADLE_DEVICE int token_of(int i) { return i * kGenericWarps + ptx::thread_index() / kWarpThreads; }
  static TREADLE_DEVICE int feature_of(int j) { return j * kWarpThreads + ptx::lane_index(); }

  Shared shared_;
  const Tokens& tensor_;
  int first_feature_;
  T held_[kPerWarp][kPerLane];
};

/// A thread's part of a state: every kLanes-th vector of kRows rows.
template <class Real, int kWidth>
class StateRows {
 public:
  static constexpr int kRows = GenericShape::kRowsPerThread, kVector = GenericShape::kVector;
  static constexpr int kLanes = GenericShape{kWidth}.lanes_per_row();
  static constexpr int kElements = kWidth / kLanes;
  using Columns = Vec<Real, kElements>;
  using Rows = Vec<Real, kRows>;

  /// Within the block's rows.
  static TREADLE_DEVICE int row(int r) { return ptx::thread_index() / kLanes * kRows + r; }
  static TREADLE_DEVICE int column(int i) {
    return (i / kVector * kLanes + ptx::thread_index() % kLanes) * kVector + i % kVector;
  }

  template <class Tile>
  static TREADLE_DEVICE Columns columns_of(const Tile& tile, int token) {
    Columns values;
#pragma unroll
    for (int i = 0; i < kElements; i += kVector) insert(values, i, tile.vector_at(token, column(i)));
    return values;
  }

  template <class Tile>
  static TREADLE_DEVICE Rows rows_of(const Tile& tile, int token) {
    return make_vec<kRows>([&](int r) { return tile.at(token, row(r)); });
  }

  /// Calls `visit(element, r, i)`.
  template <class Visit>
  TREADLE_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kElements; ++i) visit(values_[r][i], r, i);
    }
  }

  TREADLE_DEVICE void add(const Rows& left, const Columns& right) {
    for_each([&](Real& element, int r, int i) { element += left[r] * right[i]; });
  }

  TREADLE_DEVICE Rows times(const Columns& right) {
    Real sums[kRows][2] = {};  // Two chains of additions for each row, since every token waits for them.
    for_each([&](Real element, int r, int i) { sums[r][i % 2] += element * right[i]; });
    return make_vec<kRows>(
        [&](int r) { return reduce_lanes<kLanes>(sums[r][0] + sums[r][1], [](Real a, Real b) { return a + b; }); });
  }

  template <class T, int kRun>
  TREADLE_DEVICE void load(const States& states, const StatePlace& place) {
    // Converting each run as it is loaded would wait for it before asking for the next.
    Vec<T, kRun> runs[kRows][kElements / kRun] = {};
    for_each_run<T, kRun>(states, place, [&](int r, int i, void* start, int64_t offset) {
      runs[r][i / kRun] = load_vector<T, kRun, Reuse::kReadOnce>(start, offset);
    });
    for_each([&](Real& element, int r, int i) { element = convert<Real>(runs[r][i / kRun][i % kRun]); });
  }

  template <class T, int kRun>
  TREADLE_DEVICE void store(const States& states, const StatePlace& place) const {
    for_each_run<T, kRun>(states, place, [&](int r, int i, void* start, int64_t offset) {
      store_vector(start, offset, cast<T>(slice<kRun>(values_[r], i)));
    });
  }

 private:
  /// Calls `move(r, i, pointer, offset)` for each run of kRun elements that exists.
  template <class T, int kRun, class Move>
  static TREADLE_DEVICE void for_each_run(const States& states, const StatePlace& place, Move move) {
    const int64_t stride = kRun == 1 ? states.column_stride : 1;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int own = place.first_row + row(r);
      void* start = byte_of<T>(states.data, states.offset_of(place.index, place.head, own, column(0)));
      const int columns = own < place.rows ? place.columns : 0;
#pragma unroll
      for (int i = 0; i < kElements; i += kRun) {
        if (column(i) < columns) move(r, i, start, (i / kVector * kLanes * kVector + i % kVector) * stride);
      }
    }
  }

  Columns values_[kRows] = {};
};

template <class Config>
class Generic {
 public:
  using Params = ForwardProblem;
  static constexpr int kThreads = GenericShape::kThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int slices = ceil_div(p.rows, kBlockRows);
    const int state = ptx::block_index() / slices;
    if (state / p.heads < p.sequences.count)
      Generic(p, ptx::block_index() % slices * kBlockRows).run_sequence(state / p.heads, state % p.heads);
    clear_unused_tokens<typename Config::O, kThreads>(p.sequences, p.o);
    clear_unused_tokens<typename Config::Recalled, kThreads>(p.sequences, p.recalled);
  }

 private:
  using Real = typename Config::Real;
  using State = StateRows<Real, Config::kWidth>;
  using Rows = typename State::Rows;
  static constexpr int kBlockRows = GenericShape{Config::kWidth}.rows();
  static constexpr int kTokens = GenericShape{Config::kWidth}.tokens();
  static constexpr int kStateRun = Config::kStatesAreAligned ? GenericShape::kVector : 1;
  template <class T>
  using ColumnTile = TokenTile<T, Real, Config::kWidth, kTokens>;
  template <class T>
  using RowTile = TokenTile<T, Real, kBlockRows, kTokens>;

  TREADLE_DEVICE Generic(const Params& p, int first_row) : p_(p), first_row_(first_row) {}

  TREADLE_DEVICE void run_sequence(int sequence, int head) {
    const StatePlace place = place_of(p_, sequence, head, first_row_);
    if constexpr (kIsPresent<typename Config::InitialState>)
      state_.template load<typename Config::InitialState, kStateRun>(p_.initial_state, place);
    const auto [start, length] = span_of(p_.sequences, sequence);
    const Walk walk = Config::kIsReversed ? Walk{head, start + length - 1, -1, length} : Walk{head, start, 1, length};
    fetch(walk, 0);
    for (int first = 0; first < length; first += kTokens) {
      if (first > 0) ptx::sync_block();
      publish();
      ptx::sync_block();
      if (first + kTokens < length) fetch(walk, first + kTokens);
#pragma unroll 1
      for (int i = 0; i < min(kTokens, length - first); ++i) take_token(i, walk.token(first + i), head);
    }
    if constexpr (kIsPresent<typename Config::FinalState>)
      state_.template store<typename Config::FinalState, kStateRun>(p_.final_state, place);
  }

  TREADLE_DEVICE void fetch(const Walk& walk, int first) {
    const auto fetch_all = [&](auto&... tiles) { (tiles.fetch(walk, first), ...); };
    fetch_all(q_, k_, probe_, extra_k_, column_decay_, v_, extra_v_, strength_, row_decay_);
  }

  TREADLE_DEVICE void publish() const {
    const auto publish_all = [](const auto&... tiles) { (tiles.publish(), ...); };
    publish_all(probe_, extra_k_, v_, extra_v_, strength_);
    k_.template publish<Config::kNormalizes>();
    q_.template publish<Config::kNormalizes>([&](Real x) { return x * Real(p_.scale); });
    column_decay_.publish([](Real x) { return ptx::exp(x); });
    row_decay_.publish([](Real x) { return ptx::exp(x); });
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
    if constexpr (kIsPresent<typename Config::O>)
      store<typename Config::O>(p_.o, token, head, state_.times(State::columns_of(q_, i)));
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
    } else if constexpr (kIsPresent<typename Config::ColumnDecay>) {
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

  const Params& p_;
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
};

}  // namespace treadle::kernels::linear
