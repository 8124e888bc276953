"""The change of variables that lets one grid serve channels of very different sizes."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantcli.graph.layers.layer import Layer
from quantcli.numerics.arrays import Array

GROUP = 32


def _rotation() -> Array:
    """A Hadamard matrix, with signs that keep a common mean from piling up in one channel."""
    index, signs = np.arange(GROUP), np.random.default_rng(0).choice([-1, 1], (GROUP, 1))
    matrix = signs * (-1.0) ** np.bitwise_count(index[:, None] & index)
    return np.asarray(matrix / np.sqrt(GROUP), np.float32)


ROTATION = _rotation()


@dataclass(frozen=True, eq=False)
class Transform:
    """A quantizer quantizes `(x - shift) / scale`, channel by channel, and its readers undo that.

    The `outliers` are channels that bypass the quantizer and are multiplied in float.
    """

    scale: Array
    shift: Array | None
    outliers: Array
    inner_axes: int
    # If the channels are then rotated in groups, the tensor's rank.
    rotated_rank: int = 0

    @cached_property
    def gain(self) -> Array:
        gain = (1 / self.scale).astype(np.float32)
        gain[self.outliers] = 0
        return gain

    @cached_property
    def key(self) -> str:
        parts: tuple[Array, ...] = self.gain, np.zeros(0) if self.shift is None else self.shift
        if self.rotated_rank:
            parts += (ROTATION,)
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def shaped(self, per_channel: Array) -> Array:
        """`per_channel` in the shape that broadcasts over the tensor."""
        return per_channel.astype(np.float32).reshape(-1, *(1,) * self.inner_axes)

    def rotated(self, x: Array) -> Array:
        """Along the last axis."""
        return (x.reshape(-1, GROUP) @ ROTATION).reshape(x.shape) if self.rotated_rank else x

    def unrotated(self, x: Array) -> Array:
        return (x.reshape(-1, GROUP) @ ROTATION.T).reshape(x.shape) if self.rotated_rank else x

    def apply(self, x: Array) -> Array:
        if self.shift is None:
            return self.rotated(x * self.shaped(self.gain))
        centred = x - self.shaped(self.shift)
        centred *= self.shaped(self.gain)
        return centred


def transformed_rows(layer: Layer, rows: Array, entry: Transform | None) -> Array:
    """A writable copy of `rows` [R, G * K], as [G, R, K]."""
    grouped = rows.reshape(len(rows), layer.groups, -1).transpose(1, 0, 2)
    if entry is None:
        return np.array(grouped, order="C")
    if entry.shift is None:
        return entry.rotated(np.multiply(grouped, layer.along_k(entry.gain)[:, None], order="C"))
    centred = np.subtract(grouped, layer.along_k(entry.shift)[:, None], order="C")
    centred *= layer.along_k(entry.gain)[:, None]
    return np.asarray(centred)


def transformed_matrix(layer: Layer, entry: Transform | None, exit_: Transform | None) -> Array:
    """The weight that maps transformed inputs to transformed outputs, less any outliers."""
    matrix = layer.matrix()
    if entry is not None:
        matrix = matrix * layer.along_k(entry.scale * (entry.gain > 0))[:, :, None]
        matrix = entry.rotated(matrix.mT).mT
    if exit_ is not None:
        matrix = matrix * exit_.gain.reshape(layer.groups, 1, -1)
    return matrix


def outlier_matrix(layer: Layer, entry: Transform, exit_: Transform | None) -> Array:
    """The [outliers, N] weight that is applied in float."""
    rows = layer.matrix()[0, entry.outliers]
    return np.asarray(rows if exit_ is None else rows * exit_.gain)


def transformed_bias(
    layer: Layer, entry: Transform | None, exit_: Transform | None
) -> Array | None:
    """The bias that makes up for the shifts."""
    terms = [] if (bias := layer.bias_vector()) is None else [bias]
    if entry is not None and entry.shift is not None:
        shift = layer.along_k(entry.shift * (entry.gain > 0))
        terms.append((shift[:, None] @ layer.matrix()).reshape(-1))
    if exit_ is not None and exit_.shift is not None:
        terms.append(-exit_.shift)
    if not terms:
        return None
    total = np.sum(terms, 0, dtype=np.float32)
    return np.asarray(total if exit_ is None else total * exit_.gain)
