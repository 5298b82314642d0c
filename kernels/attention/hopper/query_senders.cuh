// The way of dQ through shared memory. A consumer only fills a buffer. A warp of the producer, its sender, knows where
// each part belongs, waits for its turn and copies it; one more warp tells the other blocks what has arrived.
#pragma once

#include "attention/hopper/loader.cuh"
#include "attention/hopper/query_sums.cuh"
#include "attention/hopper/store.cuh"
#include "ptx/wgmma.cuh"

namespace treadle::kernels::attention::hopper {

/// What a consumer is to put in its buffer.
enum class Delivery : int {
  kSums,        ///< Its part, in fp32.
  kResult,      ///< Its part, scaled and rounded.
  kTotalResult  ///< The same, after adding the earlier turns' sums, which the buffer holds.
};

/// Each warp of the consumer has a quarter of it.
template <class Config>
class QueryBuffer {
  using Part = QueryPart<Config>;
  using Element = typename Config::QueryStore::Element;

 public:
  using Quads = SharedArray<typename Part::Quad, Part::kElements / 4>;
  /// The sender is its producer: a stage is full when the consumer may write.
  using Pipe = ThreadPipeline<1, kWarpgroupWarps>;

  TREADLE_DEVICE QueryBuffer(Quads quads, Pipe pipe, SharedArray<Delivery, 1> delivery)
      : quads_(quads), pipe_(pipe), delivery_(delivery) {}

  TREADLE_DEVICE void deliver(const typename Part::Sums& sums, float scale) {
    const Stage stage = pipe_.wait();
    uint32_t thread = thread_in_warpgroup();
    ptx::pin(thread);  // Or its addresses would hold registers throughout the kernel.
    const Delivery delivery = Config::kFinishesQueries ? Delivery(uniform(int(delivery_.load(0)))) : Delivery::kSums;
    if (delivery == Delivery::kSums) {
#pragma unroll
      for (int quad = 0; quad < Part::kQuads; ++quad)
        quads_.store(Part::place_of(quad, thread), Part::quad_of(sums, quad));
    } else if constexpr (Config::kFinishesQueries) {
      write_result(sums, scale, delivery == Delivery::kTotalResult, thread);
    }
    pipe_.release(stage);
    ptx::sync_warp();
  }

 protected:
  TREADLE_DEVICE auto result_of(int warp) const {
    return SharedTile<Element, kWarpRows, Part::kColumns>{quads_.address + warp * (Quads::kBytes / kWarpgroupWarps)};
  }

  Quads quads_;
  Pipe pipe_;
  SharedArray<Delivery, 1> delivery_;

 private:
  TREADLE_DEVICE void write_result(typename Part::Sums sums, float scale, bool has_earlier, uint32_t thread) const {
    if (has_earlier) {
#pragma unroll
      for (int quad = 0; quad < Part::kQuads; ++quad) {
        const auto earlier = quads_.load(Part::place_of(quad, thread));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * quad + i] += earlier[i];
      }
    }
#pragma unroll
    for (int i = 0; i < sums.kRegisters; ++i) sums[i] *= scale;
    const auto rounded = to_operand<Element>(sums);
    const auto result = result_of(thread / kWarpThreads);
    ptx::sync_warp();
#pragma unroll
    for (int step = 0; step < rounded.kSteps; ++step)
      ptx::store_matrices(result.address_of(thread % 16, 16 * step + thread / 16 % 2 * 8), rounded.steps[step]);
  }
};

/// Its stages are the steps whose sums both senders have added.
using SentPipe = Pipeline<2, 1, 1, true>;

template <class Config>
class QuerySender : QueryBuffer<Config> {
  using Buffer = QueryBuffer<Config>;
  using Part = QueryPart<Config>;
  using Walk = typename Config::Walk;
  using Tile = typename Walk::Tile;
  using Buffer::delivery_, Buffer::pipe_, Buffer::quads_;
  static constexpr int kBytes = Buffer::Quads::kBytes;

 public:
  TREADLE_DEVICE QuerySender(const BackwardLaunch& p, Buffer buffer, SentPipe sent, int consumer)
      : Buffer(buffer), p_(p), sent_(sent), consumer_(consumer), stage_(pipe_.acquire()) {}

  TREADLE_DEVICE void send(const Tile& tile, const Walk& walk, Turn turn) {
    const int64_t entry = walk.entry(p_, tile);
    if (Config::kFinishesQueries && turn.is_last)
      send_result(tile, walk, entry, turn.earlier);
    else
      send_sums(entry, turn.earlier);
    ptx::sync_warp();
  }

 private:
  TREADLE_DEVICE void send_sums(int64_t entry, int earlier) {
    if (ptx::elect_one()) {
      delivery_.store(0, Delivery::kSums);
      ptx::mbarrier_arrive(stage_.full);
    }
    if (earlier > 0) wait_for_turn(p_.turns + entry * kTurnsPerEntry, p_.adds_in_order ? earlier : 1);
    await_consumer();
    const Stage note = Config::kIsOrdered ? sent_.acquire() : Stage{};
    if (!ptx::elect_one()) return;
    float* sums = Part::sums_of(p_, entry, consumer_);
    if constexpr (Config::kIsOrdered) ptx::fence_proxy_async_global();
    if (Config::kIsOrdered && earlier == 0)
      ptx::bulk_store(sums, quads_.address, kBytes);
    else
      ptx::bulk_reduce_add(sums, quads_.address, kBytes);
    ptx::bulk_commit();
    if constexpr (Config::kIsOrdered) {
      ptx::bulk_wait<0>();
      ptx::fence_proxy_async_global();
      sent_.commit(note);
    } else {
      ptx::bulk_wait_read<0>();
    }
  }

  TREADLE_DEVICE void send_result(const Tile& tile, const Walk& walk, int64_t entry, int earlier) {
    const float* sums = Part::sums_of(p_, entry, consumer_);
    if (earlier > 0) wait_for_turn(p_.turns + entry * kTurnsPerEntry, earlier);
    if (ptx::elect_one()) {
      delivery_.store(0, earlier > 0 ? Delivery::kTotalResult : Delivery::kResult);
      ptx::fence_proxy_async_global();
      ptx::mbarrier_arrive_expect_bytes(stage_.full, earlier > 0 ? kBytes : 0);
      if (earlier > 0) ptx::bulk_load(quads_.address, sums, kBytes, stage_.full);
    }
    await_consumer();
    if (earlier > 0) {  // Nobody reads them again, so L2 need not write them back.
#pragma unroll
      for (int line = 0; line < kBytes / ptx::kLineBytes; line += kWarpThreads)
        ptx::discard_line(sums + (line + ptx::lane_index()) * (ptx::kLineBytes / 4));
    }
    if (!ptx::elect_one()) return;
    if constexpr (Config::kFinishesQueries) {
      const RowRun d_q(p_.d_q_map, p_.d_q, tile.batch, stored_rows(p_.d_q, p_.queries, tile.queries));
      const int first = walk.block * Config::kQueries + Part::first_query(consumer_);
#pragma unroll 1
      for (int warp = 0; warp < kWarpgroupWarps; ++warp)
        d_q.store(this->result_of(warp), walk.head, first + warp * kWarpRows, Part::first_feature(consumer_));
    }
    ptx::bulk_commit();
    ptx::bulk_wait_read<0>();
  }

  TREADLE_DEVICE void await_consumer() {
    pipe_.acquire();
    ptx::fence_proxy_async();  // Here, so that the consumer need not wait for its stores to land.
  }

  const BackwardLaunch& p_;
  SentPipe sent_;
  const int consumer_;
  const Stage stage_;
};

/// Counts a step's turn. The release can take as long as a step, which the senders cannot spare.
template <class Config, class Walk>
TREADLE_DEVICE void pass_turn(const BackwardLaunch& p, SentPipe& sent, const typename Walk::Tile& tile,
                              const Walk& walk, Turn turn) {
  if (Config::kFinishesQueries && turn.is_last) return;
  sent.release(sent.wait());
  if (ptx::elect_one()) ptx::reduce_add_release(p.turns + walk.entry(p, tile) * kTurnsPerEntry, 1);
  ptx::sync_warp();
}

}  // namespace treadle::kernels::attention::hopper
