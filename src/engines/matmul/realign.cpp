// The form of kernels/matmul/realign.cuh.
#include "matmul/realign.h"

#include <algorithm>

#include "engines/matmul/hopper.h"

namespace treadle::products {
namespace {

constexpr TileShape kShapes[] = {{kRealignedSide, kRealignedSide, Schedule::kPingPong, 1}};

/// Whether the factor is copied only because its rows are not aligned, if at all.
bool has_contiguous_rows(const Factor& factor, const PackedFactor& packed) {
  const int inner = packed.is_k_major ? kDepthAxis : kLineAxis;
  return factor.view.dtype == packed.view.dtype && is_16_bit_float(factor.view.dtype) && !factor.selection &&
         !factor.scales && (factor.stride(inner) == 1 || factor.extent(inner) == 1);
}

}  // namespace

Offer realigning_candidates(const HopperProblem& given) {
  const Problem& problem = given.problem;
  PackedFactors factors = given.packings.front();
  if (factors.repacked_bytes == 0 || factors.summation != Summation::kDirect || problem.b.size() > 1 ||
      problem.groups || !has_contiguous_rows(problem.a, factors.a) ||
      !has_contiguous_rows(problem.b[0], factors.b[0]) || !fits_arguments(problem, sizeof(RealignParams))) {
    return {};
  }
  // A vector `b` has no layout. Given always the same one, it adds at most one kernel to a structure.
  const bool is_vector = problem.columns() == 1 || (problem.depth() == 1 && problem.b[0].stride(kLineAxis) == 1);
  factors = {.a = {problem.a.view, factors.a.is_k_major},
             .b = {{problem.b[0].view, factors.b[0].is_k_major && !is_vector}}};

  Form form{.header = "matmul/realign.cuh",
            .type = "matmul::RealignedForm",
            .suffix = "_realigned",
            .shapes = kShapes,
            .shared_bytes = kRawBytes,
            .line_microseconds = 2.7e-3,  // From its instruction count.
            .bind_factors = [](Binder&, HopperParams&, const HopperPlan&) {}};
  form.append_params = [a = problem.a.view, b = problem.b[0].view](Arguments& arguments) {
    UnalignedParams params{};
    Binder binder(arguments, &params);
    binder.bind(params.factors[0], a, std::nullopt);
    binder.bind(params.factors[1], b, std::nullopt);
    arguments.append(params);
  };
  return hopper_candidates(std::make_shared<const HopperProblem>(given.step, problem, given.target, std::move(factors),
                                                                 std::move(form), given.memory_bytes));
}

}  // namespace treadle::products
