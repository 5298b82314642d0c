// A product of any types and strides on any GPU: tiles widened into shared memory, and a square of sums in each thread.
#pragma once

#include "matmul/addressing.cuh"
#include "matmul/scheduler.cuh"
#include "primitives/shared.cuh"

namespace treadle::kernels::matmul {

/// Config: ElementA, ElementB, Sum, kTile, kBlockDepth, kGrouping.
template <class Config, class Epilogue>
struct GenericMatmul {
  using Sum = typename Config::Sum;
  static constexpr int kSide = 16;  ///< Threads along each side of the tile.
  static constexpr int kThreads = kSide * kSide;
  static constexpr int kBlocksPerSm = sizeof(Sum) == 16 ? 1 : 2;
  static constexpr int kTile = Config::kTile;
  static constexpr int kBlockDepth = Config::kBlockDepth;
  static constexpr int kSpan = kTile / kSide;    ///< A thread's lines of each factor.
  static constexpr int kRun = 16 / sizeof(Sum);  ///< Those lie in runs that one instruction reads.

  struct Params {
    GenericParams product;
    Operands<Epilogue> operands;
  };

  /// One block of depth of one factor, on its way from global memory through registers to shared memory.
  template <class Element>
  class Panel {
   public:
    static constexpr int kPitch = kTile + kRun;  // The padding spreads a column over the banks.
    using Storage = SharedArray<Sum, kBlockDepth * kPitch>;

    TREADLE_DEVICE Panel(const StridedParams& factor, Storage storage, int batch, int line, int line_end)
        : factor_(factor), storage_(storage), offset_(batch_offset(factor, batch)), line_(line), line_end_(line_end) {}

    TREADLE_DEVICE void fetch(const Work& work, int block) {
#pragma unroll
      for (int i = 0; i < kFetches; ++i) {
        const int own_line = line_ + line_of(i);
        const int own_depth = work.first_depth + block * kBlockDepth + depth_of(i);
        const int line = selected(factor_.selections[kLineAxis], own_line, own_line < line_end_);
        const int depth = selected(factor_.selections[kDepthAxis], work.origin + own_depth,
                                   own_depth >= 0 && own_depth < work.depth_end);
        const int64_t at = offset_ + line * factor_.strides[kLineAxis] + depth * factor_.strides[kDepthAxis];
        fetched_[i] =
            line == kNowhere || depth == kNowhere ? Sum{} : convert<Sum>(load_element<Element>(factor_.data, at));
      }
    }

    TREADLE_DEVICE void publish() const {
#pragma unroll
      for (int i = 0; i < kFetches; ++i) storage_.store(depth_of(i) * kPitch + line_of(i), fetched_[i]);
    }

    TREADLE_DEVICE Vec<Sum, kSpan> read(int depth, int thread) const {
      Vec<Sum, kSpan> values;
#pragma unroll
      for (int i = 0; i < kSpan; i += kRun) {
        insert(values, i, ptx::load_shared<Vec<Sum, kRun>>(storage_.address_of(depth * kPitch + own_line(thread, i))));
      }
      return values;
    }

   private:
    static constexpr int kFetches = kTile * kBlockDepth / kThreads;

    // Neighbouring threads follow the axis that is contiguous in memory.
    TREADLE_DEVICE bool follows_depth() const { return factor_.strides[kDepthAxis] == 1; }
    TREADLE_DEVICE int line_of(int i) const {
      const uint32_t element = i * kThreads + ptx::thread_index();
      return follows_depth() ? element / kBlockDepth : element % kTile;
    }
    TREADLE_DEVICE int depth_of(int i) const {
      const uint32_t element = i * kThreads + ptx::thread_index();
      return follows_depth() ? element % kBlockDepth : element / kTile;
    }

    const StridedParams& factor_;
    Storage storage_;
    int64_t offset_;
    int line_, line_end_;
    Sum fetched_[kFetches];
  };

  /// A thread's points in one row.
  struct RowPoints {
    static constexpr int kCount = kSpan;
    Point<Epilogue::kRank> origin;
    int row, column, columns;

    TREADLE_DEVICE auto operator[](int i) const {
      return point_in(origin, row, column + own_line(column_thread(), i), columns);
    }
  };

  struct Io : GeneralIo<Epilogue, RowPoints> {
    Vec<Sum, kSpan> sums;

    template <int>
    TREADLE_DEVICE auto anchor() const {
      return sums;
    }
  };

  static TREADLE_DEVICE int row_thread() { return ptx::thread_index() / kSide; }
  static TREADLE_DEVICE int column_thread() { return ptx::thread_index() % kSide; }
  static TREADLE_DEVICE int own_line(int thread, int i) { return i / kRun * kRun * kSide + thread * kRun + i % kRun; }

  static TREADLE_DEVICE void multiply(const GenericParams& p, const Work& work, Vec<Sum, kSpan> (&sums)[kSpan]) {
    using PanelA = Panel<typename Config::ElementA>;
    using PanelB = Panel<typename Config::ElementB>;
    SharedAllocator shared;
    PanelA a(p.a, shared.take<typename PanelA::Storage>(), work.batch, work.row, work.row_end);
    PanelB b(p.b, shared.take<typename PanelB::Storage>(), work.batch, work.column, p.schedule.columns);

    for (int block = -1; block < work.blocks; ++block) {  // Each block is fetched while the one before is multiplied.
      a.fetch(work, block + 1);
      b.fetch(work, block + 1);
      if (block >= 0) {
#pragma unroll
        for (int depth = 0; depth < kBlockDepth; ++depth) {
          const auto left = a.read(depth, row_thread());
          const auto right = b.read(depth, column_thread());
#pragma unroll
          for (int i = 0; i < kSpan; ++i) {
            sums[i] = apply<function::Add>(sums[i], apply<function::Mul>(splat(left[i]), right));
          }
        }
      }
      ptx::sync_block();
      a.publish();
      b.publish();
      ptx::sync_block();
    }
  }

  static TREADLE_DEVICE void run(const Params& params) {
    const GenericParams& p = params.product;
    ptx::wait_for_prior_grid();
    const Scheduler<kTile, kBlockDepth, Config::kGrouping> scheduler(p.schedule, 0);
    for (int index = ptx::block_index(); index < scheduler.count(); index += ptx::block_count()) {
      const Work work = scheduler.at(index);
      Vec<Sum, kSpan> sums[kSpan] = {};
      multiply(p, work, sums);

      const auto origin = matrix_origin<Epilogue::kRank>(p.result, work.batch);
#pragma unroll 1
      for (int i = 0; i < kSpan; ++i) {  // The rows move up, so that the epilogue is compiled only once.
        const int row = work.row + own_line(row_thread(), i);
        const int result_row = selected(p.result.rows, row, row < work.row_end);
        Io io{{params.operands, {origin, result_row, work.column, p.schedule.columns}}, sums[0]};
        Epilogue::run(io);
#pragma unroll
        for (int later = 1; later < kSpan; ++later) sums[later - 1] = sums[later];
      }
    }
  }
};

}  // namespace treadle::kernels::matmul
