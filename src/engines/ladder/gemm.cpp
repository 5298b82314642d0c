// Launches the kernels of kernels/ladder/gemm.
#include "engines/fusion.h"
#include "engines/ladder/rungs.h"
#include "engines/map/repack.h"
#include "graph/anchors/matmul.h"
#include "ladder/params.h"

namespace treadle::ladder {
namespace {

using kernels::ladder::MatrixParams;

constexpr int kVectorBytes = 16;
constexpr int kTmaBoxColumns = 64;
/// Leaves room for the overhang of the last tiles.
constexpr int64_t kLargestSide = INT32_MAX - 1024;

bool is_row_major(const Factor& factor) {
  return !factor.selection && !factor.scales &&
         (factor.stride(1) == 1 || factor.extent(1) == 1 || volume(factor.view.dims) == 0) &&
         std::max(factor.extent(0), factor.extent(1)) <= kLargestSide;
}

bool is_aligned(const Factor& factor) {
  return factor.view.alignment(axis_bit(rank_of(factor.view.dims) - 1)) >= kVectorBytes &&
         (factor.stride(0) > 0 || factor.extent(0) == 1);
}

/// The fp16 rungs need aligned rows, and get a copy where a factor lacks them.
Factor readable(const Factor& factor, int64_t& scratch_bytes) {
  const Dtype dtype = factor.view.dtype;
  if (dtype == Dtype::kFloat32 || is_aligned(factor)) return factor;
  Dims padded = factor.view.dims;
  padded.back() = round_up(padded.back(), kVectorBytes / bytes_of(dtype));
  const View copy{.dtype = dtype,
                  .offset = scratch_bytes / bytes_of(dtype),
                  .dims = factor.view.dims,
                  .strides = row_major_strides(padded)};
  scratch_bytes += bytes_of(dtype, volume(padded));
  return {copy.broadcast_to(copy.dims)};
}

void append_matrix(Arguments& arguments, const Factor& factor, int tma_box_rows) {
  const View& view = factor.view;
  const size_t at = arguments.append(MatrixParams{.stride = factor.stride(0),
                                                  .rows = static_cast<int>(factor.extent(0)),
                                                  .columns = static_cast<int>(factor.extent(1)),
                                                  .is_aligned = is_aligned(factor)});
  arguments.bind_pointer(at + offsetof(MatrixParams, data), view.address(),
                         is_aligned(factor) ? kVectorBytes : element_alignment(view.dtype));
  if (tma_box_rows == 0 || volume(view.dims) == 0) return;
  arguments.bind_tensor_map(at + offsetof(MatrixParams, map),
                            {.base = view.address(),
                             .dtype = view.dtype,
                             .dims = {factor.extent(1), factor.extent(0)},
                             .strides = {1, factor.extent(0) == 1 ? kTmaBoxColumns : factor.stride(0)},
                             .box = {kTmaBoxColumns, tma_box_rows}});
}

int64_t tiles_of(const Matmul& product, const GemmRung& rung) {
  return ceil_div(product.rows(), rung.rows) * ceil_div(product.columns(), rung.columns);
}

std::vector<Action> actions_of(const Step& step, const GemmRung& rung, const Target& target) {
  const Matmul& product = *step.anchor<Matmul>();
  std::vector<Action> actions;
  Launch launch{.blocks = tiles_of(product, rung), .threads = rung.threads, .shared_bytes = rung.shared_bytes};
  int64_t scratch_bytes = 0;
  for (const auto& [given, box_rows] : {std::pair{&product.a, rung.rows}, {&product.b, kTmaBoxColumns}}) {
    const Factor factor = readable(*given, scratch_bytes);
    if (factor != *given && product.depth() > 0) actions.emplace_back(repack_call(given->view, factor.view, target));
    append_matrix(launch.arguments, factor, rung.uses_tma ? box_rows : 0);
  }
  const int rank = rank_of(step.body.dims);
  const Expression body = step.body.regroup({{rank - 2}, {rank - 1}}).expression;
  append_operands(launch.arguments, body);
  launch.arguments.pad_to(alignof(MatrixParams));
  actions.emplace_back(KernelCall{kernel_source(format("ladder_{}", rung.name), format("ladder/gemm/{}.cuh", rung.name),
                                                fusion_source("Body", body), format("ladder::{}<Body>", rung.kernel)),
                                  std::move(launch)});
  return actions;
}

}  // namespace

Offer offer_gemm(const Step& step, const Target& target) {
  const Matmul& product = *step.anchor<Matmul>();
  const Dtype dtype = product.a.view.dtype;
  const bool is_plain = step.anchors.size() == 1 && step.is_pointwise_after_anchor() && !product.groups &&
                        volume(product.batch_dims()) == 1 && product.sum_dtype == Dtype::kFloat32;
  if (!is_plain || product.b.view.dtype != dtype || !is_row_major(product.a) || !is_row_major(product.b)) return {};
  Offer offer;
  for (const GemmRung& rung : kGemmRungs) {
    if (rung.dtype != dtype || !rung.runs_on(target) || tiles_of(product, rung) > INT32_MAX) continue;
    Candidate candidate{.name = std::string(rung.name),
                        .numerical_notes = rung.notes,
                        .shared_bytes = rung.shared_bytes,
                        .emit = [&step, &rung, target] { return actions_of(step, rung, target); },
                        .is_only_by_name = true};
    for (const Factor* factor : {&product.a, &product.b}) readable(*factor, candidate.scratch_bytes);
    offer.candidates.push_back(std::move(candidate));
  }
  return offer;
}

}  // namespace treadle::ladder
