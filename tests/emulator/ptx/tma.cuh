#pragma once

#include "ptx/memory.cuh"
#include "types.h"

namespace treadle::kernels::ptx {

namespace model {

struct Box {
  const TensorMap& map;
  const int* at;
  int rank;
};

void tma_load(uint32_t destination, Box box, uint32_t barrier);
void tma_load_multicast(uint32_t destination, Box box, uint32_t barrier, uint16_t ranks);
void tma_store(Box box, uint32_t source, bool add);
void bulk_load(uint32_t destination, const void* source, uint32_t bytes, uint32_t barrier);
void bulk_wait(int pending, bool until_written);

}  // namespace model

template <int kRank>
void tma_load(uint32_t destination, const TensorMap& map, const int (&at)[kRank], uint32_t barrier,
              CacheHint = CacheHint::kNormal) {
  model::tma_load(destination, {map, at, kRank}, barrier);
}

template <int kRank>
void tma_load_multicast(uint32_t destination, const TensorMap& map, const int (&at)[kRank], uint32_t barrier,
                        uint16_t ranks, CacheHint = CacheHint::kNormal) {
  model::tma_load_multicast(destination, {map, at, kRank}, barrier, ranks);
}

template <int kRank>
void tma_store(const TensorMap& map, const int (&at)[kRank], uint32_t source, CacheHint = CacheHint::kNormal) {
  model::tma_store({map, at, kRank}, source, false);
}

template <int kRank>
void tma_reduce_add(const TensorMap& map, const int (&at)[kRank], uint32_t source) {
  model::tma_store({map, at, kRank}, source, true);
}

template <int kRank>
void tma_prefetch_l2(const TensorMap&, const int (&)[kRank], CacheHint = CacheHint::kNormal) {}

inline void prefetch_tensor_map(const TensorMap&) {}

inline void bulk_load(uint32_t destination, const void* source, uint32_t bytes, uint32_t barrier,
                      CacheHint = CacheHint::kNormal) {
  model::bulk_load(destination, source, bytes, barrier);
}

void bulk_copy_to_cluster(uint32_t cluster_destination, uint32_t source, uint32_t bytes, uint32_t cluster_barrier);
void bulk_store(void* destination, uint32_t source, uint32_t bytes);
void bulk_reduce_add(float* destination, uint32_t source, uint32_t bytes);
inline void bulk_prefetch_l2(const void*, uint32_t) {}
void bulk_commit();

template <int kPending>
void bulk_wait_read() {
  model::bulk_wait(kPending, false);
}

template <int kPending>
void bulk_wait() {
  model::bulk_wait(kPending, true);
}

}  // namespace treadle::kernels::ptx
