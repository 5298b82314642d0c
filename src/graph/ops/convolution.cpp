// Convolution and its gradients. Where no engine takes one whole, it is a matrix product with the input's windows laid
// out as rows.
#include <algorithm>

#include "graph/anchors/convolution.h"
#include "graph/anchors/matmul.h"
#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle {
namespace {

constexpr int64_t kLargestSetting = 1 << 24;
// The work is cut so that the windows of one piece take about this much workspace.
constexpr int64_t kWindowBytes = int64_t{256} << 20, kMaxPieces = 1024;

/// What the image, the filter and the result are called in one pass.
struct Ports {
  std::string_view image, filter, result;
};
constexpr Ports kForward{"X", "W", "Y"}, kDataGradient{"DX", "W", "DY"}, kWeightGradient{"X", "DW", "DY"};

Dims joined(std::initializer_list<Dims> parts) {
  Dims all;
  for (const Dims& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

Dims setting(const NodeReader& op, const char* name, int rank, int64_t lowest) {
  Dims values = op.get<Dims>(name);
  if (values.empty()) op.fail(Status::ATTRIBUTE_NOT_SET, "attribute {} is required, but empty", name);
  if (rank_of(values) != rank || std::ranges::min(values) < lowest || std::ranges::max(values) > kLargestSetting) {
    op.fail(kMismatch, "{} is {}, but must have {} entries from {} to {}", name, values, rank, lowest, kLargestSetting);
  }
  return values;
}

ConvolutionGeometry geometry_of(const NodeReader& op, Ports ports) {
  const Dims &image = op.dims(ports.image), &filter = op.dims(ports.filter);
  if (rank_of(image) < 3 || rank_of(image) > 5 || filter.size() != image.size()) {
    op.fail(kMismatch, "{} and {} must both have 3, 4 or 5 axes", op.describe(ports.image), op.describe(ports.filter));
  }
  const int64_t groups = filter[1] == 0 ? 1 : image[1] / filter[1];
  if (groups == 0 || groups * filter[1] != image[1] || filter[0] % groups != 0) {
    op.fail(kMismatch,
            "the channels of {} must be a multiple of those of {}, and that multiple must divide its {} filters",
            op.describe(ports.image), op.describe(ports.filter), filter[0]);
  }
  const int rank = rank_of(image) - 2;
  const auto mode = op.get_or("convolution_mode", ConvolutionMode_t::CROSS_CORRELATION);
  ConvolutionGeometry geometry{.image = image,
                               .filter = filter,
                               .result = {image[0], filter[0]},
                               .padding = setting(op, "pre_padding", rank, -kLargestSetting),
                               .post_padding = setting(op, "post_padding", rank, -kLargestSetting),
                               .stride = setting(op, "stride", rank, 1),
                               .dilation = setting(op, "dilation", rank, 1),
                               .groups = groups,
                               .is_flipped = mode == ConvolutionMode_t::CONVOLUTION};
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t taps = filter[2 + axis], dilation = geometry.dilation[axis];
    const int64_t padded = image[2 + axis] + geometry.padding[axis] + geometry.post_padding[axis];
    if (taps < 1 || taps > kLargestSetting || padded < dilation * (taps - 1) + 1) {
      op.fail(kMismatch, "on axis {}, {} with dilation {} does not fit into {}, whose padded extent is {}", 2 + axis,
              op.describe(ports.filter), dilation, op.describe(ports.image), padded);
    }
    geometry.result.push_back(1 + (padded - dilation * (taps - 1) - 1) / geometry.stride[axis]);
  }
  return geometry;
}

/// Some samples of a tensor, and some of its planes along the first spatial axis.
struct Piece {
  int64_t first_sample, samples, first_plane, planes;

  Value samples_of(Value tensor) const { return slice(tensor, 0, first_sample, samples); }
  Value of(Value tensor) const { return slice(samples_of(tensor), 2, first_plane, planes); }
  View of(const View& view) const { return view.slice(0, first_sample, samples).slice(2, first_plane, planes); }
};

/// The steps between tensors in the (batch, channel, spatial...) form and matrices, one for each group.
class Unfolder {
 public:
  Unfolder(Lowering& op, Ports ports)
      : builder_(op.builder()), geometry_(geometry_of(op, ports)), rank_(geometry_.spatial_rank()) {}

  /// [group, pixel, channel].
  Value pixels(Value tensor) const {
    const Dims dims = tensor.dims();
    const int64_t groups = geometry_.groups, channels = dims[1] / groups;
    const Value split = reshape(tensor, joined({{dims[0], groups, channels}, spatial_dims(dims)}));
    return reshape(permute(split, pixel_order()), {groups, dims[0] * volume(spatial_dims(dims)), channels});
  }

  /// The reverse of `pixels`. It costs no copy if the tensor is channels-last.
  Value tensor_of(Value pixels, const Dims& dims) const {
    builder_.prefer_layout(pixels, {1, 0, 2});
    const Value split =
        reshape(pixels, joined({{geometry_.groups, dims[0]}, spatial_dims(dims), {dims[1] / geometry_.groups}}));
    return reshape(permute(split, inverse(pixel_order())), dims);
  }

  /// [group, pixel of the result, (tap, channel)] from the image; or, transposed, [group, pixel of the image, (tap,
  /// filter)] from the result's gradient.
  Value windows(Value source, bool is_transposed, const Piece& piece) const {
    if (geometry_.is_pointwise()) return pixels(source);
    source = piece.samples_of(source);
    const Dims from = source.dims(), taps = spatial_dims(geometry_.filter);
    Dims positions = spatial_dims(is_transposed ? geometry_.image : geometry_.result);
    positions[0] = piece.planes;
    const int64_t channels = from[1] / geometry_.groups;
    const Dims dims = joined({{geometry_.groups, from[0]}, positions, taps, {channels}});
    std::vector<Value> indices{builder_.coordinate(dims, 1),
                               two_axis_index(dims, 0, channels, rank_of(dims) - 1, 1, 0)};
    for (int axis = 0; axis < rank_; ++axis) {
      const int64_t stride = geometry_.stride[axis], dilation = geometry_.dilation[axis];
      const int64_t tap_step = geometry_.is_flipped ? -dilation : dilation;
      const int64_t first = (geometry_.is_flipped ? (taps[axis] - 1) * dilation : 0) - geometry_.padding[axis];
      const int64_t skipped = axis == 0 ? piece.first_plane : 0;
      Value index = is_transposed
                        ? two_axis_index(dims, 2 + axis, 1, 2 + rank_ + axis, -tap_step, skipped - first)
                        : two_axis_index(dims, 2 + axis, stride, 2 + rank_ + axis, tap_step, first + skipped * stride);
      if (is_transposed && stride > 1) {
        const Value quotient = index / static_cast<double>(stride);
        index = select(equal(quotient * static_cast<double>(stride), index), quotient, -1);
      }
      indices.push_back(index);
    }
    const Value gathered = broadcast(gather(source, indices), dims);
    return reshape(gathered, {geometry_.groups, from[0] * volume(positions), volume(taps) * channels});
  }

  /// [group, (tap, channel), filter]; or, transposed, [group, (tap, filter), channel].
  Value filter_matrix(Value filter, bool is_transposed) const {
    const Dims& dims = geometry_.filter;
    const Value split =
        reshape(filter, {geometry_.groups, dims[0] / geometry_.groups, dims[1], volume(spatial_dims(dims))});
    const Value ordered = permute(split, is_transposed ? AxisList{0, 3, 1, 2} : AxisList{0, 3, 2, 1});
    const Dims shape = ordered.dims();
    return reshape(ordered, {shape[0], shape[1] * shape[2], shape[3]});
  }

  /// From [group, filter, (tap, channel)].
  Value filter_of(Value matrix) const {
    const Dims& dims = geometry_.filter;
    return permute(reshape(matrix, joined({{dims[0]}, spatial_dims(dims), {dims[1]}})),
                   inverse(channels_last_order(rank_of(dims))));
  }

  /// Of a tensor with these dims, each of whose pixels has a window on `source`. There is at least one.
  std::vector<Piece> pieces(Value source, const Dims& dims) const {
    const int64_t batch = dims[0], planes = dims[2];
    const double bytes = static_cast<double>(bytes_of(source.dtype(), source.dims()[1])) *
                         static_cast<double>(volume(dims, ~axis_bit(1))) *
                         static_cast<double>(volume(spatial_dims(geometry_.filter)));
    if (bytes > 0x1p50) fail(Status::GRAPH_NOT_SUPPORTED, "its windows take over the limit of 2^50 bytes");
    const int64_t wanted = std::min(ceil_div(static_cast<int64_t>(bytes), kWindowBytes), kMaxPieces);
    if (wanted <= 1 || geometry_.is_pointwise()) return {{0, batch, 0, planes}};
    const int64_t samples = ceil_div(batch, wanted), thickness = ceil_div(planes, ceil_div(wanted, batch));
    std::vector<Piece> pieces;
    for (int64_t sample = 0; sample < batch; sample += samples) {
      for (int64_t plane = 0; plane < planes; plane += thickness) {
        pieces.push_back({sample, std::min(samples, batch - sample), plane, std::min(thickness, planes - plane)});
      }
    }
    return pieces;
  }

 private:
  /// From (batch, group, channel, spatial...) to (group, batch, spatial..., channel).
  AxisList pixel_order() const {
    AxisList order = row_major_order(rank_ + 3);
    std::swap(order[0], order[1]);
    std::rotate(order.begin() + 2, order.begin() + 3, order.end());
    return order;
  }

  Value two_axis_index(const Dims& dims, int axis, int64_t step, int other_axis, int64_t other_step,
                       int64_t first) const {
    Dims steps(dims.size(), 0);
    steps[axis] = step;
    steps[other_axis] = other_step;
    return builder_.index(reduced(dims, ~(axis_bit(axis) | axis_bit(other_axis))), steps, first);
  }

  Builder& builder_;
  ConvolutionGeometry geometry_;
  int rank_;
};

void infer(Inference& op, Ports ports, std::string_view output) {
  if (output != ports.result) op.require_dims_given(output);
  op.require_dims(ports.result, geometry_of(op, ports).result);
  op.default_layout(output, channels_last_order(op.tensor(output).rank()));
}

void correlate(Lowering& op, Ports ports, std::string_view input, std::string_view output) {
  const Unfolder unfolder(op, ports);
  const bool is_transposed = output == ports.image;
  const Value source = op.raw(input), filter = unfolder.filter_matrix(op.raw("W"), is_transposed);
  const std::vector<Piece> pieces = unfolder.pieces(source, op.dims(output));
  for (const Piece& piece : pieces) {
    const Value product = matmul(unfolder.windows(source, is_transposed, piece), filter, op.compute_dtype());
    Dims dims = op.dims(output);
    dims[0] = piece.samples;
    dims[2] = piece.planes;
    const Value result = unfolder.tensor_of(cast(product, op.tensor(output).dtype), dims);
    if (pieces.size() == 1) return op.out(output, result);
    op.builder().store(result, piece.of(op.destination(output)));
  }
}

void decompose_weight_gradient(Lowering& op) {
  const Unfolder unfolder(op, kWeightGradient);
  const Value x = op.raw("X"), dy = op.raw("DY");
  Value total;
  for (const Piece& piece : unfolder.pieces(x, dy.dims())) {
    const Value product = matmul(permute(unfolder.pixels(piece.of(dy)), {0, 2, 1}), unfolder.windows(x, false, piece),
                                 op.compute_dtype());
    total = total ? total + product : product;
  }
  op.out("DW", unfolder.filter_of(cast(total, op.tensor("DW").dtype)));
}

bool specialize(Lowering& op, Convolution::Pass pass, Ports ports) {
  const ConvolutionGeometry geometry = geometry_of(op, ports);
  if (volume(geometry.image) == 0 || volume(geometry.filter) == 0) return false;
  const OpDef& definition = *op.node().op;
  const Value a = op.raw(definition.inputs[0].name);
  op.out(definition.outputs[0].name,
         convolve(pass, geometry, a, op.raw(definition.inputs[1].name), op.compute_dtype()));
  return true;
}

OpDef convolution(OpDef definition) {
  definition.attributes = {required<Dims>("pre_padding"), required<Dims>("post_padding"), required<Dims>("stride"),
                           required<Dims>("dilation"), attribute<ConvolutionMode_t>("convolution_mode")};
  definition.spellings.cpp_setters = {"set_padding(pre_padding & post_padding)",
                                      "set_pre_padding(pre_padding)",
                                      "set_post_padding(post_padding)",
                                      "set_stride(stride)",
                                      "set_dilation(dilation)",
                                      "set_convolution_mode(convolution_mode)"};
  definition.packs_masks = true;
  return definition;
}

// The original has each method twice: with one padding, and with two.
#define TREADLE_BOTH_PADDINGS(head)                                                                                   \
  {head ", padding: pre_padding & post_padding=[], stride=[], dilation=[], convolution_mode=CROSS_CORRELATION, ...)", \
   head ", pre_padding=[], post_padding=[], stride=[], dilation=[], convolution_mode=CROSS_CORRELATION, ...)"}

}  // namespace

extern const OpDef kConvolution = convolution({
    .name = "conv_fprop",
    .summary = "X (N, C, spatial...) with W (K, C / groups, spatial...), in one to three dimensions. The groups follow "
               "from the two channel counts.",
    .inputs = {"X", "W"},
    .outputs = {"Y"},
    .spellings = {TREADLE_BOTH_PADDINGS("conv_fprop(image: X, weight: W"),
                  "Conv_fprop_attributes",
                  {"conv_fprop(X, W)"}},
    .infer = [](Inference& op) { infer(op, kForward, kForward.result); },
    .decompose = [](Lowering& op) { correlate(op, kForward, kForward.image, kForward.result); },
    .specialize = [](Lowering& op) { return specialize(op, Convolution::Pass::kForward, kForward); },
});

extern const OpDef kConvolutionDataGradient = convolution({
    .name = "conv_dgrad",
    .summary = "The gradient of a convolution's input. The program sets the dims of DX.",
    .inputs = {"DY", "W"},
    .outputs = {"DX"},
    .spellings = {TREADLE_BOTH_PADDINGS("conv_dgrad(loss: DY, filter: W"),
                  "Conv_dgrad_attributes",
                  {"conv_dgrad(DY, W)"}},
    .infer = [](Inference& op) { infer(op, kDataGradient, kDataGradient.image); },
    .decompose = [](Lowering& op) { correlate(op, kDataGradient, kDataGradient.result, kDataGradient.image); },
    .specialize = [](Lowering& op) { return specialize(op, Convolution::Pass::kDataGradient, kDataGradient); },
});

extern const OpDef kConvolutionWeightGradient = convolution({
    .name = "conv_wgrad",
    .summary = "The gradient of a convolution's filter. The program sets the dims of DW.",
    .inputs = {"DY", "X"},
    .outputs = {"DW"},
    .spellings = {TREADLE_BOTH_PADDINGS("conv_wgrad(image: X, loss: DY"),
                  "Conv_wgrad_attributes",
                  {"conv_wgrad(DY, X)"}},
    .infer = [](Inference& op) { infer(op, kWeightGradient, kWeightGradient.filter); },
    .decompose = decompose_weight_gradient,
    .specialize = [](Lowering& op) { return specialize(op, Convolution::Pass::kWeightGradient, kWeightGradient); },
});

}  // namespace treadle
