"""From what the user names as data to batches that suit a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from quantcli.config.data import Data
from quantcli.config.schema import Config
from quantcli.data.batches import Batches, plan_batches
from quantcli.data.companions import Companions
from quantcli.data.feeds import read_feeds, read_function
from quantcli.data.fit import fit
from quantcli.data.formats import find_files
from quantcli.data.piece import Piece, Reading
from quantcli.graph.load import Source
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch, InputSpec
from quantcli.runtime.session import Runtime, input_specs
from quantcli.system.errors import DataError
from quantcli.system.user_code import parse_reference

DataSource = str | PathLike[str] | Mapping[str, Any] | Array | Iterable[Any]


def open_data(
    source: DataSource,
    inputs: Sequence[InputSpec],
    settings: Data,
    *,
    max_samples: int | None = None,
    seed: int = 0,
    model: Source | None = None,
    runtime: Runtime | None = None,
) -> Batches:
    """Check every file's names and shapes now; values are read, and checked, batch by batch."""
    if isinstance(source, str) and not source:  # an unset variable, not the current folder
        raise DataError("The path of the data is empty. Name a file or a folder.")
    reading = Reading(
        inputs,
        settings,
        max_samples,
        seed,
        companions=Companions(model),
        runtime=runtime or Runtime(),
    )
    if not isinstance(source, str | PathLike):
        name, pieces = "The data", read_feeds(source, reading)
    elif parse_reference(name := str(source)):
        pieces = read_function(name, reading)
    else:
        pieces = _read_files(Path(source), reading)
    fitted = [fit(piece, inputs, reading.notes) for piece in pieces]
    batches = plan_batches(fitted, settings.batch_size, max_samples, seed, reading.notes)
    if not batches:
        raise DataError(f"{name} holds no samples. Give at least one.")
    return replace(batches, remarks=tuple(dict.fromkeys(reading.remarks)))


def open_for(
    model: Source, source: DataSource, config: Config, inputs: Sequence[InputSpec] | None = None
) -> Batches:
    """For the model's own inputs, unless others are given."""
    if isinstance(source, Batches):
        return source
    return open_data(
        source,
        inputs or input_specs(model.model),
        config.data,
        max_samples=config.max_samples,
        seed=config.seed,
        model=model,
        runtime=Runtime(config.threads),
    )


def notes_of(batches: Sequence[Batch]) -> tuple[str, ...]:
    """What was skipped, left out or assumed in opening the data, for the report's warnings."""
    return batches.notes if isinstance(batches, Batches) else ()


def remarks_of(batches: Sequence[Batch]) -> tuple[str, ...]:
    """What the model's own files said about preparing the data."""
    return batches.remarks if isinstance(batches, Batches) else ()


def check_data_keys(config: Config, *sources: DataSource | None) -> None:
    """Refuse a key about data that none of a run's sources would read."""
    if any(isinstance(source, Batches) for source in sources):  # which are read already
        return
    given = [source for source in sources if source is not None]
    for key in ("max_samples", "show_samples"):
        if not given and getattr(config, key):
            raise config._origin.error((key,), "has no effect without --data. Remove it.")
    unread = config.data.model_fields_set - ({"batch_size", "states"} if given else set())
    for source in given:
        if unread and isinstance(source, str | PathLike) and not parse_reference(str(source)):
            unread -= set(find_files(Path(source), _companions(config.data))[0].keys)
    if unread:
        reason = "on the kind of data given" if given else "without --data"
        raise config._origin.error(("data", min(unread)), f"has no effect {reason}. Remove it.")


def _companions(settings: Data) -> list[Path]:
    return [path for path in (settings.labels, settings.text.tokenizer) if path]


def _read_files(root: Path, reading: Reading) -> list[Piece]:
    format_, files, others = find_files(root, _companions(reading.settings))
    if others:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        reading.notes.append(
            f"Only {format_.name} were read from {root}, not {others[0].name}{more}."
        )
    return format_.read(root, files, reading)
