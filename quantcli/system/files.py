"""Files: reading text, writing so that a name never holds a part, and hashing what is kept."""

import ctypes
import filecmp
import hashlib
import io
import json
import mmap
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from quantcli.system.errors import InputError, QuantcliError

TEMPORARY_PREFIX = ".quantcli-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def real(path: Path) -> Path:
    """Absolute and without links. Unlike `resolve`, it does not fail on a loop of links."""
    return Path(os.path.realpath(path))


def settled(output: Path) -> Path:
    """Where `output` leads, so that it is checked and written in one place.

    Through a folder that does not exist, `..` leads nowhere until that folder is made. A relative
    path stays relative, and a link in the last place is not followed.
    """
    if ".." not in output.parts:
        return output
    place = real(output) if output.name == ".." else real(output.parent) / output.name
    return place if output.is_absolute() else Path(os.path.relpath(place))


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that is one of `inputs` or cannot be written. Creates nothing."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file to write.")
        if any(same_file(path, other) for other in inputs):
            raise InputError(f"{path} is an input. Choose another name for the output.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Choose another name for the output.")
        # Permission bits miss read-only mounts and access lists; only trying tells.
        tempfile.TemporaryFile(dir=nearest_existing(path.parent)).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose another place for the output."
        ) from error


def same_file(first: Path, second: Path) -> bool:
    """Whether two names lead to one file, through symbolic or hard links too."""
    try:
        return first.samefile(second)
    except OSError:
        return real(first) == real(second)


def is_copy(first: Path, second: Path) -> bool:
    return first.is_file() and filecmp.cmp(first, second, shallow=False)


def mentions(path: Path, name: str) -> bool:
    """Whether a file's bytes hold `name`, as those of a model hold the name of its data."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(os.fsencode(name)) >= 0


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode, access list, group and owner of what it replaces, as far as allowed."""
    if not old.exists():
        return
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
    with suppress(PermissionError):  # on a disk that has no permissions
        shutil.copystat(old, new)
        os.utime(new)


def link_or_copy(source: Path, destination: Path) -> None:
    """For a file that nobody changes. Some disks have no hard links."""
    destination.unlink(missing_ok=True)
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, destination)


def exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, if the system and the disk can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return swap is not None and swap(*arguments) == 0


def nearest_existing(folder: Path) -> Path:
    """`folder`, or the closest of its parents that exists."""
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


@contextmanager
def writing(what: Path | str) -> Iterator[None]:
    """Turn a failure of the disk inside the block into a message that names `what`."""
    try:
        yield
    except OSError as error:
        raise QuantcliError(
            f"Cannot write {what}: {error.strerror or error}. "
            "Check the free space and the permissions there."
        ) from error


@contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """Create `path`; at the end of the block its content has reached the disk."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name and permissions of `path` if the block ends without an error."""
    partial = path.parent / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with durable(partial) as file:
                copy_permissions(path, partial)
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content`, text as UTF-8, making the folder if need be."""
    with open_atomic(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def file_hash(path: Path) -> str:
    """SHA-256 of the content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def code_hash() -> str:
    """Of quantcli's own files, since all installs from git share one version number."""
    package = Path(__file__).parents[1]
    code = sorted(p for p in package.rglob("*.*") if p.is_file() and "__pycache__" not in p.parts)
    return hashlib.sha256("".join(map(file_hash, code)).encode()).hexdigest()


def read_text(path: Path, limit: int, error_type: type[InputError]) -> str:
    return "".join(read_lines(path, limit, error_type))


def read_lines(path: Path, limit: int, error_type: type[InputError]) -> Iterator[str]:
    """The lines of a UTF-8, UTF-16 or UTF-32 file of at most `limit` bytes, ending in LF."""
    too_long = error_type(
        f"{path} is over the limit of {limit >> 20} MiB for such a file. "
        "Check that it is the right one, or shorten it."
    )
    number, room = 0, limit
    try:
        if path.stat().st_size > limit:
            raise too_long
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))
            while line := text.readline(room + 1):  # a pipe has no size to check
                number, room = number + 1, room - len(line)
                if room < 0:
                    raise too_long
                yield line
    except OSError as error:
        raise error_type(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        number += 1 + getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0))
        raise error_type(f"{path}:{number}: this is not UTF-8 text. Save it as UTF-8.") from error
