// Brings the next rows closer while a team works on the present one, and takes no registers for that. Each thread
// copies its own runs of the operands in Config::kStaged to shared memory, so no barrier is needed. The other operands
// only come into L2.
#pragma once

#include "map/row_seat.cuh"

namespace treadle::kernels::map {

template <class Config, class Body>
class RowStage {
 public:
  using OwnSeat = RowSeat<Config, Body>;
  using Points = typename OwnSeat::Points;
  template <int kIndex>
  static constexpr bool kIsStaged = (uint64_t{Config::kStaged} >> kIndex & 1) != 0;

  TREADLE_DEVICE RowStage(const Operands<Body>& operands, const OwnSeat& seat, const StackShape& stack)
      : operands_(operands),
        seat_(seat),
        depth_(stack.depth),
        start_(ptx::shared_base() + stack.stage_offset + ptx::thread_index() / kWarpThreads * depth_ * kRowBytes) {}

  /// Takes the place of the oldest row, which must have been read.
  TREADLE_DEVICE void fetch(const typename Points::Place& row) {
    const RunIo<Body, Points> io(operands_, seat_.points(row));
    for_each_index<Body::OperandSpecs::kSize>([&](auto index) {
      constexpr int kIndex = decltype(index)::kValue;
      if constexpr (kIsStaged<kIndex>)
        copy<kIndex>(io);
      else if constexpr (OperandAt<Body, kIndex>::kRole == Role::kLoad)
        prefetch<kIndex>(row);
    });
    ptx::copy_async_commit();
    oldest_ ^= depth_ - 1;
  }

  /// Until the oldest row has come.
  TREADLE_DEVICE void wait() const { depth_ == 1 ? ptx::copy_async_wait<0>() : ptx::copy_async_wait<1>(); }

  template <int kIndex>
  TREADLE_DEVICE auto read(const RunIo<Body, Points, Config::kBlockSize>& io) const {
    using Run = Pieces<ElementAt<Body, kIndex>, kIsScalar<kIndex> ? 1 : Points::kWidth>;
    Vec<ElementAt<Body, kIndex>, kIsScalar<kIndex> ? 1 : Points::kCount> values{};
    if constexpr (!kIsScalar<kIndex>) io.template read_edges<kIndex>(values);
#pragma unroll
    for (int run = 0; run < ceil_div(kElements<kIndex>, Points::kWidth); ++run) {
      Run raw;
#pragma unroll
      for (int i = 0; i < Run::kCount; ++i) {
        raw.pieces[i] = ptx::load_shared<typename Run::Type>(address<kIndex>(run * Run::kCount + i, Run::kBytes));
      }
      insert(values, run * Points::kWidth, raw.values());
    }
    return values;
  }

 private:
  template <int kIndex>
  static constexpr bool kIsScalar = kHasAccess<Body, kIndex, Access::kScalar>;
  template <int kIndex>
  static constexpr int kElements = kIsScalar<kIndex> ? 1 : Points::kWidth * Points::kRuns;

  /// In one warp's part of one row.
  template <int kEnd>
  static TREADLE_HOST_DEVICE constexpr int bytes_before() {
    if constexpr (kEnd == 0) {
      return 0;
    } else {
      constexpr int kBytes = staged_bytes(kElements<kEnd - 1>, kBits<ElementAt<Body, kEnd - 1>>);
      return bytes_before<kEnd - 1>() + (kIsStaged<kEnd - 1> ? kWarpThreads * kBytes : 0);
    }
  }
  static constexpr int kRowBytes = bytes_before<Body::OperandSpecs::kSize>();

  /// The lanes' pieces lie side by side. With each thread's own together, cp.async loses a third of the bandwidth.
  template <int kIndex>
  TREADLE_DEVICE uint32_t address(int piece, int piece_bytes) const {
    return start_ + oldest_ * kRowBytes + bytes_before<kIndex>() +
           (piece * kWarpThreads + ptx::lane_index()) * piece_bytes;
  }

  template <int kIndex>
  TREADLE_DEVICE void copy(const RunIo<Body, Points>& io) const {
    using T = ElementAt<Body, kIndex>;
    if constexpr (kIsScalar<kIndex>) {
      ptx::copy_async<sizeof(T)>(address<kIndex>(0, sizeof(T)), source_of<kIndex>(io.points.first[0]));
    } else {
      using Run = Pieces<T, Points::kWidth>;
#pragma unroll
      for (int piece = 0; piece < Points::kRuns * Run::kCount; ++piece) {
        const int run = piece / Run::kCount;
        const auto* source = static_cast<const typename Run::Type*>(io.template vector_address<kIndex>(run));
        ptx::copy_async<Run::kBytes>(address<kIndex>(piece, Run::kBytes), source + piece % Run::kCount,
                                     io.points.first[run].inside ? Run::kBytes : 0);
      }
#pragma unroll
      for (int edge = kElements<kIndex>; edge < Points::kCount; ++edge)
        ptx::prefetch_l2(source_of<kIndex>(io.points[edge]));
    }
  }

  template <int kIndex>
  TREADLE_DEVICE void prefetch(const typename Points::Place& row) const {
    using T = ElementAt<Body, kIndex>;
    // Along a row, one request serves the runs that share a sector.
    constexpr int kShared = OwnSeat::kRunsAreReduced ? max(kSectorBits / (Points::kWidth * kBits<T>), 1) : 1;
    constexpr int kRuns = kIsScalar<kIndex> || RunIo<Body, Points>::template kIsRepeated<kIndex> ? 1 : Points::kRuns;
    const auto& operand = operands_[kIndex];
    if (operand.strides[OwnSeat::kFirstKept + Config::kKeptRank - 1] == 0) return;
#pragma unroll
    for (int run = 0; run < kRuns; run += kShared) {
      const int in_batch = run * seat_.team.members + seat_.team.member * min(kShared, kRuns - run);
      const auto place = seat_.advanced(row, seat_.split * seat_.batch() + in_batch);
      if (place.inside) ptx::prefetch_l2(source_of<kIndex>(place));
    }
  }

  template <int kIndex>
  TREADLE_DEVICE const uint8_t* source_of(const typename Points::Place& place) const {
    return byte_of<ElementAt<Body, kIndex>>(operands_[kIndex].pointer(), place.offset_in(operands_[kIndex]));
  }

  const Operands<Body>& operands_;
  const OwnSeat& seat_;
  int depth_;
  uint32_t start_;
  int oldest_ = 0;
};

}  // namespace treadle::kernels::map
