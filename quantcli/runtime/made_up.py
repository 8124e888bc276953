"""Seeded inputs for a model that comes without data."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, product

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, is_op
from quantcli.graph.symbols import dimensions
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import REMEDY, Batch, InputSpec
from quantcli.runtime.session import Runtime, Session, input_specs
from quantcli.runtime.states import is_cache
from quantcli.system.errors import DataError, ModelError

_WANTED = 3
# An SQNR over a few values is mostly luck, so a small output is drawn for more often.
_VALUES_FOR_DRIFT, _MOST_FOR_DRIFT = 1024, 32
_LARGEST_ELEMENTS = 1 << 26
_CARRIERS = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice")


@dataclass(frozen=True)
class _Sizes:
    """A guess at the free sizes. Those of sequences and images are dealt out in turn."""

    batch: int
    lengths: tuple[int, ...]
    sides: tuple[int, ...]
    empty_past: bool = False
    head: int | None = None


# Unequal sizes come first, since they expose a rewrite that confuses two axes.
_GUESSES = (
    _Sizes(2, (12, 9), (64, 96)),
    _Sizes(1, (7,), (32,)),
    _Sizes(3, (16,), (48, 128)),
    _Sizes(1, (32,), (224,)),
    _Sizes(1, (8,), (8,), empty_past=True),
    _Sizes(1, (128,), (256,)),
    _Sizes(1, (1,), (28,)),
)


def made_up_batches(
    model: ir.Model,
    seed: int = 0,
    runtime: Runtime | None = None,
    for_drift: bool = False,
    head_size: int | None = None,
) -> list[Batch]:
    """Up to three batches that `model` runs on, of different sizes where it allows them.

    With `for_drift` there are more of those sizes, if the outputs are small. `head_size` is for a
    decoder's caches that leave it open.
    """
    rng = np.random.default_rng(seed)
    session = Session(model, runtime or Runtime(), optimize=False, packed=False)
    found: list[Batch] = []
    not_finite: list[Batch] = []
    suitable: list[tuple[_Sizes, bool]] = []
    failure, values = "", 0
    # The second pass keeps floats positive, for models that take their root or logarithm.
    for positive, (index, sizes) in product((False, True), enumerate(_GUESSES)):
        if len(found) == _WANTED or (positive and index == 0 and found):
            break
        sizes = replace(sizes, head=head_size)
        try:
            batch = _draw(model, sizes, rng, positive, index)
            outputs = session.run(batch).values()
        except ModelError as error:
            failure = failure or str(error).removesuffix(f" {REMEDY}")
            continue
        if any(map(_has_nan, outputs)):
            not_finite.append(batch)
        else:
            found.append(batch)
            suitable.append((sizes, positive))
            values += min(x.size if isinstance(x, np.ndarray) else 1 for x in outputs)
    if not found and not not_finite:
        raise DataError(f"No inputs could be made up. {failure}")
    if for_drift and found:
        wanted = min(_VALUES_FOR_DRIFT * len(found) // max(values, 1), _MOST_FOR_DRIFT)
        for index, (sizes, positive) in zip(
            range(len(found), max(wanted, _WANTED)), cycle(suitable)
        ):
            with suppress(ModelError):
                batch = _draw(model, sizes, rng, positive, index)
                if not any(map(_has_nan, session.run(batch).values())):
                    found.append(batch)
    return found or not_finite[:_WANTED]


def _has_nan(output: object) -> bool:
    floats = isinstance(output, np.ndarray) and output.dtype.kind == "f"
    return floats and bool(np.isnan(np.asarray(output)).any())


def _draw(
    model: ir.Model, sizes: _Sizes, rng: np.random.Generator, positive: bool, index: int
) -> Batch:
    named = {value.name: value for value in model.graph.inputs}
    inputs = [(spec, named[spec.name]) for spec in input_specs(model) if not spec.optional]
    shapes = _shapes([value for _, value in inputs], sizes)
    length = min((shape[1] for shape in shapes if len(shape) > 1), default=1)
    feeds = {}
    for (spec, value), shape in zip(inputs, shapes, strict=True):
        if np.prod(shape, dtype=float) > _LARGEST_ELEMENTS:
            raise ModelError(f"Input {spec.name!r} is too large to make up.")
        if spec.dtype.kind == "b" and np.prod(shape) == 1:  # a switch: take both branches
            content = np.full(shape, index % 2 == 0)
        elif spec.dtype.kind == "b" or "mask" in spec.name.lower():
            content = _mask(shape, rng)
        elif spec.dtype.kind in "iu":
            content = rng.integers(*_integer_range(spec, value, shape, length), shape)
        elif spec.dtype.kind == "O":
            content = rng.choice(["the", "quick", "fox"], shape)
        elif positive or _is_setting(spec):
            content = rng.uniform(0.1, 1, shape)
        else:
            content = rng.standard_normal(shape)
        feeds[spec.name] = np.asarray(content).astype(spec.dtype)
    samples = shapes[0][0] if shapes and shapes[0] else 1
    return Batch(feeds, max(samples, 1), "made-up inputs")


def _is_setting(spec: InputSpec) -> bool:
    """Whether it is a few numbers such as a speed or a temperature, which are positive."""
    return spec.shape in ((), (1,), (2,), (3,))


def _shapes(inputs: list[ir.Value], sizes: _Sizes) -> list[tuple[int, ...]]:
    """A size for each axis; axes that share a symbol, or are alike and unnamed, share it."""
    lengths, sides = cycle(sizes.lengths), cycle(sizes.sides)
    chosen: dict[object, int] = {}
    shapes = []
    for value in inputs:
        dims = dimensions(value)
        dims = [None, None] if dims is None else dims
        demanded = _demanded_sizes(value, len(dims))
        if sizes.head and len(dims) == 4 and is_cache(value.name or ""):
            demanded[3] = sizes.head
        keys = [dim if dim is not None else (len(dims) > 3, axis) for axis, dim in enumerate(dims)]
        for axis, key in enumerate(keys):
            if isinstance(key, int) or axis in demanded:
                chosen[key] = key if isinstance(key, int) else demanded[axis]
            elif key in chosen:
                continue
            elif sizes.empty_past and "past" in str(key).lower() and "+" not in str(key):
                chosen[key] = 0
            elif axis == 0:
                chosen[key] = sizes.batch
            else:
                chosen[key] = next(sides if len(dims) > 3 else lengths)
        shapes.append(tuple(chosen[key] for key in keys))
    return shapes


def _demanded_sizes(value: ir.Value, count: int) -> dict[int, int]:
    """The channels that a layer reading `value` expects, by axis."""
    for node, index in value.uses():
        layer = index == 0 and is_op(node, "Conv", "MatMul", "Gemm")
        weight = (
            [d for d in dimensions(node.inputs[1]) or () if isinstance(d, int)] if layer else []
        )
        if node.op_type == "Conv" and len(weight) > 2:
            return {1: weight[1] * attribute(node, "group", 1)}
        if len(weight) == 2 and not attribute(node, "transA", 0):
            return {count - 1: weight[attribute(node, "transB", 0)]}
    return {}


def _mask(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Ones, with up to half of each row padded out at its end."""
    if not shape:
        return np.ones(())
    kept = rng.integers((shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1))
    return np.asarray(np.arange(shape[-1]) < kept)


def _integer_range(
    spec: InputSpec, value: ir.Value, shape: tuple[int, ...], length: int
) -> tuple[int, int]:
    if rows := _table_rows(value):
        return 0, min(*rows, int(np.iinfo(spec.dtype).max))
    if "len" in spec.name.lower() and len(shape) < 2:
        return length, length + 1
    if spec.dtype == np.uint8:
        return 0, 256
    return (0, 2) if np.prod(shape) > 1 else (1, 2)


def _table_rows(value: ir.Value, depth: int = 8) -> list[int]:
    """The number of rows of each table that `value` indexes."""
    rows = []
    for node, index in value.uses():
        if is_op(node, "Gather") and index == 1 and (dims := dimensions(node.inputs[0])):
            size = dims[attribute(node, "axis", 0)]
            rows.append(size if isinstance(size, int) and size > 0 else 1)
        elif is_op(node, *_CARRIERS) and index == 0 and depth:
            rows += _table_rows(node.outputs[0], depth - 1)
    return rows
