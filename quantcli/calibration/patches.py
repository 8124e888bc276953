"""The rows that a layer multiplies by its weight: tokens, or a convolution's patches."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from quantcli.core.samples import Array
from quantcli.graph.edit import attribute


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

    def view(self, x: Array) -> Array:
        """Every patch of `x`, as [batch, *positions, channel, *kernel]."""
        spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        if self.is_padded:
            pads = self._padding(x.shape[2:], spans)
            sizes = [size + sum(pad) for size, pad in zip(x.shape[2:], pads, strict=True)]
            padded = np.zeros((*x.shape[:2], *sizes), x.dtype)
            inner = (slice(pad[0], size - pad[1]) for size, pad in zip(sizes, pads, strict=True))
            padded[(slice(None), slice(None), *inner)] = x
            x = padded
        windows = sliding_window_view(x, spans, tuple(range(2, x.ndim)))
        steps = tuple(slice(None, None, x) for x in (1, 1, *self.strides, *self.dilations))
        return np.moveaxis(windows[steps], 1, 1 + len(spans))

    def _padding(self, sizes: tuple[int, ...], spans: list[int]) -> list[tuple[int, int]]:
        if not self.auto_pad.startswith("SAME"):
            return list(zip(self.pads[: len(sizes)], self.pads[len(sizes) :], strict=True))
        totals = [
            max(0, (size - 1) // stride * stride + span - size)
            for size, stride, span in zip(sizes, self.strides, spans, strict=True)
        ]
        first = [(total + (self.auto_pad == "SAME_LOWER")) // 2 for total in totals]
        return [(before, total - before) for before, total in zip(first, totals, strict=True)]


def sample_rows(x: Array, window: Window | None, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` of the rows in `x`, as [R, G * K]."""
    if window is None:
        patches, lead = x.reshape(-1, x.shape[-1]), 1
    else:
        patches, lead = window.view(x), 1 + len(window.kernel)
    total = math.prod(patches.shape[:lead])
    if count >= total:
        return patches.reshape(total, -1)
    chosen = np.sort(rng.choice(total, count, replace=False, shuffle=False))
    return np.asarray(patches[np.unravel_index(chosen, patches.shape[:lead])].reshape(count, -1))
