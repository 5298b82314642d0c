"""Block maps, mask functions and key intervals against float64, in both passes."""

import numpy as np
import pytest
from attention_graphs import check_backward, check_forward, hoppers_plans
from attention_problem import FP16, FP32, Data, Problem
from attention_score_mods import SOFT_CAP

import treadle
from treadle import data_type

slow = pytest.mark.slow
both_passes = pytest.mark.parametrize("check", [check_forward, check_backward])


@both_passes
@pytest.mark.parametrize("blocks", [(128, 128), (64, 64), pytest.param((256, 64), marks=slow), (192, 128)], ids=str)
def test_a_mask_runs_in_partial_blocks_only(device, check, blocks):
    check(device, Problem(300, 450, blocks=blocks, mask_mod=True, deterministic=True))


@both_passes
@pytest.mark.parametrize("map_shape", [(1, 1), (2, 2), (1, 4)], ids=str)
def test_heads_share_maps_and_keys(device, check, map_shape):
    options = {"heads": 4, "k_heads": 1, "blocks": (128, 128), "mask_mod": True, "deterministic": True}
    check(device, Problem(200, 300, map_shape=map_shape, **options))


@both_passes
@pytest.mark.parametrize("ragged", [False, True])
def test_bands_and_lengths_apply_in_full_blocks_too(device, check, ragged):
    lengths = {"queries": [0, 300, 5, 130], "keys": [1, 500, 0, 129], "ragged": ragged, "deterministic": True}
    band = {"left": 200, "right": 0, "bottom_right": True}
    check(device, Problem(**lengths, **band, blocks=(64, 64), map_shape=(1, 2), mask_mod=True, sink=True))


@pytest.mark.parametrize("shape", [{"queries": [300, 5], "keys": [450, 129]}, {"queries": 200, "keys": 300}], ids=str)
@pytest.mark.parametrize("blocks", [(128, 128), pytest.param((64, 64), marks=slow)], ids=str)
def test_masks_that_heads_share_are_evaluated_once(device, rng, blocks, shape):
    problem = Problem(**shape, heads=8, k_heads=4, blocks=blocks, map_shape=(1, 2), mask_mod=True, bounds=3)
    data = Data(problem, rng)
    data.query_shifts, data.intervals = data.query_shifts[:, :1], data.intervals[:, :1]
    check_forward(device, problem, data=data)


@pytest.mark.parametrize("blocks", [(128, 128), (64, 64)], ids=str)
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("has_gaps", [False, True])
@hoppers_plans
def test_the_first_head_s_map_decides_the_turns_of_all(device, rng, has_gaps, blocks, ragged):
    lengths = {"queries": [700, 0, 130], "keys": [1100, 9, 129], "ragged": ragged}
    problem = Problem(**lengths, heads=4, k_heads=2, blocks=blocks, map_shape=(1, 2))
    data = Data(problem, rng)
    data.block_map[:, 0] = 2
    data.block_map[:, 0, :, 2:4] = 0 if has_gaps else 2
    check_backward(device, problem, "_chained", data)


@pytest.mark.devices("cuda")
@both_passes
def test_more_listed_tiles_than_a_gpu_has_blocks(device, check, rng):
    problem = Problem(260, 270, heads=48, k_heads=24, blocks=(128, 128), map_shape=(1, 2), mask_mod=True, bounds=3)
    data = Data(problem, rng)
    data.query_shifts, data.intervals = data.query_shifts[:, :1], data.intervals[:, :1]
    check(device, problem, data=data)


@both_passes
def test_an_empty_map_gives_zeros(device, check, rng):
    problem = Problem(130, 130, blocks=(128, 128), mask_mod=True, deterministic=True)
    data = Data(problem, rng)
    data.block_map[:] = 0
    assert not any(result.any() for name, result in check(device, problem, data=data).items() if name != "stats")


@both_passes
def test_more_blocks_than_a_warp_has_lanes(device, check):
    queries, keys = (100, 4500) if check is check_forward else (4500, 200)
    check(device, Problem(queries, keys, batch=1, heads=1, blocks=(64, 64), mask_mod=True, deterministic=True))


@both_passes
@pytest.mark.parametrize("bounds", [1, 5, 31])
def test_intervals_derive_their_map(device, check, bounds):
    check(device, Problem(300, 450, batch=1, size=128, bounds=bounds))


@both_passes
def test_generic_kernels(device, check):
    options = {"blocks": (64, 128), "mask_mod": True, "bounds": 3, "d_stats": True, "sink": True, "right": 70}
    check(device, Problem([150, 3], [200, 0], heads=4, k_heads=2, map_shape=(1, 2), dtype=FP32, **options), "generic")


@slow
@both_passes
@pytest.mark.parametrize(
    "options",
    [
        {"mask_mod": True},
        {"mask_mod": True, "bounds": 3, "heads": 4, "k_heads": 1},
        {"bounds": 3, "blocks": (64, 64)},
        {"blocks": (64, 64), "size": 128, "heads": 4, "k_heads": 2, "map_shape": (1, 2)},
        {"blocks": (64, 64), "size": 128, "mask_mod": True},
        {"blocks": (128, 128), "size": 256, "mask_mod": True},
        {"blocks": (64, 64), "size": 192, "v_size": 128, "mask_mod": True},
        {"blocks": (128, 64), "mask_mod": True, "scale": -0.1, "d_stats": True},
        {"blocks": (64, 128), "mask_mod": True, "score_mod": SOFT_CAP, "bias": "hqk", "dropout": 0.25, "dtype": FP16},
    ],
    ids=lambda options: "-".join(options),
)
def test_with_other_options(device, check, options):
    check(device, Problem(260, 392, **options))


@slow
def test_paged_keys(device):
    lengths = {"queries": [1, 70], "keys": [900, 130]}
    check_forward(device, Problem(**lengths, heads=8, k_heads=2, page=16, blocks=(64, 64), map_shape=(2, 2)))


def test_lists_ignore_what_is_not_an_index(device):
    g = device.graph()
    partial = np.int32([[3, -1, 3, 0], [5, 2**31 - 1, -(2**31), 1], [1, 1, 1, 1]])[None, None]
    full = np.int64([[4], [2**40], [2]])[None, None]
    lists = (g.input(array) for array in (partial, np.int32([[[3, 9, -2]]]), full))
    result = g.run(g.output(g.block_map_of_lists(*lists, key_blocks=5)))
    np.testing.assert_array_equal(np.squeeze(result), [[0, 0, 0, 1, 2], [0, 1, 0, 0, 0], [0, 0, 2, 0, 0]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_map": ([1, 3, 2, 2], data_type.UINT8)}, r"must have dims \[1 or 2, a divisor of 4, at least 2, at"),
        ({"block_map": ([1, 1, 2, 1], data_type.UINT8)}, "for blocks of 128 x 128"),
        ({"block_map": ([1, 1, 2, 2], data_type.FLOAT)}, "FLOAT"),
        ({"key_block_size": 32}, "key_block_size is 32; it must be a positive multiple of 64"),
        ({"key_intervals": ([1, 1, 200, 2], data_type.INT32)}, "odd number of bounds"),
        ({"mask_mod": lambda graph, score: graph.relu(score)}, "only in gen_index"),
    ],
)
def test_an_invalid_graph_names_the_rule(options, message):
    g = treadle.pygraph("graph", data_type.BFLOAT16, data_type.FLOAT, data_type.FLOAT, sm_version=90)
    options = {name: g.tensor(x[0], data_type=x[1]) if isinstance(x, tuple) else x for name, x in options.items()}
    with pytest.raises(Exception, match=message):
        g.sdpa(*(g.tensor([2, 4, 200, 32]) for _ in "qkv"), generate_stats=False, **options)[0].set_output(True)
        g.build([treadle.heur_mode.A])
