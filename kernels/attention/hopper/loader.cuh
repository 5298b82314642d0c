// TMA loads of a sequence's tokens, which never touch what lies beyond its length.
#pragma once

#include "attention/hopper/params.h"
#include "attention/problem.cuh"
#include "primitives/pipeline.cuh"
#include "primitives/tma.cuh"

namespace treadle::kernels::attention::hopper {

/// Consecutive rows of a tensor: a sequence or a page.
class RowRun {
 public:
  TREADLE_DEVICE RowRun(const ClippedMap& map, const Tokens& tensor, int batch, int rows)
      : map_(map),
        first_row_(ClippedMap::kRows - rows),
        shift_(int((start_of(tensor, batch) + rows * tensor.token_stride) >> map.shift_log2)) {}

  /// One thread calls this.
  template <class Tile>
  TREADLE_DEVICE void load(Tile tile, int head, int row, uint32_t barrier,
                           ptx::CacheHint hint = ptx::CacheHint::kNormal, int first_feature = 0) const {
    tma::load(tile, map_.map, {first_feature, head, first_row_ + row, shift_, ClippedMap::kRows}, barrier, hint);
  }

  template <class Tile>
  TREADLE_DEVICE void prefetch(int head, int row) const {
    tma::prefetch<Tile>(map_.map, {0, head, first_row_ + row, shift_, ClippedMap::kRows});
  }

  template <class Tile>
  TREADLE_DEVICE void store(Tile tile, int head, int row, int first_feature = 0) const {
    tma::store(tile, map_.map, {first_feature, head, first_row_ + row, shift_, ClippedMap::kRows});
  }

  /// A whole warp calls this, to fill the pipeline's next stage.
  template <class Pipe, class Tiles>
  TREADLE_DEVICE void fill(Pipe& pipe, Tiles tiles, int head, int row,
                           ptx::CacheHint hint = ptx::CacheHint::kNormal) const {
    const Stage stage = pipe.acquire();
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expect_bytes(stage.full, tiles[0].kBytes);
      load(tiles[stage], head, row, stage.full, hint);
    }
  }

 private:
  const ClippedMap& map_;
  int first_row_, shift_;
};

// The two ways in which K and V are stored. A whole warp calls `fill`.

class ContiguousKeys {
 public:
  TREADLE_DEVICE ContiguousKeys(const ClippedMap& map, const KeyTokens& tensor, int batch, int query_head, int keys)
      : run_(map, tensor, batch, keys), head_(query_head / tensor.group) {}

  template <class Pipe, class Tiles>
  TREADLE_DEVICE void fill(Pipe& pipe, Tiles tiles, int first_key, ptx::CacheHint hint) {
    run_.fill(pipe, tiles, head_, first_key, hint);
  }

 private:
  RowRun run_;
  int head_;
};

/// The map's box is a piece that divides both a page and a tile. Each lane looks up and loads its own pieces.
class PagedKeys {
 public:
  TREADLE_DEVICE PagedKeys(const ClippedMap& map, const KeyTokens& tensor, int batch, int query_head, int keys)
      : map_(map),
        tensor_(tensor),
        table_(static_cast<const int*>(tensor.table.data) + start_of(tensor.table, batch)),
        head_(query_head / tensor.group),
        keys_(keys) {}

  template <class Pipe, class Tiles>
  TREADLE_DEVICE void fill(Pipe& pipe, Tiles tiles, int first_key, ptx::CacheHint hint) {
    using Tile = decltype(tiles[0]);
    int row = ptx::lane_index() * map_.box_rows;
    int page = first_key == expected_key_ ? expected_page_ : page_of<Tile>(first_key, row);
    expected_key_ = first_key - Tile::kRows;  // Blocks are walked downwards, so this look-up has a block's time.
    expected_page_ = page_of<Tile>(expected_key_, row);

    const Stage stage = pipe.acquire();
    if (ptx::elect_one()) ptx::mbarrier_arrive_expect_bytes(stage.full, Tile::kBytes);
    ptx::sync_warp();
    while (row < Tile::kRows) {
      const int in_page = map_.page_rows.remainder(first_key + row);
      const int live = min(max(keys_ - (first_key + row - in_page), 0), tensor_.page_size);
      const Tile piece{tiles[stage].address + row * Tile::kSwizzle};
      RowRun(map_, tensor_, page, first_key + row < keys_ ? live : 0).load(piece, head_, in_page, stage.full, hint);
      row += kWarpThreads * map_.box_rows;
      page = page_of<Tile>(first_key, row);
    }
    ptx::sync_warp();
  }

 private:
  template <class Tile>
  TREADLE_DEVICE int page_of(int first_key, int row) const {
    if (first_key < 0 || row >= Tile::kRows || first_key + row >= keys_) return 0;
    return ptx::load_global(table_ + map_.page_rows.quotient(first_key + row) * tensor_.table.token_stride);
  }

  const ClippedMap& map_;
  const KeyTokens& tensor_;
  const int* table_;
  int head_, keys_;
  int expected_key_ = -1;
  int expected_page_ = 0;
};

/// Carries a struct of a multiple of 16 bytes from one warp to kReaders others. Whole warps call `send` and `receive`.
template <class Message, int kReaders, bool kCounts = false>
class Mailbox {
  static constexpr int kStages = 4;
  static constexpr int kParts = sizeof(Message) / 16;
  using Part = Vec<uint32_t, 4>;
  using Slots = SharedArray<Part, kStages * kParts>;
  using Pipe = Pipeline<kStages, kReaders, 1, kCounts>;
  struct Parts {
    Part parts[kParts];
  };

 public:
  static constexpr int kBytes = Slots::kBytes + Pipe::kBytes;
  static constexpr int kAlignment = Slots::kAlignment;

  TREADLE_DEVICE explicit Mailbox(uint32_t address) : slots_{address}, pipe_(address + Slots::kBytes) {}

  TREADLE_DEVICE void initialize() const { pipe_.initialize(); }

  TREADLE_DEVICE void send(const Message& message) {
    const Stage stage = pipe_.acquire();
    if (ptx::elect_one()) {
      const auto parts = bit_cast<Parts>(message);
#pragma unroll
      for (int i = 0; i < kParts; ++i) slots_.store(stage * kParts + i, parts.parts[i]);
      pipe_.commit(stage);
    }
  }

  TREADLE_DEVICE Message receive() {
    const Stage stage = pipe_.wait();
    Parts parts;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const Part part = slots_.load(stage * kParts + i);
      parts.parts[i] = make_vec<Part::kCount>([&](int word) { return uniform(part[word]); });
    }
    pipe_.release(stage);
    return bit_cast<Message>(parts);
  }

 private:
  Slots slots_;
  Pipe pipe_;
};

}  // namespace treadle::kernels::attention::hopper
