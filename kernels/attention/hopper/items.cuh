// Hands out work to persistent blocks. Whole warps call everything here.
#pragma once

#include "attention/hopper/params.h"
#include "attention/problem.cuh"

namespace treadle::kernels::attention::hopper {

/// Lays the batch entries end to end, each as long as `size_of(batch)`, and finds positions that only grow. Among each
/// 32 entries the largest come first.
class BatchCursor {
 public:
  struct Place {
    int batch;  ///< -1 beyond the end.
    int offset, size;
    int after;  ///< The total size of the entries that follow this one, among its 32.
  };

  template <class SizeOf>
  TREADLE_DEVICE Place seek(int position, int batches, SizeOf size_of) {
    while (position >= end_) {
      if (next_batch_ >= batches) return {-1};
      const int lane = ptx::lane_index();
      size_ = next_batch_ + lane < batches ? size_of(next_batch_ + lane) : 0;
      start_ = end_;
#pragma unroll 8
      for (int other = 0; other < kWarpThreads; ++other) {
        const int size = ptx::shuffle(size_, other);
        if (size > size_ || (size == size_ && other < lane)) start_ += size;
      }
      end_ += ptx::redux_add(size_);
      next_batch_ += kWarpThreads;
    }
    const int lane = 31 - ptx::clz(ptx::ballot(position >= start_ && position < start_ + size_));
    const int start = ptx::shuffle(start_, lane);
    const int size = ptx::shuffle(size_, lane);
    return {next_batch_ - kWarpThreads + lane, position - start, size, end_ - start - size};
  }

 private:
  int next_batch_ = 0;
  int end_ = 0;
  int start_ = 0, size_ = 0;  // Of this lane's entry.
};

struct Item {
  int batch;  ///< -1 when none is left.
  int head;
  int rank, blocks;  ///< Which of the head's blocks it is, in the order in which they are handed out.
  bool is_in_tail;
};

class ItemQueue {
 public:
  /// Takes the next item. The answer is needed only by `find`, so call this a little earlier.
  TREADLE_DEVICE void claim(const ItemOrder& order) {
    if (order.counter) {
      if (ptx::lane_index() == 0) position_ = ptx::atomic_add(order.counter, 1);
    } else {  // Back and forth, so that no block always gets the costliest of a round.
      position_ = ++round_ * 2 * ptx::block_count() - 1 - position_;
    }
  }

  TREADLE_DEVICE Item find(const ItemOrder& order, int batches, const Lengths& lengths, int block_tokens) {
    const int position = ptx::shuffle(position_, 0);
    if (!lengths.values) {
      const int blocks = ceil_div(lengths.capacity, block_tokens);
      if (position >= batches * order.heads * blocks) return {-1};
      const Item item = within(order, position, batches * order.heads, blocks, order.tail);
      return {item.head / order.heads, item.head % order.heads, item.rank, blocks, item.is_in_tail};
    }
    const auto place = cursor_.seek(
        position, batches, [&](int batch) { return order.heads * ceil_div(length_of(lengths, batch), block_tokens); });
    if (place.batch < 0) return {-1};
    Item item = within(order, place.offset, order.heads, place.size / order.heads, max(order.tail - place.after, 0));
    item.batch = place.batch;
    return item;
  }

 private:
  static TREADLE_DEVICE Item within(const ItemOrder& order, int position, int heads, int blocks, int tail) {
    const int body = tail == 0 ? heads : heads - min(ceil_div(tail, blocks), heads);
    const bool in_tail = position >= body * blocks;
    if (order.section == 1 && order.train == 1) {  // What follows comes to this, with three divisions more.
      const uint32_t offset = position - (in_tail ? body * blocks : 0), period = in_tail ? heads - body : blocks;
      const int round = offset / period, place = offset % period;
      return {0, in_tail ? body + place : round, in_tail ? round : place, blocks, in_tail};
    }
    const int first = in_tail ? body : position / (order.section * blocks) * order.section;
    const int count = in_tail ? heads - body : min(order.section, body - first);
    const int train = in_tail ? order.train : 1;
    position -= first * blocks;
    const int rank = position / (count * train) * train;
    const int width = min(train, blocks - rank);
    position -= rank * count;
    return {0, first + position / width, rank + position % width, blocks, in_tail};
  }

  int position_ = ptx::block_index();
  int round_ = 0;
  BatchCursor cursor_;
};

}  // namespace treadle::kernels::attention::hopper
