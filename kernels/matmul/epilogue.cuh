// Runs a step's body on a tile's sums, where they are. Each warp works alone, a chunk at a time, so there is no
// barrier; what the body reads is fetched before the main loop or a chunk ahead.
#pragma once

#include "matmul/partials.cuh"
#include "matmul/tiles.cuh"
#include "primitives/tma.cuh"

namespace treadle::kernels::matmul {

/// The fast ways to an operand, whose elements have 1, 2 or 4 bytes. Any other is left to GeneralIo.
enum class Access {
  kPerRow,     ///< Constant along each row, and held in registers.
  kPerColumn,  ///< Constant down each column. A lane holds two columns of each chunk, for the whole warp.
  kStaged,     ///< Its rows are contiguous, and pass through shared memory.
};

template <class T, class Body>
class Epilogue {
  static constexpr int kRank = Body::kRank;
  static constexpr int kOperands = Body::OperandSpecs::kSize;
  static constexpr int kChunks = T::kTileColumns / kChunkColumns;  ///< In a band.

  template <int kIndex, Role kRole>
  static constexpr bool kIsStaged =
      kHasAccess<Body, kIndex, Access::kStaged> && OperandAt<Body, kIndex>::kRole == kRole;

  struct StagedSoFar {
    int operands, bytes, loads;
  };

  template <int kEnd>
  static TREADLE_HOST_DEVICE constexpr StagedSoFar staged_before() {
    if constexpr (kEnd == 0) {
      return {};
    } else {
      const StagedSoFar earlier = staged_before<kEnd - 1>();
      if (!kHasAccess<Body, kEnd - 1, Access::kStaged>) return earlier;
      constexpr bool kIsLoad = kIsStaged<kEnd - 1, Role::kLoad>;
      constexpr int kBytes = kChunkRows * kChunkColumns * sizeof(ElementAt<Body, kEnd - 1>);
      return {earlier.operands + 1, earlier.bytes + kBytes * (kIsLoad ? T::kLoadBuffers : T::kStoreBuffers),
              earlier.loads + kIsLoad};
    }
  }

 public:
  /// One warp's buffers.
  struct Buffers {
    static constexpr int kBytes = staged_before<kOperands>().bytes;
    static constexpr int kAlignment = 1024;
    uint32_t address;
  };

  /// `first_row` is the warp's within a tile.
  TREADLE_DEVICE Epilogue(const HopperParams& params, const Operands<Body>& operands, Buffers buffers, int first_row)
      : p_(params), operands_(operands), buffers_(buffers), first_row_(first_row) {}

  static TREADLE_DEVICE void prefetch_maps(const HopperParams& p) {
#pragma unroll
    for (int i = 0; i < kStagedPosition<kOperands>; ++i) {
      if (kMayUseTma && p.staged[i].has_map) ptx::prefetch_tensor_map(p.store_maps[i]);
    }
  }

  TREADLE_DEVICE bool has_points(const Work& work) const {
    return work.row + first_row_ < work.row_end && work.column < work.column_end;
  }

  /// Starts the loads, and waits for none of them.
  TREADLE_DEVICE void prepare(const Work& work) {
    prepare(work, [&](int row, bool inside) { return looked_up(p_.result.rows, row, inside); });
  }

  /// With T::kMapsRows, `map_row(row, inside)` gives the result's row for a row of the product, or kNowhere.
  template <class MapRow>
  TREADLE_DEVICE void prepare(const Work& work, MapRow map_row) {
    work_ = work;
    origin_ = matrix_origin<kRank>(p_.result, work.batch);
    if constexpr (T::kMapsRows) {
#pragma unroll
      for (int band = 0; band < T::kBands; ++band) {
        const int row = band_row(band) + ptx::lane_index() % kChunkRows;
        mapped_rows_[band] = map_row(row, row < work.row_end);
      }
    }
    for_each_index<kOperands>([&](auto index) { this->template hold<decltype(index)::kValue>(); });
#pragma unroll 1
    for (int position = 0; position < T::kLoadBuffers; ++position) fetch(position);
  }

  TREADLE_DEVICE void run(typename T::Sums& sums) {
    if constexpr (T::kDefersStores) {
      drain();
      ptx::sync_warp();
    } else if constexpr (kMayUseTma && T::kUnrollsEpilogue) {
      // The common case gets straight code of its own, since the instruction cache holds only about one tile's
      // epilogue.
      if (is_all_boxes())
        return for_each_index<T::kBands>([&](auto band) { run_band<decltype(band)::kValue, true>(sums[band.kValue]); });
    }
    for_each_index<T::kBands>([&](auto band) { run_band<decltype(band)::kValue, false>(sums[band.kValue]); });
  }

  /// An SM stores only 32 bytes a clock. So with T::kDefersStores, `run` leaves what is staged in the buffers, and in
  /// registers once those are full. A second object takes that over, and stores it a chunk at a time during the next
  /// tile.
  TREADLE_DEVICE void take_stores(const Epilogue& other) {
    work_ = other.work_;
    origin_ = other.origin_;
    mapped_rows_[0] = other.mapped_rows_[0];
    kept_ = other.kept_;
    stored_chunks_ = 0;
    owed_chunks_ = ceil_div(uint32_t(work_.column_end - work_.column), uint32_t{kChunkColumns});
  }

  TREADLE_DEVICE bool owes_stores() const { return stored_chunks_ < owed_chunks_; }

  TREADLE_DEVICE void store_next() {
    if (kKeptChunks > 0 && stored_chunks_ >= T::kStoreBuffers) {
      wait_for_store_buffer();
      for_each_index<kOperands>([&](auto index) {
        constexpr int kIndex = decltype(index)::kValue;
        if constexpr (kIsStaged<kIndex, Role::kStore>) {
          auto& slices = kept_.slices[kIndex];
#pragma unroll
          for (int i = 0; i < kSlices; ++i) {
            staged<kIndex>(stored_chunks_).write(i * kSliceColumns, from_words<ElementAt<Body, kIndex>>(slices[i]));
          }
#pragma unroll
          for (int i = kSlices; i < kKeptChunks * kSlices; ++i) slices[i - kSlices] = slices[i];
        }
      });
    }
    store_chunk<false>(0, work_.column + stored_chunks_ * kChunkColumns);
  }

  /// Shared memory must outlive the stores that read it.
  TREADLE_DEVICE void drain() const {
    if (ptx::elect_one()) ptx::bulk_wait_read<0>();
  }

 private:
  static constexpr bool kHasStagedLoads = staged_before<kOperands>().loads > 0;
  static constexpr bool kHoldsAllChunks = T::kLoadBuffers == T::kBands * kChunks;
  static constexpr bool kMayUseTma = T::kHasTma && kRank <= 5 && !T::kMapsRows;
  static constexpr int kReductions = T::Partials::kSize;
  static constexpr int kSlices = kChunkColumns / kSliceColumns;
  static constexpr int kKeptChunks = T::kDefersStores && kChunks > T::kStoreBuffers ? kChunks - T::kStoreBuffers : 0;

  /// With one buffer, a chunk's loads move to registers first, so that the next chunk's can start.
  static constexpr bool kReadsAhead = kHasStagedLoads && T::kLoadBuffers == 1 && !kHoldsAllChunks;

  /// A slice of any type. Only the words that are used take registers.
  using Words = Vec<uint32_t, kSliceValues>;

  template <class Values>
  static TREADLE_DEVICE Words to_words(const Values& values) {
    Words words{};
    insert(words, 0, bit_cast<Vec<uint32_t, sizeof(Values) / 4>>(values));
    return words;
  }

  template <class Element>
  static TREADLE_DEVICE auto from_words(const Words& words) {
    return bit_cast<Vec<Element, kSliceValues>>(slice<sizeof(Element) * kSliceValues / 4>(words, 0));
  }

  struct Kept {
    Words slices[kOperands + 1][(kKeptChunks + 1) * kSlices];
  };

  struct SlicePoints {
    static constexpr int kCount = kSliceValues;
    Point<kRank> origin;
    int rows[2];
    int column, columns;

    TREADLE_DEVICE Point<kRank> operator[](int i) const {
      return point_in(origin, rows[Slice::row_half(i)], column + Slice::column(i), columns);
    }
  };

  struct Io : GeneralIo<Body, SlicePoints> {
    using Base = GeneralIo<Body, SlicePoints>;
    Epilogue& owner;
    const typename T::Band& sums;  ///< The chunk is at its front.
    int band, chunk;
    int first_column;  ///< Within the chunk.
    bool& has_store_buffer;
    bool is_inside;  ///< Known to be, when the kernel is compiled.

    template <int kProduct>
    TREADLE_DEVICE auto anchor() const {
      return make_vec<kSliceValues>([&](int i) { return sums[(kProduct * T::kTileColumns + first_column) / 2 + i]; });
    }

    template <int kIndex>
    TREADLE_DEVICE auto read() const {
      using Element = ElementAt<Body, kIndex>;
      const uint32_t* held = owner.held_[kIndex];
      if constexpr (kHasAccess<Body, kIndex, Access::kPerRow>) {
        return make_vec<kSliceValues>([&](int i) { return from_word<Element>(held[2 * band + Slice::row_half(i)]); });
      } else if constexpr (kHasAccess<Body, kIndex, Access::kPerColumn>) {
        return spread_columns(make_vec<2>([&](int i) { return from_word<Element>(held[i]); }));
      } else if constexpr (kHasAccess<Body, kIndex, Access::kStaged>) {
        if constexpr (kReadsAhead)
          return from_words<Element>(owner.kept_.slices[kIndex][first_column / kSliceColumns]);
        else
          return owner.template staged<kIndex>(band * kChunks + chunk).read(first_column);
      } else {
        return Base::template read<kIndex>();
      }
    }

    template <int kIndex, class Values>
    TREADLE_DEVICE void store(const Values& values) const {
      if constexpr (kHasAccess<Body, kIndex, Access::kStaged>) {
        const auto all = broadcast<kSliceValues>(values);
        if (!has_store_buffer) owner.wait_for_store_buffer();
        has_store_buffer = true;
        if (kKeptChunks == 0 || chunk < T::kStoreBuffers)
          return owner.template staged<kIndex>(T::kDefersStores ? chunk : owner.stored_chunks_)
              .write(first_column, all);
        owner.kept_.slices[kIndex][(chunk - T::kStoreBuffers) * kSlices + first_column / kSliceColumns] = to_words(all);
      } else {
        Base::template store<kIndex>(values);
      }
    }

    template <int kYield, class Values>
    TREADLE_DEVICE void yield(const Values& values) const {
      const bool is_whole = is_inside || (!T::kMapsRows && owner.band_row(band) + kChunkRows <= owner.work_.row_end &&
                                          this->points.column + kSliceColumns <= this->points.columns);
      for_each_index<kReductions>([&](auto index) {
        using Partial = TypeAt<decltype(index)::kValue, typename T::Partials>;
        if constexpr (Partial::kYield == kYield) {
          auto inside = broadcast<kSliceValues>(values);
          if (!is_whole) {
            const auto& points = this->points;
            const auto ends = make_vec<2>([&](int half) {
              return (T::kMapsRows
                          ? points.rows[half] == kNowhere
                          : ptx::lane_index() / kLanesPerRow + 8 * half >= owner.work_.row_end - owner.band_row(band))
                         ? 0
                         : points.columns;
            });
            inside = make_vec<kSliceValues>([&](int i) {
              return points.column + Slice::column(i) < ends[Slice::row_half(i)] ? inside[i] : Partial::identity();
            });
          }
          Partial::add(owner.states_[index.kValue], inside, owner.partial_place(index.kValue, band),
                       this->points.column);
        }
      });
    }

    /// A block is T::kBlockColumns of a row, which lie in the four lanes of that row.
    template <class Reducer, class Values>
    TREADLE_DEVICE auto block_reduce(const Values& values) const {
      constexpr int kBlockValues = T::kBlockColumns / 2;  // Of both rows.
      const auto totals = make_vec<2 * kSliceValues / kBlockValues>([&](int which) {
        const auto own = make_vec<kBlockValues / 2>(
            [&](int i) { return values[which / 2 * kBlockValues + i / 2 * 4 + which % 2 * 2 + i % 2]; });
        return reduce_lanes<kLanesPerRow>(Reducer::of(own), [](auto a, auto b) { return Reducer::combine(a, b); });
      });
      return make_vec<kSliceValues>([&](int i) { return totals[i / kBlockValues * 2 + Slice::row_half(i)]; });
    }

    template <int kIndex, class Values, class Offsets, class Mask>
    TREADLE_DEVICE void block_scatter(const Values& values, const Offsets& offsets, const Mask& mask) const {
      Base::template scatter<kIndex>(values, offsets, make_vec<kSliceValues>([&](int i) {
                                       return Slice::column_offset(i) % T::kBlockColumns == 0 &&
                                              ptx::lane_index() % kLanesPerRow == 0 && mask[i];
                                     }));
    }

    template <class Element>
    TREADLE_DEVICE Vec<Element, kSliceValues> spread_columns(const Vec<Element, 2>& own) const {
      Vec<Element, kSliceValues> values{};
#pragma unroll
      for (int i = 0; i < kSliceValues; i += 4) {
        const int holder = (first_column + Slice::column(i)) / 2;
        Vec<Element, 2> pair;
        if constexpr (sizeof(Element) == 4)
          pair = make_vec<2>([&](int j) { return ptx::shuffle(own[j], holder); });
        else
          pair = {{ptx::shuffle(own.words[0], holder)}};
        insert(values, i, pair);
        insert(values, i + 2, pair);
      }
      return values;
    }
  };

  template <class Element>
  using Raw = Conditional<sizeof(Element) == 4, uint32_t, Piece<sizeof(Element)>>;

  template <class Element>
  static TREADLE_DEVICE Element from_word(uint32_t word) {
    return bit_cast<Element>(Raw<Element>(word));
  }

  TREADLE_DEVICE int band_row(int band) const { return work_.row + first_row_ + band * T::kBandStride; }

  /// The result's row for one of the warp's rows of a band. The whole warp calls it.
  TREADLE_DEVICE int result_row(int band, int own_row) const {
    if constexpr (T::kMapsRows) return ptx::shuffle(band == 0 ? mapped_rows_[0] : mapped_rows_[T::kBands - 1], own_row);
    return own_row < work_.row_end - band_row(band) ? band_row(band) + own_row : kNowhere;
  }

  TREADLE_DEVICE int thread_row(int band, int half) const {
    return result_row(band, ptx::lane_index() / kLanesPerRow + 8 * half);
  }

  template <int kIndex>
  TREADLE_DEVICE StagedChunk<ElementAt<Body, kIndex>> staged(uint32_t position) const {
    using Tile = typename StagedChunk<ElementAt<Body, kIndex>>::Tile;
    constexpr int kBuffers = kIsStaged<kIndex, Role::kLoad> ? T::kLoadBuffers : T::kStoreBuffers;
    constexpr int kOffset = staged_before<kIndex>().bytes;
    return {Tile{buffers_.address + kOffset + position % kBuffers * Tile::kBytes}};
  }

  template <int kIndex>
  static constexpr int kStagedPosition = staged_before<kIndex>().operands;

  template <int kIndex>
  TREADLE_DEVICE GlobalChunk<ElementAt<Body, kIndex>> global(int column) const {
    const auto& operand = operands_[kIndex];
    return {static_cast<ElementAt<Body, kIndex>*>(operand.pointer()) + origin_.offset_in(operand) + column,
            operand.strides[kRank - 2], work_.column_end - column, p_.staged[kStagedPosition<kIndex>].is_aligned};
  }

  TREADLE_DEVICE PartialPlace partial_place(int reduction, int band) const {
    const ScheduleParams& schedule = p_.schedule;
    return {p_.partials[reduction],
            T::kGrouping == Grouping::kRows ? 0 : work_.batch,
            T::kMapsRows ? p_.result.rows.limit : schedule.rows,
            schedule.rows,
            schedule.columns,
            band_row(band),
            work_.column_end,
            work_.column_tile,
            ceil_div(schedule.columns, schedule.tile_columns)};
  }

  /// Positions outside the product read a neighbour's value, which nothing uses.
  template <int kIndex>
  TREADLE_DEVICE void hold() {
    using Element = ElementAt<Body, kIndex>;
    const auto& operand = operands_[kIndex];
    const auto word_at = [&](int position, int axis) {
      const auto* first = static_cast<const Raw<Element>*>(operand.pointer()) + origin_.offset_in(operand);
      return ptx::load_global(first + int64_t{position} * int(operand.strides[axis]));
    };
    if constexpr (kHasAccess<Body, kIndex, Access::kPerRow>) {
#pragma unroll
      for (int i = 0; i < 2 * T::kBands; ++i) held_[kIndex][i] = word_at(max(thread_row(i / 2, i % 2), 0), kRank - 2);
    } else if constexpr (kHasAccess<Body, kIndex, Access::kPerColumn>) {
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) {
        const int column = work_.column + i / 2 * kChunkColumns + 2 * ptx::lane_index() + i % 2;
        held_[kIndex][i] = word_at(min(column, p_.schedule.columns - 1), kRank - 1);
      }
    } else if constexpr (kIsStaged<kIndex, Role::kLoad> && !kHoldsAllChunks) {
      prefetch(global<kIndex>(work_.column));
    }
  }

  template <class Element>
  TREADLE_DEVICE void prefetch(const GlobalChunk<Element>& tile) const {
    constexpr int kLineColumns = 128 / sizeof(Element);
#pragma unroll
    for (int band = 0; band < T::kBands; ++band) {
      const int row = result_row(band, ptx::lane_index() % kChunkRows);
#pragma unroll
      for (int first = 0; first < T::kTileColumns; first += kWarpThreads / kChunkRows * kLineColumns) {
        const int column = first + ptx::lane_index() / kChunkRows * kLineColumns;
        if (row != kNowhere && column < tile.columns) {
          ptx::prefetch_l2(tile.first + row * tile.row_stride + column);
        }
      }
    }
  }

  /// `position` counts the chunks of all bands.
  TREADLE_DEVICE void fetch(int position) const {
    if constexpr (kHasStagedLoads) {
      for_each_index<kOperands>([&](auto index) {
        constexpr int kIndex = decltype(index)::kValue;
        if constexpr (kIsStaged<kIndex, Role::kLoad>) {
          if (position >= T::kBands * kChunks) return;
          staged<kIndex>(position).fetch(global<kIndex>(work_.column + position % kChunks * kChunkColumns),
                                         [&](int row) { return result_row(position / kChunks, row); });
        }
      });
      ptx::copy_async_commit();
    }
  }

  /// TMA clips at the end of the tensor, but not at the end of a group or of a narrowed tile.
  TREADLE_DEVICE bool is_box(int band, int column) const {
    return kMayUseTma && (T::kGrouping != Grouping::kRows || band_row(band) + kChunkRows <= work_.row_end) &&
           (column + kChunkColumns <= work_.column_end || work_.column_end == p_.schedule.columns);
  }

  TREADLE_DEVICE bool has_any_map() const {
    bool has_map = false;
#pragma unroll
    for (int i = 0; i < kStagedPosition<kOperands>; ++i) has_map |= p_.staged[i].has_map;
    return has_map;
  }

  /// Whether every chunk is inside the product, and every staged store goes by TMA.
  TREADLE_DEVICE bool is_all_boxes() const {
    bool has_maps = true;
    for_each_index<kOperands>([&](auto index) {
      constexpr int kIndex = decltype(index)::kValue;
      if constexpr (kIsStaged<kIndex, Role::kStore>) has_maps &= p_.staged[kStagedPosition<kIndex>].has_map;
    });
    return has_maps && work_.column + T::kTileColumns == work_.column_end &&
           band_row(T::kBands - 1) + kChunkRows <= work_.row_end;
  }

  template <int kIndex, bool kAllBoxes>
  TREADLE_DEVICE void flush(int band, int column, bool suits_tma) const {
    const auto chunk = staged<kIndex>(stored_chunks_);
    if constexpr (kMayUseTma) {
      if (kAllBoxes || (suits_tma && p_.staged[kStagedPosition<kIndex>].has_map)) {
        int at[kRank] = {column, band_row(band)};
#pragma unroll
        for (int axis = 2; axis < kRank; ++axis) at[axis] = origin_.coordinates[kRank - 1 - axis];
        if (ptx::elect_one()) tma::store(chunk.tile, p_.store_maps[kStagedPosition<kIndex>], at);
        return;
      }
    }
    constexpr bool kKeepsLeft = T::kStoreBuffers > 1;
    const bool ends = !kKeepsLeft || column + kChunkColumns >= work_.column_end;
    chunk.flush(
        global<kIndex>(column), [&](int row) { return result_row(band, row); }, staged<kIndex>(stored_chunks_ - 1).tile,
        kKeepsLeft && column > work_.column, ends);
  }

  template <bool kAllBoxes>
  TREADLE_DEVICE void run_chunk(int band, int chunk, const typename T::Band& sums, const int (&rows)[2]) {
    const int column = work_.column + chunk * kChunkColumns;
    bool has_store_buffer = T::kDefersStores;  // It is waited for as late as can be.
    if constexpr (kHasStagedLoads) ptx::sync_warp();
    if constexpr (kReadsAhead) read_ahead(band * kChunks + chunk);
#pragma unroll
    for (int first = 0; first < kChunkColumns; first += kSliceColumns) {
      const SlicePoints points{origin_, {rows[0], rows[1]}, column + first, work_.column_end};
      Io io{{operands_, points}, *this, sums, band, chunk, first, has_store_buffer, kAllBoxes};
      Body::run(io);
    }
    if constexpr (!T::kDefersStores) store_chunk<kAllBoxes>(band, column);
  }

  TREADLE_DEVICE void read_ahead(int position) {
    for_each_index<kOperands>([&](auto index) {
      constexpr int kIndex = decltype(index)::kValue;
      if constexpr (kIsStaged<kIndex, Role::kLoad>) {
#pragma unroll
        for (int i = 0; i < kSlices; ++i)
          kept_.slices[kIndex][i] = to_words(staged<kIndex>(position).read(i * kSliceColumns));
      }
    });
    ptx::sync_warp();
    fetch(position + 1);
  }

  TREADLE_DEVICE void wait_for_store_buffer() const {
    if (T::kHasTma && ptx::elect_one()) ptx::bulk_wait_read<T::kStoreBuffers - 1>();
    ptx::sync_warp();
  }

  template <bool kAllBoxes>
  TREADLE_DEVICE void store_chunk(int band, int column) {
    const bool suits_tma = is_box(band, column);
    if (kAllBoxes || (suits_tma && has_any_map()))
      ptx::fence_proxy_async();  // It waits for earlier stores, so only if need be.
    ptx::sync_warp();
    for_each_index<kOperands>([&](auto index) {
      if constexpr (kIsStaged<decltype(index)::kValue, Role::kStore>)
        flush<decltype(index)::kValue, kAllBoxes>(band, column, suits_tma);
    });
    if (T::kHasTma && ptx::elect_one()) ptx::bulk_commit();
    ++stored_chunks_;
  }

  /// Brings the next chunk's registers to the front. That lets a long body be compiled once, in a loop; in an unrolled
  /// loop it costs nothing.
  TREADLE_DEVICE void advance(typename T::Band& sums) {
    constexpr int kStep = kChunkColumns / 2;
#pragma unroll
    for (int i = 0; i < T::Band::kRegisters; ++i) {
      if (i % (kChunks * kStep) + kStep < kChunks * kStep) sums[i] = sums[i + kStep];
    }
    for_each_index<kOperands>([&](auto index) {
      if constexpr (kHasAccess<Body, decltype(index)::kValue, Access::kPerColumn>) {
        uint32_t* held = held_[index.kValue];
        const auto before = make_vec<2 * kChunks>([&](int i) { return held[i]; });
#pragma unroll
        for (int i = 0; i < 2 * kChunks; ++i) held[i] = before[(i + 2) % (2 * kChunks)];
      }
    });
  }

  template <int kBand, bool kAllBoxes>
  TREADLE_DEVICE void run_band(typename T::Band& sums) {
    const int rows[2] = {thread_row(kBand, 0), thread_row(kBand, 1)};
    const bool has_rows = kAllBoxes || band_row(kBand) < work_.row_end;
    for_each_index<kReductions>([&](auto index) {
      using Partial = TypeAt<decltype(index)::kValue, typename T::Partials>;
      states_[index.kValue][0] = states_[index.kValue][1] = Partial::identity();
    });
    // A loop keeps all the sums alive until its end, which the first band of the largest tiles cannot afford.
    constexpr bool kIsCrowded = (T::kBands - kBand) * T::Band::kRegisters > 128;
    constexpr int kUnrolled =
        kAllBoxes || kIsCrowded || T::kDefersStores || (!kMayUseTma && T::kUnrollsEpilogue) ? kChunks : 1;
#pragma unroll kUnrolled
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if constexpr (kHasStagedLoads) ptx::copy_async_wait<kHoldsAllChunks ? 0 : T::kLoadBuffers - 1>();
      const bool runs =
          kAllBoxes || T::kDefersStores || (has_rows && work_.column + chunk * kChunkColumns < work_.column_end);
      if (runs) run_chunk<kAllBoxes>(kBand, chunk, sums, rows);
      if (!kHoldsAllChunks && !(kReadsAhead && runs)) fetch(kBand * kChunks + chunk + T::kLoadBuffers);
      advance(sums);
    }
    for_each_index<kReductions>([&](auto index) {
      using Partial = TypeAt<decltype(index)::kValue, typename T::Partials>;
      if (has_rows) Partial::finish(states_[index.kValue], partial_place(index.kValue, kBand), rows);
    });
  }

  const HopperParams& p_;
  const Operands<Body>& operands_;
  Buffers buffers_;
  int first_row_;
  uint32_t stored_chunks_ = 0, owed_chunks_ = 0;
  Kept kept_ = {};

  Work work_;
  Point<kRank> origin_;
  int mapped_rows_[T::kBands];
  uint32_t held_[kOperands + 1][2 * (kChunks + T::kBands)];
  float states_[kReductions + 1][2];
};

}  // namespace treadle::kernels::matmul
