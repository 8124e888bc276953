"""No output, model or report, may replace something that the run reads."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from quantcli.config.base import Section
from quantcli.config.schema import Config
from quantcli.core.files import check_writable
from quantcli.core.user_code import parse_reference

# No reader of a data folder opens these, so results may be kept there.
_RESULTS = (".onnx", ".json", ".html", ".md", ".xml")


def check_not_input(path: Path, given: Iterable[object], config: Config) -> None:
    """Refuse a `path` that cannot be written, or that `given` or `config` names as an input."""
    sections = [config.gates, *(part for _, part in config.data if isinstance(part, Section))]
    values = [value for section in (config.data, *sections) for _, value in section]
    named = [value for value in values if isinstance(value, Path)]
    named += [_file(gate.function) for gate in config.gates.metrics]
    named += [_file(os.fspath(value)) for value in given if isinstance(value, str | os.PathLike)]
    named += [Path(file)] if (file := config._origin.places.get(())) else []
    if path.suffix.lower() not in _RESULTS or path.name == "tokenizer.json":
        with suppress(OSError, RuntimeError):  # check_writable tells what is wrong with the path
            if path.is_file() and any(other.resolve() in path.resolve().parents for other in named):
                named.append(path)
    check_writable(path, named)


def _file(text: str) -> Path:
    reference = parse_reference(text)
    return reference[0] if reference else Path(text)
