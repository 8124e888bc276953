"""Working folders and files that do not pile up when a process is killed."""

import os
import shutil
import socket
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from quantcli.system.files import TEMPORARY_PREFIX

if sys.platform != "win32":
    import fcntl


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Hold a lock on `folder`, which ends with the process; yield whether it could be had."""
    descriptor, held = None, False
    try:
        if sys.platform != "win32":
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
        yield held
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _prefix() -> str:
    # Locks may not reach across machines that share a disk, so each sweeps only its own folders.
    return f"{TEMPORARY_PREFIX}{zlib.crc32(socket.gethostname().encode()):08x}-"


def sweep(parent: Path) -> None:
    """Remove the working folders that dead processes left in `parent`."""
    for folder in parent.glob(f"{_prefix()}*"):
        with locked(folder, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def working_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent`, removed after the block or, after a kill, by a later run."""
    sweep(parent)
    owner = os.getpid()
    while True:
        folder = parent / Path(tempfile.mkdtemp(prefix=_prefix(), dir=parent)).name
        try:
            with locked(folder):
                if folder.exists():  # or another run swept it in the instant before the lock
                    yield folder
                    return
        finally:
            if os.getpid() == owner:  # and not a fork, such as a data loader's worker
                shutil.rmtree(folder, ignore_errors=True)


def nameless_file(owner: object) -> IO[bytes]:
    """A file in TMPDIR that goes with `owner`, or with the process."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, _discard, file)
    return file


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing tries again to write what a full disk has refused
        file.close()
