#pragma once

#include "ptx/atomic.cuh"
#include "types.h"

namespace treadle::kernels::ptx {

enum class CacheHint : uint64_t { kNormal, kEvictFirst, kEvictLast };

namespace model {

// These check an access and return where its bytes are.
const void* read_shared(uint32_t address, int bytes);
void* write_shared(uint32_t address, int bytes);
const void* read_cluster(uint32_t cluster_address, int bytes);
void* write_cluster(uint32_t cluster_address, int bytes);

void store_cluster_async(uint32_t cluster_address, const void* value, int bytes, uint32_t cluster_barrier);
void copy_async(uint32_t destination, const void* source, int bytes, int source_bytes);
void copy_async_wait(int pending);
void load_matrices(uint32_t* registers, int count, uint32_t row_address, bool transposed);
void store_matrices(const uint32_t* registers, int count, uint32_t row_address, bool transposed);

template <class T>
T get(const void* bytes) {
  static_assert(sizeof(T) <= 16 && (sizeof(T) & (sizeof(T) - 1)) == 0);
  T value;
  __builtin_memcpy(&value, bytes, sizeof(T));
  return value;
}

template <class T>
void put(void* bytes, const T& value) {
  static_assert(sizeof(T) <= 16 && (sizeof(T) & (sizeof(T) - 1)) == 0);
  __builtin_memcpy(bytes, &value, sizeof(T));
}

}  // namespace model

template <class T>
T load_global(const T* pointer, CacheHint = CacheHint::kNormal) {
  model::read_global(pointer, sizeof(T));
  return model::get<T>(pointer);
}

template <class T>
T load_global_streaming(const T* pointer) {
  return load_global(pointer);
}

template <class T>
T load_global_coherent(const T* pointer) {
  return load_global(pointer);
}

template <class T>
void store_global(T* pointer, const T& value, CacheHint = CacheHint::kNormal) {
  model::write_global(pointer, sizeof(T));
  model::put(pointer, value);
}

template <class T>
void store_global_streaming(T* pointer, const T& value) {
  store_global(pointer, value);
}

inline void prefetch_l2(const void*) {}

inline constexpr int kLineBytes = 128;

inline void discard_line(const void* pointer) {
  model::write_global(const_cast<void*>(pointer), kLineBytes);
  __builtin_memset(const_cast<void*>(pointer), 0xFF, kLineBytes);
}

[[gnu::const]] uint32_t shared_base();

template <class T>
T load_shared(uint32_t address) {
  return model::get<T>(model::read_shared(address, sizeof(T)));
}

template <class T>
void store_shared(uint32_t address, const T& value) {
  model::put(model::write_shared(address, sizeof(T)), value);
}

uint32_t map_to_rank(uint32_t address, int rank);

template <class T>
T load_cluster(uint32_t cluster_address) {
  return model::get<T>(model::read_cluster(cluster_address, sizeof(T)));
}

template <class T>
void store_cluster(uint32_t cluster_address, const T& value) {
  model::put(model::write_cluster(cluster_address, sizeof(T)), value);
}

template <class T>
void store_cluster_async(uint32_t cluster_address, const T& value, uint32_t cluster_barrier) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8 || sizeof(T) == 16);
  model::store_cluster_async(cluster_address, &value, sizeof(T), cluster_barrier);
}

template <int kBytes>
void copy_async(uint32_t destination, const void* source, int source_bytes = kBytes, CacheHint = CacheHint::kNormal) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  model::copy_async(destination, source, kBytes, source_bytes);
}

inline void copy_async_or_zeros(uint32_t destination, const void* source, bool reads) {
  model::copy_async(destination, source, 16, reads ? 16 : 0);
}

inline void copy_async_cached(uint32_t destination, const void* source, int source_bytes) {
  copy_async<16>(destination, source, source_bytes);
}

void copy_async_commit();
void copy_async_arrive(uint32_t barrier);

template <int kPending>
void copy_async_wait() {
  model::copy_async_wait(kPending);
}

template <int kCount>
void load_matrices(uint32_t (&registers)[kCount], uint32_t row_address) {
  model::load_matrices(registers, kCount, row_address, false);
}

template <int kCount>
void load_matrices_transposed(uint32_t (&registers)[kCount], uint32_t row_address) {
  model::load_matrices(registers, kCount, row_address, true);
}

template <int kCount>
void store_matrices(uint32_t row_address, const uint32_t (&registers)[kCount]) {
  model::store_matrices(registers, kCount, row_address, false);
}

template <int kCount>
void store_matrices_transposed(uint32_t row_address, const uint32_t (&registers)[kCount]) {
  model::store_matrices(registers, kCount, row_address, true);
}

}  // namespace treadle::kernels::ptx
