"""Weights without an integer kernel. They are stored as codes, and decoded when the model loads."""

import math
from dataclasses import dataclass

import numpy as np

from quantcli.graph.edit import attribute
from quantcli.graph.layers.layer import Layer
from quantcli.numerics.arrays import Array

# With fewer weights for each scale, the scales would take more room than the codes save.
_SHORTEST_SUM = 8


@dataclass(frozen=True, eq=False)
class Stored(Layer):
    """Each sum of products gets a scale of its own. `why` is the reason that it has no kernel."""

    why: str = ""

    def obstacle(self) -> str | None:
        return self.why or f"{self.op_type} has no integer kernel in standard ONNX"

    def _summed(self) -> tuple[int, ...]:
        """The axes that an output sums over."""
        return (len(self.shape) - 1,)

    @property
    def _axes(self) -> tuple[int, ...]:
        axes = self._summed()
        short = math.prod(self.shape[axis] for axis in axes) < _SHORTEST_SUM
        return tuple(range(len(self.shape))) if short else axes

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return tuple(1 if axis in self._axes else size for axis, size in enumerate(self.shape))

    @property
    def depth(self) -> int:
        return math.prod(self.shape[axis] for axis in self._axes)

    def matrix(self) -> Array:
        return self.as_matrix(self.tensor.numpy()).astype(np.float32, copy=False)

    def as_matrix(self, stored: Array) -> Array:
        return np.moveaxis(stored, self._axes, range(len(self._axes))).reshape(1, self.depth, -1)

    def stored(self, matrix: Array) -> Array:
        others = (size for axis, size in enumerate(self.shape) if axis not in self._axes)
        moved = matrix.reshape((*(self.shape[axis] for axis in self._axes), *others))
        return np.ascontiguousarray(np.moveaxis(moved, range(len(self._axes)), self._axes))


class StoredFilters(Stored):
    """Of a convolution, as [output, ...]."""

    def _summed(self) -> tuple[int, ...]:
        return tuple(range(1, len(self.shape)))


class StoredProduct(Stored):
    """Either operand of a matrix product."""

    def _summed(self) -> tuple[int, ...]:
        transposed = attribute(self.node, "transB" if self.operand else "transA", 0)
        return (max(len(self.shape) - 1 - (self.operand != transposed), 0),)


class Lookup(Stored):
    """A table, with a scale for each row."""

    def _summed(self) -> tuple[int, ...]:
        along = attribute(self.node, "axis", 0) % len(self.shape)
        return tuple(axis for axis in range(len(self.shape)) if axis != along)


class Einsum(Stored):
    def _summed(self) -> tuple[int, ...]:
        equation = attribute(self.node, "equation").replace(" ", "")
        given, arrow, result = equation.partition("->")
        term = given.split(",")[self.operand]
        letters = term.replace("...", "." * (len(self.shape) - len(term) + 3))
        kept = result if arrow else [letter for letter in given if given.count(letter) == 1]
        return tuple(axis for axis, x in enumerate(letters) if x != "." and x not in kept)
