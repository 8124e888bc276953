"""Reports and tuned configs carry a seal, by which a later run knows that it may replace them.

The seal is a hash of the file's own text, so it proves that quantcli wrote the file and that nobody
has changed it since.
"""

import hashlib
import re
from itertools import count
from pathlib import Path
from typing import Literal

from quantcli.system.errors import InputError
from quantcli.system.files import write_atomic, writing

_PREFIX, _LETTERS = "quantcli-seal-1:", 32
# What a text holds where `write_sealed` is to put its seal.
BLANK = _PREFIX + "0" * _LETTERS
# No report is as large, so a larger file is not read.
_MOST_BYTES = 1 << 30
# How the files of version 1 begin. They have no seal, so a change to one cannot be told.
_UNSEALED = re.compile(
    r'\{\n  "schema_version": 1,\n  "(command|plan)": "'
    r"|## quantcli .*\n\n[✅⚠❌]"
    r"|\s*<!DOCTYPE html>\n(.*\n){5}<title>quantcli "
    r'|<\?xml .*\n<testsuites name="quantcli" '
    r"|# Written by `quantcli calibrate --tune`\."
)

Standing = Literal["absent", "ours", "unsealed", "foreign"]


def write_sealed(path: Path, text: str) -> None:
    """Write `text`, with its seal in the place of its last `BLANK`."""
    check_replaceable(path)
    set_aside_unsealed(path)
    before, found, after = text.encode(errors="replace").rpartition(BLANK.encode())
    assert found
    write_atomic(path, before + _seal(before, after) + after)


def _seal(before: bytes, after: bytes) -> bytes:
    return (_PREFIX + hashlib.sha256(before + b"\0" + after).hexdigest()[:_LETTERS]).encode()


def standing(path: Path) -> Standing:
    """An empty file, as `mktemp` makes, counts as ours: nothing is lost with it."""
    if not path.exists():
        return "absent"
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return "foreign"
    if not (content := path.read_bytes()):
        return "ours"
    if (start := content.rfind(_PREFIX.encode())) < 0:
        return "unsealed" if _UNSEALED.match(content[:4096].decode(errors="replace")) else "foreign"
    stop = start + len(BLANK)
    return "ours" if content[start:stop] == _seal(content[:start], content[stop:]) else "foreign"


def check_replaceable(path: Path) -> None:
    if standing(path) == "foreign":
        raise InputError(
            f"{path} would be replaced, but quantcli did not write it, or it has been changed "
            "since. Move it away, or choose another name for the output."
        )


def set_aside_unsealed(path: Path) -> str | None:
    """Rename a file of version 1, which may hold the user's edits. Returns what to tell them."""
    if standing(path) != "unsealed":
        return None
    names = (path.with_name(f"{path.name}{f'.{n}' if n else ''}.bak") for n in count())
    kept = next(name for name in names if not name.exists())
    with writing(kept):
        path.rename(kept)
    return f"{path} has no seal to show that it is unchanged, so it was kept as {kept}."
