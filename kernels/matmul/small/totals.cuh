// A tile's sums in shared memory, where those of the warps and blocks that share its depth meet, always in one order.
#pragma once

#include "matmul/small/shares.cuh"

namespace treadle::kernels::matmul::small {

class Totals {
 public:
  TREADLE_DEVICE Totals(const TileParams& p, const Tile& tile)
      : p_(p), tile_(tile), first_(pinned(ptx::shared_base() + kSumPadding * kSumBytes)) {}

  /// Where a warp is to leave its first sum.
  TREADLE_DEVICE uint32_t address_for(const Share& share) const {
    return address_of(share.slice * tile_.rows + share.row) + share.column * kSumBytes;
  }

  /// Afterwards each block of a cluster has the totals of its own rows.
  TREADLE_DEVICE void add_up() const {
    ptx::sync_block();
    if (p_.depth_warps > 1) add_slices();
    if constexpr (__CUDA_ARCH__ >= 900) {
      if (p_.parts.value > 1) add_parts();
    }
  }

  TREADLE_DEVICE int first_row() const { return tile_.part * p_.part_rows; }
  TREADLE_DEVICE int row_end() const { return min(first_row() + p_.part_rows, tile_.rows); }

  /// A run may start at any column, even a little before the first.
  template <int kPoints>
  TREADLE_DEVICE Vec<float, kPoints> at(int product, int row, int column) const {
    const uint32_t row_sums = address_of(row) + product * p_.product_pitch * kSumBytes;
    if constexpr (kPoints == 1) {
      return splat(ptx::load_shared<float>(row_sums + column * kSumBytes));
    } else {
      const auto quads = make_vec<kPoints / 4 + 1>([&](int i) {
        const int first = (column & -4) + 4 * i;
        return i < kPoints / 4 || first < column + kPoints
                   ? ptx::load_shared<Quad>(row_sums + (first ^ swap_of(p_, first)) * kSumBytes)
                   : Quad{};
      });
      const auto sum = [&](int i) { return quads[i / 4][i % 4]; };
      const auto by_2 = make_vec<kPoints + 1>([&](int i) { return column & 2 ? sum(i + 2) : sum(i); });
      return make_vec<kPoints>([&](int i) { return column & 1 ? by_2[i + 1] : by_2[i]; });
    }
  }

  /// Shared memory must outlive the other blocks' reads.
  TREADLE_DEVICE void wait_for_readers() const {
    if constexpr (__CUDA_ARCH__ >= 900) {
      if (p_.parts.value > 1) ptx::cluster_wait();
    }
  }

 private:
  using Quad = Vec<float, 4>;

  TREADLE_DEVICE uint32_t address_of(int row) const { return first_ + row * p_.sum_pitch * kSumBytes; }

  /// Replaces each four sums of some rows by `total(address)`.
  template <class Total>
  TREADLE_DEVICE void replace_sums(int first_row, int row_end, Total total) const {
    uint32_t address = address_of(first_row) + ptx::thread_index() * sizeof(Quad);
#pragma unroll 1
    for (; address < address_of(row_end); address += kBlockThreads * sizeof(Quad))
      ptx::store_shared(address, total(address));
  }

  /// Adds the other warps' slices to the first.
  TREADLE_DEVICE void add_slices() const {
    const uint32_t slice_bytes = tile_.rows * p_.sum_pitch * kSumBytes;
    replace_sums(0, tile_.rows, [&](uint32_t address) {
      Quad total = {};
#pragma unroll 1
      for (int slice = 0; slice < p_.depth_warps; slice += 2, address += 2 * slice_bytes) {
        const Quad even = ptx::load_shared<Quad>(address), odd = ptx::load_shared<Quad>(address + slice_bytes);
        total = apply<function::Add>(total, apply<function::Add>(even, odd));
      }
      return total;
    });
    ptx::sync_block();
  }

  /// Each read from another block takes a round trip, so they all go together.
  TREADLE_DEVICE void add_parts() const {
    ptx::fence_release_shared();
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
    replace_sums(first_row(), row_end(), [&](uint32_t address) {
      const auto parts = make_vec<kMostParts>([&](int part) {
        return part < p_.parts.value ? ptx::load_cluster<Quad>(ptx::map_to_rank(address, part)) : Quad{};
      });
      Quad total = parts[0];
#pragma unroll
      for (int part = 1; part < kMostParts; ++part) total = apply<function::Add>(total, parts[part]);
      return total;
    });
    ptx::cluster_arrive_relaxed();
    ptx::sync_block();
  }

  const TileParams& p_;
  const Tile& tile_;
  uint32_t first_;
};

}  // namespace treadle::kernels::matmul::small
