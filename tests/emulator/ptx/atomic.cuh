#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

namespace model {

// Both check that the bytes are aligned and lie within one allocation.
void read_global(const void* pointer, int bytes);
void write_global(void* pointer, int bytes);

// Lets every other thread run, as this one may be in a loop that waits for them.
void poll(const void* pointer);

inline float flush(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0, x) : x; }

}  // namespace model

// Threads switch only inside the models, so a plain update is atomic.
// NOLINTBEGIN(bugprone-macro-parentheses): T is a type.
#define TREADLE_ATOMIC(name, T, updated)     \
  inline T name(T* pointer, T value) {       \
    model::write_global(pointer, sizeof(T)); \
    const T old = *pointer;                  \
    *pointer = updated;                      \
    return old;                              \
  }
// NOLINTEND(bugprone-macro-parentheses)
#define TREADLE_INTEGER_ATOMIC(name, updated) \
  TREADLE_ATOMIC(name, uint32_t, updated) TREADLE_ATOMIC(name, int32_t, updated)

TREADLE_INTEGER_ATOMIC(atomic_add, old + value)
TREADLE_ATOMIC(atomic_add, uint64_t, old + value)
TREADLE_ATOMIC(atomic_add, float, model::flush(model::flush(old) + model::flush(value)))
TREADLE_ATOMIC(atomic_add, double, old + value)
TREADLE_INTEGER_ATOMIC(atomic_max, kernels::max(old, value))
TREADLE_INTEGER_ATOMIC(atomic_min, kernels::min(old, value))
TREADLE_INTEGER_ATOMIC(atomic_and, (old & value))
TREADLE_INTEGER_ATOMIC(atomic_or, old | value)
TREADLE_INTEGER_ATOMIC(atomic_exchange, value)
TREADLE_INTEGER_ATOMIC(atomic_add_acquire_release, old + value)

#undef TREADLE_INTEGER_ATOMIC
#undef TREADLE_ATOMIC

inline float atomic_max(float* pointer, float value) {
  if (bit_cast<int32_t>(value) >= 0)
    return bit_cast<float>(atomic_max(reinterpret_cast<int32_t*>(pointer), bit_cast<int32_t>(value)));
  return bit_cast<float>(atomic_min(reinterpret_cast<uint32_t*>(pointer), bit_cast<uint32_t>(value)));
}

inline void reduce_add(float* pointer, float x, float y) {
  model::write_global(pointer, 8);
  atomic_add(pointer, x);
  atomic_add(pointer + 1, y);
}

inline void reduce_add(float* pointer, float x, float y, float z, float w) {
  model::write_global(pointer, 16);
  reduce_add(pointer, x, y);
  reduce_add(pointer + 2, z, w);
}

uint32_t atomic_add_shared(uint32_t address, uint32_t value);

template <class T>
T load_relaxed(const T* pointer) {
  static_assert(sizeof(T) == 4);
  model::read_global(pointer, sizeof(T));
  const T value = *pointer;
  model::poll(pointer);
  return value;
}

template <class T>
T load_acquire(const T* pointer) {
  return load_relaxed(pointer);
}

inline uint32_t atomic_compare_exchange(uint32_t* pointer, uint32_t expected, uint32_t desired) {
  model::read_global(pointer, sizeof expected);
  return *pointer == expected ? atomic_exchange(pointer, desired) : load_relaxed(pointer);
}

template <class T>
void store_release(T* pointer, T value) {
  atomic_exchange(pointer, value);
}

template <class T>
void reduce_add_release(T* pointer, T value) {
  atomic_add(pointer, value);
}

inline void fence_block() {}
inline void fence_cluster() {}
inline void fence_device() {}

}  // namespace treadle::kernels::ptx
