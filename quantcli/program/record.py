"""`record`: running a program, and making one recording of what its processes have kept."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from quantcli.program import inside, launch
from quantcli.program.inside.spool import Limits, Stored, choose, read_calls, write_calls
from quantcli.program.manifest import RECORDING, Entry, is_inside, is_recording, write_manifest
from quantcli.program.naming import Loaded, folders_for
from quantcli.system import files
from quantcli.system.errors import InputError, QuantcliError
from quantcli.system.owned_folder import OwnedFolder
from quantcli.system.signals import uninterrupted

# A record of its own, so that no other command takes a recording's files for an earlier result.
_RECORD = f"{files.TEMPORARY_PREFIX}files.json"
_OWNER_ONLY = 0o700
# onnxruntime's own format has this at byte 4.
_ORT_FORMAT = b"ORTM"


@dataclass(frozen=True)
class Recorded:
    # The program's, which is negative if a signal ended it.
    code: int
    entries: Sequence[Entry] = ()
    # Why there is no recording.
    error: QuantcliError | None = None


def record(command: Sequence[str], output: Path, limits: Limits) -> Recorded:
    """What can be refused is refused before the program starts."""
    launch.check_command(command)
    output = files.settled(output)
    folder = OwnedFolder(output, record=_RECORD)
    _check_place(folder)
    with folder.staging() as staged:
        shared = staged.with_name("shared")
        with files.writing(output):
            shared.mkdir()
            environment = launch.environment_for(shared, limits=limits)
        code = launch.run_in_our_place(command, environment)
        try:
            with uninterrupted(), _owner_only(), files.writing(output):
                entries = _gather(shared, staged, limits)
                write_manifest(staged / RECORDING, entries)
                staged.chmod(_OWNER_ONLY)
                folder.commit(staged)
                with suppress(PermissionError):  # a folder of someone else's, such as a volume
                    output.chmod(_OWNER_ONLY)
        except QuantcliError as error:
            return Recorded(code, error=error)
    return Recorded(code, entries)


def _check_place(folder: OwnedFolder) -> None:
    path = folder.path
    folder.check([RECORDING])
    if is_recording(path):
        folder.check(folder.recorded_names())
    elif path.is_dir() and any(
        not x.name.startswith(files.TEMPORARY_PREFIX) for x in path.iterdir()
    ):
        raise InputError(f"{path} holds other files. Choose a new folder for the recording.")


@contextmanager
def _owner_only() -> Iterator[None]:
    earlier = os.umask(0o777 & ~_OWNER_ONLY)
    try:
        yield
    finally:
        os.umask(earlier)


def _gather(shared: Path, staged: Path, limits: Limits) -> list[Entry]:
    if fault := launch.fault_in(shared):
        raise QuantcliError(
            f"Nothing was recorded, since the recorder failed: {fault}. If the disk is full, free "
            "some space, or lower --max-megabytes."
        )
    models = [model for copy in sorted(shared.glob(f"*/{inside.FILES}")) for model in _loaded(copy)]
    if not models:
        raise InputError(f"Nothing was recorded: {launch.why_no_model(shared)}")
    places = zip(models, folders_for(models), strict=True)
    entries = [_store(model, shared / model.digest, staged, x, limits) for model, x in places]
    if not any(entry.kept for entry in entries):
        problems = [f"{x.name}: {problem}" for x in entries for problem in x.problems]
        cause = "; ".join(problems) or "the program loaded models, but ran none"
        raise InputError(f"Nothing was recorded: {cause}. Check the program's arguments.")
    return sorted(entries, key=lambda entry: entry.name)


def _loaded(copy: Path) -> Iterator[Loaded]:
    """One model, once for each file name that it was loaded by."""
    paths = sorted(Path(x) for x in _notes(copy.parent, ".name") if x)
    digest = copy.parent.name
    by_name = {path.name: path for path in paths} or {"": Path(f"model-{digest[:8]}.onnx")}
    locations = tuple(json.loads((copy / inside.LOCATIONS).read_bytes()))
    return (Loaded(digest, path, locations) for path in by_name.values())


def _notes(folder: Path, suffix: str) -> list[str]:
    return sorted(os.fsdecode(path.read_bytes()) for path in folder.glob(f"*{suffix}"))


def _store(model: Loaded, kept: Path, staged: Path, place: PurePosixPath, limits: Limits) -> Entry:
    """Bring a model's files and calls from the folder where they were `kept` to their `place`."""
    problems, name = _notes(kept, ".problem"), (place / model.path.name).as_posix()
    sources = {name: kept / inside.FILES / inside.GRAPH}
    for index, location in enumerate(model.locations):
        if is_inside(location):
            sources[(place / location).as_posix()] = kept / inside.FILES / str(index)
        else:
            problems.append("its external data lies outside its folder")
    for each, source in sources.items():
        (staged / each).parent.mkdir(parents=True, exist_ok=True)
        source.chmod(0o600)
        files.link_or_copy(source, staged / each)

    spools = sorted(kept.glob("*.calls"))
    made, every = _calls_in(spools)
    calls = choose(every, limits)
    with sources[name].open("rb") as graph:
        if graph.read(8)[4:] == _ORT_FORMAT:
            problems, calls = ["it is in onnxruntime's own format, and not ONNX"], []
    size = sum(source.stat().st_size for source in sources.values())
    entry = Entry(name, model.digest, size, tuple(sources)[1:], made, len(calls), tuple(problems))
    write_calls(str(staged / entry.calls_file), made, calls)
    return entry


def _calls_in(spools: Sequence[Path]) -> tuple[int, list[Stored]]:
    """Of all processes, which are numbered in the order of their first calls."""
    total, found = 0, list[Stored]()
    for process, path in enumerate(spools):
        made, stored = read_calls(str(path))
        total += made
        if process:
            stored = [x._replace(call=x.call._replace(process=process), start=None) for x in stored]
        found += stored
    return total, found
