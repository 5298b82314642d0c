// What all the norms share: they differ in which axes they cover and whether they subtract the mean.
#pragma once

#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle::normalization {

struct Form {
  AxisSet axes;
  bool is_centered = true;
};

struct Statistics {
  Value mean;  ///< Unset if the norm is not centred.
  Value variance;
  Value inverse_deviation;
};

/// Ports X, SCALE, BIAS and EPSILON to Y, MEAN and INV_VARIANCE.
void infer_forward(Inference& op, Form form);
Statistics decompose_forward(Lowering& op, Form form);

/// Ports DY, X, SCALE, MEAN and INV_VARIANCE to DX and the two parameter gradients.
struct GradientPorts {
  const char* scale = "DSCALE";
  const char* bias = "DBIAS";
};
void infer_backward(Inference& op, Form form, GradientPorts ports = {});
void decompose_backward(Lowering& op, Form form, GradientPorts ports = {});

/// (x - mean) * inverse deviation * SCALE + BIAS, leaving out what is not there.
Value normalize(Lowering& op, Value x, const Statistics& statistics);

/// For inputs that the program gave no dims: X's, with 1 on the axes that scales or statistics do not span.
Dims default_input_dims(const NodeReader& op, std::string_view port, AxisSet scale_axes, AxisSet statistics_axes);

/// Whether the node is a batch norm that exchanges statistics with other GPUs.
inline bool has_peers(const NodeReader& op) { return op.has("PEER_STATS") && op.list_size("PEER_STATS") > 1; }

}  // namespace treadle::normalization
