#include "runtime/cuda_graph.h"

#include <algorithm>
#include <memory>

#include "runtime/driver.h"
#include "support/error.h"

namespace treadle {
namespace {

/// In the order in which they were added.
std::vector<CUgraphNode> nodes_of(void* graph) {
  if (graph == nullptr) fail(Status::INVALID_VALUE, "the CUDA graph is null");
  size_t count = 0;
  TREADLE_CUDA(cuGraphGetNodes, static_cast<CUgraph>(graph), nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  if (count != 0) TREADLE_CUDA(cuGraphGetNodes, static_cast<CUgraph>(graph), nodes.data(), &count);
  return nodes;
}

CUgraphNodeType type_of(CUgraphNode node) {
  CUgraphNodeType type{};
  TREADLE_CUDA(cuGraphNodeGetType, node, &type);
  return type;
}

CUDA_KERNEL_NODE_PARAMS launch_of(CUgraphNode node) {
  CUDA_KERNEL_NODE_PARAMS launch{};
  TREADLE_CUDA(cuGraphKernelNodeGetParams, node, &launch);
  return launch;
}

bool does_the_same(CUgraphNode a, CUgraphNode b) {
  if (type_of(a) != type_of(b)) return false;
  return type_of(a) != CU_GRAPH_NODE_TYPE_KERNEL || launch_of(a).func == launch_of(b).func;
}

}  // namespace

void populate_cuda_graph(void* cuda_graph, int device, const Enqueue& enqueue) {
  const DeviceScope scope(device);
  if (const size_t size = nodes_of(cuda_graph).size(); size != 0) {
    fail(Status::INVALID_VALUE, "the CUDA graph to populate must be empty, but has {} nodes", size);
  }
  auto* graph = static_cast<CUgraph>(cuda_graph);
  CUstream stream = nullptr;
  TREADLE_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  const std::unique_ptr<CUstream_st, CUresult (*)(CUstream)> owner(stream, driver().cuStreamDestroy);
  TREADLE_CUDA(cuStreamBeginCaptureToGraph, stream, graph, nullptr, nullptr, 0, CU_STREAM_CAPTURE_MODE_RELAXED);
  try {
    enqueue({device, stream});
  } catch (...) {
    driver().cuStreamEndCapture(stream, &graph);
    throw;
  }
  TREADLE_CUDA(cuStreamEndCapture, stream, &graph);
}

void update_cuda_graph(void* cuda_graph, int device, const Enqueue& enqueue) {
  const DeviceScope scope(device);
  const std::vector<CUgraphNode> nodes = nodes_of(cuda_graph);
  CUgraph model = nullptr;
  TREADLE_CUDA(cuGraphCreate, &model, 0U);
  const std::unique_ptr<CUgraph_st, CUresult (*)(CUgraph)> owner(model, driver().cuGraphDestroy);
  populate_cuda_graph(model, device, enqueue);
  const std::vector<CUgraphNode> fresh = nodes_of(model);
  if (!std::ranges::equal(nodes, fresh, does_the_same)) {
    fail(Status::INVALID_VALUE,
         "the CUDA graph to update must be one that this plan populated, but its {} nodes are not the plan's {}",
         nodes.size(), fresh.size());
  }
  for (size_t index = 0; index < nodes.size(); ++index) {
    const CUgraphNodeType type = type_of(fresh[index]);
    if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
      const CUDA_KERNEL_NODE_PARAMS launch = launch_of(fresh[index]);
      TREADLE_CUDA(cuGraphKernelNodeSetParams, nodes[index], &launch);
    } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
      CUDA_MEMCPY3D copy{};
      TREADLE_CUDA(cuGraphMemcpyNodeGetParams, fresh[index], &copy);
      TREADLE_CUDA(cuGraphMemcpyNodeSetParams, nodes[index], &copy);
    } else if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
      CUDA_MEMSET_NODE_PARAMS fill{};
      TREADLE_CUDA(cuGraphMemsetNodeGetParams, fresh[index], &fill);
      TREADLE_CUDA(cuGraphMemsetNodeSetParams, nodes[index], &fill);
    }
  }
}

}  // namespace treadle
