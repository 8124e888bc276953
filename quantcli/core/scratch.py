"""Working folders that do not pile up when a process is killed."""

import os
import shutil
import socket
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quantcli.core.files import TEMPORARY_PREFIX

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


@contextmanager
def working_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent`, removed after the block. Those of dead runs are removed too."""
    # Locks may not reach across machines that share a disk, so each sweeps only its own.
    prefix = f"{TEMPORARY_PREFIX}{zlib.crc32(socket.gethostname().encode()):08x}-"
    for other in parent.glob(f"{prefix}*"):
        with locked(other, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(other, ignore_errors=True)
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        try:
            with locked(folder):
                if folder.exists():  # or another run swept it in the instant before the lock
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)
