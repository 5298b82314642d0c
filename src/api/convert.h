// Between the C interface's records and the library's.
#pragma once

#include "plan/planner.h"
#include "treadle/treadle.h"

namespace treadle {

Node node_from(const treadle_node& record);
Graph graph_from(const treadle_description& record);
Placement placement_from(const treadle_target& record);
Call call_from(const treadle_call& record);
std::string_view text_from(treadle_bytes bytes);

/// These point into their arguments.
treadle_integers record_of(const Dims& dims);
treadle_tensor record_of(const Tensor& tensor);

}  // namespace treadle
