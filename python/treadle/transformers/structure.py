"""Recognises the mask functions of Transformers by what they compute. torch.compile cannot look into their closures."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.torch.score_trace import Trace, lines_of

# In a packed batch they compare positions within a sequence, which are as far apart as the indices are.
_QUERY, _KEY = (rf"(?:{index}|element\d+\(b,{index}\))" for index in "qk")
_CONDITIONS = {
    "causal": rf"cmp_le\({_KEY},{_QUERY}\)()",
    "window": rf"cmp_gt\({_KEY},sub\({_QUERY},integer(\d+)\)\)",
    "documents": r"cmp_eq\(element(\d+)\(b,q\),element\1\(b,k\)\)",
    "at_least": rf"cmp_ge\({_QUERY},integer(\d+)\)",
    "constant": r"integer(\d+)",
}


class Structure(NamedTuple):
    is_causal: bool
    window: int | None
    documents: Tensor | None
    """[batch, tokens]: a number that rises from one packed sequence to the next."""


def structure_of(function: Callable[..., Any], device: Any) -> Structure | None:
    """None for any other mask."""
    trace = Trace(device)
    try:
        conditions = _conditions(trace.program(function, takes_score=False))
    except (AttributeError, IndexError, NotImplementedError, TypeError):
        return None
    is_causal, window, documents = False, None, None
    for name, position in conditions:
        if name == "causal":
            is_causal = True
        elif name == "window" and window is None:
            window = trace.integers[position]
        elif name == "documents" and documents is None:
            documents = trace.tensors[position]
        elif name not in ("at_least", "constant") or trace.integers[position] != (1 if name == "constant" else 0):
            return None
    is_indexed_for_nothing = documents is None and len(trace.tensors) > 0
    return (
        None
        if is_indexed_for_nothing or (window is not None and not is_causal)
        else Structure(is_causal, window, documents)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _conditions(program: str) -> tuple[tuple[str, int], ...]:
    """What must all hold: the name of each condition, and the position of its number or tensor."""
    return tuple(map(_recognized, _formula(program).split(" & ")))


@functools.lru_cache
def _formula(program: str) -> str:
    texts: list[str] = []
    for _, name, numbers in lines_of(program):
        if name == "index":
            texts.append("bhqk"[numbers[0]])
            continue
        name += str(numbers.pop(0)) if name in ("integer", "real", "element") else ""
        operands = [texts[line] for line in numbers]
        if name in ("cast", "logical_and"):
            texts.append(" & ".join(operands))
        else:  # What is inside must not pass for a condition of the whole.
            texts.append(f"{name}({','.join(operands)})".replace(" & ", "&") if operands else name)
    return texts[-1]


def _recognized(text: str) -> tuple[str, int]:
    for name, pattern in _CONDITIONS.items():
        if match := re.fullmatch(pattern, text):
            return name, int(match[1] or 0)
    return "", 0
