// A type for each Reducer of graph/expression.h. A State stands for the values seen so far.
#pragma once

#include "fusion/cast.cuh"
#include "fusion/functions.cuh"

namespace treadle::kernels::reducer {

/// A reducer whose state is its result.
template <class T, class Function>
struct Fold {
  using Value = T;
  using State = T;

  static TREADLE_DEVICE State of(T value) { return value; }
  static TREADLE_DEVICE State combine(State a, State b) { return Function{}(a, b); }
  static TREADLE_DEVICE T result(State state) { return state; }

  /// In a tree, which is shorter and more accurate than a chain.
  template <int N>
  static TREADLE_DEVICE State of(const Vec<T, N>& values) {
    Vec<T, N> partial = values;
#pragma unroll
    for (int distance = 1; distance < N; distance *= 2) {
#pragma unroll
      for (int i = 0; i + distance < N; i += 2 * distance) partial[i] = combine(partial[i], partial[i + distance]);
    }
    return partial[0];
  }
};

template <class T>
struct Sum : Fold<T, function::Add> {
  static TREADLE_DEVICE T identity() { return T{}; }
};

template <class T>
struct Product : Fold<T, function::Mul> {
  static TREADLE_DEVICE T identity() { return convert<T>(1); }
};

template <class T>
struct Min : Fold<T, function::Min> {
  static TREADLE_DEVICE T identity() { return convert<T>(float_infinity()); }
};

template <class T>
struct Max : Fold<T, function::Max> {
  static TREADLE_DEVICE T identity() { return convert<T>(-float_infinity()); }
};

/// Chan, Golub and LeVeque's pairwise update.
template <class T>
struct SquaredDeviation {
  using Value = T;
  struct State {
    T count, mean, squares;
  };

  static TREADLE_DEVICE State identity() { return {}; }
  static TREADLE_DEVICE T result(State state) { return state.squares; }
  static TREADLE_DEVICE State of(T value) { return {1, value, value - value}; }  // NaN, unless the value is finite.

  template <int N>
  static TREADLE_DEVICE State of(const Vec<T, N>& values) {
    State state{N, Sum<T>::of(values) * (T{1} / N), 0};
#pragma unroll
    for (int i = 0; i < N; ++i) state.squares += (values[i] - state.mean) * (values[i] - state.mean);
    return state;
  }

  static TREADLE_DEVICE State combine(State a, State b) {
    const T count = a.count + b.count;
    const T distance = b.mean - a.mean;
    const T shift = distance * share(b.count, max(count, T{1}));
    return {count, a.mean + shift, a.squares + b.squares + shift * a.count * distance};
  }

 private:
  static TREADLE_DEVICE double share(double part, double whole) { return part / whole; }
  // The first value must become the mean exactly.
  static TREADLE_DEVICE float share(float part, float whole) {
    return part == whole ? 1 : part * ptx::rcp_approx(whole);
  }
};

}  // namespace treadle::kernels::reducer
