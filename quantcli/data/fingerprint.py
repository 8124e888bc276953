"""Hashes that change when the data does, and not when it is only moved or touched."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from quantcli.config.data import Data
from quantcli.data.companions import NAMES, Companions, beside
from quantcli.data.listing import files_under
from quantcli.data.tokenizer import tokenizer_files, tokenizer_path
from quantcli.runtime.samples import Batch
from quantcli.system.errors import DataError
from quantcli.system.files import file_hash
from quantcli.system.user_code import parse_reference


def fingerprint_source(
    source: str | os.PathLike[str], settings: Data, model: Path | None = None
) -> str | None:
    """Of the files at `source`, with their labels, and the files beside `model` that prepare them.

    None for `file.py:function`: what a function yields cannot be known without running it.
    """
    if parse_reference(str(source)):
        return None
    root = Path(source)
    files = files_under(root) if root.is_dir() else [root]
    named = [(file.relative_to(root).as_posix(), file) for file in files]
    tokenizer = tokenizer_path(root, settings, Companions())
    others = [("labels", settings.labels)]
    if tokenizer.is_file():
        others += [(f"tokenizer/{name}", x) for name, x in tokenizer_files(tokenizer).items()]
    others += [(name, beside(model, name)) for name in NAMES if model]
    for name, path in others:
        if path is not None and path.is_file():
            named.append((f"/{name}", path))
    digest = hashlib.sha256()
    for name, path in named:
        try:
            digest.update(os.fsencode(name) + b"\0" + file_hash(path).encode())
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return digest.hexdigest()


def fingerprint_batches(batches: Iterable[Batch]) -> str:
    """Of the feeds, as the model would get them; labels and file names do not count."""
    digest = hashlib.sha256()
    for batch in batches:
        digest.update(b"batch")
        for name, array in sorted(batch.feeds.items()):
            digest.update(repr((name, array.dtype.name, array.shape)).encode())
            digest.update(
                repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            )
    return digest.hexdigest()
