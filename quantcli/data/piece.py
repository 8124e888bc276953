"""What a reader hands over: arrays whose shapes are known, and whose rows are read on demand."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import EllipsisType
from typing import IO, Protocol

import numpy as np

from quantcli.config.data import Data
from quantcli.data.companions import Companions
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import REMEDY, InputSpec
from quantcli.runtime.session import Runtime
from quantcli.system.errors import DataError
from quantcli.system.files import writing
from quantcli.system.scratch import nameless_file

Rows = Array | EllipsisType
"""Indices along axis 0, or everything."""
Shape = tuple[int, ...]

LABEL_KEYS = ("label", "labels")


class Spool:
    """One nameless file, made when first needed, which goes with this object or the process."""

    @cached_property
    def file(self) -> IO[bytes]:
        return nameless_file(self)

    def append(self, content: IO[bytes]) -> int:
        """Copy `content` in, and return the offset at which it starts."""
        with writing("a scratch copy of the data (TMPDIR chooses the folder)"):
            offset = self.file.seek(0, os.SEEK_END)
            shutil.copyfileobj(content, self.file)
            self.file.flush()
        return offset


class Column(Protocol):
    """An array, in memory or on disk."""

    @property
    def shape(self) -> Shape: ...

    def __getitem__(self, rows: Rows, /) -> Array: ...


@dataclass(frozen=True, eq=False)
class Piece:
    """The named arrays of one file, or of one list of images or lines."""

    source: str
    shapes: Mapping[str, Shape]
    read: Callable[[Sequence[str], Rows], Mapping[str, Array]]
    row_names: Sequence[str] | None = None
    """Given when axis 0 is known to run over samples: where each one came from."""
    ragged: bool = False
    """Whether rows differ in shape, so that by default they are run one at a time."""
    clips: Array | None = None
    """For each row, the recording that it is cut from."""
    seconds: Array | None = None
    """For each row, how much of that recording it adds to the rows before it."""
    remedy: str = REMEDY
    """What to do if the model fails on it."""


@dataclass(frozen=True)
class Reading:
    """What every reader is told, and the place for what it has to tell the user."""

    inputs: Sequence[InputSpec]
    settings: Data
    max_samples: int | None = None
    seed: int = 0
    notes: list[str] = field(default_factory=list)
    spool: Spool = field(default_factory=Spool)
    companions: Companions = field(default_factory=Companions)
    runtime: Runtime = field(default_factory=Runtime)
    remarks: list[str] = field(default_factory=list)
    """What was taken from the model's own files. Unlike `notes`, these are no warnings."""

    def sole_input(self, source: Path | str) -> InputSpec:
        """The input that data without names is for."""
        required = [spec for spec in self.inputs if not spec.optional] or self.inputs
        if len(required) != 1:
            names = ", ".join(repr(spec.name) for spec in required) or "none"
            raise DataError(
                f"{source} can feed a model with one input, but this one has {names}. "
                "Use .npz files keyed by input name."
            )
        return required[0]


def array_piece(source: str, columns: Mapping[str, Column]) -> Piece:
    shapes = {name: column.shape for name, column in columns.items()}
    return Piece(source, shapes, lambda names, rows: {name: columns[name][rows] for name in names})


def sample_list(
    source: str,
    names: Sequence[str],
    shapes: Mapping[str, Shape],
    read: Callable[[Array], Mapping[str, Array]],
    labels: Array | None,
    ragged: bool,
) -> Piece:
    """A piece whose rows are made on demand; `shapes` are those of its first sample."""
    piece = Piece(
        source,
        {name: (len(names), *shape) for name, shape in shapes.items()},
        lambda _, rows: read(np.arange(len(names)) if rows is ... else rows),
        names,
        ragged,
    )
    return labelled(piece, labels)


def labelled(piece: Piece, labels: Array | None) -> Piece:
    """`piece` with one more array, unless there is none to add."""
    if labels is None:
        return piece
    key = next(key for key in LABEL_KEYS if key not in piece.shapes)

    def read(names: Sequence[str], rows: Rows) -> dict[str, Array]:
        arrays = dict(piece.read([name for name in names if name != key], rows))
        return arrays | ({key: labels[rows]} if key in names else {})

    return replace(piece, shapes={**piece.shapes, key: labels.shape}, read=read)


def converted(array: Array, spec: InputSpec, source: str) -> Array:
    """`array` as `spec` wants it; anything unusable is an error naming the file and the input."""
    where = f"{source}: input {spec.name!r}"
    if spec.dtype.kind in "OSU" and array.dtype.kind in "SU":
        return array.astype(str).astype(object)
    if spec.dtype.kind in "OSU" or (array.dtype.kind not in "biuf" and array.dtype != spec.dtype):
        raise DataError(f"{where} takes {spec.dtype}, not {array.dtype}. Save it as that type.")
    if array.dtype.kind == "f":
        _check_finite(array, spec, where)
    if array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(spec.dtype)
        if spec.dtype.kind in "biu" or array.dtype.kind != "f":
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
        else:
            lost = np.isinf(result) & np.isfinite(array)
    if lost.any():
        raise DataError(
            f"{where} takes {spec.dtype}, which cannot hold the {array.dtype} value "
            f"{array[lost].flat[0]}. Check that the data is meant for this input."
        )
    return result


def _check_finite(array: Array, spec: InputSpec, where: str) -> None:
    bad = ~np.isfinite(array)
    if any(word in spec.name.lower() for word in ("mask", "bias")):
        bad &= array != -np.inf  # how an additive attention mask says "never"
    if bad.any():
        what = "NaN" if np.isnan(array[bad].flat[0]) else "infinity"
        raise DataError(f"{where} holds {what}. Remove or mend that sample.")
