"""The rows that a layer multiplies by its weight: tokens, or a convolution's patches."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute
from quantcli.numerics.arrays import Array


@dataclass(frozen=True)
class Window:
    """How a Conv slides over its input."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str

    @classmethod
    def of(cls, node: ir.Node, kernel: tuple[int, ...]) -> Self:
        ones = (1,) * len(kernel)
        return cls(
            kernel,
            tuple(attribute(node, "strides", ones)),
            tuple(attribute(node, "dilations", ones)),
            tuple(attribute(node, "pads", (0, 0) * len(kernel))),
            attribute(node, "auto_pad", "NOTSET"),
        )

    @property
    def is_padded(self) -> bool:
        return any(self.pads) or (self.auto_pad.startswith("SAME") and max(self.kernel) > 1)

    def patches(self, x: Array, count: int, rng: np.random.Generator, zero: int) -> Array:
        """Up to `count` patches of `x`, as [R, channel, *kernel]."""
        sizes = x.shape[2:]
        spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        pads = self._padding(sizes, spans)
        steps = zip(sizes, pads, spans, self.strides, strict=True)
        places = (
            len(x),
            *((size + sum(pad) - span) // stride + 1 for size, pad, span, stride in steps),
        )
        sample, *corners = np.unravel_index(_some(math.prod(places), count, rng), places)
        offsets = np.indices(self.kernel).reshape(len(sizes), -1)
        inside, position = np.ones((), bool), np.zeros((), np.intp)
        for axis, size in enumerate(sizes):
            start = corners[axis] * self.strides[axis] - pads[axis][0]
            index = start[:, None] + offsets[axis] * self.dilations[axis]
            inside, position = inside & (index >= 0) & (index < size), position * size + index
        found = x.reshape(*x.shape[:2], -1)[sample[:, None], :, position * inside]
        found[~inside] = zero
        return np.asarray(found.transpose(0, 2, 1).reshape(len(found), -1, *self.kernel))

    def _padding(self, sizes: tuple[int, ...], spans: list[int]) -> list[tuple[int, int]]:
        if not self.auto_pad.startswith("SAME"):
            return list(zip(self.pads[: len(sizes)], self.pads[len(sizes) :], strict=True))
        totals = [
            max(0, (size - 1) // stride * stride + span - size)
            for size, stride, span in zip(sizes, self.strides, spans, strict=True)
        ]
        first = [(total + (self.auto_pad == "SAME_LOWER")) // 2 for total in totals]
        return [(before, total - before) for before, total in zip(first, totals, strict=True)]


def sample_rows(
    x: Array, window: Window | None, count: int, rng: np.random.Generator, zero: int = 0
) -> Array:
    """Up to `count` of the rows in `x`, as [R, G * K]. Padding holds `zero`."""
    if window is not None:
        patches = window.patches(x, count, rng, zero)
        return patches.reshape(len(patches), -1)
    rows = x.reshape(-1, x.shape[-1])
    return rows if count >= len(rows) else rows[_some(len(rows), count, rng)]


def _some(total: int, count: int, rng: np.random.Generator) -> Array:
    if count >= total:
        return np.arange(total)
    return np.sort(rng.choice(total, count, replace=False, shuffle=False))
