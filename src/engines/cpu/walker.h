// Walks an expression's points by their row-major numbers.
#pragma once

#include <algorithm>

#include "engines/cpu/evaluator.h"

namespace treadle::cpu {

class Walker {
 public:
  Walker(const Expression& expression, const Addresses& addresses, int64_t run_length = kRunLength)
      : dims_(expression.dims),
        capacity_(std::min(run_length, volume(dims_))),
        evaluator_(expression, addresses, capacity_),
        point_(dims_.size()) {}

  Evaluator& evaluator() { return evaluator_; }

  /// Calls `visit(start, done, rows, length)` for each run, `done` points after `first`. Short rows come several at a
  /// time.
  template <class Visit>
  void for_each_run(int64_t first, int64_t count, Visit visit) {
    const int64_t row = dims_.back();
    for (int64_t done = 0; done < count;) {
      move_to(first + done);
      const int64_t most = std::min(count - done, capacity_), length = std::min(most, row - point_.back());
      const bool are_whole = length == row && dims_.size() > 1;
      const int64_t rows = are_whole ? std::min(most / row, dims_.end()[-2] - point_.end()[-2]) : 1;
      visit(std::span<const int64_t>(point_), done, rows, length);
      done += rows * length;
    }
  }

  /// `anchor` has a value for each of the points, if the expression takes one.
  template <class T = std::byte>
  void evaluate(int64_t first, int64_t count, const T* anchor = nullptr) {
    for_each_run(first, count, [&](auto start, int64_t done, int64_t rows, int64_t length) {
      const void* anchors[] = {anchor == nullptr ? nullptr : anchor + done};
      evaluator_.run_rows(start, rows, length, anchors);
    });
  }

 private:
  void move_to(int64_t number) {
    for (int axis = rank_of(dims_) - 1; axis >= 0; number /= dims_[axis--]) point_[axis] = number % dims_[axis];
  }

  const Dims& dims_;
  int64_t capacity_;
  Evaluator evaluator_;
  Dims point_;
};

}  // namespace treadle::cpu
