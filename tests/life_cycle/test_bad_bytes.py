"""Both readers, on input that is cut short, altered, too new, too large, or mutated at random."""

import contextlib
import copy
import json
import math
import random
import struct
from pathlib import Path

import layer
import numpy as np
import pytest
from growers import GROWERS
from random_graph import RandomGraph, RejectedError
from references import POINTWISE

import treadle

pytestmark = pytest.mark.devices("cpu")

PLAN = (Path(__file__).parent / "stored" / "layer_v1.plan").read_bytes()
DESCRIPTION = (Path(__file__).parent / "stored" / "layer_v1.json").read_text()
HEADER_BYTES = 32
NUMBERS = [0, 1, 2, 3, 4, 7, 64, -1, -2, 2**15, 2**24, 2**31 - 1, 2**31, 2**32, 2**47, 2**62, 2**63 - 1, -(2**63)]
ODDITIES = [None, True, 0.5, 1e300, 2**64, "", "nan", "\0", "é" * 999, [], [[]], [1] * 40, {}]


def refusal(device, saved):
    with pytest.raises(treadle.cudnnGraphNotSupportedError) as caught:
        device.graph().deserialize(saved)
    return str(caught.value)


def sealed(body):
    """A plan with this body and a header to match."""
    checksum = 0xCBF29CE484222325
    for byte in struct.pack("<Q", len(body)) + body:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    return PLAN[:16] + struct.pack("<QQ", HEADER_BYTES + len(body), checksum) + body


def test_every_truncation_is_named(device):
    assert all("truncated" in refusal(device, PLAN[:size]) for size in range(len(PLAN)))
    assert "too long" in refusal(device, PLAN + b"\0")


def test_every_altered_byte_is_noticed(device):
    for at in range(len(PLAN)):
        message = refusal(device, PLAN[:at] + bytes([PLAN[at] ^ 0x10]) + PLAN[at + 1 :])
        assert ["are not a", "format version", "was written with", "altered"][min(at // 8, 3)] in message


def test_newer_versions_are_named(device):
    newer = json.dumps(json.loads(DESCRIPTION) | {"version": 2, "a key of the future": 1})
    for saved in (PLAN[:8] + struct.pack("<Q", 2) + PLAN[16:], newer):
        assert "has format version 2, but this treadle reads versions 1 to 1" in refusal(device, saved)


def test_json_has_limits(device):
    assert "limit of 16 levels" in refusal(device, "[" * 1_000_000)
    assert f"limit of {64 << 20}" in refusal(device, DESCRIPTION + " " * (64 << 20))
    device.graph().deserialize(json.dumps(json.loads(DESCRIPTION) | {"name": '\\"' + "[" * 99}))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["tensors", 1, "dim"], [1, 2.5], "tensors[1]: dim: the JSON has 2.5 where an integer"),
        (["tensors", 1, "dim"], "4x4", 'tensors[1]: dim: the graph description has "4x4" where an array belongs'),
        (["tensors", 0, "is_virtual"], "no", "tensors[0]: is_virtual: type must be boolean, but is string"),
        (["tensors", 2, "strides"], [1], "tensors[2]: the graph description has the unknown key 'strides'"),
        (["nodes", 1, "attributes", "mode"], "PLUS", 'nodes[1]: attributes: mode: the graph description has "PLUS"'),
    ],
)
def test_an_error_gives_the_way_to_the_value(device, path, value, message):
    parent = description = json.loads(DESCRIPTION)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    assert message in refusal(device, json.dumps(description))


def places(value):
    """(container, key) of everything in a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutate(description, rng):
    """Mostly small changes that keep the JSON's types, so that they reach validation and planning."""
    everywhere = list(places(description))
    numbers = [(parent, key) for parent, key in everywhere if type(parent[key]) is int]
    kind = rng.random()
    parent, key = rng.choice(numbers if kind < 0.5 and numbers else everywhere)
    if kind < 0.5:
        parent[key] = rng.choice(NUMBERS)
    elif kind < 0.7 and isinstance(parent[key], bool):
        parent[key] = not parent[key]
    elif kind < 0.7 and key in ("data_type", "compute_data_type"):
        parent[key] = rng.choice(list(treadle.data_type.__members__))
    elif kind < 0.7:
        alike = [other[at] for other, at in everywhere if type(other[at]) is type(parent[key])]
        parent[key] = copy.deepcopy(rng.choice(alike))
    elif kind < 0.85:
        del parent[key]
    elif kind < 0.9 and isinstance(parent, dict) and "dim" in parent:
        extra = {"ragged_offset": rng.randrange(4), "real": 2.5, "integer": 3, "reordering_type": "F8_128x4"}
        parent.update([rng.choice(list(extra.items()))])
    else:
        parent[key] = copy.deepcopy(rng.choice(ODDITIES))


def stretch(description, rng):
    """Changes one extent wherever it occurs, or one number of an attribute, and leaves the results to inference."""
    tensors, nodes = description["tensors"], description["nodes"]
    settings = [
        (parent, key) for node in nodes for parent, key in places(node["attributes"]) if type(parent[key]) is int
    ]
    if settings and rng.random() < 0.6:
        parent, key = rng.choice(settings)
        parent[key] = rng.choice(NUMBERS)
    else:
        old, new = rng.choice(rng.choice(tensors)["dim"] or [1]), rng.choice(NUMBERS)
        for tensor in tensors:
            tensor.update(dim=[new if extent == old else extent for extent in tensor["dim"]], stride=[])
    for node in nodes:
        for output in node["outputs"].values():
            if rng.random() < 0.7:
                tensors[output].update(dim=[], stride=[])


def shrink_to_scalars(description, rng):
    """Leaves one element in each tensor, and passes some inputs by value."""
    produced = {output for node in description["nodes"] for output in node["outputs"].values()}
    for index, tensor in enumerate(description["tensors"]):
        tensor.update(dim=[1] * len(tensor["dim"]), stride=[])
        if index not in produced:
            tensor.update(rng.choice([{}, {"real": 1.0}, {"integer": 1}, {"is_pass_by_value": True}]))


def mutant_of(text, rng):
    description = json.loads(text)
    recipes = [[mutate], [mutate, mutate], [stretch], [stretch, stretch], [stretch, mutate], [shrink_to_scalars]]
    for change in rng.choice(recipes):
        change(description, rng)
    return json.dumps(description)


def run_if_small(g):
    if "stack_pointers" in repr(g):  # It follows whatever addresses the mutant computes.
        return
    tensors = json.loads(repr(g))["tensors"]
    spans = {
        t["uid"]: 1 + sum(max(n - 1, 0) * abs(step) for n, step in zip(t["dim"], t["stride"], strict=False))
        for t in tensors
    }
    volumes = [math.prod(max(n, 1) for n in t["dim"]) for t in tensors]
    if max([*spans.values(), *volumes, g.get_workspace_size()]) < 1 << 20:
        pack = {uid: np.zeros(16 * spans[uid], np.uint8) for uid in g._get_variant_pack_uids_sorted()}
        g.execute(pack, np.zeros(g.get_workspace_size(), np.uint8))


@contextlib.contextmanager
def works_or_explains(saved):
    try:
        yield
    except (treadle.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        assert type(error) is not UnicodeDecodeError, saved
        assert str(error) and "internal error" not in str(error) and "host memory" not in str(error), saved


def description_with(device, op, seed):
    r = RandomGraph(device, seed)
    for name in (op, r.choice(GROWERS)):
        for _ in range(60):
            with contextlib.suppress(RejectedError):
                GROWERS[name](r)
                break
    for value in r.outputs():
        value.tensor.set_output(True)
    r.graph.validate()
    return repr(r.graph), r.graph.key()


@pytest.mark.parametrize("op", [op for op in GROWERS if op not in list(POINTWISE)[1:]])
def test_mutated_descriptions_work_or_are_refused(device, slow, op):
    for seed in range(40 if slow else 2):
        text, key = description_with(device, op, seed)
        unchanged = device.graph()
        unchanged.deserialize(text)
        assert (repr(unchanged), unchanged.key()) == (text, key)

        rng = random.Random(f"{op} {seed}")
        for _ in range(40):
            try_description(device, mutant_of(text, rng))


def try_description(device, text):
    with works_or_explains(text):
        g = treadle.pygraph(sm_version=90)
        g.deserialize(text)
        g.create_execution_plans(layer.A)
        g.check_support()
    with works_or_explains(text):
        g = device.graph()
        g.deserialize(text)
        g.build(layer.A)
        g.to_dot()
        run_if_small(g)


def test_mutated_plans_with_a_right_checksum_work_or_are_refused(device, slow):
    assert sealed(PLAN[HEADER_BYTES:]) == PLAN
    rng = random.Random(0)
    for _ in range(20000 if slow else 1000):
        body = bytearray(PLAN[HEADER_BYTES:])
        at = rng.choice([rng.randrange(len(body)), rng.randrange(len(body) - 200, len(body)), rng.randrange(8)])
        body[at : at + rng.choice([1, 1, 1, 1, 0, 9])] = [
            rng.choice([rng.randrange(256), rng.choice(b"0123456789-e.")])
        ]
        with works_or_explains(body):
            g = device.graph()
            g.deserialize(sealed(body))
            run_if_small(g)
