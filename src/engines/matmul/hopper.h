// What the parts of the Hopper matmul engine share: the choices that make one launch of kernels/matmul/hopper.cuh.
#pragma once

#include "engines/matmul/epilogue.h"
#include "engines/matmul/factors.h"

namespace treadle::products {

enum class Schedule : uint8_t { kCooperative, kPingPong };

/// What a kernel is compiled for.
struct TileShape {
  int rows;
  int sum_columns;  ///< Of all the products together.
  Schedule schedule;
  int cluster;

  int tile_warps() const { return schedule == Schedule::kPingPong ? kConsumerWarps / kConsumers : kConsumerWarps; }
  int sum_registers() const { return rows * sum_columns / (32 * tile_warps()); }
};

/// The share of what an epilogue moves that goes beyond L2.
inline constexpr double kLeavesL2 = 0.75;

/// About how much has to pass between the GPU's memory and its L2 cache.
double memory_bytes_of(const Problem& problem);

struct HopperPlan;

/// A copy that a launch needs before or after it.
struct Relay {
  View from, to;
};

/// The host's side of the kernel's Form. The defaults are those of a product of matrices.
struct Form {
  std::string_view kernel = "hopper_matmul", header = "matmul/hopper.cuh";
  std::string type = "matmul::MatrixForm";
  std::string_view suffix;            ///< Of its candidates' names.
  std::span<const TileShape> shapes;  ///< In place of the usual ones.
  bool maps_rows = false;
  int shared_bytes = 0;          ///< Of the loader's own.
  double line_microseconds = 0;  ///< What the loader takes for a line of one stage, if it is slower than TMA.
  /// The share of `a` that is loaded. Below 1, stages have rows in common, and the blocks of a cluster cannot.
  double loaded_rows = 1;
  double request_weight = 1;  ///< Of its lines, against those of a matrix.
  std::function<void(Binder&, HopperParams&, const HopperPlan&)> bind_factors;
  std::function<void(Arguments&)> append_params;  ///< What follows HopperParams.
  std::vector<Relay> before, after;
};

/// A step, as far as it is the same for every tile shape.
struct HopperProblem {
  HopperProblem(const Step& step, Problem problem, Target target)
      : step(step),
        problem(std::move(problem)),
        target(std::move(target)),
        epilogue(this->problem),
        packings(pack_factors(this->problem, this->target.is_hopper())),
        memory_bytes(memory_bytes_of(this->problem)) {}
  HopperProblem(const Step& step, Problem problem, Target target, PackedFactors factors, Form form, double memory_bytes)
      : step(step),
        problem(std::move(problem)),
        target(std::move(target)),
        epilogue(this->problem),
        packings{std::move(factors)},
        memory_bytes(memory_bytes),
        form(std::move(form)) {}
  HopperProblem(const HopperProblem&) = delete;

  const Step& step;
  Problem problem;
  Target target;
  EpiloguePlan epilogue;
  std::vector<PackedFactors> packings;
  double memory_bytes;
  Form form;
};

/// A candidate for each tile shape that suits.
Offer hopper_candidates(const std::shared_ptr<const HopperProblem>& hopper);

/// Whether the epilogue's operands fit in the launch arguments.
inline bool fits_arguments(const Problem& problem, size_t params_bytes) {
  return params_bytes + problem.body.operands.size() * (problem.body.dims.size() + 1) * sizeof(int64_t) <=
         Arguments::kMaxBytes;
}

using TileOffer = Offer (*)(const std::shared_ptr<const HopperProblem>&);

/// Declines what neither this kernel nor the portable one can do, and leaves the rest to `offer_tiles`.
Offer offer_on_tensor_cores(const Step& step, const Target& target, size_t params_bytes, TileOffer offer_tiles);

struct HopperPlan {
  const PackedFactors* factors;
  TileShape shape;
  int stages;
  Partition partition;                      ///< Its tiles may be narrower than the shape's.
  int load_buffers = 0, store_buffers = 0;  ///< Chunks of each staged operand.
  int widths = 1;                           ///< How many the kernel has a loop for.
  bool draws_tickets = false;
  bool defers_stores = false;

  int full_columns() const { return shape.sum_columns / static_cast<int>(factors->b.size()); }
  /// Of one warp's epilogue.
  int chunks() const { return shape.sum_registers() / static_cast<int>(factors->b.size()) / (kChunkColumns / 2); }

  int shared_bytes(const HopperProblem& hopper) const {
    const int scale_bytes =
        factors->summation == Summation::kScaled ? (shape.rows + kMaxChunks) * int{sizeof(float)} : 0;
    const int stage_bytes = (shape.rows + shape.sum_columns) * kDepthBytes + scale_bytes + 2 * int{sizeof(uint64_t)};
    return stages * stage_bytes + hopper.epilogue.shared_bytes(load_buffers, store_buffers) + hopper.form.shared_bytes +
           (factors->gathers && hopper.problem.groups ? kGatherBytes : 0) + kTicketBytes;
  }
};

/// Chooses how the blocks of a cluster lie, how wide the tiles are and how the last wave is split. Returns the time
/// that the launch takes.
double choose_partition(const HopperProblem& hopper, HopperPlan& plan);

/// A factor that TMA reads as matrices. `position` is 0 for `a`, and counts on through each `b`.
void bind_maps(Binder& binder, HopperParams& params, const HopperPlan& plan, size_t position, Grouping grouping);

int64_t scratch_bytes(const HopperPlan& plan, const Partials& partials);
std::vector<Action> hopper_actions(const HopperProblem& hopper, const HopperPlan& plan, const Partials& partials);

}  // namespace treadle::products
