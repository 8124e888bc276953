"""The files that a run reads, none of which an output may replace."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from quantcli.api.loader_files import NAMES
from quantcli.config.paths import paths_in
from quantcli.config.schema import Config
from quantcli.data.companions import beside
from quantcli.data.listing import files_under
from quantcli.system.files import check_writable
from quantcli.system.user_code import parse_reference

# No reader of a data folder opens these, so results may be kept there.
_RESULTS = (".onnx", ".json", ".html", ".md", ".xml")


def named_inputs(given: Iterable[object], config: Config) -> list[Path]:
    """The files and folders that a command's arguments and its config name."""
    named = [_file(os.fspath(x)) for x in given if isinstance(x, str | os.PathLike)]
    named += paths_in(config.model_copy(update={"cache": None}))
    if file := config._origin.places.get(()):
        named.append(Path(file))
    return named


def _file(text: str) -> Path:
    reference = parse_reference(text)
    return reference[0] if reference else Path(text)


def files_read(named: Iterable[Path]) -> Iterator[Path]:
    """With what lies in a folder or is linked from there, and what is read from beside a file."""
    for path in named:
        yield path
        if os.path.isdir(path):  # noqa: PTH112, since it is false for a name that cannot be one
            inside = files_under(path)
            yield from (x for x in inside if x.suffix.lower() not in _RESULTS or x.name in NAMES)
        elif os.path.isfile(path):  # noqa: PTH113
            yield from filter(None, (beside(path, x) for x in (*NAMES, f"{path.name}.json")))


def check_not_input(path: Path, given: Iterable[object], config: Config) -> None:
    """Refuse a `path` that cannot be written, or that the run reads."""
    named = named_inputs(given, config)
    check_writable(path, files_read(named) if os.path.lexists(path) else named)
