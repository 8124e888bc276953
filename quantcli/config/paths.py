"""The files that a config names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantcli.config.base import S, Section
from quantcli.system.user_code import parse_reference


def with_paths(section: S, change: Callable[[Path], Path]) -> S:
    """`section` with `change` applied to each path in it, that of a `file.py:function` too."""

    def changed(key: str, value: Any) -> Any:
        if isinstance(value, Section):
            return with_paths(value, change)
        if isinstance(value, tuple):
            return tuple(changed(key, item) for item in value)
        if key == "function" and (reference := parse_reference(value)):
            return f"{change(reference[0])}:{reference[1]}"
        return change(value) if isinstance(value, Path) else value

    keys = section.model_fields_set
    return section.model_copy(update={key: changed(key, getattr(section, key)) for key in keys})


def paths_in(section: Section) -> list[Path]:
    found: list[Path] = []

    def note(path: Path) -> Path:
        found.append(path)
        return path

    with_paths(section, note)
    return found
