// Stream capture and CUDA graphs. A graph is a chain, whose nodes and edges are listed in a random order.
#include "api/capture.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "api/guard.h"
#include "machine/fault.h"

using namespace treadle::emulator;

struct CUgraphNode_st {
  CUfunction function = nullptr;  ///< Null for a fill.
  CUlaunchConfig config{};
  std::vector<CUlaunchAttribute> attributes{};
  std::vector<std::byte> params{};
  void* params_address = nullptr;
  CUDA_MEMSET_NODE_PARAMS fill{};
};
struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

struct Capture {
  CUgraph graph;
  CUstreamCaptureMode mode;
};

std::map<CUstream, Capture> captures;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool record(CUstream stream, CUgraphNode_st node) {
  const auto found = captures.find(stream);
  if (found != captures.end()) found->second.graph->nodes.push_back(std::move(node));
  return found != captures.end();
}

std::vector<size_t> shuffled(size_t count) {
  static std::mt19937 generator;  // NOLINT(*-random-generator-seed): a failure must repeat.
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, generator);
  return order;
}

CUresult replay(CUgraphNode_st& node, CUstream stream) {
  if (node.function == nullptr) return cuMemsetD32Async(node.fill.dst, node.fill.value, node.fill.width, stream);
  CUlaunchConfig config = node.config;
  config.attrs = node.attributes.data();
  config.hStream = stream;
  void* params = node.params.data();
  return cuLaunchKernelEx(&config, node.function, &params, nullptr);
}

}  // namespace

namespace treadle::emulator {

bool captures_launch(const CUlaunchConfig& config, CUfunction function, std::span<const std::byte> params) {
  return record(config.hStream,
                {function, config, {config.attrs, config.attrs + config.numAttrs}, {params.begin(), params.end()}});
}

bool captures_fill(CUstream stream, CUdeviceptr address, unsigned value, size_t count) {
  return record(stream, {.fill = {address, 0, value, sizeof value, count, 1}});
}

void require_no_capture(const char* action) {
  for (const auto& [stream, capture] : captures) {
    if (capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
      fault(action, " is not permitted while a stream is being captured");
  }
}

}  // namespace treadle::emulator

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return guard([&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode*, const CUgraphEdgeData*, size_t,
                                     CUstreamCaptureMode mode) {
  return guard([&] {
    if (stream == nullptr || !captures.emplace(stream, Capture{graph, mode}).second)
      fault("the stream is the default one, or is being captured already");
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return guard([&] {
    *graph = captures.at(stream).graph;
    captures.erase(stream);
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return guard(
      [&] { *status = captures.contains(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE; });
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  return guard([&] { *graph = new CUgraph_st; });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return guard([&] { delete graph; });
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return guard([&] {
    *count = graph->nodes.size();
    if (nodes == nullptr) return;
    for (const size_t index : shuffled(*count)) *nodes++ = &graph->nodes[index];
  });
}

CUresult cuGraphGetEdges_v2(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* data, size_t* count) {
  return guard([&] {
    *count = std::max<size_t>(graph->nodes.size(), 1) - 1;
    if (from == nullptr) return;
    if (data == nullptr) fault("the edge to an early launch has data, for which there is no room");
    for (const size_t index : shuffled(*count)) {
      *from++ = &graph->nodes[index];
      *to++ = &graph->nodes[index + 1];
    }
  });
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return guard([&] { *type = node->function != nullptr ? CU_GRAPH_NODE_TYPE_KERNEL : CU_GRAPH_NODE_TYPE_MEMSET; });
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* launch) {
  return guard([&] {
    const CUlaunchConfig& config = node->config;
    node->params_address = node->params.data();
    *launch = {node->function,        config.gridDimX,       1,       1,       config.blockDimX, 1, 1,
               config.sharedMemBytes, &node->params_address, nullptr, nullptr, nullptr};
  });
}

CUresult cuGraphKernelNodeSetParams(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* launch) {
  return guard([&] {
    if (launch->func != node->function) fault("giving a node another kernel is not modelled");
    node->config.gridDimX = launch->gridDimX;
    node->config.blockDimX = launch->blockDimX;
    node->config.sharedMemBytes = launch->sharedMemBytes;
    std::copy_n(static_cast<const std::byte*>(launch->kernelParams[0]), node->params.size(), node->params.begin());
  });
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS* fill) {
  return guard([&] { *fill = node->fill; });
}

CUresult cuGraphMemsetNodeSetParams(CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS* fill) {
  return guard([&] { node->fill = *fill; });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return guard([&] { *executable = new CUgraphExec_st{*graph}; });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return guard([&] { delete executable; });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  for (CUgraphNode_st& node : executable->nodes) {
    if (const CUresult result = replay(node, stream); result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}
