"""A folder that quantcli writes into, with a record of which files there are its own.

Only a file that the record lists, with the hash that it still has, is ever replaced or removed.
"""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from quantcli.system import files
from quantcli.system.errors import InputError
from quantcli.system.scratch import locked, working_folder
from quantcli.system.signals import uninterrupted

RECORD, VERSION = ".quantcli.json", 1

# The hashes that each file may have, by its path in the folder. It has two while it is replaced.
Record = Mapping[str, Collection[str]]


class OwnedFolder:
    """`inputs` are never touched. `proof` stands in for the record of a folder that has none.

    Files under a `record` of another name count as the user's.
    """

    def __init__(
        self,
        path: Path,
        inputs: Collection[Path] = (),
        proof: Record | None = None,
        record: str = RECORD,
    ) -> None:
        self.path, self._inputs, self._proof, self._name = path, inputs, proof or {}, record

    def recorded_names(self) -> list[str]:
        return list(self._record())

    def check(self, names: Iterable[str]) -> None:
        """Refuse, before the work, to write files of these names over any that are not ours."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder. Choose another output.")
        files.check_writable(self.path / self._name)
        self._check_free(names, self._owned())

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder for the new files, on the same disk. It goes at the end of the block."""
        with ExitStack() as cleanup:
            with files.writing(self.path):
                scratch = cleanup.enter_context(working_folder(files.nearest_existing(self.path)))
                (scratch / "new").mkdir()
            yield scratch / "new"

    def commit(self, staged: Path, keeps: Callable[[str], bool] = lambda _: False) -> None:
        """Put the staged files in the place of our earlier ones, but for those that it `keeps`."""
        with files.writing(self.path):
            new = {name: files.file_hash(staged / name) for name in _names_in(staged)}
            if self.path.exists():
                with locked(self.path):
                    self._replace(staged, new, keeps)
            else:
                _write_record(staged / self._name, new)
                self.path.parent.mkdir(parents=True, exist_ok=True)
                staged.rename(self.path)

    def _replace(self, staged: Path, new: dict[str, str], keeps: Callable[[str], bool]) -> None:
        old = self._owned()
        # A file of the user's that equals the new one stays, and stays theirs.
        theirs = [x for x in new if x not in old and files.is_copy(self.path / x, staged / x)]
        new = {name: digest for name, digest in new.items() if name not in theirs}
        self._check_free(new, old)
        kept = {name: digest for name, digest in old.items() if name not in new and keeps(name)}
        replaced = [name for name in new if name in old and old[name] != new[name]]
        for name in new.keys() & old.keys():
            files.copy_permissions(self.path / name, staged / name)
        with uninterrupted():
            if len(replaced) > 1 and not kept and self._exchanged(staged, old, new):
                return
            _write_record(self.path / self._name, old, new)
            self._move_in(staged, [name for name in new if name not in old], replaced)
            for name in old.keys() - new.keys() - kept.keys():
                self._remove(name)
            _write_record(self.path / self._name, kept, new)

    def _move_in(self, staged: Path, added: list[str], replaced: list[str]) -> None:
        """Graphs come last, so that the rename of one graph switches from old to new."""
        for name in _folders_in(staged):
            if not self._obstacle(name):
                (self.path / name).mkdir()
        data = [Path(name).name for name in replaced if not _is_graph(name)]
        for name in filter(_is_graph, replaced):
            # With another's weights it would load, and give wrong answers.
            if any(files.mentions(self.path / name, each) for each in data):
                (self.path / name).unlink()
        for name in sorted([*added, *replaced], key=_is_graph):
            (staged / name).replace(self.path / name)

    def _exchanged(self, staged: Path, old: Collection[str], new: Mapping[str, str]) -> bool:
        """Swap the whole folder in one step, which not even SIGKILL can cut in two.

        That is for a folder which holds nothing else, and which the caller does not stand in.
        """
        place = self.path.resolve()
        staying = {".", *_folders_in(staged)} & {".", *_folders_in(place)}
        parents = {parent.as_posix() for name in old for parent in Path(name).parents}
        others = set(_names_in(place, with_folders=True)) - staying - parents - set(old)
        if others or Path.cwd().is_relative_to(place):
            return False
        with suppress(OSError), working_folder(place.parent) as scratch:
            for name in staying:
                files.copy_permissions(place / name, staged / name)
            _write_record(staged / self._name, new)
            outside = staged.rename(scratch / "new")
            if files.exchange(outside, place):
                return True
            outside.rename(staged)
        return False

    def _remove(self, name: str) -> None:
        (self.path / name).unlink()
        with suppress(OSError):  # at the first folder that is not empty
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()

    def _check_free(self, names: Iterable[str], owned: Collection[str]) -> None:
        for name in sorted(set(names) - set(owned)):
            if blocking := self._obstacle(name):
                raise InputError(
                    f"{blocking} would be replaced, but quantcli has no record of writing it, or "
                    "it has been changed since, or it is in use. Move it away, or choose another "
                    "folder for the output."
                )

    def _obstacle(self, name: str) -> Path | None:
        """What has the name already, or is no plain folder on the way to it."""
        path = self.path / name
        return self._detour(name) or (path if os.path.lexists(path) else None)

    def _detour(self, name: str) -> Path | None:
        for parent in (self.path / x for x in Path(name).parents[:-1]):
            if parent.is_symlink() or parent.is_file():
                return parent
        return None

    def _owned(self) -> dict[str, str]:
        """The recorded files that are unchanged and that nothing else needs, with their hashes."""
        owned = {}
        for name, digests in self._record().items():
            path = self.path / name
            inside = not Path(name).is_absolute() and ".." not in Path(name).parts
            if not inside or self._detour(name) or path.is_symlink() or not path.is_file():
                continue
            is_input = _identity(path) in self._input_identities
            if not is_input and (digest := files.file_hash(path)) in digests:
                owned[name] = digest
        ours = {self.path / name for name in owned}
        return {
            name: digest
            for name, digest in owned.items()
            if not _is_data_of_another(self.path / name, ours)
        }

    @cached_property
    def _input_identities(self) -> set[tuple[int, int]]:
        """A data folder may hold very many files, so each is looked up once."""
        found = set()
        for path in self._inputs:
            with suppress(OSError):
                found.add(_identity(path))
        return found

    def _record(self) -> Record:
        path = self.path / self._name
        if not path.exists():
            return self._proof
        try:
            content = json.loads(path.read_bytes())
            if content["version"] > VERSION:
                raise InputError(f"{self.path} is from a newer quantcli. Upgrade this one.")
            return {name: list(digests) for name, digests in content["files"].items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path}, the record of quantcli's own files, cannot be read. Remove it with "
                "those files, or choose another folder for the output."
            ) from error


def _identity(path: Path) -> tuple[int, int]:
    """What `samefile` compares."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_graph(name: str) -> bool:
    return name.lower().endswith(".onnx")


def _is_data_of_another(path: Path, ours: Collection[Path]) -> bool:
    """A result that the user has renamed still reads its weights from here."""
    if not path.name.endswith("data"):
        return False
    graphs = (x for x in path.parent.iterdir() if _is_graph(x.name) and x not in ours)
    return any(files.mentions(graph, path.name) for graph in graphs)


def _names_in(folder: Path, with_folders: bool = False) -> Iterator[str]:
    """Without records and working folders."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        is_own = path.name == RECORD or name.startswith(files.TEMPORARY_PREFIX)
        if not is_own and (with_folders or path.is_file()):
            yield name


def _folders_in(folder: Path) -> list[str]:
    """Each before those inside it. A link is no folder."""
    paths = {name: folder / name for name in _names_in(folder, with_folders=True)}
    return [name for name, path in paths.items() if path.is_dir() and not path.is_symlink()]


def _write_record(path: Path, *hashes: Mapping[str, str]) -> None:
    names = sorted({name for each in hashes for name in each})
    listed = {name: sorted({each[name] for each in hashes if name in each}) for name in names}
    text = json.dumps({"version": VERSION, "files": listed}, indent=2)
    files.write_atomic(path, text + "\n")
