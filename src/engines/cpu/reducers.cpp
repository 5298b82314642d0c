#include "engines/cpu/reducers.h"

namespace treadle::cpu {
namespace {

template <class T>
using Precise = std::conditional_t<Real<T>, double, std::conditional_t<kIsComplex<T>, std::complex<double>, T>>;

/// Independent lanes let the compiler vectorise without being allowed to reorder.
template <class State, class Value, class Combine>
State fold(State identity, Value value, int64_t count, Combine combine) {
  constexpr int kLanes = 16;
  std::array<State, kLanes> lanes;
  lanes.fill(identity);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = combine(lanes[lane], value(i + lane));
  }
  for (; i < count; ++i) identity = combine(identity, value(i));
  if (count < kLanes) return identity;
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] = combine(lanes[lane], lanes[lane + half]);
  }
  return combine(identity, lanes[0]);
}

/// Each lane adds a few terms in their own type, at its full vector width, before they join the precise total.
template <class T, class Value>
double sum_of_reals(Value value, int64_t count) {
  constexpr int64_t kChunk = 256;
  double total = 0;
  for (int64_t first = 0; first < count; first += kChunk) {
    total += fold(T{}, [&](int64_t i) { return value(first + i); }, std::min(kChunk, count - first), std::plus<T>{});
  }
  return total;
}

template <class T, Reducer kReducer>
struct Associative {
  using State = Precise<T>;

  static State identity() {
    using Limits = std::numeric_limits<State>;
    if constexpr (kReducer == Reducer::kMin) return Real<T> ? Limits::infinity() : Limits::max();
    if constexpr (kReducer == Reducer::kMax) return Real<T> ? -Limits::infinity() : Limits::min();
    return kReducer == Reducer::kProduct ? 1 : 0;
  }
  static State combine(State a, State b) {
    if constexpr (kReducer == Reducer::kMin) return smaller(a, b);
    if constexpr (kReducer == Reducer::kMax) return larger(a, b);
    return kReducer == Reducer::kProduct ? multiply(a, b) : add(a, b);
  }
  static State of(T value) { return value; }
  static State of_run(const T* values, int64_t count) {
    if constexpr (Real<T> && kReducer == Reducer::kSum)
      return sum_of_reals<T>([&](int64_t i) { return values[i]; }, count);
    return fold(
        identity(), [&](int64_t i) { return of(values[i]); }, count, [](State a, State b) { return combine(a, b); });
  }
  static T result(State state) { return static_cast<T>(state); }
};

/// Chan, Golub and LeVeque's update.
template <class T>
struct Deviation {
  struct State {
    double count, mean, squares;
  };

  static State identity() { return {}; }
  static State combine(State a, State b) {
    const double count = a.count + b.count, gap = b.mean - a.mean, share = b.count / std::max(count, 1.0);
    return {count, a.mean + gap * share, a.squares + b.squares + gap * gap * a.count * share};
  }
  static State of(T value) { return {1, value, 0}; }
  static State of_run(const T* values, int64_t count) {
    const auto size = static_cast<double>(count);
    const auto mean = static_cast<T>(Associative<T, Reducer::kSum>::of_run(values, count) / size);
    return {size, mean, sum_of_reals<T>([&](int64_t i) { return (values[i] - mean) * (values[i] - mean); }, count)};
  }
  static T result(State state) { return static_cast<T>(state.squares); }
};

template <class T, class Rule>
class TotalsOf final : public Totals {
 public:
  void reset(int64_t count) override { states_.assign(count, Rule::identity()); }
  void add_run(int64_t total, const void* values, int64_t count) override {
    states_[total] = Rule::combine(states_[total], Rule::of_run(static_cast<const T*>(values), count));
  }
  void add_each(int64_t first, const void* values, int64_t count) override {
    auto* states = &states_[first];
    for (int64_t i = 0; i < count; ++i)
      states[i] = Rule::combine(states[i], Rule::of(static_cast<const T*>(values)[i]));
  }
  void merge(const Totals& other) override {
    for (size_t i = 0; i < states_.size(); ++i)
      states_[i] = Rule::combine(states_[i], static_cast<const TotalsOf&>(other).states_[i]);
  }
  void read(int64_t first, int64_t count, void* results) const override {
    for (int64_t i = 0; i < count; ++i) static_cast<T*>(results)[i] = Rule::result(states_[first + i]);
  }

 private:
  std::vector<typename Rule::State> states_;
};

template <class T, Reducer kReducer>
std::unique_ptr<Totals> associative() {
  return std::make_unique<TotalsOf<T, Associative<T, kReducer>>>();
}

}  // namespace

std::unique_ptr<Totals> Totals::make(Reducer reducer, Dtype dtype) {
  return with_widened_type(dtype, [&]<class T>(T) -> std::unique_ptr<Totals> {
    if constexpr (Real<T>) {
      if (reducer == Reducer::kSquaredDeviation) return std::make_unique<TotalsOf<T, Deviation<T>>>();
    }
    if constexpr (Real<T> || Integer<T>) {
      if (reducer == Reducer::kMin) return associative<T, Reducer::kMin>();
      if (reducer == Reducer::kMax) return associative<T, Reducer::kMax>();
    }
    if constexpr (std::is_same_v<T, bool>) {
      return nullptr;
    } else {
      return reducer == Reducer::kSum ? associative<T, Reducer::kSum>() : associative<T, Reducer::kProduct>();
    }
  });
}

}  // namespace treadle::cpu
