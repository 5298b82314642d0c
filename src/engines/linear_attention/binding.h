// From the anchors of linear attention to the parameters of their kernels.
#pragma once

#include "engines/attention/binding.h"
#include "graph/anchors/linear_attention.h"
#include "kernels/linear_attention/params.h"

namespace treadle::linear {

namespace device = kernels::linear;
using attention::Binder;

// `alignment` is what the kernel relies on beyond that of an element. An absent tensor leaves its member null.

void fill(Binder& binder, device::Tokens& member, const std::optional<View>& view, int64_t state_heads,
          int alignment = 1);
void fill(Binder& binder, device::States& member, const std::optional<View>& view, int alignment = 1);
void fill(Binder& binder, device::Problem& member, const Recurrence& recurrence, int state_alignment = 1);

/// For generated source.
std::string_view element_of(const std::optional<View>& view);

/// The bytes of the tensors that are present.
double bytes_in(std::initializer_list<std::optional<View>> views);

}  // namespace treadle::linear
