// The states of reductions in one thread.
#pragma once

#include "map/runs.cuh"

namespace treadle::kernels::map {

/// Point i of a thread's runs belongs to state i % kStates.
template <class Reducer, int kStates>
struct Accumulator {
  using Value = typename Reducer::Value;
  using State = typename Reducer::State;

  State states[kStates];

  static TREADLE_DEVICE Accumulator empty() {
    Accumulator result;
#pragma unroll
    for (int i = 0; i < kStates; ++i) result.states[i] = Reducer::identity();
    return result;
  }

  TREADLE_DEVICE void merge(const Accumulator& other) {
#pragma unroll
    for (int i = 0; i < kStates; ++i) states[i] = Reducer::combine(states[i], other.states[i]);
  }

  template <class Points, class Values>
  TREADLE_DEVICE void add(const Points& points, const Values& values) {
    if constexpr (!kIsSame<State, Value>) {  // Combining is dear, so do it once for all runs where possible.
      const bool is_whole = points.first[0].inside && points.first[Points::kRuns - 1].inside;
      if (is_whole) return add_span<Points::kCount>(values, 0, true);
    }
#pragma unroll
    for (int run = 0; run < Points::kRuns; ++run) {
      add_span<Points::kWidth>(values, run * Points::kWidth, points.first[run].inside);
    }
#pragma unroll
    for (int i = Points::kWidth * Points::kRuns; i < Points::kCount; ++i) add_span<1>(values, i, points[i].inside);
  }

  /// Each point is a whole state, which an earlier kernel left.
  template <class Points, class Values>
  TREADLE_DEVICE void add(const Points& points, const Values& counts, const Values& means, const Values& squares) {
#pragma unroll
    for (int i = 0; i < Points::kCount; ++i) {
      State& state = states[i % kStates];
      if (points[i].inside) state = Reducer::combine(state, {counts[i], means[i], squares[i]});
    }
  }

  /// Part 0 is the result. Parts 1 and 2 are the rest of a SquaredDeviation's state.
  template <int kPart = 0>
  TREADLE_DEVICE Vec<Value, kStates> part() const {
    return make_vec<kStates>([&](int i) {
      if constexpr (kPart == 0)
        return Reducer::result(states[i]);
      else
        return kPart == 1 ? states[i].count : states[i].mean;
    });
  }

 private:
  template <int kCount, class Values>
  TREADLE_DEVICE void add_span(const Values& values, int first, bool inside) {
    constexpr int kTouched = min(kCount, kStates);
#pragma unroll
    for (int i = 0; i < kTouched; ++i) {
      State& state = states[(first + i) % kStates];
      const auto own = make_vec<kCount / kTouched>([&](int j) { return values[first + j * kTouched + i]; });
      const State sum = Reducer::combine(state, Reducer::of(own));
      state = inside ? sum : state;
    }
  }
};

/// One for each type in a list of reducers.
template <class Reducers, int kStates>
struct Accumulators {};

template <class First, class... Rest, int kStates>
struct Accumulators<TypeList<First, Rest...>, kStates> {
  Accumulator<First, kStates> first = Accumulator<First, kStates>::empty();
  Accumulators<TypeList<Rest...>, kStates> rest;

  template <int kIndex>
  TREADLE_DEVICE auto& at() {
    if constexpr (kIndex == 0)
      return first;
    else
      return rest.template at<kIndex - 1>();
  }
};

/// Gives finished reductions to a tail. With n reducers, anchor i + n * p is part p of reduction i.
template <class Tail, class Points, class Reducers>
struct TailIo : RunIo<Tail, Points> {
  Accumulators<Reducers, Points::kCount>& totals;

  template <int kIndex>
  TREADLE_DEVICE auto anchor() const {
    return totals.template at<kIndex % Reducers::kSize>().template part<kIndex / Reducers::kSize>();
  }
};

}  // namespace treadle::kernels::map
