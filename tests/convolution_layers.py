"""Layers on small integers, whose sums are exact, so that a result must equal its reference."""

import re
from dataclasses import dataclass

import numpy as np
from products import BF16, assert_equal, exact, small_integers
from references import Convolution

import treadle

PASSES = ["forward", "data_gradient", "weight_gradient"]


def laid_out(array, layout):
    """`nhwc` and `nchw` stand for any number of spatial axes. `gaps` is channels-last with nothing aligned."""
    if layout == "nchw":
        return np.ascontiguousarray(array)
    last = np.moveaxis(array, 1, -1)
    spare = np.zeros([n + (layout == "gaps") for n in last.shape], array.dtype)[tuple(map(slice, last.shape))]
    spare[...] = last
    return np.moveaxis(spare, -1, 1)


@dataclass
class Layer:
    image: tuple
    filters: int
    window: tuple
    padding: int | tuple = 0
    stride: int | tuple = 1
    dilation: int | tuple = 1
    groups: int = 1
    post_padding: int | tuple | None = None
    flipped: bool = False
    layout: str = "nhwc"

    def __str__(self):
        changed = [f"{key}={value}" for key, value in vars(self).items() if value != getattr(Layer, key, None)]
        return ",".join(changed).replace(" ", "")

    def _each_axis(self, value):
        return np.broadcast_to(value, len(self.window)).tolist()

    @property
    def settings(self):
        modes = treadle.convolution_mode
        return {
            "pre_padding": self._each_axis(self.padding),
            "post_padding": self._each_axis(self.padding if self.post_padding is None else self.post_padding),
            "stride": self._each_axis(self.stride),
            "dilation": self._each_axis(self.dilation),
            "convolution_mode": modes.CONVOLUTION if self.flipped else modes.CROSS_CORRELATION,
        }

    def add(self, g, rng, which, dtype=BF16):
        """Returns the pass's output tensor, and its exact value in the layer's layout."""
        shape = (self.filters, self.image[1] // self.groups, *self.window)
        reference = Convolution(self.image, shape, *list(self.settings.values())[:4], self.flipped)
        x, w, dy = (
            laid_out(small_integers(rng, dims, dtype), self.layout) for dims in (self.image, shape, reference.result)
        )
        method, a, b = {
            "forward": (g.conv_fprop, x, w),
            "data_gradient": (g.conv_dgrad, dy, w),
            "weight_gradient": (g.conv_wgrad, x, dy),
        }[which]
        expected = laid_out(getattr(reference, which)(exact(a), exact(b)), self.layout)
        return method(g.input(a), g.input(b), **self.settings).set_dim(expected.shape), expected

    def check(self, device, slow, rng, which, plan, dtype=BF16, sums=np.float32):
        g = device.graph(compute_data_type=sums)
        out, expected = self.add(g, rng, which, dtype)
        for name, result in runs(device, slow, g, g.output(out, sums, like=expected), plan=plan):
            assert_equal(result, expected, name)


def random_layer(rng, channels, filters, groups):
    """The channels and filters are those of one group."""
    rank = rng.integers(1, 4)
    window, stride, dilation, before, after = (
        rng.choice(options, rank) for options in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2], range(4), range(4))
    )
    extents = np.maximum((window - 1) * dilation + 1 - before - after, 1) + rng.integers(
        0, [200, 16, 5][rank - 1], rank
    )
    return Layer(
        tuple(map(int, (rng.integers(1, 5), channels * groups, *extents))),
        int(filters * groups),
        *(tuple(values.tolist()) for values in (window, before, stride, dilation)),
        groups=int(groups),
        post_padding=tuple(after.tolist()),
        flipped=rng.random() < 0.3,
        layout=str(rng.choice(["nhwc", "nhwc", "nchw", "gaps"])),
    )


def runs(device, slow, g, *outputs, plan):
    """(name, results) of every plan that matches all the patterns of `plan`; in a quick emulated run, of the first.

    There the patterns after a bar count too. They name a tile, so that many tests share one compiled kernel.
    """
    is_quick = device.name == "emulated" and not slow
    words = (plan.replace(" | ", " ") if is_quick else plan.split(" | ")[0]).split() if device.is_gpu else []
    g.create_execution_plans()
    names = [g.get_plan_name_at_index(index) for index in range(g.get_execution_plan_count())]
    chosen = [index for index, name in enumerate(names) if all(re.search(word, name) for word in words)]
    assert chosen, f"no plan has {words} among {names}:\n{g.explain()}"
    for index in chosen[: 1 if is_quick else None]:
        yield names[index], g.run(*outputs, plan=index)
