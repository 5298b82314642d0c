#include "engines/linear_attention/binding.h"

#include <algorithm>

namespace treadle::linear {
namespace {

int run_alignment(const View& states, int run) {
  return static_cast<int>(std::min<int64_t>(bytes_of(states.dtype, run), 16));
}

void fill(Binder& binder, device::Integers& member, const std::optional<View>& view) {
  if (!view) return;
  member = {.stride = view->strides[0], .is_wide = view->dtype == Dtype::kInt64};
  binder.point(member.data, view->address(), element_alignment(view->dtype));
}

}  // namespace

void fill(Binder& binder, device::Tokens& member, const std::optional<View>& view, int64_t state_heads, int alignment) {
  if (!view) return;
  member = {.token_stride = view->strides[0],
            .head_stride = view->strides[1],
            .feature_stride = view->strides[2],
            .heads = static_cast<int>(view->dims[1]),
            .features = static_cast<int>(view->dims[2]),
            .sharers = kernels::Divisor::of(state_heads / view->dims[1])};
  binder.point(member.data, view->address(), std::max(alignment, element_alignment(view->dtype)));
}

bool has_aligned_runs(const std::optional<View>& states, int run) {
  return !states || (states->strides[3] == 1 && states->dims[3] % run == 0 &&
                     states->alignment(axis_bit(3)) >= run_alignment(*states, run));
}

void fill(Binder& binder, device::States& member, const std::optional<View>& view, int run) {
  if (!view) return;
  member = {nullptr, view->strides[0], view->strides[1], view->strides[2], view->strides[3]};
  binder.point(member.data, view->address(), run_alignment(*view, run));
}

void fill(Binder& binder, device::Problem& member, const Recurrence& recurrence) {
  const auto& [count, tokens, offsets] = recurrence.sequences;
  member.sequences = {.count = static_cast<int>(count),
                      .tokens = static_cast<int>(tokens),
                      .length = static_cast<int>(tokens / std::max<int64_t>(count, 1))};
  fill(binder, member.sequences.offsets, offsets);
  fill(binder, member.sequences.state_indices, recurrence.state_indices);
  if (recurrence.initial_state) member.sequences.states = recurrence.initial_state->dims[0];
  const int64_t heads = recurrence.heads;
  member.heads = static_cast<int>(heads);
  member.rows = static_cast<int>(recurrence.rows);
  member.columns = static_cast<int>(recurrence.columns());
  member.scale = recurrence.scale;
  fill(binder, member.log_decay, recurrence.log_decay, heads);
  fill(binder, member.strength, recurrence.strength, heads);
  fill(binder, member.skip, recurrence.skip, heads);
  member.skip.token_stride = 0;
}

std::string_view element_of(const std::optional<View>& view) {
  return view ? kernel_type(view->dtype) : "linear::Absent";
}

double bytes_in(std::initializer_list<std::optional<View>> views) {
  double bytes = 0;
  for (const auto& view : views) bytes += view ? static_cast<double>(bytes_of(view->dtype, volume(view->dims))) : 0;
  return bytes;
}

}  // namespace treadle::linear
