// Evaluates an expression on the CPU, a run of points at a time.
#pragma once

#include <memory>
#include <span>

#include "graph/expression.h"
#include "runtime/launch.h"

namespace treadle::cpu {

/// The registers of such a run stay in the first-level cache.
inline constexpr int64_t kRunLength = 1024;

/// Converts `count` elements, `stride` apart from element `first` of `base`, to the widened type of `dtype`.
void read_widened(Dtype dtype, const std::byte* base, int64_t first, int64_t stride, int64_t count, void* to);
/// The same for elements at `offsets`, which are int32 or int64. Where `mask` is false, the value is zero.
void gather_widened(Dtype dtype, const std::byte* base, Dtype offset_type, const void* offsets, const bool* mask,
                    int64_t count, void* to);
/// The reverse of read_widened, rounding as a cast does.
void write_narrowed(Dtype dtype, std::byte* base, int64_t first, int64_t stride, int64_t count, const void* from);

/// One thread's registers for one expression. Values of every type are held in its widened type.
class Evaluator {
 public:
  /// `capacity` is the longest run.
  Evaluator(const Expression& expression, const Addresses& addresses, int64_t capacity);
  ~Evaluator();

  /// Evaluates `count` points from `start` along the last axis. `anchors[i]` points at `count` values of anchor i.
  /// A row reduction covers exactly this run.
  void run(std::span<const int64_t> start, int64_t count, std::span<const void* const> anchors = {}) {
    run_rows(start, 1, count, anchors);
  }

  /// The same for several such runs, one after another along the last axis but one. Together they fit the capacity.
  void run_rows(std::span<const int64_t> start, int64_t rows, int64_t count, std::span<const void* const> anchors);

  /// The `count` values of result `index`, until the next run.
  const void* yielded(int index) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace treadle::cpu
