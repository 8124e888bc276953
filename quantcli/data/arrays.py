"""`.npy` and `.npz` files, of which only the headers are read until rows are asked for."""

import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from quantcli.data.fit import fit
from quantcli.data.labels import labels_in_order, labels_of_files
from quantcli.data.piece import LABEL_KEYS, Piece, Reading, Rows, Spool, array_piece, labelled
from quantcli.numerics.arrays import Array
from quantcli.system.errors import DataError, QuantcliError

MAX_EXPANSION = 200
"""Times its packed size that an archive may unpack to, once past `FREE_EXPANSION` bytes."""
FREE_EXPANSION = 1 << 30
MAX_MEMBERS = 10_000

_READ_WHOLE = 1 << 16
_WORTH_A_COPY = 32 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def read_arrays(root: Path, files: Sequence[Path], reading: Reading) -> list[Piece]:
    """A piece for each file. A `label` array beats a CSV or class folders."""
    pieces = [_npy(f, reading) if f.suffix.lower() == ".npy" else _npz(f, reading) for f in files]
    if any(name.lower() in LABEL_KEYS for piece in pieces for name in piece.shapes):
        return pieces
    counts = [fit(piece, reading.inputs, []).samples for piece in pieces]
    if not root.is_dir():
        return [labelled(pieces[0], labels_in_order(root, counts[0], reading))]
    labels = labels_of_files(root, files, reading, class_folders=set(counts) == {1})
    if labels is None:
        return pieces
    return [
        labelled(p, np.full(n, label)) for p, n, label in zip(pieces, counts, labels, strict=True)
    ]


def _npy(path: Path, reading: Reading) -> Piece:
    with _faults(path), path.open("rb") as file:
        column = _Stored(path, file, reading.spool)
    return _piece(path, {reading.sole_input(path).name: column}, reading)


def _npz(path: Path, reading: Reading) -> Piece:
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
                columns[member.filename[:-4]] = _Stored(path, file, reading.spool, member)
    return _piece(path, columns, reading)


def _piece(path: Path, columns: dict[str, "_Stored"], reading: Reading) -> Piece:
    types = {spec.name: spec.dtype for spec in reading.inputs}
    for name, column in list(columns.items()):
        if name in types and column.dtype == np.uint8 and types[name].kind == "f":
            reading.notes.append(
                f"The uint8 data for the float input {name!r} was fed as it is, 0 to 255. "
                "If the model takes scaled pixels, scale them first."
            )
        if name not in types and name.lower() in LABEL_KEYS and column.dtype.kind not in "biuf":
            reading.notes.append(f"The array {name!r} does not hold numbers, and was not used.")
            del columns[name]
    return array_piece(str(path), columns)


class _Stored:
    """An array in a file, or in a member of an archive."""

    def __init__(
        self, path: Path, file: IO[bytes], spool: Spool, member: zipfile.ZipInfo | None = None
    ) -> None:
        self._path, self._spool, self._member = path, spool, member
        size = member.file_size if member else path.stat().st_size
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
        with _faults(self._path):
            if rows is ...:
                with self._open() as file:
                    return np.asarray(np.lib.format.read_array(file), order="C")
            source, offset = self._location
            # Mapped anew each time, so that pages already read do not stay with the process.
            mapped = np.memmap(
                source, self.dtype, "r", offset + self._start, self.shape, self._order
            )
            return np.array(mapped[rows], order="C")

    @cached_property
    def _location(self) -> tuple[Path | IO[bytes], int]:
        """Deflate cannot seek, so a packed member is copied out, which also tests its checksum."""
        if self._member is None:
            return self._path, 0
        if self._member.compress_type != zipfile.ZIP_STORED or self._bytes <= _WORTH_A_COPY:
            with self._open() as member:
                return self._spool.file, self._spool.append(member)
        with self._path.open("rb") as file:
            file.seek(self._member.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            return self._path, file.tell() + sum(lengths)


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
