#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

namespace model {

enum class Shuffle { kIndex, kXor, kUp, kDown };
uint64_t shuffle(Shuffle mode, uint64_t bits, int lane);

template <class T>
T shuffle_value(Shuffle mode, T value, int lane) {
  using Bits = Conditional<sizeof(T) == 8, uint64_t, uint32_t>;
  return bit_cast<T>(Bits(shuffle(mode, bit_cast<Bits>(value), lane)));
}

enum class Reduction { kAdd, kMin, kMax };
int64_t redux(Reduction reduction, int64_t value);

}  // namespace model

void sync_warp();

template <class T>
T shuffle(T value, int lane) {
  return model::shuffle_value(model::Shuffle::kIndex, value, lane);
}

template <class T>
T shuffle_xor(T value, int lane) {
  return model::shuffle_value(model::Shuffle::kXor, value, lane);
}

template <class T>
T shuffle_up(T value, int lane) {
  return model::shuffle_value(model::Shuffle::kUp, value, lane);
}

template <class T>
T shuffle_down(T value, int lane) {
  return model::shuffle_value(model::Shuffle::kDown, value, lane);
}

uint32_t ballot(bool predicate);
inline bool vote_any(bool predicate) { return ballot(predicate) != 0; }
inline bool vote_all(bool predicate) { return ballot(!predicate) == 0; }
uint32_t match_any(uint32_t value);

template <class T>
T redux_add(T value) {
  return T(model::redux(model::Reduction::kAdd, value));
}

template <class T>
T redux_min(T value) {
  return T(model::redux(model::Reduction::kMin, value));
}

template <class T>
T redux_max(T value) {
  return T(model::redux(model::Reduction::kMax, value));
}

bool elect_one();

}  // namespace treadle::kernels::ptx
