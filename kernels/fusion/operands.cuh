// What a generated Fusion struct says about its operands, and the launch arguments that go with it.
#pragma once

#include "types.h"

namespace treadle::kernels {

template <class... Types>
struct TypeList {
  static constexpr int kSize = sizeof...(Types);
};

template <int kIndex, class List>
struct TypeListEntry;
template <int kIndex, class First, class... Rest>
struct TypeListEntry<kIndex, TypeList<First, Rest...>> : TypeListEntry<kIndex - 1, TypeList<Rest...>> {};
template <class First, class... Rest>
struct TypeListEntry<0, TypeList<First, Rest...>> {
  using Type = First;
};
template <int kIndex, class List>
using TypeAt = typename TypeListEntry<kIndex, List>::Type;

template <int kIndex>
struct Index {
  static constexpr int kValue = kIndex;
};

/// Calls visit(Index<0>{}) to visit(Index<kCount - 1>{}).
template <int kCount, class Visit>
TREADLE_DEVICE void for_each_index(Visit&& visit) {
  if constexpr (kCount > 0) {
    for_each_index<kCount - 1>(visit);
    visit(Index<kCount - 1>{});
  }
}

/// As Operand::Role on the host, but that a host value and a parameter are both a kValue.
enum class Role { kLoad, kStore, kGather, kScatter, kValue, kIndex };

/// The access of an operand that a kernel leaves to GeneralIo.
enum class GeneralAccess { kElements };

template <class T, Role kRole_, auto kAccess_>
struct OperandSpec {
  using Element = T;
  static constexpr Role kRole = kRole_;
  static constexpr auto kAccess = kAccess_;
};

template <class Fusion, int kIndex>
using OperandAt = TypeAt<kIndex, typename Fusion::OperandSpecs>;
template <class Fusion, int kIndex>
using ElementAt = typename OperandAt<Fusion, kIndex>::Element;

/// Whether the engine chose kAccess for an operand. Enumerators of different types are unequal.
template <class Fusion, int kIndex, auto kAccess>
inline constexpr bool kHasAccess =
    kIsSame<OperandAt<Fusion, kIndex>,
            OperandSpec<ElementAt<Fusion, kIndex>, OperandAt<Fusion, kIndex>::kRole, kAccess>>;

template <int kRank>
struct OperandArgument {
  int64_t base;                    ///< An address, the first value of an index, or the bits of a value.
  int64_t strides[max(kRank, 1)];  ///< In elements. A value of 16 bytes runs on into the first.

  TREADLE_DEVICE void* pointer() const { return reinterpret_cast<void*>(base); }

  template <class T>
  TREADLE_DEVICE T value() const {
    if constexpr (sizeof(T) == 16)
      return {bit_cast<double>(base), bit_cast<double>(strides[0])};
    else if constexpr (kIsSame<T, bool>)
      return uint8_t(base) != 0;
    else if constexpr (sizeof(T) == 8)
      return bit_cast<T>(base);
    else
      return bit_cast<T>(Conditional<sizeof(T) == 1, uint8_t, Conditional<sizeof(T) == 2, uint16_t, uint32_t>>(base));
  }
};

/// A member of a kernel's Params, which the host fills with append_operands.
template <class Fusion>
struct Operands {
  using Argument = OperandArgument<Fusion::kRank>;

  Argument arguments[max(Fusion::OperandSpecs::kSize, 1)];

  TREADLE_DEVICE const Argument& operator[](int index) const { return arguments[index]; }
};

}  // namespace treadle::kernels
