// Puts work into the caller's CUDA graph, and later gives that work other arguments.
#pragma once

#include "runtime/device.h"

namespace treadle {

/// Puts work on the stream of the context that it is given.
using Enqueue = std::function<void(Context)>;

/// `cuda_graph` is an empty CUgraph.
void populate_cuda_graph(void* cuda_graph, int device, const Enqueue& enqueue);

/// Keeps the nodes, which an executable graph made from them knows by identity. A failure changes nothing.
void update_cuda_graph(void* cuda_graph, int device, const Enqueue& enqueue);

}  // namespace treadle
