"""On Hopper, each function is a few tuned kernels: nothing generic, no stray copy, and no product in fp32."""

import re

import pytest
import torch
from torch_cases import CASES, Maker, results_and_gradients

import treadle.torch as ours

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.usefixtures("device")]

MATMUL, ATTENTION, MAP = "(hopper|small)_matmul", "hopper_attention", "(pointwise|rows|reduction)"
CONVOLUTION, PADDING = "hopper_convolution", "generic_padding"
GROUPED = [MAP, MATMUL]  # The offsets, then the product.
STEPS = {
    "attention": [[ATTENTION], [ATTENTION]],
    "varlen_attention": [[MAP, PADDING, PADDING, ATTENTION], [MAP], [MAP, *[PADDING] * 3, ATTENTION]],
    "paged_attention": [[MAP, ATTENTION]],
    "linear": [[MATMUL], [MAP, MATMUL, MATMUL]],
    "fp8_linear": [[MAP, MAP, MATMUL], [MAP, MAP, MAP, MATMUL, MAP, MAP, MAP, MATMUL]],
    "gated_mlp": [[MATMUL] * 2, [MATMUL] * 5],
    "grouped_mm": [GROUPED] * 3,
    "moe_mlp": [[".*sort", MATMUL, MATMUL, MAP], [".*sort", MATMUL, MAP, MATMUL, MATMUL, MATMUL, MAP]],
    "rms_norm": [["rows"], ["rows"]],
    "layer_norm": [["rows"], ["rows"]],
    "conv2d": [[CONVOLUTION], [MAP, CONVOLUTION, CONVOLUTION]],
    "causal_conv1d": [["depthwise_convolution"], ["causal_conv1d_backward"]],
    "softmax_cross_entropy": [["rows"], ["pointwise"]],
    "rope": [["pointwise"], ["pointwise"]],
}
"""For each op that is called, the engine of each step."""


@pytest.mark.parametrize("name", STEPS)
def test_both_passes_plan_onto_few_tuned_kernels(name):
    tensors = CASES[name].inputs(Maker("cpu", torch.bfloat16), 256)
    graphs = ours.graphs_of(lambda: results_and_gradients(CASES[name].function, tensors), sm_version=90)
    for (_, graph), expected in zip(graphs, STEPS[name], strict=True):
        plan = graph.explain()
        engines = re.findall(r"^step .* runs on (\w+)", plan, re.MULTILINE)
        assert len(engines) == len(expected) and all(map(re.match, expected, engines)), plan
        assert not re.search(r"^  (grouped )?matmul .*fp32", plan, re.MULTILINE), plan
