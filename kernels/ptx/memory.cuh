// Loads and stores. A value is any trivially copyable type of 1, 2, 4, 8 or 16 bytes, aligned to its size. Shared
// memory is dynamic, and addressed by 32-bit shared-space addresses.
#pragma once

#include "ptx/atomic.cuh"
#include "types.h"

namespace treadle::kernels::ptx {

// How long L2 should keep a line. The values are those that createpolicy gives for a fraction of 1.
enum class CacheHint : uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000,
  kEvictLast = 0x14F0000000000000,
};

namespace detail {

template <int kCount>
struct Words {
  uint32_t word[kCount];
};

template <class T>
TREADLE_DEVICE T from_words(const Words<4>& words) {
  if constexpr (sizeof(T) == 1)
    return bit_cast<T>(uint8_t(words.word[0]));
  else if constexpr (sizeof(T) == 2)
    return bit_cast<T>(uint16_t(words.word[0]));
  else if constexpr (sizeof(T) == 4)
    return bit_cast<T>(words.word[0]);
  else if constexpr (sizeof(T) == 8)
    return bit_cast<T>(Words<2>{{words.word[0], words.word[1]}});
  else
    return bit_cast<T>(words);
}

template <class T>
TREADLE_DEVICE Words<4> to_words(const T& value) {
  if constexpr (sizeof(T) == 1)
    return {{bit_cast<uint8_t>(value)}};
  else if constexpr (sizeof(T) == 2)
    return {{bit_cast<uint16_t>(value)}};
  else if constexpr (sizeof(T) == 4)
    return {{bit_cast<uint32_t>(value)}};
  else if constexpr (sizeof(T) == 8)
    return {{bit_cast<Words<2>>(value).word[0], bit_cast<Words<2>>(value).word[1]}};
  else
    return bit_cast<Words<4>>(value);
}

}  // namespace detail

// The data are always operands %0 to %3, used or not, so that the other operands have the same numbers at every size.
#define TREADLE_BY_SIZE(instruction, before, after, ...)                                                  \
  if constexpr (sizeof(T) == 1) asm volatile(instruction ".u8 " before "%0" after __VA_ARGS__);           \
  if constexpr (sizeof(T) == 2) asm volatile(instruction ".u16 " before "%0" after __VA_ARGS__);          \
  if constexpr (sizeof(T) == 4) asm volatile(instruction ".b32 " before "%0" after __VA_ARGS__);          \
  if constexpr (sizeof(T) == 8) asm volatile(instruction ".v2.b32 " before "{%0, %1}" after __VA_ARGS__); \
  if constexpr (sizeof(T) == 16) asm volatile(instruction ".v4.b32 " before "{%0, %1, %2, %3}" after __VA_ARGS__)
#define TREADLE_WORDS(constraint) \
  constraint(words.word[0]), constraint(words.word[1]), constraint(words.word[2]), constraint(words.word[3])
#define TREADLE_LOAD(instruction, tail, ...)                                                           \
  detail::Words<4> words;                                                                              \
  TREADLE_BY_SIZE(instruction, "", ", [%4]" tail ";", : TREADLE_WORDS("=r") : __VA_ARGS__ : "memory"); \
  return detail::from_words<T>(words)
#define TREADLE_STORE(instruction, tail, ...)             \
  const detail::Words<4> words = detail::to_words(value); \
  TREADLE_BY_SIZE(instruction, "[%4], ", tail ";", : : TREADLE_WORDS("r"), __VA_ARGS__ : "memory")

// No load is non-coherent, even of an input. Kernels start while their predecessors still write, and ptxas moves such
// loads above the wait for them.
template <class T>
TREADLE_DEVICE T load_global(const T* pointer) {
  TREADLE_LOAD("ld.global", "", "l"(pointer));
}

template <class T>
TREADLE_DEVICE T load_global(const T* pointer, CacheHint hint) {
  TREADLE_LOAD("ld.global.L2::cache_hint", ", %5", "l"(pointer), "l"(uint64_t(hint)));
}

// For data that is read once: it leaves L1 alone.
template <class T>
TREADLE_DEVICE T load_global_streaming(const T* pointer) {
  TREADLE_LOAD("ld.global.L1::no_allocate", "", "l"(pointer));
}

// Reads from L2, where other blocks' writes are.
template <class T>
TREADLE_DEVICE T load_global_coherent(const T* pointer) {
  TREADLE_LOAD("ld.global.cg", "", "l"(pointer));
}

template <class T>
TREADLE_DEVICE void store_global(T* pointer, const T& value) {
  TREADLE_STORE("st.global", "", "l"(pointer));
}

template <class T>
TREADLE_DEVICE void store_global(T* pointer, const T& value, CacheHint hint) {
  TREADLE_STORE("st.global.L2::cache_hint", ", %5", "l"(pointer), "l"(uint64_t(hint)));
}

template <class T>
TREADLE_DEVICE void store_global_streaming(T* pointer, const T& value) {
  TREADLE_STORE("st.global.cs", "", "l"(pointer));
}

TREADLE_DEVICE void prefetch_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

inline constexpr int kLineBytes = 128;

// Lets L2 drop an aligned line without writing it back, which leaves its contents undefined.
TREADLE_DEVICE void discard_line(const void* pointer) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(pointer) : "memory");
}

// The start of the block's shared memory, a multiple of 1024.
TREADLE_DEVICE uint32_t shared_base() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return uint32_t(__cvta_generic_to_shared(dynamic_shared));
}

template <class T>
TREADLE_DEVICE T load_shared(uint32_t address) {
  TREADLE_LOAD("ld.shared", "", "r"(address));
}

template <class T>
TREADLE_DEVICE void store_shared(uint32_t address, const T& value) {
  TREADLE_STORE("st.shared", "", "r"(address));
}

// The cluster-space address of the same place in the shared memory of block `rank`.
TREADLE_DEVICE uint32_t map_to_rank(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// The block that owns the memory must have started and not yet exited.
template <class T>
TREADLE_DEVICE T load_cluster(uint32_t cluster_address) {
  TREADLE_LOAD("ld.shared::cluster", "", "r"(cluster_address));
}

template <class T>
TREADLE_DEVICE void store_cluster(uint32_t cluster_address, const T& value) {
  TREADLE_STORE("st.shared::cluster", "", "r"(cluster_address));
}

// Stores 4, 8 or 16 bytes and counts them on an mbarrier of the block that receives them.
template <class T>
TREADLE_DEVICE void store_cluster_async(uint32_t cluster_address, const T& value, uint32_t cluster_barrier) {
  TREADLE_STORE("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes", ", [%5]", "r"(cluster_address),
                "r"(cluster_barrier));
}

#undef TREADLE_STORE
#undef TREADLE_LOAD
#undef TREADLE_WORDS
#undef TREADLE_BY_SIZE

// cp.async: copies the first `source_bytes` of kBytes (4, 8 or 16) and fills the rest with zeros.
template <int kBytes>
TREADLE_DEVICE void copy_async(uint32_t destination, const void* source, int source_bytes = kBytes) {
  if constexpr (kBytes == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(source_bytes)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source), "n"(kBytes),
                 "r"(source_bytes)
                 : "memory");
}

// 16 bytes, or zeros unless `reads`; `source` may then be any aligned address. A count of bytes would take five more
// instructions.
TREADLE_DEVICE void copy_async_or_zeros(uint32_t destination, const void* source, bool reads) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(
                   destination),
               "l"(source), "r"(uint32_t{reads})
               : "memory");
}

// 16 bytes by way of L1, where lanes and blocks that want the same sector share one request for it.
TREADLE_DEVICE void copy_async_cached(uint32_t destination, const void* source, int source_bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(source_bytes)
               : "memory");
}

// Beside a hint, ptxas makes an illegal instruction of a destination that it can see as a sum with a uniform register.
// The mask hides that.
template <int kBytes>
TREADLE_DEVICE void copy_async(uint32_t destination, const void* source, int source_bytes, CacheHint hint) {
  static_assert(kBytes == 16);
  asm volatile(
      "{ .reg .b32 to; and.b32 to, %0, 0x7FFFFFFF; cp.async.cg.shared.global.L2::cache_hint.L2::128B [to], [%1], 16, "
      "%2, %3; }" ::"r"(destination),
      "l"(source), "r"(source_bytes), "l"(uint64_t(hint))
      : "memory");
}

TREADLE_DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest kPending groups.
template <int kPending>
TREADLE_DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Arrives on an mbarrier once this thread's copies so far have landed. The barrier's count must include this arrival.
TREADLE_DEVICE void copy_async_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// ldmatrix and stmatrix move 1, 2 or 4 matrices of 8 x 8 16-bit elements. Lane 8i + r gives the address of row r of
// matrix i. Register i of lane 4g + t holds elements 2t and 2t + 1 of row g of matrix i, or of column g if transposed.
#define TREADLE_LOAD_MATRICES(modifier)                                                           \
  if constexpr (kCount == 1)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x1" modifier ".shared.b16 {%0}, [%1];"               \
                 : "=r"(registers[0])                                                             \
                 : "r"(row_address)                                                               \
                 : "memory");                                                                     \
  else if constexpr (kCount == 2)                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0, %1}, [%2];"           \
                 : "=r"(registers[0]), "=r"(registers[1])                                         \
                 : "r"(row_address)                                                               \
                 : "memory");                                                                     \
  else                                                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
                 : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3]) \
                 : "r"(row_address)                                                               \
                 : "memory")
#define TREADLE_STORE_MATRICES(modifier)                                                                            \
  if constexpr (kCount == 1)                                                                                        \
    asm volatile("stmatrix.sync.aligned.m8n8.x1" modifier ".shared.b16 [%0], {%1};" ::"r"(row_address),             \
                 "r"(registers[0])                                                                                  \
                 : "memory");                                                                                       \
  else if constexpr (kCount == 2)                                                                                   \
    asm volatile("stmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 [%0], {%1, %2};" ::"r"(row_address),         \
                 "r"(registers[0]), "r"(registers[1])                                                               \
                 : "memory");                                                                                       \
  else                                                                                                              \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), \
                 "r"(registers[0]), "r"(registers[1]), "r"(registers[2]), "r"(registers[3])                         \
                 : "memory")

template <int kCount>
TREADLE_DEVICE void load_matrices(uint32_t (&registers)[kCount], uint32_t row_address) {
  TREADLE_LOAD_MATRICES("");
}

template <int kCount>
TREADLE_DEVICE void load_matrices_transposed(uint32_t (&registers)[kCount], uint32_t row_address) {
  TREADLE_LOAD_MATRICES(".trans");
}

template <int kCount>
TREADLE_DEVICE void store_matrices(uint32_t row_address, const uint32_t (&registers)[kCount]) {
  TREADLE_STORE_MATRICES("");
}

template <int kCount>
TREADLE_DEVICE void store_matrices_transposed(uint32_t row_address, const uint32_t (&registers)[kCount]) {
  TREADLE_STORE_MATRICES(".trans");
}

#undef TREADLE_STORE_MATRICES
#undef TREADLE_LOAD_MATRICES

}  // namespace treadle::kernels::ptx
