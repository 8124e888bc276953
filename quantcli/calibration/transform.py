"""The change of variables that lets one grid serve channels of very different sizes."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantcli.core.samples import Array


@dataclass(frozen=True, eq=False)
class Transform:
    """A site quantizes `(x - shift) / scale`, channel by channel, and its readers undo that.

    The `outliers` are channels that bypass the quantizer and are multiplied in float.
    """

    scale: Array
    shift: Array | None
    outliers: Array
    inner_axes: int

    @cached_property
    def gain(self) -> Array:
        gain = (1 / self.scale).astype(np.float32)
        gain[self.outliers] = 0
        return gain

    @cached_property
    def key(self) -> str:
        parts = self.gain, np.zeros(0) if self.shift is None else self.shift
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def shaped(self, per_channel: Array) -> Array:
        """`per_channel` in the shape that broadcasts over the tensor."""
        return per_channel.astype(np.float32).reshape(-1, *(1,) * self.inner_axes)

    def apply(self, x: Array) -> Array:
        if self.shift is None:
            return x * self.shaped(self.gain)
        centred = x - self.shaped(self.shift)
        centred *= self.shaped(self.gain)
        return centred
