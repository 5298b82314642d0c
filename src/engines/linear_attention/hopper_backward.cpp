// The gradients of linear attention on Hopper: the chunks' records, then both walks side by side, then every chunk by
// itself. No sum is atomic, so the results are repeatable.
#include <algorithm>

#include "engines/linear_attention/hopper.h"

namespace treadle::linear {
namespace {

class Backward {
 public:
  Backward(const LinearAttentionBackward& anchor, const Target& target)
      : anchor_(anchor),
        sm_count_(target.sm_count),
        problem_(anchor, target),
        forward_{.values = problem_.readable(*anchor.v), .first_state = anchor.initial_state},
        reverse_{problem_.readable(anchor.d_o), anchor.d_v, anchor.d_final_state, anchor.d_initial_state} {
    const hopper::Shape shape = problem_.shape();
    problem_.allocate_records();
    if (anchor.erases) forward_.result = problem_.allocate_tokens(anchor.rows);
    for (Walk* walk : {&forward_, &reverse_})
      walk->chunk_states = problem_.allocate_for_chunks(problem_.slices() * shape.tile_bytes());
    stages_ = std::min((target.shared_bytes_per_block - shape.gradient_bytes()) / shape.gradient_stage_bytes(),
                       2 * problem_.slices());
  }

  const Chunked& problem() const { return problem_; }
  int shared_bytes() const {
    return problem_.shape().gradient_bytes() + stages_ * problem_.shape().gradient_stage_bytes();
  }

  std::vector<Action> emit(ScanOptions options) const {
    std::vector<Action> actions = problem_.preparations();
    actions.emplace_back(problem_.scan(options, forward_, reverse_));
    actions.emplace_back(gradients());
    return actions;
  }

 private:
  KernelCall gradients() const {
    using attention::kVectorBytes;
    const int64_t heads = anchor_.heads, groups = anchor_.d_q.dims[1];
    hopper::GradientProblem params{};
    params.resident_blocks = sm_count_;
    Binder binder(params);
    problem_.fill_problem(binder, params, heads / groups);
    problem_.fill_map(binder, params.d_o, reverse_.values);
    problem_.fill_map(binder, params.written, forward_.result.value_or(forward_.values));
    problem_.fill_map(binder, params.d_v, anchor_.d_v);
    binder.point(params.states, *forward_.chunk_states, kVectorBytes);
    binder.point(params.d_states, *reverse_.chunk_states, kVectorBytes);
    fill(binder, params.d_q, anchor_.d_q, heads, kVectorBytes);
    fill(binder, params.d_k, anchor_.d_k, heads, kVectorBytes);
    fill(binder, params.d_log_decay, anchor_.d_log_decay, heads);
    fill(binder, params.d_strength, anchor_.d_strength, heads);
    const std::string config =
        problem_.config().constant("kSlices", problem_.slices()).constant("kStages", stages_).str();
    return {kernel_source("linear_attention_gradients", "linear_attention/hopper/gradients.cuh", config,
                          "linear::hopper::Gradients<Config>"),
            {.blocks = problem_.slots() * groups,
             .threads = problem_.shape().columns / hopper::kSlice * attention::kWarpgroupThreads,
             .shared_bytes = shared_bytes(),
             .starts_early = true,
             .arguments = binder.arguments()}};
  }

  const LinearAttentionBackward& anchor_;
  int sm_count_;
  Chunked problem_;
  Walk forward_, reverse_;
  int stages_;
};

Offer offer(const Step& step, const Target& target) {
  const auto* anchor = step.anchor<LinearAttentionBackward>();
  if (anchor == nullptr) return {};
  if (const std::string reason = obstacle(*anchor, {anchor->d_o}); !reason.empty()) return decline("{}", reason);
  constexpr int64_t kMostRows = LinearAttentionBackward::kMostRows;  // The last kernel holds them all in shared memory.
  if (anchor->rows > kMostRows)
    return decline("the values' head size of {} has no equal parts that are multiples of 8 up to {}", anchor->rows,
                   kMostRows);
  const Backward backward(*anchor, target);
  const Chunked& problem = backward.problem();
  if (!problem.fills_its_chunks() && !anchor->is_batch_invariant)
    return decline("the sequences are too short to be taken in chunks");

  Offer result;
  // The walks move about this much, and so do the other two kernels together.
  const double bytes =
      static_cast<double>(problem.scratch_bytes()) + 2 * bytes_in({anchor->q, anchor->k, anchor->v, anchor->d_o});
  for (ScanOptions options{anchor->is_batch_invariant ? problem.slices() : 1}; options.slices <= problem.slices();
       ++options.slices) {
    result.candidates.push_back(
        {.name = format("rows{}", options.slices * hopper::kSlice),
         .microseconds = bytes / attention::kBytesPerMicrosecond + problem.walk_microseconds(options, 2, bytes),
         .scratch_bytes = problem.scratch_bytes(),
         .shared_bytes = std::max(backward.shared_bytes(), problem.scan_shared_bytes(options)),
         .emit = [=] { return backward.emit(options); }});
  }
  return result;
}

}  // namespace
}  // namespace treadle::linear

namespace treadle {

extern const Engine kHopperLinearAttentionBackward{"hopper_linear_attention_backward", Engine::Family::kHopper,
                                                   linear::offer};

}  // namespace treadle
