"""What a task is recognised by: the model's files, its graph, and its outputs for one batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from quantcli.evaluate.tasks.stated import Stated
from quantcli.graph.edit import is_constant, is_op, subgraphs
from quantcli.graph.layers import constant_origins
from quantcli.graph.metadata import class_names
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.runtime.states import states

_SHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast", "Slice")
_PICKING = ("TopK", "NonMaxSuppression")
# Between a TopK and an output, these keep a row a row.
_ROW_WISE = (
    *(*_SHAPING, "Gather", "GatherElements", "GatherND", "Concat", "Split", "Tile", "Expand"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Floor", "Clip", "Min", "Max", "Where", "Pad", "Sigmoid"),
)
_LOOKUPS = ("Gather", "EmbedLayerNormalization", "GatherBlockQuantized")
_SMALLEST_SIDE = 8


@dataclass(frozen=True)
class Evidence:
    """With `forced`, the task is known, and only the outputs' shapes have to suit it."""

    model: ir.Model
    batch: Batch
    outputs: Outputs
    stated: Stated = field(default_factory=Stated)
    forced: bool = False

    @cached_property
    def states(self) -> frozenset[str]:
        return states(self.model)

    @cached_property
    def results(self) -> dict[str, Array]:
        return {name: x for name, x in self.outputs.items() if name not in self.states}

    def floats(self, *ranks: int) -> Iterator[tuple[str, Array]]:
        """The float results that have values, and one of these ranks."""
        every = self.results.items()
        return ((k, x) for k, x in every if x.dtype.kind == "f" and x.ndim in ranks and x.size)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        names = self.stated.config.get("id2label")
        if isinstance(names, dict) and all(str(n) in names for n in range(len(names))):
            return class_names(self.model) or tuple(str(names[str(n)]) for n in range(len(names)))
        return class_names(self.model)

    @property
    def tokens(self) -> str | None:
        return self.batch.token_input

    @property
    def has_picture(self) -> bool:
        return picture_in(self.batch, 0) is not None

    def ending(self, name: str) -> list[str]:
        """The last operators that compute an output, the very last first, without reshapes."""
        value: ir.Value | None = next(v for v in self.model.graph.outputs if v.name == name)
        found: list[str] = []
        while value is not None and len(found) < 8 and (node := value.producer()) is not None:
            if is_op(node, "If"):
                value = next(subgraphs(node)).outputs[value.index() or 0]
                continue
            found += [] if is_op(node, *_SHAPING) else [node.op_type]
            given = [x for x in node.inputs if x is not None and not is_constant(x)]
            value = given[-1 if is_op(node, "Where") else 0] if given else None
        return found

    def ends_in(self, name: str, *op_types: str, within: int = 1) -> str | None:
        return next((op for op in self.ending(name)[:within] if op in op_types), None)

    def has_scores(self, name: str) -> bool:
        """Whether some of an output's values may come straight from a Sigmoid or a Softmax."""
        last = self.ends_in(name, "Sigmoid", "Softmax", within=2)
        return bool(last or (self.ends_in(name, "Concat") and self.has("Sigmoid", "Softmax")))

    def has(self, *op_types: str) -> bool:
        return any(node.op_type in op_types for node in self.model.graph.all_nodes())

    @cached_property
    def picked(self) -> dict[str, str]:
        """The results whose rows a TopK or NonMaxSuppression has picked, with that operator."""
        by: dict[ir.Value, str] = {}
        for node in self.model.graph.all_nodes():
            given = [*node.inputs, *(v for inner in subgraphs(node) for v in inner.outputs)]
            if is_op(node, *_PICKING):
                by |= dict.fromkeys(node.outputs, node.op_type)
            elif is_op(node, "If", *_ROW_WISE) and (found := [by[v] for v in given if v in by]):
                by |= dict.fromkeys(node.outputs, found[0])
        return {v.name or "": by[v] for v in self.model.graph.outputs if v in by}

    @cached_property
    def table_heights(self) -> set[int]:
        """The sizes of the stored matrices that ids index."""
        origins, nodes = constant_origins(self.model), self.model.graph.all_nodes()
        read = (
            x for node in nodes if node.op_type in _LOOKUPS for x in node.inputs if x in origins
        )
        tensors = (origins[x].stored.const_value for x in read)
        shapes = [x.shape.numpy() for x in tensors if x is not None and len(x.shape) == 2]
        # The largest table may be shared with a head, and then be stored transposed.
        largest = max(shapes, key=math.prod, default=())
        return {shape[0] for shape in shapes} | ({max(largest)} if largest else set())


def is_probability(x: Array) -> bool:
    return bool(x.size and x.min() >= 0 and x.max() <= 1 + 1e-3)


def is_mostly_sure(x: Array) -> bool:
    """Whether these are scores of which nearly all are near 0 or 1."""
    return is_probability(x) and bool(((x > 0.05) & (x < 0.95)).mean() <= 0.1)


def sums_to_one(x: Array, axis: int = -1) -> bool:
    return is_probability(x) and bool(np.allclose(x.sum(axis), 1, atol=0.01))


def log_softmax(logits: Array, axis: int = -1) -> Array:
    shifted = np.maximum(logits, -1e30, dtype=np.float32) - logits.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def unpadded(batch: Batch, shape: tuple[int, ...]) -> Array:
    """Which of the [samples, tokens] positions are no padding. A cache's tokens come first."""
    for name, x in batch.feeds.items():
        fits = x.ndim == 2 and len(x) == shape[0] and x.shape[1] >= shape[1]
        if "mask" in name.lower() and "encoder" not in name and fits and x.min() >= 0:
            return np.asarray(x[:, x.shape[1] - shape[1] :] != 0)
    return np.ones(shape[:2], bool)


def picture_in(batch: Batch, index: int) -> Array | None:
    """A sample's picture as [height, width, channels], if it has one."""
    for name, x in batch.feeds.items():
        if x.ndim == 4 and index < len(x) and x.dtype.kind in "fu" and "past" not in name:
            pixels = x[index] if x.shape[1] not in (1, 3) else np.moveaxis(x[index], 0, -1)
            if pixels.shape[2] in (1, 3) and min(pixels.shape[:2]) >= _SMALLEST_SIDE:
                return np.asarray(pixels)
    return None
