"""How the arrays of a piece line up with a model's inputs, judged from shapes alone."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantcli.data.piece import LABEL_KEYS, Piece, Shape, converted
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError, did_you_mean

MAX_SAMPLES = 50_000_000

_BATCH_SYMBOL = re.compile(r"batch|^(n|b|bs|bsz)$", re.IGNORECASE)
_LENGTH_SYMBOL = re.compile(r"seq|time|token|len|node|edge|frame|step|^[tls]$", re.IGNORECASE)

Kind = Literal["feed", "sample", "rows", "stack"]
"""One run's arrays; one sample without its batch axis; samples along axis 0; runs along axis 0."""


@dataclass(frozen=True, eq=False)
class Fitted:
    """A piece that suits the model. It has `count` rows, of `row_size` samples each."""

    piece: Piece
    inputs: Sequence[InputSpec]
    kind: Kind
    count: int = 1
    row_size: int = 1
    shared: frozenset[str] = frozenset()
    """Inputs that go whole with every row, such as a scalar flag."""
    fixed_batch: int | None = None
    surely_batched: bool = False
    """Whether the model or the reader says that axis 0 is a batch, rather than just allows it."""
    label: str | None = None

    @property
    def samples(self) -> int:
        return self.count * self.row_size

    def read(self, rows: Array) -> tuple[dict[str, Array], Array | None]:
        names = [spec.name for spec in self.inputs if spec.name not in self.shared]
        whole = self.kind != "stack" and len(rows) == self.count
        arrays = dict(
            self.piece.read([*names, self.label] if self.label else names, ... if whole else rows)
        )
        labels = arrays.pop(self.label) if self.label else None
        if self.kind == "sample":
            arrays = {name: array[None] for name, array in arrays.items()}
        elif self.kind == "stack":
            arrays = {name: array[0, ...] for name, array in arrays.items()}
        if self.shared:
            arrays |= self.piece.read(list(self.shared), ...)
        source = self.source(rows)
        feeds = {spec.name: converted(arrays[spec.name], spec, source) for spec in self.inputs}
        return feeds, None if labels is None else self._per_sample(labels, len(rows))

    def source(self, rows: Array) -> str:
        first, more = int(rows[0]), f" and {len(rows) - 1} more" if len(rows) > 1 else ""
        if self.piece.row_names:
            return self.piece.row_names[first] + more
        return self.piece.source + ("" if len(rows) == self.count else f" (sample {first}{more})")

    def _per_sample(self, labels: Array, rows: int) -> Array:
        size = rows * self.row_size
        if labels.size == size:
            return labels.reshape(size)
        if self.kind == "stack" and self.row_size > 1:
            return np.asarray(labels[0])
        return labels if labels.shape[:1] == (size,) else labels[None]


def fit(piece: Piece, inputs: Sequence[InputSpec], notes: list[str]) -> Fitted:
    """Decide how `piece` feeds the model, or say what is wrong with it."""
    fed = _fed_inputs(piece, inputs)
    spare = [name for name in piece.shapes if all(name != spec.name for spec in inputs)]
    label = next((name for name in spare if name.lower() in LABEL_KEYS), None)
    notes += [
        f"The array {name!r} in the data is not an input of the model, and was not used."
        for name in spare
        if name != label
    ]
    fitted = _line_up(piece, fed, label)
    samples = fitted.samples
    if max(samples, fitted.count) > MAX_SAMPLES:
        raise DataError(f"{piece.source} holds over {MAX_SAMPLES:,} samples. Save a part of it.")
    if label and samples > 1 and piece.shapes[label][:1] not in ((samples,), (fitted.count,)):
        if samples == fitted.fixed_batch and math.prod(piece.shapes[label]) == 1:
            return Fitted(piece, fed, "feed", label=label)  # that fixed axis was no batch
        raise DataError(
            f"{piece.source}: {label!r} has shape {list(piece.shapes[label])}, but there are "
            f"{samples} samples. Give one label for each."
        )
    return fitted


def _fed_inputs(piece: Piece, inputs: Sequence[InputSpec]) -> list[InputSpec]:
    for spec in inputs:
        if spec.name not in piece.shapes and not spec.optional:
            held = ", ".join(map(repr, list(piece.shapes)[:10])) or "no arrays"
            spare = set(piece.shapes) - {other.name for other in inputs}
            raise DataError(
                f"{piece.source} has nothing for the input {spec.name!r}; it holds {held}. "
                f"Key each array by its input's name.{did_you_mean(spec.name, sorted(spare))}"
            )
    return [spec for spec in inputs if spec.name in piece.shapes]


def _line_up(piece: Piece, fed: list[InputSpec], label: str | None) -> Fitted:
    """The first reading of the shapes that works: as rows, one feed, one sample, or a stack."""
    shapes = piece.shapes
    batched = _batched_inputs(fed, shapes)
    shared = frozenset(spec.name for spec in fed if spec not in batched)
    fixed = next((dim for spec in batched if isinstance(dim := _first(spec), int)), None)
    listed = piece.row_names is not None

    def fits_batched(added: Shape) -> bool:
        return bool(batched) and all(
            _fits(shapes[spec.name], spec)
            if spec.name in shared
            else _fits(added + shapes[spec.name], spec, skip=1)
            for spec in fed
        )

    if fits_batched(()):
        named = [spec for spec in batched if _is_batch(_first(spec))]
        counts = {spec.name: shapes[spec.name][0] for spec in batched}
        _check_counts(piece, named, counts)
        sure = bool(named) or listed
        if len(set(counts.values())) == 1 and (sure or _may_be_batch(batched, shared, shapes)):
            return Fitted(piece, fed, "rows", max(counts.values()), 1, shared, fixed, sure, label)
    if not listed and all(_fits(shapes[spec.name], spec) for spec in fed):
        return Fitted(piece, fed, "feed", 1, _batch_size(fed, shapes), label=label)
    if not listed and fits_batched((1,)):
        return Fitted(piece, fed, "sample", 1, 1, shared, fixed, True, label)
    return _as_stack(piece, fed, label)


def _as_stack(piece: Piece, fed: list[InputSpec], label: str | None) -> Fitted:
    inner = {spec.name: piece.shapes[spec.name][1:] for spec in fed}
    leading = {piece.shapes[spec.name][:1] for spec in fed}
    if len(leading) > 1 or () in leading or not all(_fits(inner[s.name], s) for s in fed):
        raise _wrong_shape(piece, fed, piece.shapes)
    (count,) = leading.pop()
    one_each = piece.row_names or (label and piece.shapes[label] == (count,))
    size = 1 if one_each else _batch_size(fed, inner)
    return Fitted(piece, fed, "stack", count, size, label=label)


def _first(spec: InputSpec) -> int | str | None:
    return spec.shape[0] if spec.shape else None


def _is_batch(dim: int | str | None) -> bool:
    return isinstance(dim, str) and bool(_BATCH_SYMBOL.search(dim))


def _is_static(spec: InputSpec) -> bool:
    return all(isinstance(dim, int) for dim in spec.shape or ())


def _has_batch_inside(spec: InputSpec) -> bool:
    """As in [time, batch, features], or the [N, N] of a graph's adjacency."""
    symbols = [dim for dim in (spec.shape or ())[1:] if isinstance(dim, str) and _is_batch(dim)]
    return any("batch" in dim.lower() or dim == _first(spec) for dim in symbols)


def _batched_inputs(fed: list[InputSpec], shapes: Mapping[str, Shape]) -> list[InputSpec]:
    """The inputs whose axis 0 would be the batch: those where it is free, or else all."""
    if any(_has_batch_inside(spec) for spec in fed):
        return []
    arrays = [spec for spec in fed if (shapes[spec.name] if spec.shape is None else spec.shape)]
    free = [spec for spec in arrays if not isinstance(_first(spec), int)]
    if free:
        # Offsets, positions and lists of edges refer to the other inputs' rows.
        tied = [spec for spec in arrays if spec not in free and not _is_static(spec)]
        if any(_is_batch(_first(spec)) for spec in free):
            tied += [s for s in free if not _is_batch(_first(s)) and len(shapes[s.name]) == 1]
        return [] if tied else free
    required = [spec for spec in arrays if not spec.optional]
    return required if len({_first(spec) for spec in required} - {0}) == 1 else []


def _may_be_batch(
    batched: list[InputSpec], shared: frozenset[str], shapes: Mapping[str, Shape]
) -> bool:
    """Without a name to go by, axis 0 is taken for a batch only where nothing speaks against it."""
    dims = [_first(spec) for spec in batched]
    if any(isinstance(dim, str) and _LENGTH_SYMBOL.search(dim) for dim in dims):
        return False
    if all(len(shapes[spec.name]) == 1 for spec in batched):
        return dims[0] == 1
    return isinstance(dims[0], int) or not any(shapes[name] for name in shared)


def _check_counts(piece: Piece, batched: list[InputSpec], counts: Mapping[str, int]) -> None:
    for spec in batched[1:]:
        first = batched[0]
        if _first(spec) == _first(first) and counts[spec.name] != counts[first.name]:
            raise DataError(
                f"{piece.source}: input {first.name!r} has {counts[first.name]} samples, but "
                f"{spec.name!r} has {counts[spec.name]}. Give each input the same number."
            )


def _fits(shape: Shape, spec: InputSpec, skip: int = 0) -> bool:
    if spec.shape is None:
        return True
    pairs = list(zip(shape, spec.shape, strict=False))[skip:]
    return len(shape) == len(spec.shape) and all(
        size == dim for size, dim in pairs if isinstance(dim, int)
    )


def _batch_size(fed: list[InputSpec], shapes: Mapping[str, Shape]) -> int:
    """The samples in a feed that is run as it is."""
    for spec in fed:
        for size, dim in zip(shapes[spec.name], spec.shape or (), strict=False):
            if isinstance(dim, str) and "batch" in dim.lower():
                return max(size, 1)
    return 1


def _wrong_shape(piece: Piece, fed: list[InputSpec], shapes: Mapping[str, Shape]) -> DataError:
    wrong = [spec for spec in fed if not _fits(shapes[spec.name], spec)] or fed
    spec = next((s for s in wrong if not _fits(shapes[s.name], s, skip=1)), wrong[0])
    shape = shapes[spec.name]
    wanted = ", ".join("?" if dim is None else str(dim) for dim in spec.shape or ())
    swapped = len(shape) > 2 and _fits((shape[0], shape[-1], *shape[1:-1]), spec, skip=1)
    remedy = "Move the channels from the last axis to axis 1." if swapped else "Reshape the data."
    if piece.row_names:
        remedy = "Check the config's `data` section."
    return DataError(
        f"{piece.source}: input {spec.name!r} has shape {list(shape)}, but the model takes "
        f"[{wanted}]. {remedy}"
    )
