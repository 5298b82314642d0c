// Between the C interface's records and the library's.
#pragma once

#include "plan/planner.h"
#include "support/error.h"
#include "treadle/treadle.h"

namespace treadle {

template <class T>
std::span<T> array_from(T* data, size_t count, const char* name) {
  if (data == nullptr && count != 0)
    fail(Status::INVALID_VALUE, "the array '{}' is null, but its count is {}", name, count);
  return {data, count};
}

Node node_from(const treadle_node& record);
Graph graph_from(const treadle_description& record);
Placement placement_from(const treadle_target& record);
Call call_from(const treadle_call& record);
std::string_view text_from(treadle_bytes bytes);

/// These point into their arguments.
treadle_integers record_of(const Dims& dims);
treadle_tensor record_of(const Tensor& tensor);

}  // namespace treadle
