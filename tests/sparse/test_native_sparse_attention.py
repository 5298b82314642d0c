"""native_sparse_attention and its gradients."""

import numpy as np
import pytest
import sparse_references as ref
from sparse_batches import BF16, F32, Batch, assert_close, draw, padded_to, tokens_outside

HEADS, KEY_HEADS, FEATURES, BLOCKS, SCALE = 4, 2, 64, 5, 0.25
OWN_KEYS = ("k_compressed", "v_compressed", "k_window", "v_window")


def join_compressed(batch, sequences, stride, fill):
    if batch.layout != "packed":
        return batch.join_keys(sequences, fill)
    rooms = np.diff(np.cumsum([0, *batch.keys]) // stride)
    return np.concatenate([padded_to(x, 2, room, fill) for x, room in zip(sequences, rooms, strict=True)], 2)


def check_choice(indices, scores):
    """Near ties may go either way."""
    for chosen, row in zip(indices.reshape(-1, BLOCKS), scores.reshape(-1, scores.shape[3]), strict=True):
        chosen = chosen[chosen >= 0]
        assert len(set(chosen)) == min(BLOCKS, np.count_nonzero(row > -np.inf))
        assert np.delete(row, chosen).max(initial=-np.inf) <= row[chosen].min(initial=np.inf) + 1e-4


def case(name, lengths, layout, sizes, given=(), dtype=BF16, per_pass=None):
    return pytest.param(lengths, layout, sizes, given, dtype, per_pass, id=name)


@pytest.mark.parametrize(
    "lengths, layout, sizes, given, dtype, per_pass",
    [
        case("dense", [(70, 70)] * 2, "dense", (8, 12, 8, 8)),
        case("packed", [(67, 67), (3, 3), (0, 0), (20, 75), (9, 4)], "packed", (8, 12, 4, 8)),
        case("dense_passes", [(70, 70)] * 2, "dense", (8, 12, 8, 8), per_pass=23),
        case("packed_passes", [(67, 67), (3, 3), (0, 0), (20, 75), (9, 4)], "packed", (8, 12, 4, 8), per_pass=32),
        case("own_keys", [(67, 67), (5, 5), (50, 50)], "packed", (8, 12, 2, 6), OWN_KEYS),
        case("cache", [(2, 90), (2, 33), (2, 1)], "padded", (8, 12, 4, 16), OWN_KEYS[:2]),
        case("no_window", [(50, 50)], "dense", (6, 0, 3, 3), OWN_KEYS[2:], F32),
        case("skipped_blocks", [(300, 420), (130, 130)], "packed", (16, 12, 2, 2)),
        case("whole_tiles", [(450, 450)], "dense", (64, 12, 16, 32)),
        case("too_short_to_compress", [(5, 5)], "dense", (8, 3, 8, 8)),
        case("span_beyond_the_keys", [(33, 33), (9, 20)], "packed", (4, 3, 2, 1 << 24)),
        case("span_of_all_the_keys", [(32, 32)], "dense", (4, 3, 2, 32)),
        case("block_beyond_the_keys", [(33, 33)], "dense", (1 << 12, 3, 2, 4)),
    ],
)
def test_forward_and_backward(device, rng, slow, lengths, layout, sizes, given, dtype, per_pass):
    if device.is_gpu and not slow:
        pytest.skip("its twenty kernels are slow to emulate")
    batch = Batch(lengths, layout)
    sizes = dict(zip(("block_size", "window_size", "compress_stride", "compress_size"), sizes, strict=True))
    sequences = []
    for queries, keys in lengths:
        compressed = len(range(0, keys - sizes["compress_size"] + 1, sizes["compress_stride"]))
        drawn = {name: draw(rng, (1, HEADS, queries, FEATURES), dtype) for name in ("q", "d_o")}
        drawn["gates"] = draw(rng, (1, HEADS, queries, 3), dtype)
        for name in ("k", "v", *given):
            drawn[name] = draw(rng, (1, KEY_HEADS, compressed if "compressed" in name else keys, FEATURES), dtype)
        sequences.append(drawn)

    def join(name, parts, fill=np.nan):
        if "compressed" in name:
            return join_compressed(batch, parts, sizes["compress_stride"], fill)
        return batch.join_keys(parts, fill) if name[0] in "kv" else batch.join_queries(parts)

    g = device.graph()
    inputs = {name: g.input(tokens_outside(join(name, [x[name] for x in sequences]), dtype)) for name in sequences[0]}
    d_o = inputs.pop("d_o")
    options = inputs | sizes | batch.options(g) | {"block_count": BLOCKS, "attn_scale": SCALE}
    o, indices, branch_o, branch_stats = g.native_sparse_attention(
        **options, is_training=True, queries_per_pass=per_pass
    )
    gradients = g.native_sparse_attention_backward(
        dO=d_o, block_indices=indices, branch_o=branch_o, branch_stats=branch_stats, **options
    )
    gradients = {n: t for n, t in zip(("q", "k", "v", "gates", *OWN_KEYS), gradients, strict=True) if t is not None}
    indices, o, *results = g.run(indices, *(g.output(tensor, dtype) for tensor in (o, *gradients.values())))

    chosen = np.split(indices, np.cumsum(batch.queries)[:-1], 2) if layout == "packed" else indices[:, None]
    outputs, expected = [], []
    for drawn, own in zip(sequences, chosen, strict=True):
        d_o = drawn.pop("d_o")
        layer = ref.Native(**drawn, scale=SCALE, **sizes)
        if "k_compressed" not in given:  # The means are rounded, which may change the choice.
            layer.sources[0] = tuple(x.astype(dtype).astype(float) for x in layer.sources[0])
        if own.size:
            check_choice(own, layer.block_scores())
        layer.choose(own)
        outputs.append(layer.output())
        expected.append(layer.gradients(d_o))
    assert_close(o, batch.join_queries(outputs), dtype)
    for name, result in zip(gradients, results, strict=True):
        assert_close(result, join(name, [each[name] for each in expected], 0), dtype, name)
