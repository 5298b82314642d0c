// The tensor memory accelerator: copies of boxes of a tensor, and of plain runs of bytes. One thread issues each.
// Loads count their bytes on an mbarrier; stores and reductions complete through the issuing thread's bulk groups.
#pragma once

#include "ptx/memory.cuh"
#include "types.h"

namespace treadle::kernels::ptx {

// Coordinates are in elements, innermost first; that one must fall on a multiple of 16 bytes. They are always operands
// %0 to %4, so that the others keep their numbers.
#define TREADLE_AT(axis) "r"(at[axis < kRank ? axis : 0])
#define TREADLE_RANK(rank, coordinates, instruction, before, after, ...)                                    \
  if constexpr (kRank == rank)                                                                              \
  asm volatile(instruction ".tensor." #rank "d" before "[%5, {" coordinates "}]" after ";" ::TREADLE_AT(0), \
               TREADLE_AT(1), TREADLE_AT(2), TREADLE_AT(3), TREADLE_AT(4), "l"(&map), __VA_ARGS__           \
               : "memory")
#define TREADLE_BY_RANK(...)                      \
  static_assert(kRank <= 5);                      \
  TREADLE_RANK(1, "%0", __VA_ARGS__);             \
  TREADLE_RANK(2, "%0, %1", __VA_ARGS__);         \
  TREADLE_RANK(3, "%0, %1, %2", __VA_ARGS__);     \
  TREADLE_RANK(4, "%0, %1, %2, %3", __VA_ARGS__); \
  TREADLE_RANK(5, "%0, %1, %2, %3, %4", __VA_ARGS__)

// `map` must stay where the launch put it: pass Params by reference. Elements outside the tensor are filled, and
// counted.
template <int kRank>
TREADLE_DEVICE void tma_load(uint32_t destination, const TensorMap& map, const int (&at)[kRank], uint32_t barrier,
                             CacheHint hint = CacheHint::kNormal) {
  TREADLE_BY_RANK("cp.async.bulk", ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6], ",
                  ", [%7], %8", "r"(destination), "r"(barrier), "l"(uint64_t(hint)));
}

// Writes the same place, and signals the same barrier, in each block of the cluster whose bit is set in `ranks`.
template <int kRank>
TREADLE_DEVICE void tma_load_multicast(uint32_t destination, const TensorMap& map, const int (&at)[kRank],
                                       uint32_t barrier, uint16_t ranks, CacheHint hint = CacheHint::kNormal) {
  TREADLE_BY_RANK("cp.async.bulk",
                  ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%6], ",
                  ", [%7], %8, %9", "r"(destination), "r"(barrier), "h"(ranks), "l"(uint64_t(hint)));
}

// Elements beyond the tensor are dropped, but along the innermost axis only in units of 16 bytes: a row that ends
// within one is overrun. No coordinate may be negative.
template <int kRank>
TREADLE_DEVICE void tma_store(const TensorMap& map, const int (&at)[kRank], uint32_t source,
                              CacheHint hint = CacheHint::kNormal) {
  TREADLE_BY_RANK("cp.async.bulk", ".global.shared::cta.bulk_group.L2::cache_hint ", ", [%6], %7", "r"(source),
                  "l"(uint64_t(hint)));
}

template <int kRank>
TREADLE_DEVICE void tma_reduce_add(const TensorMap& map, const int (&at)[kRank], uint32_t source) {
  TREADLE_BY_RANK("cp.reduce.async.bulk", ".global.shared::cta.add.bulk_group ", ", [%6]", "r"(source));
}

template <int kRank>
TREADLE_DEVICE void tma_prefetch_l2(const TensorMap& map, const int (&at)[kRank], CacheHint hint = CacheHint::kNormal) {
  TREADLE_BY_RANK("cp.async.bulk.prefetch", ".L2.global.L2::cache_hint ", ", %6", "l"(uint64_t(hint)));
}

#undef TREADLE_BY_RANK
#undef TREADLE_RANK
#undef TREADLE_AT

TREADLE_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// In plain copies, addresses and sizes are multiples of 16 bytes.
TREADLE_DEVICE void bulk_load(uint32_t destination, const void* source, uint32_t bytes, uint32_t barrier,
                              CacheHint hint = CacheHint::kNormal) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(barrier), "l"(uint64_t(hint))
      : "memory");
}

// From this block's shared memory to another's, counted on a barrier of that block.
TREADLE_DEVICE void bulk_copy_to_cluster(uint32_t cluster_destination, uint32_t source, uint32_t bytes,
                                         uint32_t cluster_barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   cluster_destination),
               "r"(source), "r"(bytes), "r"(cluster_barrier)
               : "memory");
}

TREADLE_DEVICE void bulk_store(void* destination, uint32_t source, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination), "r"(source), "r"(bytes)
               : "memory");
}

TREADLE_DEVICE void bulk_reduce_add(float* destination, uint32_t source, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

TREADLE_DEVICE void bulk_prefetch_l2(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

TREADLE_DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's newest kPending groups have read their shared memory. A block must not reuse that
// memory, or exit, before.
template <int kPending>
TREADLE_DEVICE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until they have also written global memory.
template <int kPending>
TREADLE_DEVICE void bulk_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace treadle::kernels::ptx
