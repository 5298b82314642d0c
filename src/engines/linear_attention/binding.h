// From the anchors of linear attention to the parameters of their kernels.
#pragma once

#include "engines/attention/binding.h"
#include "graph/anchors/linear_attention.h"
#include "kernels/linear_attention/params.h"

namespace treadle::linear {

namespace device = kernels::linear;
using attention::Binder;

/// Whether the rows of the states, if there are any, are made of aligned vectors of `run` elements.
bool has_aligned_runs(const std::optional<View>& states, int run);

// An absent tensor leaves its member null.

/// `alignment` is what the kernel relies on beyond that of an element.
void fill(Binder& binder, device::Tokens& member, const std::optional<View>& view, int64_t state_heads,
          int alignment = 1);
/// The kernel moves `run` elements at a time.
void fill(Binder& binder, device::States& member, const std::optional<View>& view, int run);
void fill(Binder& binder, device::Problem& member, const Recurrence& recurrence);

/// For generated source.
std::string_view element_of(const std::optional<View>& view);

/// The bytes of the tensors that are present.
double bytes_in(std::initializer_list<std::optional<View>> views);

}  // namespace treadle::linear
