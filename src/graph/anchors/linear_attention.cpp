#include "graph/anchors/linear_attention.h"

#include "support/format.h"

namespace treadle {
namespace {

std::vector<BufferId> buffers(std::initializer_list<std::optional<View>> views, std::vector<BufferId> others = {}) {
  for (const auto& view : views) {
    if (view) others.push_back(view->buffer);
  }
  return others;
}

std::vector<BufferId> inputs_of(const Recurrence& r) {
  return buffers(
      {r.sequences.offsets, r.q, r.k, r.v, r.log_decay, r.strength, r.skip, r.initial_state, r.state_indices});
}

std::string sizes_of(const Recurrence& r) {
  return format("{} tokens with states {}", r.sequences.tokens, Dims{r.sequences.count, r.heads, r.rows, r.columns()});
}

}  // namespace

std::string LinearAttention::describe() const {
  return format("{}linear attention of {}", is_reversed ? "reversed " : "", sizes_of(*this));
}

std::vector<BufferId> LinearAttention::reads() const {
  std::vector<BufferId> all = buffers({extra_k, extra_v, probe}, inputs_of(*this));
  if (!gates) return all;
  for (const Operand& operand : gates->operands) {
    if (operand.is_memory() || operand.role == Operand::Role::kHostValue) all.push_back(operand.view.buffer);
  }
  return all;
}

std::vector<BufferId> LinearAttention::writes() const { return buffers({o, final_state, recalled, checkpoints}); }

std::string LinearAttentionBackward::describe() const { return "linear attention backward of " + sizes_of(*this); }

std::vector<BufferId> LinearAttentionBackward::reads() const { return buffers({d_o, d_final_state}, inputs_of(*this)); }

std::vector<BufferId> LinearAttentionBackward::writes() const {
  return buffers({d_q, d_k, d_v, d_log_decay, d_strength, d_initial_state});
}

}  // namespace treadle
