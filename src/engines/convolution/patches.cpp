// The forms of kernels/convolution/patches.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "engines/convolution/implicit.h"

namespace treadle::convolutions {
namespace {

using enum products::Schedule;
using products::TileShape;

constexpr TileShape kRowShapes[] = {{128, 64, kPingPong, 1}};
constexpr TileShape kDepthShapes[] = {{128, 192, kCooperative, 1}, {64, 192, kPingPong, 1}, {64, 64, kPingPong, 1}};

constexpr int kElementBytes = 2, kPieceElements = 8, kLongestSide = 256;

/// The part of an image that lies under a box of pixels, in shared memory.
class Patches {
 public:
  /// A row of the image holds all its channels, or one.
  Patches(const ConvolutionGeometry& geometry, const View& image, int64_t row_channels)
      : image_(image), row_channels_(row_channels) {
    const auto along = [](const Dims& values, int64_t absent) {
      Dims all{absent, absent};
      all.insert(all.end(), values.begin(), values.end());
      return pixel_dims(all, absent);
    };
    stride_ = along(geometry.stride, 1);
    dilation_ = along(geometry.dilation, 1);
    padding_ = along(geometry.padding, 0);
    taps_ = along(spatial_dims(geometry.filter), 1);
  }

  /// The longest runs of a window that are always aligned.
  int run_bytes() const { return kElementBytes * static_cast<int>(std::gcd<int64_t>(row_channels_, kPieceElements)); }

  /// TMA's box, with `spare` further pieces in each row.
  Dims sides(const PixelDims& box, int spare = 0) const {
    const auto side = [&](int axis) {
      return (box[axis] - 1) * stride_[axis] + (taps_[axis] - 1) * dilation_[axis] + 1;
    };
    const int64_t most_skipped = kPieceElements - run_bytes() / kElementBytes;
    return {round_up(side(0) * row_channels_ + most_skipped, kPieceElements) + int64_t{spare} * kPieceElements, side(1),
            side(2), image_.dims[1] / row_channels_, box[kSampleAxis]};
  }

  static bool fits(const Dims& sides, int room_bytes) {
    return std::ranges::max(sides) <= kLongestSide && volume(sides) * kElementBytes <= room_bytes;
  }

  PatchParams params(const Dims& sides) const {
    const auto bytes = [&](int axes) { return static_cast<int>(volume(sides, all_axes(axes))) * kElementBytes; };
    PatchParams params{.bytes = bytes(products::kMapRank),
                       .row_channels = static_cast<int>(row_channels_),
                       .strides = {static_cast<int>(row_channels_) * kElementBytes, bytes(1), bytes(2), bytes(4)},
                       .channel_stride = row_channels_ > 1 ? kElementBytes : bytes(3)};
    std::copy_n(padding_.begin(), kSpatialAxes, params.padding);
    return params;
  }

  /// Rows are lengthened where that spreads a warp's windows over more banks.
  Dims best_sides(const PixelDims& box, int room_bytes) const {
    Dims best = sides(box);
    for (int spare = 1; spare < 8 && fits(sides(box, spare), room_bytes); ++spare) {
      if (conflicts(box, params(sides(box, spare))) < conflicts(box, params(best))) best = sides(box, spare);
    }
    return best;
  }

  TensorMapSpec map(const Dims& sides) const {
    const PixelDims extents = pixel_dims(image_.dims, 1), strides = pixel_dims(image_.strides, 0);
    TensorMapSpec spec{.base = image_.address(),
                       .dtype = image_.dtype,
                       .dims = {extents[0] * row_channels_, extents[1], extents[2], sides[3], extents[kSampleAxis]},
                       .strides = {1, strides[1], strides[2], image_.strides[1], strides[kSampleAxis]},
                       .box = sides,
                       .swizzle_bytes = 0};
    products::give_unit_axes_strides(spec);
    return spec;
  }

 private:
  /// The most words that the lanes of a warp read from one bank.
  int conflicts(const PixelDims& box, const PatchParams& patch) const {
    constexpr int kBanks = 32, kWordBytes = 4;
    std::array<int, kBanks> words{};
    int64_t last_word = -1;
    for (int lane = 0; lane < kBanks; ++lane) {
      int64_t rest = lane, offset = 0;
      for (int axis = 0; axis < kPixelAxes; rest /= box[axis++])
        offset += rest % box[axis] * stride_[axis] * patch.strides[axis];
      if (offset / kWordBytes != last_word) ++words[offset / kWordBytes % kBanks];
      last_word = offset / kWordBytes;
    }
    return std::ranges::max(words);
  }

  View image_;
  int64_t row_channels_;
  PixelDims stride_{}, dilation_{}, padding_{}, taps_{};
};

/// How many channels lie within the image's rows, if TMA can read those.
std::optional<int64_t> row_channels_of(const View& image) {
  const int last = rank_of(image.dims) - 1;
  const int64_t channels = image.dims[1];
  if (image.strides[1] == 1 && image.strides[last] == channels && image.alignment(axis_bit(1) | axis_bit(last)) >= 16)
    return channels;
  if (image.strides[last] == 1 && image.alignment(axis_bit(last)) >= 16) return 1;
  return std::nullopt;
}

/// Gives the forward pass its slots. Returns whether the filter fits in shared memory.
bool arrange_slots(ImplicitProduct& product, const View& filter) {
  // Each size of the filter's room is a kernel of its own.
  constexpr int64_t kFilterRooms[] = {40 << 10, 96 << 10};
  WindowParams& params = product.windows.params;
  const WindowAxis& axis = params.axes[0];
  const int row_channels = params.patch.row_channels, line_elements = axis.filter_taps.value * row_channels;
  const bool reads_words = row_channels % 2 == 0 || (axis.stride % 2 == 0 && std::abs(axis.tap_step) == 1);
  SlotParams& slots = params.slots;
  slots.lead = reads_words ? params.patch.padding[0] * row_channels & 1 : 0;
  slots.line_slots = kernels::Divisor::of(round_up(slots.lead + line_elements, reads_words ? 2 : 1));
  slots.rounds = ceil_div(params.taps * params.channels.value / line_elements * slots.line_slots.value, kRoundSlots);
  std::ranges::copy(pixel_dims(filter.strides, 0), slots.filter_strides);
  slots.filter_channel_stride = filter.strides[1];
  product.resident_filter = filter.address();

  const int64_t bytes =
      round_up(filter.dims[0], kRowShapes[0].sum_columns) * slots.rounds * kRoundSlots * kElementBytes;
  const auto* room = std::ranges::lower_bound(kFilterRooms, bytes);
  if (room == std::end(kFilterRooms) || slots.rounds * kRoundSlots > kMaxSlots) return false;
  products::Form& form = product.form;
  form.header = "convolution/patches/forward.cuh";
  form.type = format("convolution::PatchRows<{}, {}>", reads_words, *room);
  form.shapes = kRowShapes;
  form.request_weight = 0.25;
  constexpr double kPerTile = 0.7, kPerRound = 0.25;
  const double tile = kPerTile + kPerRound * slots.rounds * (reads_words ? 1 : 1.5);
  form.line_microseconds = tile / (kRowShapes[0].rows + kRowShapes[0].sum_columns);
  form.shared_bytes = static_cast<int>(*room) + kSlotTableBytes;
  return true;
}

}  // namespace

Offer offer_patches(const ImplicitProduct& given, const Step& step, const Target& target) {
  constexpr int64_t kMostChannels = 24;
  ImplicitProduct product = given;
  const Convolution& convolution = product.convolution;
  const int64_t channels = product.source_channels();
  const Dtype dtype = product.format.a;
  Windows& windows = product.windows;
  if (convolution.pass == Pass::kDataGradient || convolution.geometry.groups > 1 || channels > kMostChannels ||
      channels * windows.params.taps > kMaxWindowElements || !is_16_bit_float(dtype) ||
      product.format.summation != products::Summation::kDirect ||
      convolution.geometry.image.back() * channels > INT32_MAX / 2) {
    return {};
  }

  const bool is_forward = !product.is_weight_gradient();
  products::Form& form = product.form;
  products::PackedFactors& factors = product.factors;
  const auto copied = [&](const View& view, int dense_axes) {
    form.before.push_back({view, allocate_channels_last(factors, dtype, view.dims, dense_axes)});
    return form.before.back().to;
  };
  View image = is_forward ? convolution.a : convolution.b;
  const std::optional<int64_t> row_channels = image.dtype == dtype ? row_channels_of(image) : std::nullopt;
  if (!row_channels) image = copied(image, 2);
  const Patches patches(convolution.geometry, image, row_channels.value_or(channels));
  const int room_bytes = windows.box_pixels() * (is_forward ? products::kDepthBytes : kPatchBytesPerPixel);
  const bool has_box = windows.choose_box([&](const PixelDims& box) {
    const Dims sides = patches.sides(box);
    // Unfolding costs far more than loading, but TMA takes a while for each row.
    constexpr double kRowsLikeABox = 512;
    return Patches::fits(sides, room_bytes) ? kRowsLikeABox + static_cast<double>(volume(sides, ~axis_bit(0)))
                                            : INFINITY;
  });
  if (!has_box) return {};
  const PixelDims box = windows.box(windows.box_pixels());
  const Dims sides = patches.best_sides(box, room_bytes);
  windows.params.patch = patches.params(sides);
  windows.params.channels = kernels::Divisor::of(channels);

  // The cost model sees the windows as gathered lines that are whole cache lines apart.
  factors.gathers = !is_forward;
  const int64_t line = products::kDepthBytes / kElementBytes;
  factors.a = factors.b[0] = {{.dtype = dtype, .dims = {line, line}, .strides = {line, line}}, false};
  Image gradient;
  if (is_forward) {
    const View& filter = convolution.b;
    if (!arrange_slots(product, filter.dtype == dtype ? filter : copied(filter, 1))) return {};
  } else {
    gradient = product.take_image(convolution.a, 0);
    form.header = "convolution/patches/weight_gradient.cuh";
    form.type = format("convolution::PatchDepth<{}>", patches.run_bytes());
    form.shapes = kDepthShapes;
    form.line_microseconds = 1.8e-3;
    form.request_weight = 2;
    form.shared_bytes = kPatchStorageBytes;
  }
  form.bind_factors = [=, map = patches.map(sides)](products::Binder& binder, products::HopperParams& params,
                                                    const products::HopperPlan&) {
    binder.bind(params.factor_maps[is_forward ? 0 : 1][0], map);
    if (!is_forward) binder.bind(params.factor_maps[0][0], gradient.with_box(box));
  };
  return std::move(product).offer(step, target, "patches", false);
}

}  // namespace treadle::convolutions
