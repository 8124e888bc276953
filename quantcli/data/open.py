"""From what the user names as data to batches that suit a model."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from quantcli.config.data import Data
from quantcli.core.errors import DataError
from quantcli.core.samples import Array, Batch, InputSpec
from quantcli.core.user_code import parse_reference
from quantcli.data.arrays import read_npy, read_npz
from quantcli.data.batches import Batches, plan_batches
from quantcli.data.feeds import read_feeds, read_function
from quantcli.data.fit import fit
from quantcli.data.listing import files_under
from quantcli.data.piece import Reading

DataSource = str | PathLike[str] | Mapping[str, Any] | Array | Iterable[Any]


def open_data(
    source: DataSource,
    inputs: Sequence[InputSpec],
    settings: Data,
    *,
    max_samples: int | None = None,
    seed: int = 0,
) -> Sequence[Batch]:
    """Check every file's names and shapes now; values are read, and checked, batch by batch."""
    reading = Reading(inputs, settings, max_samples)
    if not isinstance(source, str | PathLike):
        name, pieces = "The data", read_feeds(source, reading)
    elif parse_reference(name := str(source)):
        pieces = read_function(name, reading)
    else:
        files = files_under(Path(source)) if Path(source).is_dir() else [Path(source)]
        pieces = [
            p for f in files for p in (read_npy if f.suffix == ".npy" else read_npz)(f, reading)
        ]
    fitted = [fit(piece, inputs, reading.notes) for piece in pieces]
    batches = plan_batches(fitted, settings.batch_size, max_samples, seed, reading.notes)
    if not batches:
        raise DataError(f"{name} holds no samples. Give at least one.")
    return batches


def notes_of(batches: Sequence[Batch]) -> tuple[str, ...]:
    """What was skipped, left out or assumed in opening the data, for the report's warnings."""
    return batches.notes if isinstance(batches, Batches) else ()
