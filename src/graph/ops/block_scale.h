// Lets a product take block-scaled inputs as they are stored.
#pragma once

#include "graph/anchors/matmul.h"
#include "graph/lowering.h"

namespace treadle {

/// Whether a product has fp32 sums, and a factor from block_scale_dequantize whose blocks lie within each matrix.
bool has_dequantized_factor(Lowering& op, std::string_view a, std::string_view b);

/// A factor of such a product. If it is dequantised, that is left to the product; so only for `specialize`.
Factor scaled_factor(Lowering& op, std::string_view port);

}  // namespace treadle
