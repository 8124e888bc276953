"""`.npy` and `.npz` files, of which only the headers are read until rows are asked for."""

import math
import shutil
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from quantcli.core.errors import DataError, QuantcliError
from quantcli.core.files import writing
from quantcli.core.samples import Array
from quantcli.data.fit import fit
from quantcli.data.labels import labels_in_order, labels_of_files
from quantcli.data.piece import LABEL_KEYS, Piece, Reading, Rows, array_piece, labelled

MAX_EXPANSION = 200
"""Times its packed size that an archive may unpack to, once past `FREE_EXPANSION` bytes."""
FREE_EXPANSION = 1 << 30
MAX_MEMBERS = 10_000

_READ_WHOLE = 4 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def read_arrays(root: Path, files: Sequence[Path], reading: Reading) -> list[Piece]:
    """A piece for each file. A `label` array beats a CSV or class folders."""
    pieces = [_npy(f, reading) if f.suffix.lower() == ".npy" else _npz(f) for f in files]
    if any(name.lower() in LABEL_KEYS for piece in pieces for name in piece.shapes):
        return pieces
    counts = [fit(piece, reading.inputs, []).samples for piece in pieces]
    if not root.is_dir():
        return [labelled(pieces[0], labels_in_order(root, counts[0], reading))]
    labels = labels_of_files(root, files, reading)
    if labels is None:
        return pieces
    return [
        labelled(p, np.full(n, label)) for p, n, label in zip(pieces, counts, labels, strict=True)
    ]


def _npy(path: Path, reading: Reading) -> Piece:
    with _faults(path), path.open("rb") as file:
        column = _Stored(path, file, path.stat().st_size)
    return array_piece(str(path), {reading.sole_input(path).name: column})


def _npz(path: Path) -> Piece:
    columns = {}
    with _faults(path), zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if m.filename.endswith(".npy")]
        unpacked = sum(member.file_size for member in members)
        if len(members) > MAX_MEMBERS:
            raise DataError(f"{path} holds over {MAX_MEMBERS:,} arrays. Key it by input name.")
        if unpacked > max(FREE_EXPANSION, MAX_EXPANSION * path.stat().st_size):
            raise DataError(
                f"{path} would unpack to {unpacked >> 20:,} MiB, over {MAX_EXPANSION} times its "
                "size. If that is right, save it with numpy.savez, uncompressed."
            )
        for member in members:
            with archive.open(member) as file:
                columns[member.filename[:-4]] = _Stored(path, file, member.file_size, member)
    return array_piece(str(path), columns)


class _Stored:
    """An array in a file, or in a member of an archive."""

    def __init__(
        self, path: Path, file: IO[bytes], size: int, member: zipfile.ZipInfo | None = None
    ) -> None:
        self._path, self._member = path, member
        self._unpacked: IO[bytes] | None = None
        formats: Any = np.lib.format
        old = formats.read_magic(file) == (1, 0)
        header = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
        self.shape, fortran, self.dtype = header(file)
        self._order: Any = "F" if fortran else "C"
        self._start = file.tell()
        self._bytes = math.prod(self.shape) * self.dtype.itemsize
        if self.dtype.hasobject:
            name = f" in {member.filename[:-4]!r}" if member else ""
            raise DataError(
                f"{path} holds pickled objects{name}, which are never loaded. Save plain numeric "
                "arrays; samples of different shapes go in a folder, one to a file."
            )
        if min(self.shape, default=0) < 0 or self._start + self._bytes > size:
            raise ValueError("it is shorter than its header says")

    def __getitem__(self, rows: Rows) -> Array:
        if self._bytes > _READ_WHOLE:
            return self._from_disk(rows)
        with _faults(self._path), self._open() as file:
            content = file.read(self._start + self._bytes)
            whole = np.ndarray(self.shape, self.dtype, content, self._start, order=self._order)
        return np.array(whole[rows], order="C")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if self._member is None:
            with self._path.open("rb") as file:
                yield file
        else:
            with zipfile.ZipFile(self._path) as archive, archive.open(self._member) as member:
                yield member

    def _from_disk(self, rows: Rows) -> Array:
        packed = self._member is not None and self._member.compress_type != zipfile.ZIP_STORED
        with _faults(self._path):
            if rows is ...:
                with self._open() as file:
                    return np.asarray(np.lib.format.read_array(file), order="C")
            source = self._unpack() if packed else self._path
            offset = self._start + (0 if packed else self._member_offset())
            # Mapped anew each time, so that pages already read do not stay with the process.
            mapped = np.memmap(source, self.dtype, "r", offset, self.shape, self._order)
            return np.array(mapped[rows], order="C")

    def _member_offset(self) -> int:
        if self._member is None:
            return 0
        with self._path.open("rb") as file:
            file.seek(self._member.header_offset)
            lengths: tuple[int, int] = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        return self._member.header_offset + _LOCAL_HEADER.size + sum(lengths)

    def _unpack(self) -> IO[bytes]:
        """Deflate cannot seek, so a large member is unpacked once, into a nameless file."""
        if self._unpacked is None:
            with writing(f"a scratch copy of {self._path}"), self._open() as member:
                scratch = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
                weakref.finalize(self, scratch.close)
                shutil.copyfileobj(member, scratch)
                scratch.flush()
            self._unpacked = scratch
        return self._unpacked


@contextmanager
def _faults(path: Path) -> Iterator[None]:
    try:
        yield
    except (QuantcliError, MemoryError):
        raise
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}. Check it.") from error
    except Exception as error:  # zipfile, zlib and numpy's header parser raise a dozen kinds
        raise DataError(
            f"{path} is damaged, or is not a {path.suffix} file ({str(error)[:100]}). "
            f"Save it again with numpy.{'savez' if path.suffix.lower() == '.npz' else 'save'}."
        ) from error
