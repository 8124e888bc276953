"""Reading a text file that a person saved."""

import json
from pathlib import Path

from quantcli.core.errors import InputError


def read_text(path: Path, limit: int, error_type: type[InputError]) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file of at most `limit` bytes, lines ending in LF."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise error_type(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(content) > limit:
        raise error_type(
            f"{path} is over the limit of {limit >> 20} MiB for such a file. "
            "Check that it is the right one, or shorten it."
        )
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise error_type(f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
