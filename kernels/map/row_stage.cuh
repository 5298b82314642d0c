// Brings the next row closer while a team works on the present one, and takes no registers for that. Each warp copies
// its own part of the operands in Config::kStaged to shared memory, so the block needs no barrier. The other operands
// only come into L2. One row ahead is enough, and measures faster than two.
#pragma once

#include "map/team.cuh"

namespace treadle::kernels::map {

template <class Config, class Body>
class RowStage {
 public:
  using OwnSeat = Seat<Config, Body::kRank>;
  using Points = typename OwnSeat::Points;
  template <int kIndex>
  static constexpr bool kIsStaged = (uint64_t{Config::kStaged} >> kIndex & 1) != 0;

  TREADLE_DEVICE RowStage(const Operands<Body>& operands, const OwnSeat& seat, int offset)
      : operands_(operands),
        seat_(seat),
        start_(ptx::shared_base() + offset +
               ptx::thread_index() / kWarpThreads * bytes_before<Body::OperandSpecs::kSize>()) {}

  /// The row that is there must have been read.
  TREADLE_DEVICE void fetch(const typename Points::Place& row) const {
    const RunIo<Body, Points> io(operands_, seat_.points(row, seat_.split * seat_.batch()));
    if constexpr (kHasStretches) ptx::sync_warp();
    for_each_index<Body::OperandSpecs::kSize>([&](auto index) {
      constexpr int kIndex = decltype(index)::kValue;
      if constexpr (kIsStaged<kIndex>)
        copy<kIndex>(io, row.inside);
      else if constexpr (OperandAt<Body, kIndex>::kRole == Role::kLoad)
        prefetch<kIndex>(row);
    });
    ptx::copy_async_commit();
  }

  TREADLE_DEVICE void wait() const {
    ptx::copy_async_wait<0>();
    if constexpr (kHasStretches) ptx::sync_warp();
  }

  template <int kIndex, class Io>
  TREADLE_DEVICE auto read(const Io& io) const {
    using T = ElementAt<Body, kIndex>;
    using Run = Pieces<T, kIsScalar<kIndex> ? 1 : Points::kWidth>;
    Vec<T, kElements<kIndex>> values{};
    const uint32_t shift = kHasStretches && !kIsScalar<kIndex> ? stretch_start<kIndex>(io) % 16 : 0;
#pragma unroll
    for (int run = 0; run < kDistinctRuns<kIndex>; ++run) {
      Run raw;
#pragma unroll
      for (int i = 0; i < Run::kCount; ++i) {
        raw.pieces[i] =
            ptx::load_shared<typename Run::Type>(address<kIndex>(run * Run::kCount + i, Run::kBytes) + shift);
      }
      insert(values, run * Points::kWidth, raw.values());
    }
    return repeat<Points::kCount, 1>(values);
  }

 private:
  static constexpr bool kHasStretches = Points::kWidth == 1;
  template <int kIndex>
  static constexpr bool kIsScalar = kHasAccess<Body, kIndex, Access::kScalar>;
  template <int kIndex>
  static constexpr int kDistinctRuns =
      kIsScalar<kIndex> || RunIo<Body, Points>::template kIsRepeated<kIndex> ? 1 : Points::kRuns;
  template <int kIndex>
  static constexpr int kElements = kIsScalar<kIndex> ? 1 : kDistinctRuns<kIndex> * Points::kWidth;

  template <int kEnd>
  static TREADLE_HOST_DEVICE constexpr int bytes_before() {
    if constexpr (kEnd == 0) {
      return 0;
    } else {
      constexpr int kBytes = staged_bytes(kElements<kEnd - 1>, kBits<ElementAt<Body, kEnd - 1>>, kHasStretches);
      return bytes_before<kEnd - 1>() + (kIsStaged<kEnd - 1> ? kWarpThreads * kBytes : 0);
    }
  }

  /// The lanes' pieces lie side by side. Were they apart, cp.async would fetch each sector once for each of its halves.
  template <int kIndex>
  TREADLE_DEVICE uint32_t address(int piece, int piece_bytes) const {
    return start_ + bytes_before<kIndex>() + (piece * kWarpThreads + ptx::lane_index()) * piece_bytes;
  }

  template <int kIndex, class Io>
  static TREADLE_DEVICE uint64_t stretch_start(const Io& io) {
    return reinterpret_cast<uint64_t>(io.template vector_address<kIndex>(0)) -
           ptx::lane_index() * sizeof(ElementAt<Body, kIndex>);
  }

  template <int kIndex>
  TREADLE_DEVICE void copy(const RunIo<Body, Points>& io, bool is_row_inside) const {
    using T = ElementAt<Body, kIndex>;
    if constexpr (kIsScalar<kIndex>) {
      const void* source = byte_of<T>(operands_[kIndex].pointer(), io.points.first[0].offset_in(operands_[kIndex]));
      ptx::copy_async<sizeof(T)>(address<kIndex>(0, sizeof(T)), source);
    } else if constexpr (kHasStretches) {  // In aligned pieces, from the one in which the stretch starts.
      constexpr int kBytes = kWarpThreads * Points::kRuns * sizeof(T);
      const uint64_t start = stretch_start<kIndex>(io);
      const int shift = start % 16;
#pragma unroll
      for (int piece = 0; piece <= kBytes / (16 * kWarpThreads); ++piece) {
        const int at = (piece * kWarpThreads + ptx::lane_index()) * 16;
        const int wanted = is_row_inside ? min(shift + kBytes - at, 16) : 0;
        if (at < shift + kBytes) {
          ptx::copy_async<16>(address<kIndex>(piece, 16), reinterpret_cast<const void*>(start - shift + at), wanted);
        }
      }
    } else {
      using Run = Pieces<T, Points::kWidth>;
#pragma unroll
      for (int piece = 0; piece < kDistinctRuns<kIndex> * Run::kCount; ++piece) {
        const int run = piece / Run::kCount;
        const auto* source = static_cast<const typename Run::Type*>(io.template vector_address<kIndex>(run));
        ptx::copy_async<Run::kBytes>(address<kIndex>(piece, Run::kBytes), source + piece % Run::kCount,
                                     io.points.first[run].inside ? Run::kBytes : 0);
      }
    }
  }

  template <int kIndex>
  TREADLE_DEVICE void prefetch(const typename Points::Place& row) const {
    using T = ElementAt<Body, kIndex>;
    // Along a row, one request serves the runs that share a sector.
    constexpr int kShared = OwnSeat::kRunsAreReduced ? max(kSectorBits / (Points::kWidth * kBits<T>), 1) : 1;
    constexpr int kRuns = kDistinctRuns<kIndex>;
    const auto& operand = operands_[kIndex];
    if (operand.strides[OwnSeat::kFirstKept + Config::kKeptRank - 1] == 0) return;
#pragma unroll
    for (int run = 0; run < kRuns; run += kShared) {
      const int in_batch = run * seat_.team.members + seat_.team.member * min(kShared, kRuns - run);
      const auto place = seat_.advanced(row, seat_.split * seat_.batch() + in_batch);
      if (place.inside) ptx::prefetch_l2(byte_of<T>(operand.pointer(), place.offset_in(operand)));
    }
  }

  const Operands<Body>& operands_;
  const OwnSeat& seat_;
  uint32_t start_;
};

}  // namespace treadle::kernels::map
