// What depthwise kernels share. A thread works on a strip: kPositions neighbours in a row, of kChannels channels.
// Memory is read in vectors of kChannels channels or of kColumns columns, of which one is 1.
#pragma once

#include "convolution/depthwise/params.h"
#include "fusion/fusion.cuh"
#include "primitives/threads.cuh"

namespace treadle::kernels::depthwise {

/// Tap t of position p meets column (p * kNumerator + kFirst + t * kStep) / kDenominator, if that is whole.
template <int kPositions_, int kTaps_ = 1, int kFirst = 0, int kStep = 1, int kNumerator = 1, int kDenominator = 1>
struct Window {
  static constexpr int kPositions = kPositions_, kTaps = kTaps_;
  static constexpr int kSpan =
      ((kPositions - 1) * kNumerator + kFirst + max((kTaps - 1) * kStep, 0)) / kDenominator + 1;
  /// From one strip's columns to the next's.
  static constexpr int kAdvance = kPositions * kNumerator / kDenominator;
  static constexpr int kStride = kNumerator;

  /// Where there is no denominator.
  static TREADLE_HOST_DEVICE constexpr int column_of(int position, int tap) {
    return position * kNumerator + kFirst + tap * kStep;
  }

  /// -1 if there is none.
  static TREADLE_HOST_DEVICE constexpr int position_of(int column, int tap) {
    const int scaled = column * kDenominator - kFirst - tap * kStep;
    return scaled >= 0 && scaled % kNumerator == 0 && scaled / kNumerator < kPositions ? scaled / kNumerator : -1;
  }

  static TREADLE_HOST_DEVICE constexpr bool meets_any(int first_column, int columns) {
    for (int i = 0; i < columns * kTaps; ++i) {
      if (position_of(first_column + i / kTaps, i % kTaps) >= 0) return true;
    }
    return false;
  }
};

template <class Config>
using Channels = Vec<float, Config::kChannels>;

template <class Values>
TREADLE_DEVICE void add_product(Values& sum, const Values& a, const Values& b) {
  sum = apply<function::Add>(sum, apply<function::Mul>(a, b));
}

/// `row` is the offset of the row's start, in elements.
template <class Config, class Element>
TREADLE_DEVICE void* address_in(const ImageParams& image, int64_t row, uint32_t column) {
  const uint32_t column_bytes = Config::kColumns > 1 ? sizeof(Element) : image.column_bytes;
  return byte_of<Element>(image.data, row) + uint64_t{column} * column_bytes;
}

/// The columns of one row that a window meets. Those outside the image are zeros.
template <class Config, class Element, class AnyWindow>
class Row {
 public:
  /// `first` is a multiple of kColumns, as the width is. No load has a condition: under one, the compiler would work
  /// out the whole address again for each.
  TREADLE_DEVICE Row(const ImageParams& image, int64_t row, int first) {
    for_each_index<kPieces>([&](auto piece) {
      constexpr int kColumn = decltype(piece)::kValue * Config::kColumns;
      if constexpr (AnyWindow::meets_any(kColumn, Config::kColumns)) {
        const uint32_t column = first + kColumn, last = image.width - Config::kColumns;
        const auto loaded =
            load_vector<Element, kPieceElements>(address_in<Config, Element>(image, row, min(column, last)), 0);
        pieces_[piece.kValue] = column <= last ? loaded : Vec<Element, kPieceElements>{};
      }
    });
  }

  TREADLE_DEVICE Channels<Config> operator[](int column) const {
    if constexpr (Config::kColumns == 1)
      return cast<float>(pieces_[column]);
    else
      return splat(cast<float>(pieces_[column / Config::kColumns])[column % Config::kColumns]);
  }

  /// Calls visit(position, tap, values) with constants.
  template <class Visit>
  TREADLE_DEVICE void for_each_meeting(Visit visit) const {
#pragma unroll
    for (int column = 0; column < AnyWindow::kSpan; ++column) {
      const Channels<Config> values = (*this)[column];
#pragma unroll
      for (int tap = 0; tap < AnyWindow::kTaps; ++tap) {
        if (const int position = AnyWindow::position_of(column, tap); position >= 0) visit(position, tap, values);
      }
    }
  }

 private:
  static constexpr int kPieces = ceil_div(AnyWindow::kSpan, Config::kColumns);
  static constexpr int kPieceElements = Config::kChannels * Config::kColumns;

  Vec<Element, kPieceElements> pieces_[kPieces] = {};
};

/// Where a strip lies.
struct Strip {
  int sample, channel;
  int outer[kMaxOuterAxes];
  int number;  ///< Within its row.

  /// Of the row with outer coordinates 0.
  TREADLE_DEVICE int64_t plane_in(const ImageParams& image) const {
    return sample * image.sample_stride + channel * image.channel_stride;
  }
};

/// The row of the source that a strip meets under the outer taps `taps`. Returns whether there is one.
template <class Config>
TREADLE_DEVICE bool find_source_row(const ImageParams& source, const WindowParams& windows, const Strip& strip,
                                    const int (&taps)[kMaxOuterAxes], int64_t& row) {
  row = strip.plane_in(source);
  bool exists = true;
#pragma unroll
  for (int axis = 0; axis < Config::kOuterAxes; ++axis) {
    const OuterAxis& along = windows.outer[axis];
    int position = strip.outer[axis] * along.numerator + along.first + taps[axis] * along.step;
    if (Config::kDivides && position >= 0) exists &= take_digit(position, along.denominator) == 0;
    exists &= uint32_t(position) < uint32_t(along.source_extent);
    row += uint32_t(position) * source.outer_strides[axis];
  }
  return exists;
}

/// Calls visit(row, the number of its row of taps) for each row of the source that a strip meets.
template <class Config, class Visit>
TREADLE_DEVICE void for_each_source_row(const ImageParams& source, const WindowParams& windows, const Strip& strip,
                                        Visit visit) {
  const auto taps_along = [&](int axis) { return axis < Config::kOuterAxes ? windows.outer[axis].taps : 1; };
  int tap_row = 0;
#pragma unroll 1
  for (int slow = 0; slow < taps_along(1); ++slow) {
#pragma unroll 1
    for (int fast = 0; fast < taps_along(0); ++fast, ++tap_row) {
      if (int64_t row; find_source_row<Config>(source, windows, strip, {fast, slow}, row)) visit(row, tap_row);
    }
  }
}

}  // namespace treadle::kernels::depthwise
