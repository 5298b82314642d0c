// Copies factors into a form that TMA and wgmma take: aligned rows, the right major and type, no selection or scales.
#pragma once

#include "matmul/addressing.cuh"
#include "matmul/small/expand.cuh"

namespace treadle::kernels::matmul {

/// Config: From, To, kPlanes; and Scale (or void), with Scaled, the type that scaled values are rounded to.
template <class Config>
class Repack {
 public:
  using Params = RepackParams;
  static constexpr int kThreads = kRepackThreads;
  static constexpr int kBlocksPerSm = kIsSame<typename Config::From, Int4> ? 3 : 4;  // Int4 would spill.

  static TREADLE_DEVICE void run(const Params& p) {
    int which = 0;
    while (which + 1 < p.job_count && ptx::block_index() >= p.first_blocks[which + 1]) ++which;
    const RepackJob& job = p.jobs[which];
    const Place place = place_of(job, (ptx::block_index() - p.first_blocks[which]) * kThreads + ptx::thread_index());
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();
    if (!place.inside) return;

    const int outer = selected(job.from.selections[0], place.outer, true);
    Vec<From, kCount> values[kRepackPieces] = {};
    if (outer != kNowhere) read(job, place, outer, values);
    const Scales scales(job, place, outer);
    const int64_t row = (int64_t{place.batch} * job.outer_extent + place.outer) * job.row_pieces;
#pragma unroll
    for (int i = 0; i < kRepackPieces; ++i) {
      const int piece = place.piece(i);
      if (piece * kCount < job.inner_extent) write(job, row + piece, scales.applied(i, values[i]));
    }
  }

 private:
  using From = typename Config::From;
  using To = typename Config::To;
  static constexpr int kCount = 16 / sizeof(To);  ///< Elements in a piece.

  /// A thread has several pieces of one row.
  struct Place {
    int batch, outer, first_piece, piece_step;
    bool inside;

    TREADLE_DEVICE int piece(int i) const { return first_piece + i * piece_step; }
  };

  static TREADLE_DEVICE Place place_of(const RepackJob& job, int thread) {
    const int column = job.strip_rows.quotient(thread);
    const int strip = job.row_threads.quotient(column);
    const int slab = job.strips.quotient(strip);
    const int outer = job.strips.remainder(strip) * job.strip_rows.value + job.strip_rows.remainder(thread);
    const int step = job.row_threads.value;
    return {job.slabs.quotient(slab), outer,
            job.slabs.remainder(slab) * kRepackPieces * step + job.row_threads.remainder(column), step,
            thread < job.thread_count && outer < job.outer_extent};
  }

  /// No branch lies between the loads, so they all overlap. Positions beyond the row repeat its end: TMA never reads
  /// them.
  static TREADLE_DEVICE void read(const RepackJob& job, Place place, int outer,
                                  Vec<From, kCount> (&values)[kRepackPieces]) {
    const StridedParams& from = job.from;
    const int64_t row = batch_offset(from, place.batch) + outer * from.strides[0];
    const auto read_elements = [&](auto element_at) {
#pragma unroll
      for (int i = 0; i < kRepackPieces; ++i) {
        values[i] =
            make_vec<kCount>([&](int j) { return element_at(min(place.piece(i) * kCount + j, job.inner_extent - 1)); });
      }
    };
    if (job.reads_vectors) {
#pragma unroll
      for (int i = 0; i < kRepackPieces; ++i) {
        const int inner = min(place.piece(i) * kCount, job.inner_extent - kCount);
        values[i] = load_vector<From, kCount, Reuse::kReadOnce>(from.data, row + inner);
      }
    } else if (kBits<From> >= 8 && from.selections[1].indices == nullptr && from.strides[1] <= kLargestInteger<int>) {
      const void* first = byte_of<From>(from.data, row);
      read_elements([&, stride = int(from.strides[1])](int inner) {
        // L2 should keep the copy, which is read next, and not this.
        if constexpr (sizeof(From) == 2)
          return ptx::load_global(static_cast<const From*>(first) + int64_t{inner} * stride,
                                  ptx::CacheHint::kEvictFirst);
        else
          return load_element<From>(first, int64_t{inner} * stride);
      });
    } else {
      read_elements([&](int inner) {
        const int position = selected(from.selections[1], inner, true);
        return position == kNowhere ? From{} : load_element<From>(from.data, row + position * from.strides[1]);
      });
    }
  }

  static TREADLE_DEVICE Vec<float, kCount> as_floats(const Vec<From, kCount>& values) {
    if constexpr (kBits<From> == 4 && kCount == 8) {  // One at a time, they would take longer than memory does.
      using Expand = Expansion<From, BFloat16>;
      return make_vec<kCount>(
          [&](int i) { return widen_pair(Vec<BFloat16, 2>{{Expand::pair(values.words[0], i % 4)}}, 0)[i / 4]; });
    } else {
      return cast<float>(values);
    }
  }

  struct NoScales {
    TREADLE_DEVICE NoScales(const RepackJob&, Place, int) {}
    TREADLE_DEVICE Vec<From, kCount> applied(int, const Vec<From, kCount>& values) const { return values; }
  };

  /// A scaled factor has no selection along its inner axis. Most pieces have one scale, which is read with the values:
  /// after a store, each read would wait on its own.
  template <class Scale>
  class BlockScales {
   public:
    TREADLE_DEVICE BlockScales(const RepackJob& job, Place place, int outer)
        : job_(job),
          place_(place),
          exists_(outer != kNowhere),
          row_(batch_offset(job.scales, place.batch) +
               job.block_extents[0].quotient(max(outer, 0)) * job.scales.strides[0]) {
#pragma unroll
      for (int i = 0; i < kRepackPieces; ++i) first_[i] = scale_at(i, 0);
    }

    TREADLE_DEVICE auto applied(int i, const Vec<From, kCount>& values) const {
      const bool has_one_scale = job_.block_extents[1].value % kCount == 0;
      const auto factors = has_one_scale ? broadcast<kCount>(splat(widen(first_[i])))
                                         : make_vec<kCount>([&](int j) { return widen(scale_at(i, j)); });
      return cast<typename Config::Scaled>(apply<function::Mul>(as_floats(values), factors));
    }

   private:
    TREADLE_DEVICE Scale scale_at(int i, int element) const {
      const int block = job_.block_extents[1].quotient(min(place_.piece(i) * kCount + element, job_.inner_extent - 1));
      return exists_ ? load_element<Scale>(job_.scales.data, row_ + block * job_.scales.strides[1]) : Scale{};
    }

    const RepackJob& job_;
    Place place_;
    bool exists_;
    int64_t row_;
    Scale first_[kRepackPieces];
  };

  using Scales = Conditional<kIsSame<typename Config::Scale, void>, NoScales, BlockScales<typename Config::Scale>>;

  template <class Values>
  static TREADLE_DEVICE void write(const RepackJob& job, int64_t piece, const Values& values) {
    if constexpr (Config::kPlanes > 1)
      write_planes(job, piece, cast<float>(values));
    else
      store_vector(job.to, piece * kCount, cast<To>(values));
  }

  /// Each plane takes the leading bits of what the planes before it left. Infinities and NaN stay in the first.
  static TREADLE_DEVICE void write_planes(const RepackJob& job, int64_t piece, Vec<float, kCount> rest) {
    constexpr float kLargestPlaneValue = 0x1.FEp127F;
#pragma unroll
    for (int plane = 0; plane < Config::kPlanes; ++plane) {
      const auto leading = cast<To>(make_vec<kCount>([&](int i) {
        const bool is_finite = ptx::abs(rest[i]) < float_infinity();
        return is_finite ? ptx::min(ptx::max(rest[i], -kLargestPlaneValue), kLargestPlaneValue) : rest[i];
      }));
      store_vector(job.to, (plane * job.plane_pieces + piece) * kCount, leading);
      const auto taken = cast<float>(leading);
      rest = make_vec<kCount>(
          [&](int i) { return ptx::abs(rest[i]) < float_infinity() ? (rest[i] - taken[i]) * kPlaneRatio : 0.0F; });
    }
  }
};

}  // namespace treadle::kernels::matmul
