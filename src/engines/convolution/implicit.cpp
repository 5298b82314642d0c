#include "engines/convolution/implicit.h"

#include <algorithm>

namespace treadle::convolutions {
namespace {

using products::PackedFactor;

Factor placeholder(Dtype dtype, int64_t batches, int64_t lines, int64_t depth) {
  return {View{.dtype = dtype, .dims = {batches, lines, depth}, .strides = {0, 0, 0}}};
}

double memory_bytes_of(const Convolution& convolution, const Step& step) {
  const auto bytes = [](const View& view) { return bytes_of(view.dtype, volume(view.dims)); };
  return static_cast<double>(bytes(convolution.a) + bytes(convolution.b)) +
         products::kLeavesL2 * static_cast<double>(step.body.bytes_moved());
}

/// From a body over (group, tap, filter, channel), one that takes each run of `taps` taps at once, with an anchor for
/// each.
Expression with_taps_as_products(const Expression& body, int taps, bool runs_backwards) {
  Expression result{.dims = body.dims};
  result.dims[1] /= taps;
  for (int product = 0; product < taps; ++product) {
    const auto first_operand = static_cast<int>(result.operands.size()),
               first_term = static_cast<int>(result.terms.size());
    for (Operand operand : body.operands) {
      const int tap = runs_backwards ? taps - 1 - product : product;
      operand.view = operand.view.slice(1, tap, result.dims[1], taps).broadcast_to(result.dims);
      result.operands.push_back(std::move(operand));
    }
    for (Term term : body.terms) {
      for (int& argument : term.arguments) argument += argument != Term::kNone ? first_term : 0;
      term.index += term.kind == Term::Kind::kAnchor ? product : first_operand;
      result.terms.push_back(term);
    }
  }
  return result;
}

}  // namespace

TensorMapSpec Image::with_box(const PixelDims& box, const PixelDims& strides) const {
  TensorMapSpec spec = map;
  spec.box = {products::kDepthBytes / bytes_of(map.dtype)};
  spec.steps = {1};
  for (int axis = 0; axis < kPixelAxes; ++axis) {
    spec.steps.push_back(box[axis] > 1 ? strides[axis] : 1);
    spec.box.push_back(box[axis] * spec.steps.back());
  }
  return spec;
}

ImplicitProduct::ImplicitProduct(const Convolution& convolution, products::Format format)
    : convolution(convolution),
      format(format),
      windows(convolution),
      factors{.b = {{}}, .summation = format.summation, .numerical_notes = format.notes},
      form{.kernel = "hopper_convolution", .maps_rows = !is_weight_gradient(), .line_microseconds = 1.13e-3} {}

int64_t ImplicitProduct::source_channels() const {
  return (is_weight_gradient() ? convolution.b : convolution.a).dims[1] / convolution.geometry.groups;
}

View ImplicitProduct::channels_last(const View& view, Dtype dtype) {
  if (view.strides[1] == 1 || view.dims[1] == 1 || view.dtype != dtype) return view;
  form.before.push_back({view, allocate_channels_last(factors, dtype, view.dims, 1)});
  return form.before.back().to;
}

Image ImplicitProduct::take_image(const View& given, size_t position) {
  const Dtype dtype = position == 0 ? format.a : format.b;
  const View view = convolution.geometry.groups == 1 ? channels_last(given, dtype) : given;
  const int64_t groups = convolution.geometry.groups, samples = view.dims[0], channels = view.dims[1] / groups;
  const int rank = rank_of(view.dims);
  const Regrouping regrouping = Regrouping::of_image(rank, groups, true);
  const auto oriented = [&](const View& pixels) {
    return is_weight_gradient() ? Factor{pixels}.transposed() : Factor{pixels};
  };

  // TMA must clip a group's channels unless they fill its panels, and has an axis for that only up to two dimensions.
  const bool has_spare_axis = convolution.geometry.spatial_rank() < kSpatialAxes;
  const bool fills_panels = bytes_of(dtype, channels) % products::kDepthBytes == 0;
  View pixels = regrouping.ordered(view);
  PackedFactor& factor = position == 0 ? factors.a : factors.b[0];
  if (view.dtype == dtype && products::has_aligned_rows(Factor{pixels}) &&
      (groups == 1 || has_spare_axis || fills_panels)) {
    factor = {oriented(pixels).view, !is_weight_gradient()};
  } else {
    factor = products::repack(oriented(regrouping(view).value_or(pixels)), dtype, !is_weight_gradient(), factors);
    pixels = oriented(factor.view).view.reshape(pixels.dims).value();
  }

  const auto drop_group = [](const Dims& values) {
    Dims rest(values.begin(), values.end() - 1);
    rest[0] = rest[1];
    return rest;
  };
  const PixelDims extents = pixel_dims(view.dims, 1), strides = pixel_dims(drop_group(pixels.strides), 0);
  Image image{{.base = pixels.address(),
               .dtype = dtype,
               .dims = {channels},
               .strides = {1},
               .rounds_to_tf32 = dtype == Dtype::kFloat32}};
  TensorMapSpec& map = image.map;
  map.dims.insert(map.dims.end(), extents.begin(), extents.end());
  map.strides.insert(map.strides.end(), strides.begin(), strides.end());
  if (factor.source && groups * factor.planes > 1) {
    map.dims.back() = factor.planes * groups * samples;
    map.strides.back() = factor.plane_stride / (groups * samples);
    image.params.group_steps[1 + kSampleAxis] = static_cast<int>(samples);
    image.params.plane_step = static_cast<int>(groups * samples);
  } else if (groups > 1 && has_spare_axis) {
    map.dims[kSpatialAxes] = groups;
    map.strides[kSpatialAxes] = pixels.strides[0];
    image.params.group_steps[kSpatialAxes] = 1;
  } else if (groups > 1) {
    map.dims[0] = groups * channels;
    image.params.group_steps[0] = static_cast<int>(channels);
  }
  products::give_unit_axes_strides(map);
  windows.params.images[position] = image.params;
  return image;
}

void ImplicitProduct::take_filter(const Factor& filter) {
  factors.b[0] =
      products::pack(filter, format.b, products::prefers_k_major(filter, format.b, products::Grouping::kNone), factors);
}

Offer ImplicitProduct::offer(const Step& step, const Target& target, std::string_view name, bool has_taps_in_batch) && {
  const int64_t groups = convolution.geometry.groups;
  const int rank = rank_of(step.body.dims);
  const Regrouping regrouping = is_weight_gradient() ? Regrouping::of_filter(rank, groups, has_taps_in_batch)
                                                     : Regrouping::of_image(rank, groups);
  std::optional<Step> regrouped = regroup_through_copies(step, regrouping, factors, form);
  if (!regrouped) return decline("its epilogue cannot take the output's pixels or taps as one axis");
  const auto products = static_cast<int>(factors.b.size());
  if (products > 1) regrouped->body = with_taps_as_products(regrouped->body, products, windows.params.halo.before > 0);
  const auto flat = std::make_shared<const Step>(std::move(*regrouped));

  WindowParams& params = windows.params;
  params.batch_taps = has_taps_in_batch ? products : params.taps;
  params.group_batches = kernels::Divisor::of(params.taps / params.batch_taps);
  const Dims& dims = flat->body.dims;
  const int64_t batches = groups * params.group_batches.value, pixels = windows.numbered_pixels();
  // Each phase has its own depth, which the kernel works out. The cost model is given the mean.
  const int64_t depth = is_weight_gradient() ? pixels
                        : resident_filter    ? factors.block_depth()
                                             : ceil_div(int64_t{params.taps} * params.channels.value, windows.phases());
  products::Problem problem{.a = placeholder(format.a, batches, is_weight_gradient() ? dims.end()[-2] : pixels, depth),
                            .b = std::vector(products, placeholder(format.b, batches, dims.back(), depth)),
                            .sum_dtype = convolution.sum_dtype,
                            .body = flat->body};
  if (!problem.is_addressable() || factors.scratch_bytes > products::kMostScratchBytes)
    return decline("it has 2^31 or more pixels or tiles, or would copy over 16 GiB");
  if (std::string obstacle = products::reduction_obstacle(*flat, problem); !obstacle.empty())
    return {.reason = std::move(obstacle)};

  static_assert(sizeof(ConvolutionParams) + Expression::kMaxOperands * sizeof(int64_t[5]) <= Arguments::kMaxBytes);
  form.append_params = [params, filter = resident_filter](Arguments& arguments) {
    WindowParams bound = params;
    if (filter) products::Binder(arguments, &bound).bind(bound.slots.filter, *filter, sizeof(uint16_t));
    arguments.append(bound);
  };
  const auto hopper = std::make_shared<const products::HopperProblem>(
      *flat, std::move(problem), target, std::move(factors), std::move(form), memory_bytes_of(convolution, step));
  return adopted(products::hopper_candidates(hopper), name, flat);
}

Offer adopted(Offer offer, std::string_view prefix, const std::shared_ptr<const Step>& step) {
  for (Candidate& candidate : offer.candidates) {
    candidate.name = treadle::format("{}_{}", prefix, candidate.name);
    candidate.emit = [emit = std::move(candidate.emit), step] { return emit(); };
  }
  return offer;
}

}  // namespace treadle::convolutions
