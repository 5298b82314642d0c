// The engine of depthwise convolutions: kernels/convolution/depthwise/correlation.cuh and weight_gradient.cuh.
#include <algorithm>

#include "engines/convolution/strips.h"
#include "engines/map/terms.h"

namespace treadle::depthwise {
namespace {

using Pass = Convolution::Pass;

constexpr int kLongestStride = 8;

/// How the windows of a strip lie on the source.
class Kernel {
 public:
  /// The first of `images` is the source.
  Kernel(const Convolution& convolution, const std::vector<View>& images)
      : row_(axis_of(convolution, convolution.geometry.spatial_rank() - 1)),
        taps_(chunk_taps(row_)),
        strips_(images, taps_ > kFewTaps ? 4 : 8, most_columns()),
        positions_(choose_positions()) {
    windows_ = {
        .row_taps = row_.taps, .chunks = ceil_div(row_.taps, taps_), .chunk_step = taps_ * row_.step / denominator()};
    find_outer_axes(convolution, windows_);
    // Only the padding's remainder is compiled in, which keeps vectors aligned and quotients whole.
    const int lowest = row_.first + std::min((taps_ - 1) * row_.step, 0), unit = strips_.columns * denominator();
    windows_.origin = (lowest - (lowest % unit + unit) % unit) / denominator();
  }

  /// Chunks must lie alike on the source, and one must fit in registers.
  static bool takes(const OuterAxis& row) {
    const int taps = chunk_taps(row);
    return std::max(row.numerator, row.denominator.value) <= kLongestStride &&
           (taps == row.taps || taps * row.step % row.denominator.value == 0);
  }

  const Strips& strips() const { return strips_; }
  const WindowParams& windows() const { return windows_; }
  int positions() const { return positions_; }

  std::string config(StructWriter config, Dtype source, Dtype other) const {
    strips_.configure(config);
    return config.type("Source", source)
        .type("Other", other)
        .type("Window", format("depthwise::Window<{}, {}, {}, {}, {}, {}>", positions_, taps_,
                               row_.first - windows_.origin * denominator(), taps_ > 1 ? row_.step : 1, row_.numerator,
                               denominator()))
        .constant("kHasChunks", windows_.chunks > 1)
        .constant("kDivides", divides(windows_))
        .str();
  }

 private:
  static constexpr int kFewTaps = 4;

  /// Taps that lie far apart share no columns, so nothing is lost by taking them one at a time.
  static int chunk_taps(const OuterAxis& row) {
    constexpr int kMostTaps = 8, kLongestStep = 4;
    return std::abs(row.step) > kLongestStep ? 1 : std::min(row.taps, kMostTaps);
  }

  int denominator() const { return row_.denominator.value; }

  /// A thread has about 32 sums. With one channel it has fewer, since the rows of images are short.
  int choose_positions() const {
    if (strips_.along_rows)
      return round_up(8, denominator()) * (strips_.outer_axes == 0 && row_.numerator == 1 ? 2 : 1);
    return round_up(strips_.channels < 8 && row_.numerator == 1 ? 8 : 4, denominator());
  }

  /// Vectors must stay aligned from strip to strip, and from chunk to chunk.
  int most_columns() const {
    const int positions = round_up(8, denominator());
    const int steps = 8 | positions | positions * row_.numerator / denominator() |
                      (taps_ < row_.taps ? taps_ * row_.step / denominator() : 0);
    return steps & -steps;
  }

  OuterAxis row_;
  int taps_;
  Strips strips_;
  int positions_;
  WindowParams windows_{};
};

/// (channel, tap), with neighbouring channels if a thread takes several.
View flat_filter(const View& filter, const Strips& strips, map::Launches& launches, const Target& target) {
  const Dims dims{filter.dims[0], volume(filter.dims) / filter.dims[0]};
  const std::optional<View> flat = filter.reshape(dims);
  if (flat && span_of(dims, flat->strides) <= kLargestCount &&
      (strips.channels == 1 || map::has_vectors(*flat, 0, strips.channels)))
    return *flat;
  AxisList order = row_major_order(rank_of(filter.dims));
  std::ranges::rotate(order, order.begin() + 1);
  return copy_of(filter, order, launches, target).reshape(dims).value();
}

Expression body_in_order(const Expression& given, bool along_rows) {
  const int rank = rank_of(given.dims);
  std::vector<AxisList> axes;
  for (const int axis : along_rows ? row_major_order(rank) : channels_last_order(rank)) axes.push_back({axis});
  Expression body = given.regroup(axes).expression;
  map::hoist_reads(body);
  return body;
}

/// Returns whether the threads can be counted.
bool add_correlation(const Convolution& convolution, const Step& step, const Kernel& kernel, map::Launches& launches,
                     const Target& target) {
  const Strips& strips = kernel.strips();
  const Dims& dims = step.body.dims;
  const int64_t row_strips = ceil_div(dims.back(), kernel.positions()), vectors = dims[1] / strips.channels;
  const int64_t threads = volume(dims, ~axis_bit(1)) / dims.back() * row_strips * vectors;
  if (threads > INT32_MAX - kThreads) return false;
  // With a cache line of channels innermost, a block covers many rows of the same columns.
  const int64_t line = vectors % strips.channel_lanes() == 0 ? strips.channel_lanes() : vectors;

  const Expression body = body_in_order(step.body, strips.along_rows);
  const int64_t run_columns = 8 | kernel.positions() | dims.back();
  map::Mapping mapping{.width = strips.along_rows ? static_cast<int>(run_columns & -run_columns) : strips.channels,
                       .run_axes = axis_bit(rank_of(dims) - (strips.along_rows ? 1 : 2)),
                       .has_long_offsets = map::needs_long_offsets(body, 0)};
  mapping.runs = kernel.positions() * strips.channels / mapping.width;

  const View filter = flat_filter(convolution.b, strips, launches, target);
  CorrelationParams params{.filter_channel_stride = static_cast<int>(filter.strides[0]),
                           .filter_tap_stride = static_cast<int>(filter.strides[1]),
                           .windows = kernel.windows(),
                           .innermost = Divisor::of(strips.along_rows ? row_strips : line),
                           .channel_groups = Divisor::of(strips.along_rows ? vectors : vectors / line),
                           .strips = Divisor::of(row_strips),
                           .threads = static_cast<int>(threads),
                           .width = static_cast<int>(dims.back())};
  Launch launch = map::early_launch(ceil_div(threads, kThreads), kThreads);
  Binder binder(launch.arguments, &params);
  strips.bind(binder, params.source, convolution.a);
  binder.bind(params.filter, filter.address(), map::vector_bytes(filter.dtype, strips.channels));
  launch.arguments.append(params);
  append_operands(launch.arguments, body, mapping.chooser());
  const std::string config = kernel.config(mapping.config(4), convolution.a.dtype, filter.dtype);
  launches.calls.push_back(
      {kernel_source("depthwise_convolution", "convolution/depthwise/correlation.cuh",
                     config + fusion_source("Body", body, mapping.chooser()), "depthwise::Correlation<Config, Body>"),
       std::move(launch)});
  return true;
}

void add_weight_gradient(const Convolution& convolution, const View& gradient, const Step& step, const Kernel& kernel,
                         map::Launches& launches, const Target& target) {
  const int64_t taps = convolution.geometry.taps();
  WeightGradientParams params{.windows = kernel.windows()};
  const SlicedSums sums(kernel.strips(), gradient.dims, kernel.positions(), taps,
                        taps / params.windows.row_taps * params.windows.chunks, launches, target);
  Launch launch = sums.launch();
  Binder binder(launch.arguments, &params);
  kernel.strips().bind(binder, params.image, convolution.b);
  kernel.strips().bind(binder, params.gradient, gradient);
  sums.bind(binder, params.slices);
  launch.arguments.append(params);
  launches.calls.push_back({kernel_source("depthwise_weight_gradient", "convolution/depthwise/weight_gradient.cuh",
                                          kernel.config(StructWriter("Config"), convolution.b.dtype, gradient.dtype),
                                          "depthwise::WeightGradient<Config>"),
                            std::move(launch)});
  launches.calls.push_back(sums.finishing_call(step.body, 0));
}

std::string obstacle_of(const Convolution& convolution, const Step& step) {
  const auto is_taken = [](Dtype dtype) { return bits_of(dtype) >= 8 && dtype != Dtype::kE8M0; };
  if (convolution.sum_dtype != Dtype::kFloat32 || !is_taken(convolution.a.dtype) || !is_taken(convolution.b.dtype))
    return "it takes types of 8 bits or more, with sums in fp32";
  if (!step.is_pointwise_after_anchor() || step.body.count(Term::Kind::kScatter) > 0)
    return "it takes a pointwise epilogue that does not scatter";
  if (!Kernel::takes(axis_of(convolution, convolution.geometry.spatial_rank() - 1)))
    return "it does not take this stride and dilation along the last axis";
  return "";
}

Offer offer(const Step& step, const Target& target) {
  const auto* convolution = step.anchor<Convolution>();
  if (convolution == nullptr || !convolution->geometry.is_depthwise()) return {};
  const ConvolutionGeometry& geometry = convolution->geometry;
  const bool is_weight_gradient = convolution->pass == Pass::kWeightGradient;
  const View& source = is_weight_gradient ? convolution->b : convolution->a;
  if (!geometry.has_short_positions() || !has_short_rows(source) || !has_short_rows(convolution->a))
    return decline("its pixels, its taps or a stride are over 2^30");
  if (std::string obstacle = obstacle_of(*convolution, step); !obstacle.empty()) return {.reason = std::move(obstacle)};

  map::Launches launches;
  std::vector<View> images{source};
  if (is_weight_gradient) images.push_back(laid_out_like(convolution->a, source, launches, target));
  const Kernel kernel(*convolution, images);
  if (is_weight_gradient) {
    add_weight_gradient(*convolution, images[1], step, kernel, launches, target);
  } else if (!add_correlation(*convolution, step, kernel, launches, target)) {
    return decline("it would take 2^31 threads or more");
  }
  // Each row of a weight gradient's taps loads and converts both images again.
  const double products = static_cast<double>(volume(geometry.result)) * static_cast<double>(geometry.taps()) *
                          (is_weight_gradient ? 4 : 1);
  return offer_of(std::move(launches), kernel.strips(), images, step.body.bytes_moved(), products, target);
}

}  // namespace
}  // namespace treadle::depthwise

namespace treadle {

extern const Engine kDepthwiseConvolution{"depthwise_convolution", Engine::Family::kTuned, depthwise::offer};

}  // namespace treadle
