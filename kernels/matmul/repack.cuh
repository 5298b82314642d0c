// Copies factors into a form that TMA and wgmma take: aligned rows, the right major and type, no selection or scales.
#pragma once

#include "matmul/addressing.cuh"

namespace treadle::kernels::matmul {

/// Config: From, To, kPlanes; and Scale (or void), with Scaled, the type that scaled values are rounded to.
template <class Config>
struct Repack {
  using From = typename Config::From;
  using To = typename Config::To;
  using Params = RepackParams;
  static constexpr int kThreads = kRepackThreads;
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kCount = 16 / sizeof(To);  ///< Elements in a piece.

  struct Place {
    int batch, outer, source_outer, piece;
    bool inside;
  };

  static TREADLE_DEVICE Place place_of(const RepackJob& job, int number) {
    const int column = job.strip_rows.quotient(number);
    const int strip = job.strip_pieces.quotient(column);
    const int outer = job.strips.remainder(strip) * job.strip_rows.value + job.strip_rows.remainder(number);
    const int slab = job.strips.quotient(strip);
    const int piece = job.slabs.remainder(slab) * job.strip_pieces.value + job.strip_pieces.remainder(column);
    const bool inside = number < job.piece_count && outer < job.outer_extent && piece * kCount < job.inner_extent;
    return {job.slabs.quotient(slab), outer, selected(job.from.selections[0], outer, inside), piece, inside};
  }

  static TREADLE_DEVICE Vec<From, kCount> read(const RepackJob& job, Place place) {
    const StridedParams& from = job.from;
    const int outer = place.source_outer;
    if (outer == kNowhere) return {};
    const int inner = place.piece * kCount;
    const int64_t row = batch_offset(from, place.batch) + outer * from.strides[0];
    if (inner + kCount <= job.inner_extent && from.selections[1].indices == nullptr) {
      if (job.reads_vectors) return load_vector<From, kCount, Reuse::kReadOnce>(from.data, row + inner);
      if (from.strides[1] == 1)
        return make_vec<kCount>([&](int i) { return load_element<From>(from.data, row + inner + i); });
      return make_vec<kCount>(
          [&](int i) { return load_element<From>(from.data, row + (inner + i) * from.strides[1]); });
    }
    return make_vec<kCount>([&](int i) {
      const int position = selected(from.selections[1], inner + i, inner + i < job.inner_extent);
      return position == kNowhere ? From{} : load_element<From>(from.data, row + position * from.strides[1]);
    });
  }

  /// A scaled factor has no selection along its inner axis.
  static TREADLE_DEVICE auto scaled(const RepackJob& job, Place place, const Vec<From, kCount>& values) {
    if constexpr (kIsSame<typename Config::Scale, void>) {
      return values;
    } else {
      const int outer = place.source_outer;
      const int64_t row =
          batch_offset(job.scales, place.batch) + job.block_extents[0].quotient(max(outer, 0)) * job.scales.strides[0];
      const auto scale_at = [&](int i) {
        const int block = job.block_extents[1].quotient(min(place.piece * kCount + i, job.inner_extent - 1));
        return outer == kNowhere
                   ? 0
                   : widen(load_element<typename Config::Scale>(job.scales.data, row + block * job.scales.strides[1]));
      };
      const auto scales =
          job.block_extents[1].value % kCount == 0 ? broadcast<kCount>(splat(scale_at(0))) : make_vec<kCount>(scale_at);
      return cast<typename Config::Scaled>(apply<function::Mul>(cast<float>(values), scales));
    }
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

  template <class Values>
  static TREADLE_DEVICE void write(const RepackJob& job, Place place, const Values& values) {
    const int64_t piece = (int64_t{place.batch} * job.outer_extent + place.outer) * job.row_pieces + place.piece;
    if constexpr (Config::kPlanes > 1)
      write_planes(job, piece, cast<float>(values));
    else
      store_vector(job.to, piece * kCount, cast<To>(values));
  }

  static TREADLE_DEVICE void run(const Params& p) {
    int which = 0;
    while (which + 1 < p.job_count && ptx::block_index() >= p.jobs[which + 1].first_block) ++which;
    const RepackJob& job = p.jobs[which];
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();

    const int first = (ptx::block_index() - job.first_block) * kThreads * kRepackPiecesPerThread + ptx::thread_index();
    Place places[kRepackPiecesPerThread];
    Vec<From, kCount> values[kRepackPiecesPerThread];
#pragma unroll
    for (int i = 0; i < kRepackPiecesPerThread; ++i) places[i] = place_of(job, first + i * kThreads);
#pragma unroll
    for (int i = 0; i < kRepackPiecesPerThread; ++i) values[i] = read(job, places[i]);
#pragma unroll
    for (int i = 0; i < kRepackPiecesPerThread; ++i) {
      if (places[i].inside) write(job, places[i], scaled(job, places[i], values[i]));
    }
  }
};

}  // namespace treadle::kernels::matmul
