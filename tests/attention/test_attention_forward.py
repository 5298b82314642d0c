"""sdpa against float64. The default run keeps to a few kernels, as each costs the emulator a compile."""

import numpy as np
import pytest
from attention_graphs import check_forward, hoppers_plans
from attention_problem import BF16, E4M3, E5M2, FP16, FP32, Data, Problem
from attention_score_mods import ARROW, SOFT_CAP, times

slow = pytest.mark.slow
BANDS = [
    {},
    {"right": 0},
    {"right": 0, "bottom_right": True},
    {"left": 70, "right": 0},
    {"left": 150, "right": 20, "bottom_right": True},
    {"left": 3},
]


@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(127, 129), (128, 128), (400, 257), (65, 1)])
def test_bands(device, queries, keys, band):
    check_forward(device, Problem(queries, keys, **band))


@pytest.mark.parametrize(("heads", "k_heads", "v_heads"), [(8, 2, 2), (7, 1, 1), (12, 2, 3), (12, 2, 6)])
def test_grouped_heads(device, heads, k_heads, v_heads):
    check_forward(device, Problem(75, 200, heads=heads, k_heads=k_heads, v_heads=v_heads, right=0, bottom_right=True))


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
def test_lengths_with_empty_sequences(device, ragged, cumulative):
    lengths = {"queries": [0, 0, 300, 5, 130], "keys": [0, 1, 500, 0, 129]}
    check_forward(device, Problem(**lengths, right=0, bottom_right=True, ragged=ragged, cumulative=cumulative))


def test_more_sequences_than_a_warp_has_lanes(device, rng):
    lengths = [70, *rng.integers(0, 20, 69).tolist()]
    check_forward(device, Problem(lengths, lengths, heads=1, right=0, ragged=True))


def test_sink_and_row_statistics(device):
    check_forward(device, Problem([150, 20], [140, 0], sink=True, max_and_sum=True, left=60, right=0))


@pytest.mark.parametrize("scale", [0.0, -0.2, 1.0])
def test_any_scale(device, scale):
    check_forward(device, Problem(130, 300, scale=scale, right=100))


def test_a_maximum_that_keeps_rising(device, rng):
    problem = Problem(70, 700, scale=1.0)
    data = Data(problem, rng)
    data.q[..., 0], data.k[..., 0] = 1, np.linspace(100, 0, 700)
    check_forward(device, problem, data=data)


@pytest.mark.parametrize("problem", [Problem(130, 1), Problem(130, 130, right=0)], ids=["one_key", "causal"])
def test_a_row_with_one_key_returns_its_value_exactly(device, problem, rng):
    data = Data(problem, rng)
    output = check_forward(device, problem, data=data)["o"]
    np.testing.assert_array_equal(output[:, :, 0], np.repeat(data.v[:, :, 0], problem.heads // data.v.shape[1], 1))


def test_very_negative_products_keep_their_mask(device, rng):
    problem = Problem(130, 130, right=0)
    data = Data(problem, rng)
    data.q[:], data.k[:] = 64, -64
    check_forward(device, problem, data=data)


@pytest.mark.parametrize("page", [1, 16, 48, 256])
@pytest.mark.parametrize("band", [{}, {"left": 4000, "right": 0, "bottom_right": True}], ids=str)
def test_paged_decode_of_mixed_lengths(device, page, band):
    lengths = {"queries": [1, 1, 0, 2, 1], "keys": [45, 4500, 7, 600, 0]}
    check_forward(device, Problem(**lengths, heads=8, k_heads=2, page=page, sink=True, max_and_sum=True, **band))


@pytest.mark.parametrize(
    "options",
    [
        {"queries": 1, "keys": 200, "batch": 3, "sink": True},
        {"queries": [2, 0, 1], "keys": [100, 50, 0], "left": 40, "ragged": True},
        {"queries": 1, "keys": 3000, "batch": 1, "heads": 3, "k_heads": 1, "scale": -0.1},
        {"queries": [1, 4] * 20, "keys": list(range(3, 400, 10)), "heads": 24, "k_heads": 12, "ragged": True},
        {"queries": 1, "keys": [45, 4500, 0], "page": 16, "size": 128, "kv_dtype": E4M3},
        pytest.param(
            {"queries": 4, "keys": 99, "size": 176, "v_size": 48, "dtype": FP16, "kv_dtype": E5M2}, marks=slow
        ),
        pytest.param({"queries": 2, "keys": [3000, 9], "size": 200, "v_size": 256, "page": 32}, marks=slow),
        pytest.param({"queries": 3, "keys": 901, "left": 700, "score_mod": SOFT_CAP, "alibi": True}, marks=slow),
        pytest.param({"queries": 1, "keys": 902, "bias": "bhqk", "dtype": FP16, "out_dtype": FP32}, marks=slow),
    ],
)
@hoppers_plans
def test_decoding_kernel(device, options):
    check_forward(device, Problem(**{"heads": 8, "k_heads": 2, "right": 0, "bottom_right": True} | options), "decoding")


@slow
@pytest.mark.parametrize(("page", "size"), [(1, 80), (2, 80), (16, 64), (128, 128)])
def test_paged_prefill_and_decode_in_one_batch(device, page, size):
    lengths = {"queries": [200, 1, 1, 37], "keys": [333, 700, 1, 37], "size": size}
    check_forward(device, Problem(**lengths, heads=4, k_heads=1, right=0, bottom_right=True, page=page, ragged=True))


@slow
@pytest.mark.parametrize(("queries", "heads"), [(1, 1), (1, 7), (3, 16), (150, 1)])
def test_few_queries_on_many_keys(device, queries, heads):
    check_forward(device, Problem(queries, 4000, batch=1, heads=heads, k_heads=1, size=128, right=0, bottom_right=True))


@slow
def test_long_sequences_with_small_heads(device):
    check_forward(device, Problem([1100, 30], [2100, 500], heads=2, k_heads=1, right=0, bottom_right=True))


@slow
def test_tall_tiles_with_split_keys(device):
    check_forward(
        device, Problem(66, 8000, batch=1, heads=32, k_heads=1, size=8), "split" if device.name == "cuda" else "hopper"
    )


def test_options_together(device):
    options = {"score_mod": SOFT_CAP, "bias": "hqk", "alibi": True, "dropout": 0.25, "sink": True}
    check_forward(device, Problem([140, 33], [264, 70], heads=6, k_heads=3, left=100, right=0, dtype=FP16, **options))


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"bias": "bhqk"},
        {"bias": "bk", "keys": 202},
        {"bias": "hqk", "size": 128, "left": 50},
        {"bias": "qk", "keys": 131},
        {"alibi": True, "right": 0},
        {"dropout": "mask"},
        {"dropout": 0.5},
        {"score_mod": ARROW},
        {"score_mod": times(2.0)},
        {"score_mod": times(0.5)},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("engine", ["hopper", "generic"])
def test_each_option(device, engine, options):
    check_forward(device, Problem(**{"queries": 140, "keys": 200, "heads": 6, "k_heads": 3} | options), engine)


@slow
def test_a_bias_of_the_lowest_float_leaves_a_mean(device, rng):
    problem = Problem(70, 200, bias="qk")
    data = Data(problem, rng)
    data.bias[..., :5, :] = -3e38
    data.bias[..., 5:9, :] = -np.inf
    check_forward(device, problem, data=data)


def test_dropout_keeps_the_right_share(device, rng):
    problem = Problem(128, 128, dropout=0.25, dtype=FP16)
    data = Data(problem, rng)
    check_forward(device, problem, "generic", data)
    assert abs(data.kept.mean() - 0.75) < 0.01
    for axis in range(4):  # No axis repeats the pattern.
        assert abs((data.kept == np.roll(data.kept, 1, axis)).mean() - 0.625) < 0.015


@pytest.mark.parametrize("size", [64, pytest.param(256, marks=slow)])
def test_block_mask(device, size):
    check_forward(device, Problem([300, 129], [1200, 130], size=size, block_mask=True, right=500))


@slow
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    ("size", "v_size"),
    [(8, 8), (72, 72), (96, 40), (128, 128), (192, 128), (160, 192), (256, 256), (64, 256), (250, 3)],
)
def test_head_sizes(device, size, v_size, dtype):
    check_forward(device, Problem(200, 300, size=size, v_size=v_size, right=0, bottom_right=True, dtype=dtype))


@pytest.mark.parametrize("order", ["bhsd", "sbhd", pytest.param("bhds", marks=slow)])
def test_layouts(device, order):
    check_forward(device, Problem(70, 150, order=order))


@slow
@pytest.mark.parametrize("types", [{"out_dtype": FP32}, {"out_dtype": FP16}, {"kv_dtype": E4M3}], ids=str)
def test_mixed_types(device, types):
    check_forward(device, Problem([70, 1], [150, 99], size=128, page=16, **types))


@pytest.mark.parametrize(
    "options",
    [
        {"queries": [1, 2, 0, 1], "keys": [45, 4500, 7, 0], "page": 16, "size": 128},
        pytest.param({"queries": [200, 1], "keys": [333, 700], "page": 1, "ragged": True, "size": 80}, marks=slow),
        pytest.param({"queries": 70, "keys": 300, "dtype": FP16, "kv_dtype": E5M2}, marks=slow),
        pytest.param({"queries": 1, "keys": 300, "size": 192, "v_size": 256, "score_mod": SOFT_CAP}, marks=slow),
        pytest.param({"queries": 120, "keys": 300, "size": 256, "blocks": (64, 64)}, marks=slow),
    ],
)
@hoppers_plans
def test_an_fp8_cache_is_widened_in_the_kernel(device, options):
    common = {"heads": 8, "k_heads": 2, "kv_dtype": E4M3, "right": 0, "bottom_right": True}
    check_forward(device, Problem(**common | options), "widening")


@slow
@hoppers_plans
def test_tall_tiles(device):
    problem = Problem([3000, 5], [400, 129], heads=4, k_heads=2, right=0, bottom_right=True)
    check_forward(device, problem, "192x")


@pytest.mark.parametrize(("size", "v_size"), [(64, 64), (5, 131), (576, 512)])
def test_fp32_is_exact_to_fp32(device, size, v_size):
    lengths = {"queries": [70, 3], "keys": [130, 0]}
    problem = Problem(**lengths, k_heads=1, size=size, v_size=v_size, dtype=FP32, right=9, sink=True, page=7)
    check_forward(device, problem, "generic")


@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty_problems(device, empty):
    check_forward(device, Problem(**empty, dtype=FP32), "")
