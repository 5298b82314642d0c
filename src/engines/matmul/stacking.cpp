// The engine of kernels/matmul/stacking.cuh.
#include "graph/anchors/stacking.h"

#include "engines/map/mapping.h"
#include "engines/matmul/problem.h"
#include "matmul/stacking.h"

namespace treadle::products {
namespace {

Offer offer(const Step& step, const Target& /*target*/) {
  const auto* stacking = step.anchor<Stacking>();
  if (stacking == nullptr) return {};
  const View& pieces = stacking->pieces;
  const int64_t piece_blocks = ceil_div(pieces.dims[1], kStackingBlockBytes);
  if (piece_blocks * pieces.dims[0] > INT32_MAX) return decline("it would take 2^31 blocks or more");

  Launch launch = map::early_launch(piece_blocks * pieces.dims[0], kStackingThreads);
  StackingParams params{.pointer_stride = stacking->pointers.strides[0],
                        .piece_stride = pieces.strides[0],
                        .piece_bytes = pieces.dims[1],
                        .piece_blocks = Divisor::of(piece_blocks)};
  Binder binder(launch.arguments, &params);
  binder.bind(params.pointers, stacking->pointers.address(), sizeof(int64_t));
  binder.bind(params.pieces, pieces.address(), 16);
  launch.arguments.append(params);
  KernelCall call{
      kernel_source("stack_pointers", "matmul/stacking.cuh", "", format("matmul::Stacking<{}>", stacking->is_outward)),
      std::move(launch)};
  return map::Launches{{std::move(call)}}.offer(step, "");
}

}  // namespace
}  // namespace treadle::products

namespace treadle {

extern const Engine kGenericStacking{"generic_stacking", Engine::Family::kGeneric, products::offer};

}  // namespace treadle
