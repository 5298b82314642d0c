// The engine of kernels/matmul/generic.cuh.
#include <algorithm>

#include "engines/fusion.h"
#include "engines/matmul/problem.h"

namespace treadle::products {
namespace {

constexpr int kThreads = 256;
constexpr int kTileElementsPerDepth = 1024;  ///< A block of depth is four elements of each factor for each thread.

int block_depth(int tile) { return kTileElementsPerDepth / tile; }

int shared_bytes(const Problem& problem, int tile) {
  return 2 * block_depth(tile) * static_cast<int>(bytes_of(problem.sum_dtype, tile) + 16);
}

KernelCall call_of(const Problem& problem, int tile, const Target& target) {
  const Partition partition{tile, tile};
  constexpr int64_t kMostBlocks = 1 << 20;
  Launch launch{.blocks = std::min(partition.tiles(problem), kMostBlocks),
                .threads = kThreads,
                .shared_bytes = shared_bytes(problem, tile)};
  GenericParams params{};
  Binder binder(launch.arguments, &params);
  binder.bind(params.schedule, problem, partition, target);
  binder.bind(params.a, problem.a.view, problem.a.selection);
  binder.bind(params.b, problem.b[0].view, problem.b[0].selection);
  binder.bind(params.result, problem);
  launch.arguments.append(params);
  append_operands(launch.arguments, problem.body);

  const std::string config = StructWriter("Config")
                                 .type("ElementA", problem.a.view.dtype)
                                 .type("ElementB", problem.b[0].view.dtype)
                                 .type("Sum", problem.sum_dtype)
                                 .constant("kTile", tile)
                                 .constant("kBlockDepth", block_depth(tile))
                                 .expression("kGrouping", source_of(problem.grouping()))
                                 .str();
  return {kernel_source("generic_matmul", "matmul/generic.cuh", config + fusion_source("Body", problem.body),
                        "matmul::GenericMatmul<Config, Body>"),
          std::move(launch)};
}

double microseconds(const Problem& problem, int tile, const Target& target) {
  constexpr double kLaunch = 6;
  constexpr double kProductsPerMicrosecond = 1e5;  // Of one SM, in fp32.
  constexpr double kLatencyOfBlock = 1;
  constexpr double kPerPoint = 5e-4;  // Of an epilogue that goes an element at a time.
  const double waves = ceil_div(Partition{tile, tile}.tiles(problem), target.sm_count);
  const double blocks = ceil_div(problem.depth(), block_depth(tile)) + 2;
  const double block_time =
      1.0 * tile * kTileElementsPerDepth * bytes_of(problem.sum_dtype) / 4 / kProductsPerMicrosecond;
  const double points = 1.0 * problem.batches() * problem.rows() * problem.columns() / target.sm_count;
  return kLaunch + points * kPerPoint + blocks * std::max(waves * block_time, (1 + waves) / 2 * kLatencyOfBlock);
}

Offer offer(const Step& step, const Target& target) {
  const auto* product = step.anchor<Matmul>();
  if (product == nullptr) return {};
  if (step.anchors.size() > 1 || !step.is_pointwise_after_anchor() || product->a.scales || product->b.scales) {
    return decline("it takes one plain product with a pointwise epilogue");
  }
  const auto problem = std::make_shared<const Problem>(*problem_of(step));
  if (!problem->is_addressable())
    return decline("a side of the product, or its number of tiles or groups, is 2^31 or more");
  const bool fills_gpu = Partition{128, 128}.tiles(*problem) >= target.sm_count;
  const int tile = bytes_of(problem->sum_dtype) == 4 && fills_gpu && problem->columns() > 64 ? 128 : 64;
  return {{{.name = format("{0}x{0}", tile),
            .microseconds = microseconds(*problem, tile, target),
            .shared_bytes = shared_bytes(*problem, tile),
            .emit = [=] { return std::vector<Action>{call_of(*problem, tile, target)}; }}}};
}

}  // namespace
}  // namespace treadle::products

namespace treadle {

extern const Engine kGenericMatmul{"generic_matmul", Engine::Family::kGeneric, products::offer};

}  // namespace treadle
