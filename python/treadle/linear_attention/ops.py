"""The functions of treadle.torch, with the original's conventions for what they return."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import treadle
import treadle.torch as ours


def _wrapped(function: Callable[..., Any], shared: int, *later: str) -> Callable[..., tuple[Tensor, Tensor]]:
    """Both take `shared` arguments by position, and the original takes those named by `later` after them."""

    def wrapper(
        *arguments: Any, checkpoint_every_n_tokens: int = 0, plan_name: str | None = None, **keywords: Any
    ) -> tuple[Tensor, Tensor]:
        if plan_name is not None:
            raise treadle.cudnnGraphNotSupportedError(f"there is no plan '{plan_name}': leave the choice to treadle")
        if checkpoint_every_n_tokens or len(arguments) > shared + len(later):
            raise treadle.cudnnGraphNotSupportedError(
                "leave out checkpoint_every_n_tokens: the backward pass finds the states that it needs by itself"
            )
        named = {later[index]: each for index, each in enumerate(arguments[shared:])}
        output, state = function(*arguments[:shared], **named, **keywords)
        return output, output.new_empty(0).float() if state is None else state

    wrapper.__name__ = wrapper.__qualname__ = function.__name__
    wrapper.__doc__ = f"treadle.torch.{function.__name__}, but a final state that is not asked for is an empty tensor."
    return wrapper


gated_delta_net = _wrapped(ours.gated_delta_net, 13, "a_log", "dt_bias")
kimi_delta_attention = _wrapped(ours.kimi_delta_attention, 13, "gate_lower_bound", "a_log", "dt_bias")
mamba2 = _wrapped(ours.mamba2, 11)
