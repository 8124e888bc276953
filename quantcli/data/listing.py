"""The files of a data folder."""

import re
from pathlib import Path

from quantcli.system.errors import DataError

_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Orders 2 before 10, and pays no heed to letter case."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def files_under(folder: Path, _parents: frozenset[Path] = frozenset()) -> list[Path]:
    """Every file that is not hidden, sub-folders included, in natural order."""
    files: list[Path] = []
    try:
        if (real := folder.resolve()) in _parents:  # a link back up the tree
            return []
        for path in sorted(folder.iterdir(), key=lambda path: natural_key(path.name)):
            if not path.name.startswith(".") and path.name.lower() not in _SYSTEM_NAMES:
                files += files_under(path, _parents | {real}) if path.is_dir() else [path]
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check the path.") from error
    return files
