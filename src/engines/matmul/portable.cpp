// The engine of kernels/matmul/portable: one candidate for each tile shape that the step can use.
#include "engines/portable.h"

#include <algorithm>

#include "engines/matmul/hopper.h"
#include "matmul/portable/params.h"

namespace treadle::products {
namespace {

using portable::PortableParams;

/// A warp computes `bands` bands of kChunkRows rows, by kChunkColumns columns of each product.
struct Shape {
  int row_warps, column_warps, bands;

  int warps() const { return row_warps * column_warps; }
  int rows() const { return row_warps * bands * kChunkRows; }
  int columns() const { return column_warps * kChunkColumns; }
};

constexpr Shape kShapes[] = {{2, 2, 4}, {4, 2, 4}, {4, 2, 2}, {2, 2, 2}, {4, 1, 1}};

/// A second product, and the second set of sums that planes need, each take the registers of half the bands.
int most_bands(const Problem& problem, const PackedFactors& factors) {
  const int bands = 4 / static_cast<int>(factors.b.size()) / (factors.summation == Summation::kPlane ? 2 : 1);
  return problem.result_rows ? std::min(bands, 2) : bands;
}

class PortablePlan {
 public:
  PortablePlan(std::shared_ptr<const HopperProblem> given, const PackedFactors& factors, Shape shape)
      : given_(std::move(given)),
        factors_(&factors),
        shape_(shape),
        partition_{.tile_rows = shape.rows(), .tile_columns = kChunkColumns, .cluster_columns = shape.column_warps},
        partials_(given_->step, given_->problem, kChunkColumns, given_->target) {
    fit_shared_memory();
    choose_parts();
  }

  bool fits() const { return stages_ >= 3 && shared_bytes() <= target().shared_bytes_per_block; }

  Candidate candidate() const {
    std::string name = format("{}x{}", shape_.rows(), shape_.columns());
    if (partition_.parts > 1) name += format("_split{}", partition_.parts);
    if (factors_->a.view.dtype == Dtype::kFloat32) name += "_tf32";
    return {.name = std::move(name),
            .microseconds = microseconds(partition_.parts) + partials_.microseconds(),
            .numerical_notes = factors_->numerical_notes | notes_of(NumericalNote_t::TENSOR_CORE),
            .scratch_bytes = partials_offset() + partials_.bytes(),
            .shared_bytes = shared_bytes(),
            .emit = [plan = *this] { return plan.actions(); }};
  }

 private:
  const Problem& problem() const { return given_->problem; }
  const Target& target() const { return given_->target; }
  int products() const { return static_cast<int>(factors_->b.size()); }
  int lines() const { return shape_.rows() + products() * shape_.columns(); }
  int epilogue_bytes() const {
    return given_->epilogue.shared_bytes(load_buffers_, 1) / kConsumerWarps * shape_.warps();
  }
  int shared_bytes() const { return std::max(stages_ * lines() * depth_bytes_, epilogue_bytes()); }

  /// Eight warps fill an SM's registers. Deep blocks halve the barriers, where there is room for three of them.
  void fit_shared_memory() {
    constexpr int kMostStages = 4;
    blocks_per_sm_ = 8 / shape_.warps();
    const int room = shared_bytes_for_each(blocks_per_sm_, target());
    depth_bytes_ = 3 * lines() * kDepthBytes <= room ? kDepthBytes : kDepthBytes / 2;
    stages_ = std::min(room / (lines() * depth_bytes_), kMostStages);
    load_buffers_ = shape_.bands;
    if (epilogue_bytes() > room) load_buffers_ = std::min(shape_.bands, 2);
    if (epilogue_bytes() > room) blocks_per_sm_ = 1;
  }

  int64_t slots() const { return int64_t{target().sm_count} * blocks_per_sm_; }
  int64_t last_wave() const { return partition_.tiles(problem()) % slots(); }
  int64_t depth_blocks() const {
    const int64_t runs = problem().grouping() == Grouping::kDepth ? problem().groups->count : 1;
    return ceil_div(bytes_of(factors_->a.view.dtype, ceil_div(problem().depth(), runs)), depth_bytes_);
  }

  /// The tiles of the last wave are split along the depth, if that fills the GPU enough to pay for adding them up.
  void choose_parts() {
    constexpr double kWorthwhile = 0.98;
    if (problem().grouping() == Grouping::kRows || last_wave() == 0) return;
    for (int parts = 2; parts <= std::min(slots() / last_wave(), depth_blocks()); parts += ceil_div(parts, 3)) {
      if (microseconds(parts) < kWorthwhile * microseconds(partition_.parts)) partition_.parts = parts;
    }
    if (partition_.parts > 1) partition_.split_tiles = last_wave();
  }

  /// From the GPUs' data sheets, not from measurements.
  double microseconds(int parts) const {
    constexpr double kLaunch = 5, kSplit = 3, kPerSplitSum = 1e-4, kBlockLatency = 0.25, kPerBandInstruction = 0.01;
    constexpr double kL2BytesPerSmMicrosecond = 4e4;
    constexpr double kUnhidden = 0.25;  // Of the shorter of the arithmetic and the memory traffic.
    const double sums = 1.0 * shape_.rows() * shape_.columns() * products();
    // Each fragment of `b` serves every band, and with few bands ldmatrix sets the pace.
    const double tensor = sums * depth_bytes_ / mma_flops_per_sm_microsecond(target()) * (1 + 0.5 / shape_.bands);
    const double block = std::max(tensor, lines() * depth_bytes_ / kL2BytesPerSmMicrosecond);
    const double epilogue = kPerBandInstruction * shape_.bands * (given_->epilogue.instructions() + 10);
    const auto wave = [&](int64_t blocks, int64_t depth) {
      const auto sharing = static_cast<double>(ceil_div(blocks, target().sm_count));
      return std::max(sharing * block, kBlockLatency) * static_cast<double>(depth * factors_->plane_pairs()) + epilogue;
    };
    const int64_t whole_waves = partition_.tiles(problem()) / slots();
    double time = static_cast<double>(whole_waves) * wave(slots(), depth_blocks());
    if (last_wave() > 0) time += wave(last_wave() * parts, ceil_div(depth_blocks(), parts));
    if (parts > 1) time += kSplit + kPerSplitSum * sums * std::min(parts, 8);
    const double memory = given_->memory_bytes / kPortableBytesPerMicrosecond;
    const auto repacked = static_cast<double>(factors_->repacked_bytes);
    return kLaunch * (repacked > 0 ? 2 : 1) + repacked / kPortableBytesPerMicrosecond + std::max(time, memory) +
           kUnhidden * std::min(time, memory);
  }

  // The scratch memory holds the repacked factors, the split tiles' sums and flags, and the partial results.
  int64_t split_warps() const { return partition_.split_tiles * partition_.parts * shape_.warps(); }
  int64_t flags_offset() const {
    const int64_t warp_sums = int64_t{shape_.bands} * kChunkRows * kChunkColumns * products();
    return factors_->scratch_bytes + bytes_of(Dtype::kFloat32, split_warps() * warp_sums);
  }
  int64_t partials_offset() const {
    return std::max(flags_offset() + bytes_of(Dtype::kInt32, split_warps() * kFlagWords), partials_.finishing_bytes());
  }

  KernelSource source() const {
    const std::string config = StructWriter("Config")
                                   .type("Element", factors_->a.view.dtype)
                                   .type("Sum", problem().sum_dtype)
                                   .constant("kIsKMajorA", factors_->a.is_k_major)
                                   .constant("kIsKMajorB", factors_->b[0].is_k_major)
                                   .constant("kPlanesA", factors_->a.planes)
                                   .constant("kPlanesB", factors_->b[0].planes)
                                   .constant("kProducts", products())
                                   .constant("kRowWarps", shape_.row_warps)
                                   .constant("kColumnWarps", shape_.column_warps)
                                   .constant("kBands", shape_.bands)
                                   .constant("kStageDepthBytes", depth_bytes_)
                                   .constant("kStages", stages_)
                                   .constant("kBlocksPerSm", blocks_per_sm_)
                                   .expression("kGrouping", source_of(problem().grouping()))
                                   .constant("kMapsRows", problem().result_rows.has_value())
                                   .constant("kLoadBuffers", load_buffers_)
                                   .constant("kBlockColumns", given_->step.block.size)
                                   .type("Partials", partials_.source())
                                   .str();
    return kernel_source("portable_matmul", "matmul/portable/matmul.cuh", config + given_->epilogue.source(),
                         "matmul::portable::Matmul<Config, Body>");
  }

  static void bind_factor(Binder& binder, portable::FactorParams& params, const PackedFactor& factor) {
    const int64_t element_bytes = bytes_of(factor.view.dtype);
    const BatchSteps steps = factor.batch_steps();
    params.row_stride = factor.view.strides.end()[factor.is_k_major ? -2 : -1] * element_bytes;
    params.plane_stride = factor.plane_stride * element_bytes;
    std::ranges::copy(steps.axes, params.batch_axes);
    std::ranges::transform(steps.strides, params.batch_strides, [&](int64_t stride) { return stride * element_bytes; });
    binder.bind(params.data, factor.view.address(), 16);
  }

  Launch launch() const {
    Launch launch{.blocks = partition_.tiles(problem()) + partition_.split_tiles * (partition_.parts - 1),
                  .threads = 32 * shape_.warps(),
                  .shared_bytes = shared_bytes(),
                  .starts_early = true};
    PortableParams params{};
    Binder binder(launch.arguments, &params);
    bind_factor(binder, params.factors[0], factors_->a);
    for (int product = 0; product < products(); ++product)
      bind_factor(binder, params.factors[1 + product], factors_->b[product]);
    binder.bind(params.common.schedule, problem(), partition_, target());
    binder.bind(params.common.result, problem());
    if (partition_.split_tiles > 0) {
      binder.bind(params.common.split.sums, {kScratch, factors_->scratch_bytes}, 16);
      binder.bind(params.common.split.flags, {kScratch, flags_offset()}, sizeof(uint32_t));
    }
    partials_.bind(binder, params.common, partials_offset());
    given_->epilogue.bind(binder, params.common, false);
    launch.arguments.append(params);
    given_->epilogue.append_operands(launch.arguments);
    launch.arguments.pad_to(alignof(PortableParams));
    return launch;
  }

  std::vector<Action> actions() const {
    std::vector<Action> actions = partials_.preparing_actions(partials_offset());
    std::ranges::move(repack_actions(*factors_), std::back_inserter(actions));
    actions.emplace_back(KernelCall{source(), launch()});
    std::ranges::move(partials_.finishing_actions(partials_offset()), std::back_inserter(actions));
    return actions;
  }

  std::shared_ptr<const HopperProblem> given_;
  const PackedFactors* factors_;
  Shape shape_;
  Partition partition_;
  Partials partials_;
  int blocks_per_sm_ = 1, depth_bytes_ = 0, stages_ = 0, load_buffers_ = 0;
};

/// Of the shapes with the same tile, only the one with the most bands is worth a kernel.
bool suits(Shape shape, int most_bands) {
  return shape.bands <= most_bands && (shape.row_warps < 4 || shape.bands != 2 || most_bands == 2);
}

Offer offer_tiles(const std::shared_ptr<const HopperProblem>& given) {
  Offer result;
  for (const PackedFactors& factors : given->packings) {
    for (const Shape shape : kShapes) {
      if (factors.gathers || !suits(shape, most_bands(given->problem, factors))) continue;
      if (const PortablePlan plan(given, factors, shape); plan.fits()) result.candidates.push_back(plan.candidate());
    }
  }
  return result;
}

Offer offer(const Step& step, const Target& target) {
  if (!takes_portable_kernels(target)) return {};
  return offer_on_tensor_cores(step, target, sizeof(PortableParams), offer_tiles);
}

}  // namespace
}  // namespace treadle::products

namespace treadle {

extern const Engine kPortableMatmul{"portable_matmul", Engine::Family::kTuned, products::offer};

}  // namespace treadle
