// A warpgroup's 64 rows of a state, or of its gradient, which stay in accumulators for a whole sequence. All products
// are the transposes of those in chunks.cuh, with tokens along the columns. So the result of each is the left operand
// of the next as it lies in registers, and nothing on the way from one chunk to the next passes through shared memory.
#pragma once

#include "linear_attention/hopper/chunks.cuh"

namespace treadle::kernels::linear::hopper {

/// A chunk in shared memory. With a decay for each column, its record has the queries and keys.
template <class Config>
struct LoadedChunk {
  using T = typename Config::T;
  using KeyTile = SharedTile<T, kChunkTokens, Config::kColumns>;
  using ValueTile = SharedTile<T, kChunkTokens, kSlice>;

  KeyTile q, k;
  ValueTile values;
  Record<Config> record;

  /// The queries or keys that go with kRecall, kRead or kWrite.
  TREADLE_DEVICE auto tile_for(Factor factor) const {
    if constexpr (Config::kDecaysColumns)
      return record.weighted(factor);
    else
      return factor == Factor::kRead ? q : k;
  }

  /// Applies that factor, unless the tile has it.
  TREADLE_DEVICE Square weighted(const Square& x, Factor factor) const {
    if constexpr (Config::kDecaysColumns) {
      return x;
    } else {
      const Square factors = along_rows(record[factor]);
      return make_fragment([&](int i) { return x[i] * factors[i]; });
    }
  }
};

template <class Config>
class StateSlice {
 public:
  using T = typename Config::T;
  using Loaded = LoadedChunk<Config>;
  using Rounded = RegisterOperand<T, Config::kColumns>;
  using Operand = RegisterOperand<T, kChunkTokens>;

  /// `skip` is the factor with which a value goes straight to the output, if nothing is erased.
  TREADLE_DEVICE explicit StateSlice(float skip) : skip_(skip) {}

  template <class Element>
  TREADLE_DEVICE void load(const States& states, const StatePlace& place) {
    state_ = {};
    if constexpr (kIsPresent<Element>) {
      // Converting each run as it is loaded would wait for it before asking for the next.
      Vec<Element, kRun> runs[State::kRegisters / kRun] = {};
      for_each_run<Element>(states, place, [&](int i, void* row, int64_t offset) {
        runs[i / kRun] = load_vector<Element, kRun>(row, offset);
      });
      state_ = make_fragment<Config::kColumns>([&](int i) { return convert<float>(runs[i / kRun][i % kRun]); });
    }
  }

  template <class Element>
  TREADLE_DEVICE void store(const States& states, const StatePlace& place) const {
    if constexpr (kIsPresent<Element>) {
      for_each_run<Element>(states, place, [&](int i, void* row, int64_t offset) {
        store_vector(row, offset, cast<Element>(make_vec<kRun>([&](int j) { return state_[i + j]; })));
      });
    }
  }

  // The three kinds of step. Each hands a result for the chunk's tokens to `emit` while the tensor cores update the
  // state. Those for gradients first give the state, as they find it, to `keep`.

  /// Emits O.
  template <class Emit>
  TREADLE_DEVICE void attend(const Loaded& chunk, Emit emit) {
    Rounded rounded = to_operand<T>(state_);
    Square written, o;
    wgmma::fence(rounded, written, o);
    if constexpr (Config::kErases) {
      wgmma::issue(written, rounded, chunk.tile_for(Factor::kRecall), false);
      wgmma::commit();
    }
    wgmma::issue(o, rounded, chunk.tile_for(Factor::kRead), false);
    wgmma::commit();
    // Going on before O's product is done takes more registers. Two warpgroups lack those, but fill each other's gaps.
    constexpr bool kOverlaps = Config::kErases && Config::kSlices == 1;
    wgmma::wait<kOverlaps>(written);
    if constexpr (!kOverlaps) wgmma::pin(rounded);
    solve(chunk, written, [&] {
      if constexpr (kOverlaps) wgmma::wait<1>(rounded);
      wgmma::pin(o);
      decay(chunk);
      o = chunk.weighted(o, Factor::kRead);
    });
    add_skipped(o, written);

    Operand plain = to_operand<T>(written), weighted = to_operand<T>(chunk.weighted(written, Factor::kWrite));
    wgmma::fence(o, state_, plain, weighted);
    wgmma::issue(o, plain, chunk.record.reads());
    wgmma::commit();
    wgmma::issue(state_, weighted, wgmma::transposed(chunk.tile_for(Factor::kWrite)));
    wgmma::commit();
    wgmma::wait<1>(o, plain);
    emit(to_operand<T>(o));
    wgmma::wait<0>(state_, weighted);
  }

  /// Emits W, unless that is V.
  template <class Keep, class Emit>
  TREADLE_DEVICE void advance(const Loaded& chunk, Keep keep, Emit emit) {
    Rounded rounded = to_operand<T>(state_);
    keep(rounded);
    Square written;
    if constexpr (Config::kErases) wgmma::multiply(written, rounded, chunk.tile_for(Factor::kRecall));
    if constexpr (Config::kErases) wgmma::wait<0>(rounded, written);
    solve(chunk, written, [&] { decay(chunk); });

    Operand weighted = to_operand<T>(chunk.weighted(written, Factor::kWrite));
    const Operand plain = to_operand<T>(written);
    wgmma::accumulate(state_, weighted, wgmma::transposed(chunk.tile_for(Factor::kWrite)));
    if constexpr (Config::kErases) emit(plain);
    wgmma::wait<0>(state_, weighted);
  }

  /// Takes the state's gradient from the end of a chunk to its start. The chunk's values are dO. Emits dV.
  template <class Keep, class Emit>
  TREADLE_DEVICE void retreat(const Loaded& chunk, Keep keep, Emit emit) {
    Rounded rounded = to_operand<T>(state_);
    keep(rounded);
    Square gradient;
    wgmma::multiply(gradient, rounded, chunk.tile_for(Factor::kWrite));
    decay(chunk);
    wgmma::wait<0>(rounded, gradient);
    gradient = chunk.weighted(gradient, Factor::kWrite);

    Operand d_o = load_operand_transposed(chunk.values);
    add_skipped(gradient, to_floats(d_o));
    Operand read = to_operand<T>(chunk.weighted(to_floats(d_o), Factor::kRead));
    wgmma::fence(gradient, state_, d_o, read);
    wgmma::issue(gradient, d_o, wgmma::transposed(chunk.record.reads()));
    wgmma::commit();
    wgmma::issue(state_, read, wgmma::transposed(chunk.tile_for(Factor::kRead)));
    wgmma::commit();
    wgmma::wait<1>(gradient, d_o);
    if constexpr (Config::kErases) {
      Operand d_written = to_operand<T>(gradient);
      wgmma::multiply(gradient, d_written, wgmma::transposed(chunk.record.inverse()));
      wgmma::wait<0>(gradient, state_, d_written, read);
      read = to_operand<T>(chunk.weighted(make_fragment([&](int i) { return -gradient[i]; }), Factor::kRecall));
      wgmma::accumulate(state_, read, wgmma::transposed(chunk.tile_for(Factor::kRecall)));
    }
    emit(to_operand<T>(gradient));
    wgmma::wait<0>(state_, read);
  }

 private:
  using State = Accumulator<Config::kColumns>;
  static constexpr int kRun = Config::kStatesAreAligned ? 2 : 1;

  /// Calls `move(register, pointer, offset)` for each run of kRun elements that exists.
  template <class Element, class Move>
  static TREADLE_DEVICE void for_each_run(const States& states, const StatePlace& place, Move move) {
    const int64_t stride = kRun == 1 ? states.column_stride : 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = place.first_row + own_row(half);
      void* start = byte_of<Element>(states.data, states.offset_of(place.index, place.head, row, State::column(0)));
      const int columns = row < place.rows ? place.columns : 0;  // A multiple of 8, so all lanes have the same runs.
#pragma unroll
      for (int i = 0; i < State::kRegisters; i += kRun) {
        if (State::row_half(i) == half && i / 4 * 8 < columns) move(i, start, State::column_offset(i) * stride);
      }
    }
  }

  TREADLE_DEVICE void add_skipped(Square& sums, const Square& values) const {
    if constexpr (!Config::kErases) sums = make_fragment([&](int i) { return sums[i] + skip_ * values[i]; });
  }

  TREADLE_DEVICE void decay(const Loaded& chunk) {
    if constexpr (Config::kDecaysColumns) {
      const State factors = along_rows<Config::kColumns>(chunk.record[Factor::kDecay]);
      state_ = make_fragment<Config::kColumns>([&](int i) { return state_[i] * factors[i]; });
    } else {
      const float factor = chunk.record[Factor::kDecay].load(0);
      state_ = make_fragment<Config::kColumns>([&](int i) { return state_[i] * factor; });
    }
  }

  /// From the product of the state and the keys to W. `meanwhile` runs during its one product.
  template <class Work>
  static TREADLE_DEVICE void solve(const Loaded& chunk, Square& written, Work meanwhile) {
    const Square values = to_floats(load_operand_transposed(chunk.values));
    if constexpr (Config::kErases) {
      const Square recalled = chunk.weighted(written, Factor::kRecall);
      Operand residual = to_operand<T>(make_fragment([&](int i) { return values[i] - recalled[i]; }));
      wgmma::multiply(written, residual, chunk.record.inverse());
      meanwhile();
      wgmma::wait<0>(written, residual);
    } else {
      meanwhile();
      written = values;
    }
  }

  State state_;
  float skip_;
};

}  // namespace treadle::kernels::linear::hopper
