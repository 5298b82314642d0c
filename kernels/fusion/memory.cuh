// Global loads and stores of every element type. Offsets count elements.
#pragma once

#include "fusion/vec.cuh"
#include "ptx/atomic.cuh"
#include "ptx/memory.cuh"

namespace treadle::kernels {

/// Whether data is worth keeping in L1.
enum class Reuse { kAny, kReadOnce };

/// What one instruction moves.
template <int kBytes>
using Piece = Conditional<kBytes == 1, uint8_t, Conditional<kBytes == 2, uint16_t, Vec<uint32_t, (kBytes + 3) / 4>>>;

template <Reuse kReuse, class T>
TREADLE_DEVICE T load_piece(const T* pointer) {
  if constexpr (kReuse == Reuse::kReadOnce)
    return ptx::load_global_streaming(pointer);
  else
    return ptx::load_global(pointer);
}

/// The byte in which element `offset` starts.
template <class T>
TREADLE_DEVICE uint8_t* byte_of(const void* base, int64_t offset) {
  const int64_t byte = kBits<T> == 1 ? offset >> 3 : kBits<T> == 4 ? offset >> 1 : offset * int64_t{sizeof(T)};
  return static_cast<uint8_t*>(const_cast<void*>(base)) + byte;
}

template <class T, Reuse kReuse = Reuse::kAny>
TREADLE_DEVICE T load_element(const void* base, int64_t offset) {
  const uint8_t* address = byte_of<T>(base, offset);
  if constexpr (kBits<T> < 8) {
    return {uint8_t(load_piece<kReuse>(address) >> (offset * kBits<T> & 7) & ((1 << kBits<T>)-1))};
  } else if constexpr (kIsSame<T, bool>) {
    return load_piece<kReuse>(address) != 0;
  } else if constexpr (kIsComplex<T>) {  // It is aligned only as its parts are.
    using Real = decltype(T::real);
    return {load_element<Real, kReuse>(address, 0), load_element<Real, kReuse>(address, 1)};
  } else {
    return load_piece<kReuse>(reinterpret_cast<const T*>(address));
  }
}

template <class T>
TREADLE_DEVICE void store_element(void* base, int64_t offset, T value) {
  uint8_t* address = byte_of<T>(base, offset);
  if constexpr (kBits<T> < 8) {  // Other threads may be writing the rest of the byte, and atomics work on words.
    const int byte_in_word = reinterpret_cast<uint64_t>(address) % 4;
    auto* word = reinterpret_cast<uint32_t*>(address - byte_in_word);
    const int shift = 8 * byte_in_word + int(offset * kBits<T> & 7);
    constexpr uint32_t kMask = (1U << kBits<T>)-1;
    ptx::atomic_and(word, ~((~value.bits & kMask) << shift));
    ptx::atomic_or(word, (value.bits & kMask) << shift);
  } else if constexpr (kIsComplex<T>) {
    store_element(address, 0, value.real);
    store_element(address, 1, value.imag);
  } else {
    ptx::store_global(reinterpret_cast<T*>(address), value);
  }
}

/// N neighbouring elements as memory holds them, cut into pieces of up to 16 bytes.
template <class T, int N>
struct Pieces {
  static_assert(N * kBits<T> % 8 == 0 && (N & (N - 1)) == 0);
  static constexpr int kBytes = min(N * kBits<T> / 8, 16);
  static constexpr int kCount = N * kBits<T> / 8 / kBytes;
  using Type = Piece<kBytes>;

  Type pieces[kCount];

  static TREADLE_DEVICE Pieces of(const Vec<T, N>& values) {
    if constexpr (kIsSame<T, bool>)
      return bit_cast<Pieces>(Pieces<uint8_t, N>::of(make_vec<N>([&](int i) { return uint8_t{values[i]}; })));
    else if constexpr (kBytes < 4)
      return {{Type(values.words[0])}};
    else
      return bit_cast<Pieces>(values);
  }

  TREADLE_DEVICE Vec<T, N> values() const {
    if constexpr (kIsSame<T, bool>) {
      const Vec<uint8_t, N> bytes = bit_cast<Pieces<uint8_t, N>>(*this).values();
      return make_vec<N>([&](int i) { return bytes[i] != 0; });
    } else if constexpr (kBytes < 4) {
      return {{pieces[0]}};
    } else {
      return bit_cast<Vec<T, N>>(*this);
    }
  }
};

/// N is a power of two. The vector fills whole bytes, and is aligned to its size or to 16 bytes, whichever is less.
template <class T, int N, Reuse kReuse = Reuse::kAny>
TREADLE_DEVICE Vec<T, N> load_vector(const void* base, int64_t offset) {
  Pieces<T, N> raw;
  const auto* address = reinterpret_cast<const typename Pieces<T, N>::Type*>(byte_of<T>(base, offset));
#pragma unroll
  for (int i = 0; i < raw.kCount; ++i) raw.pieces[i] = load_piece<kReuse>(address + i);
  return raw.values();
}

template <class T, int N>
TREADLE_DEVICE void store_vector(void* base, int64_t offset, const Vec<T, N>& values) {
  const auto raw = Pieces<T, N>::of(values);
  auto* address = reinterpret_cast<typename Pieces<T, N>::Type*>(byte_of<T>(base, offset));
#pragma unroll
  for (int i = 0; i < raw.kCount; ++i) ptx::store_global(address + i, raw.pieces[i]);
}

}  // namespace treadle::kernels
