"""Which model a session is given: its files, and a hash of their content."""

from __future__ import annotations

import hashlib
import mmap
import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

# In protobuf: a tensor's `external_data` entry with the key "location", up to its value's length.
_LOCATION = re.compile(
    rb"\x0a\x08location\x12(?:(?<=\x6a.{12})|(?<=\x6a.{13}))([\x01-\x7f]|[\x80-\xff].)", re.DOTALL
)
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_CHUNK = 1 << 20


class Given(NamedTuple):
    """`path` is None for a model from bytes."""

    path: str | None
    content: bytes | None
    # The file behind each location of external data.
    data_files: dict[str, str]
    digest: str


def identify(model: Any, options: Any) -> Given | None:
    """None for what onnxruntime itself will refuse."""
    if isinstance(model, bytes):
        path, content, locations = None, model, _locations(model)
        digest, folder = hashlib.sha256(model), data_folder(options) or os.getcwd()
    elif isinstance(model, (str, os.PathLike)) and os.path.isfile(model) and os.path.getsize(model):
        path, content = os.path.abspath(model), None
        digest, folder = hashlib.sha256(), data_folder(options) or os.path.dirname(path)
        locations = locations_in(path)
        _hash(path, digest)
    else:
        return None
    data_files = {location: os.path.join(folder, location) for location in locations}
    for file in filter(os.path.isfile, data_files.values()):
        _hash(file, digest)
    return Given(path, content, data_files, digest.hexdigest())


def data_folder(options: Any) -> str | None:
    """Where the session's options say that external data is."""
    with suppress(AttributeError, RuntimeError):  # no options, or no such entry
        return str(options.get_session_config_entry(DATA_FOLDER))
    return None


def _locations(content: bytes | mmap.mmap) -> list[str]:
    found = set()
    for match in _LOCATION.finditer(content):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
        found.add(os.fsdecode(content[match.end() : match.end() + length]))
    return sorted(found)


def locations_in(path: str) -> list[str]:
    """Those of a model's external data."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return _locations(content)


def _hash(path: str, digest: Any) -> None:
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
