// The values of one term at the N points that a thread evaluates together. A Vec of one value stands for any N.
#pragma once

#include "types.h"

namespace treadle::kernels {

/// The type that arithmetic on T is done in.
template <class T>
using Widened = Conditional<
    (sizeof(T) >= 4), T,
    Conditional<kIsSame<T, bool> || kIsSame<T, Bit>, bool,
                Conditional<kIsSame<T, int8_t> || kIsSame<T, uint8_t> || kIsSame<T, Int4>, int32_t, float>>>;

template <class T>
inline constexpr bool kIsWidened = kIsSame<T, Widened<T>>;
template <class T>
inline constexpr bool kIsInteger = kIsSame<Widened<T>, int32_t> || kIsSame<T, int64_t>;
template <class T>
inline constexpr bool kIsComplex = kIsSame<T, Complex<float>> || kIsSame<T, Complex<double>>;

template <class T, int N, bool = kIsWidened<T>>
struct Vec {
  using Element = T;
  static constexpr int kCount = N, kDistinct = N, kSpan = 1;

  T values[N];

  TREADLE_DEVICE T operator[](int i) const { return values[N == 1 ? 0 : i]; }
  TREADLE_DEVICE T& operator[](int i) { return values[N == 1 ? 0 : i]; }
  TREADLE_DEVICE void set(int i, T value) { values[i] = value; }
};

/// Storage formats stay packed as they are in memory: they take fewer registers, and move without being touched.
template <class T, int N>
struct Vec<T, N, false> {
  using Element = T;
  static constexpr int kCount = N, kDistinct = N, kSpan = 1;
  static constexpr int kPerWord = 32 / kBits<T>;
  static constexpr int kWords = (N + kPerWord - 1) / kPerWord;

  uint32_t words[kWords];

  TREADLE_DEVICE T operator[](int i) const {
    if (N == 1) i = 0;
    return bit_cast<T>(Raw(words[i / kPerWord] >> (i % kPerWord * kBits<T>)&kMask));
  }

  TREADLE_DEVICE void set(int i, T value) {
    const int shift = i % kPerWord * kBits<T>;
    uint32_t& word = words[i / kPerWord];
    word = (word & ~(kMask << shift)) | (bit_cast<Raw>(value) & kMask) << shift;
  }

 private:
  using Raw = Conditional<sizeof(T) == 2, uint16_t, uint8_t>;
  static constexpr uint32_t kMask = (1U << kBits<T>)-1;
};

/// N values that repeat a few: each kSpan times running, and the whole of them over again. Work on these is done once
/// for each distinct value, which compilers cannot be relied on to see.
template <class T, int N, int kDistinct_, int kSpan_>
struct Repeated {
  using Element = T;
  static constexpr int kCount = N, kDistinct = kDistinct_, kSpan = kSpan_;

  Vec<T, kDistinct> distinct;

  TREADLE_DEVICE T operator[](int i) const { return distinct[i / kSpan % kDistinct]; }
};

template <int N, int kSpan, class T, int kDistinct>
TREADLE_DEVICE auto repeat(const Vec<T, kDistinct>& distinct) {
  if constexpr (kDistinct == 1 || kDistinct == N)
    return distinct;
  else
    return Repeated<T, N, kDistinct, kSpan>{distinct};
}

/// {make(0), ..., make(N - 1)}.
template <int N, class Make>
TREADLE_DEVICE auto make_vec(Make make) {
  Vec<decltype(make(0)), N> result{};
#pragma unroll
  for (int i = 0; i < N; ++i) result.set(i, make(i));
  return result;
}

template <class T>
TREADLE_DEVICE Vec<T, 1> splat(T value) {
  Vec<T, 1> result{};
  result.set(0, value);
  return result;
}

/// Values [first, first + kCount), where `first` is a multiple of kCount.
template <int kCount, class T, int N>
TREADLE_DEVICE Vec<T, kCount> slice(const Vec<T, N>& from, int first) {
  if constexpr (!kIsWidened<T> && N > 1 && kCount * kBits<T> % 32 == 0) {
    Vec<T, kCount> result;
#pragma unroll
    for (int i = 0; i < result.kWords; ++i) result.words[i] = from.words[first / from.kPerWord + i];
    return result;
  } else {
    return make_vec<kCount>([&](int i) { return from[first + i]; });
  }
}

template <int kCount, class T, int N, int kDistinct, int kSpan>
TREADLE_DEVICE Vec<T, kCount> slice(const Repeated<T, N, kDistinct, kSpan>& from, int first) {
  return make_vec<kCount>([&](int i) { return from[first + i]; });
}

/// The reverse of slice.
template <class T, int N, int kCount>
TREADLE_DEVICE void insert(Vec<T, N>& into, int first, const Vec<T, kCount>& part) {
  if constexpr (!kIsWidened<T> && kCount * kBits<T> % 32 == 0) {
#pragma unroll
    for (int i = 0; i < Vec<T, kCount>::kWords; ++i) into.words[first / into.kPerWord + i] = part.words[i];
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) into.set(first + i, part[i]);
  }
}

/// Spells out a broadcast value; a Vec of N stays as it is.
template <int N, class T, int M>
TREADLE_DEVICE Vec<T, N> broadcast(const Vec<T, M>& from) {
  static_assert(M == 1 || M == N);
  if constexpr (M == N)
    return from;
  else
    return make_vec<N>([&](int) { return from[0]; });
}

template <class... Integers>
TREADLE_HOST_DEVICE constexpr int largest_of(Integers... values) {
  int largest = 1;
  ((largest = max(largest, values)), ...);
  return largest;
}

template <class Function, class... Vecs>
TREADLE_DEVICE auto apply(const Vecs&... arguments) {
  constexpr int kCount = largest_of(Vecs::kCount...);
  constexpr int kDistinct = largest_of(Vecs::kDistinct...), kSpan = largest_of(Vecs::kSpan...);
  if constexpr (((Vecs::kCount == 1 || (Vecs::kDistinct == kDistinct && Vecs::kSpan == kSpan)) && ...))
    return repeat<kCount, kSpan>(make_vec<kDistinct>([&](int i) { return Function{}(arguments[i * kSpan]...); }));
  else
    return make_vec<kCount>([&](int i) { return Function{}(arguments[i]...); });
}

}  // namespace treadle::kernels
