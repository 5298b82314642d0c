#include "runtime/cuda_graph.h"

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "runtime/driver.h"
#include "support/error.h"

namespace treadle {
namespace {

std::vector<CUgraphNode> nodes_of(void* graph) {
  if (graph == nullptr) fail(Status::INVALID_VALUE, "the CUDA graph is null");
  size_t count = 0;
  TREADLE_CUDA(cuGraphGetNodes, static_cast<CUgraph>(graph), nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  if (count != 0) TREADLE_CUDA(cuGraphGetNodes, static_cast<CUgraph>(graph), nodes.data(), &count);
  return nodes;
}

using Edge = std::pair<CUgraphNode, CUgraphNode>;

std::vector<Edge> edges_of(CUgraph graph) {
  size_t count = 0;
  TREADLE_CUDA(cuGraphGetEdges_v2, graph, nullptr, nullptr, nullptr, &count);
  std::vector<CUgraphNode> from(count), to(count);
  std::vector<CUgraphEdgeData> data(count);  // Without room for these, the driver refuses to list an early launch.
  if (count != 0) TREADLE_CUDA(cuGraphGetEdges_v2, graph, from.data(), to.data(), data.data(), &count);
  std::vector<Edge> edges(count);
  std::ranges::transform(from, to, edges.begin(), [](CUgraphNode a, CUgraphNode b) { return Edge(a, b); });
  return edges;
}

CUDA_KERNEL_NODE_PARAMS launch_of(CUgraphNode node) {
  CUDA_KERNEL_NODE_PARAMS launch{};
  TREADLE_CUDA(cuGraphKernelNodeGetParams, node, &launch);
  return launch;
}

/// What a node is, apart from its arguments.
struct Role {
  int depth = 0;  ///< The length of the longest path to it.
  CUgraphNodeType type{};
  uintptr_t kernel = 0;

  auto operator<=>(const Role&) const = default;
};

Role role_of(CUgraphNode node) {
  Role role;
  TREADLE_CUDA(cuGraphNodeGetType, node, &role.type);
  if (role.type != CU_GRAPH_NODE_TYPE_KERNEL) return role;
  const CUDA_KERNEL_NODE_PARAMS launch = launch_of(node);
  role.kernel =
      launch.func != nullptr ? reinterpret_cast<uintptr_t>(launch.func) : reinterpret_cast<uintptr_t>(launch.kern);
  return role;
}

/// A graph's nodes in the order of their roles, since the driver lists them in no promised order. If two graphs have
/// the same roles and edges, giving one the other's arguments, node by node, makes it do the other's work.
struct Outline {
  explicit Outline(void* graph) : nodes(nodes_of(graph)) {
    std::map<CUgraphNode, Role> role;
    for (CUgraphNode node : nodes) role[node] = role_of(node);
    const std::vector<Edge> links = edges_of(static_cast<CUgraph>(graph));
    for (bool has_grown = true; std::exchange(has_grown, false);) {
      for (const auto& [from, to] : links) {
        has_grown |= role[to].depth <= role[from].depth;
        role[to].depth = std::max(role[to].depth, role[from].depth + 1);
      }
    }
    std::ranges::stable_sort(nodes, {}, [&](CUgraphNode node) { return role[node]; });
    std::map<CUgraphNode, size_t> place;
    for (CUgraphNode node : nodes) {
      place[node] = roles.size();
      roles.push_back(role[node]);
    }
    for (const auto& [from, to] : links) edges.emplace(place[from], place[to]);
  }

  std::vector<CUgraphNode> nodes;
  std::vector<Role> roles;
  std::set<std::pair<size_t, size_t>> edges;
};

bool can_be_updated(const Role& role) {
  return role.type == CU_GRAPH_NODE_TYPE_KERNEL || role.type == CU_GRAPH_NODE_TYPE_MEMCPY ||
         role.type == CU_GRAPH_NODE_TYPE_MEMSET || role.type == CU_GRAPH_NODE_TYPE_EMPTY;
}

void copy_arguments(CUgraphNodeType type, CUgraphNode from, CUgraphNode to) {
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
    const CUDA_KERNEL_NODE_PARAMS launch = launch_of(from);
    TREADLE_CUDA(cuGraphKernelNodeSetParams, to, &launch);
  } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    CUDA_MEMCPY3D copy;
    TREADLE_CUDA(cuGraphMemcpyNodeGetParams, from, &copy);
    TREADLE_CUDA(cuGraphMemcpyNodeSetParams, to, &copy);
  } else if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
    CUDA_MEMSET_NODE_PARAMS fill{};
    TREADLE_CUDA(cuGraphMemsetNodeGetParams, from, &fill);
    TREADLE_CUDA(cuGraphMemsetNodeSetParams, to, &fill);
  }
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
  const Outline old(cuda_graph);
  CUgraph model = nullptr;
  TREADLE_CUDA(cuGraphCreate, &model, 0U);
  const std::unique_ptr<CUgraph_st, CUresult (*)(CUgraph)> owner(model, driver().cuGraphDestroy);
  populate_cuda_graph(model, device, enqueue);
  const Outline fresh(model);
  if (old.roles != fresh.roles || old.edges != fresh.edges) {
    fail(Status::INVALID_VALUE,
         "the CUDA graph to update must be one that this plan populated, but its {} nodes are not the plan's {}",
         old.nodes.size(), fresh.nodes.size());
  }
  // An allocation's address, for one, is fixed when its node is made.
  if (!std::ranges::all_of(fresh.roles, can_be_updated)) {
    fail(Status::GRAPH_NOT_SUPPORTED,
         "the call's CUDA graph has nodes other than launches, copies and fills, so it cannot be updated; populate a "
         "new "
         "one, or give the call all the workspace that it needs");
  }
  for (size_t index = 0; index < old.nodes.size(); ++index)
    copy_arguments(fresh.roles[index].type, fresh.nodes[index], old.nodes[index]);
}

}  // namespace treadle
