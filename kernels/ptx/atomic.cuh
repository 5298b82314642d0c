// Atomics and ordered accesses, at the scope of the GPU. Atomics are relaxed unless named otherwise, and return the old
// value; when that is unused they cost no round trip.
#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

#define TREADLE_ATOMIC(name, T, constraint, instruction)                                                           \
  TREADLE_DEVICE T name(T* pointer, T value) {                                                                     \
    T old;                                                                                                         \
    asm volatile(instruction " %0, [%1], %2;" : "=" constraint(old) : "l"(pointer), constraint(value) : "memory"); \
    return old;                                                                                                    \
  }

TREADLE_ATOMIC(atomic_add, uint32_t, "r", "atom.global.add.u32")
TREADLE_ATOMIC(atomic_add, int32_t, "r", "atom.global.add.s32")
TREADLE_ATOMIC(atomic_add, uint64_t, "l", "atom.global.add.u64")
TREADLE_ATOMIC(atomic_add, float, "f", "atom.global.add.f32")  // Flushes subnormals.
TREADLE_ATOMIC(atomic_add, double, "d", "atom.global.add.f64")
TREADLE_ATOMIC(atomic_max, uint32_t, "r", "atom.global.max.u32")
TREADLE_ATOMIC(atomic_max, int32_t, "r", "atom.global.max.s32")
TREADLE_ATOMIC(atomic_min, uint32_t, "r", "atom.global.min.u32")
TREADLE_ATOMIC(atomic_min, int32_t, "r", "atom.global.min.s32")
TREADLE_ATOMIC(atomic_and, uint32_t, "r", "atom.global.and.b32")
TREADLE_ATOMIC(atomic_and, int32_t, "r", "atom.global.and.b32")
TREADLE_ATOMIC(atomic_or, uint32_t, "r", "atom.global.or.b32")
TREADLE_ATOMIC(atomic_or, int32_t, "r", "atom.global.or.b32")
TREADLE_ATOMIC(atomic_exchange, uint32_t, "r", "atom.global.exch.b32")
TREADLE_ATOMIC(atomic_exchange, int32_t, "r", "atom.global.exch.b32")
TREADLE_ATOMIC(atomic_add_acquire_release, uint32_t, "r", "atom.acq_rel.gpu.global.add.u32")
TREADLE_ATOMIC(atomic_add_acquire_release, int32_t, "r", "atom.acq_rel.gpu.global.add.s32")

#undef TREADLE_ATOMIC

// No instruction does this, but floats order as signed integers above zero, and in reverse as unsigned ones below.
TREADLE_DEVICE float atomic_max(float* pointer, float value) {
  if (bit_cast<int32_t>(value) >= 0)
    return bit_cast<float>(atomic_max(reinterpret_cast<int32_t*>(pointer), bit_cast<int32_t>(value)));
  return bit_cast<float>(atomic_min(reinterpret_cast<uint32_t*>(pointer), bit_cast<uint32_t>(value)));
}

TREADLE_DEVICE uint32_t atomic_compare_exchange(uint32_t* pointer, uint32_t expected, uint32_t desired) {
  uint32_t old;
  asm volatile("atom.global.cas.b32 %0, [%1], %2, %3;"
               : "=r"(old)
               : "l"(pointer), "r"(expected), "r"(desired)
               : "memory");
  return old;
}

// Adds to 2 or 4 neighbouring floats, aligned as a vector. Hopper and later.
TREADLE_DEVICE void reduce_add(float* pointer, float x, float y) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(pointer), "f"(x), "f"(y) : "memory");
}

TREADLE_DEVICE void reduce_add(float* pointer, float x, float y, float z, float w) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(pointer), "f"(x), "f"(y), "f"(z), "f"(w)
               : "memory");
}

TREADLE_DEVICE uint32_t atomic_add_shared(uint32_t address, uint32_t value) {
  uint32_t old;
  asm volatile("atom.shared.add.u32 %0, [%1], %2;" : "=r"(old) : "r"(address), "r"(value) : "memory");
  return old;
}

// Flags between blocks; T is uint32_t or int32_t. A loop that waits for another block must use one of these loads.
template <class T>
TREADLE_DEVICE T load_acquire(const T* pointer) {
  T value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(pointer) : "memory");
  return value;
}

template <class T>
TREADLE_DEVICE T load_relaxed(const T* pointer) {
  T value;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(pointer) : "memory");
  return value;
}

template <class T>
TREADLE_DEVICE void store_release(T* pointer, T value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(pointer), "r"(value) : "memory");
}

template <class T>
TREADLE_DEVICE void reduce_add_release(T* pointer, T value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(pointer), "r"(value) : "memory");
}

TREADLE_DEVICE void fence_block() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }
TREADLE_DEVICE void fence_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }
TREADLE_DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

}  // namespace treadle::kernels::ptx
