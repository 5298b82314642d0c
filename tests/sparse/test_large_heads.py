"""sdpa with heads above 256, MLA decode among them, on the kernel that gathers its keys."""

import numpy as np
import pytest
import sparse_references as ref
from sparse_batches import BF16, F16, F32, Batch, assert_close, draw, padded_to, tokens_outside

import treadle

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "lengths, layout, heads, features, value_features, shares_values, window, dtype",
    [
        pytest.param([(2, 333), (1, 0), (2, 64), (0, 9)], "paged", 20, 576, 512, True, 500, BF16, id="mla_decode"),
        pytest.param([(1, 700), (1, 3)], "padded", 128, 576, 512, True, None, F16, id="many_heads", marks=slow),
        pytest.param([(70, 90), (33, 10)], "padded", 2, 512, 512, False, 40, BF16, id="prefill", marks=slow),
        pytest.param([(3, 200)], "paged", 3, 260, 100, False, None, F16, id="repacked", marks=slow),
        pytest.param([(3, 200)], "padded", 8, 320, 320, True, None, BF16, id="size_320", marks=slow),
    ],
)
def test_forward(device, rng, lengths, layout, heads, features, value_features, shares_values, window, dtype):
    batch, scale = Batch(lengths, layout), features**-0.5
    qs = [draw(rng, (1, heads, queries, features), dtype, 4) for queries in batch.queries]
    ks = [draw(rng, (1, 1, keys, features), dtype) for keys in batch.keys]
    vs = [k[..., :value_features] if shares_values else draw(rng, (*k.shape[:3], value_features), dtype) for k in ks]
    masks = [ref.band(*sizes, window) if window else 1 for sizes in lengths]
    exact = [ref.attention(*parts, scale) for parts in zip(qs, ks, vs, masks, strict=True)]

    def joined(sequences, fill):
        return np.concatenate([padded_to(x, 2, max(batch.queries), fill) for x in sequences])

    g = device.graph()
    k = g.input(tokens_outside(batch.join_keys(ks), dtype))
    latent = [slice(None)] * 3 + [slice(value_features)]
    v = g.slice(k, latent) if shares_values else g.input(tokens_outside(batch.join_keys(vs), dtype))
    table = batch.page_table(g) if layout == "paged" else None
    o, stats = g.sdpa(
        g.input(joined(qs, np.nan).astype(dtype)),
        k,
        v,
        generate_stats=True,
        attn_scale=scale,
        use_padding_mask=True,
        seq_len_q=g.input(np.array(batch.queries, np.int32).reshape(-1, 1, 1, 1)),
        seq_len_kv=g.input(np.array(batch.keys, np.int32).reshape(-1, 1, 1, 1)),
        paged_attention_k_table=table,
        paged_attention_v_table=table,
        diagonal_alignment=treadle.diagonal_alignment.BOTTOM_RIGHT,
        diagonal_band_left_bound=window,
        diagonal_band_right_bound=0 if window else None,
    )
    for plan, results in g.run_every_plan(g.output(o, dtype), stats, engine="hopper_gathered"):
        assert not device.is_gpu or "64x64" in plan or not shares_values, "V was loaded apart from K"
        assert_close(results[0], joined([each[0] for each in exact], 0), dtype, plan)
        assert_close(results[1], joined([each[1] for each in exact], -np.inf), F32, plan)
