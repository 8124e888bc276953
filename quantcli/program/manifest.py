"""The list of a program's models, which a recording and the result made from it both have."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from quantcli.system.errors import ModelError
from quantcli.system.files import write_atomic

RECORDING, RESULT = "quantcli-recording.json", "quantcli-replay.json"
VERSION = 1


@dataclass(frozen=True)
class Entry:
    """One model as the program loaded it. Paths lead from the folder."""

    name: str
    digest: str
    bytes: int
    data_files: tuple[str, ...]
    # How often the program ran it, and how many of those calls the recording holds.
    calls: int
    kept: int
    # Why it, or some of its calls, could not be recorded.
    problems: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[str, ...]:
        return self.name, *self.data_files

    @property
    def calls_file(self) -> str:
        return f"{self.name}.calls"


def is_recording(folder: Path) -> bool:
    return (folder / RECORDING).is_file()


def write_manifest(path: Path, entries: Sequence[Entry]) -> None:
    content = {"version": VERSION, "models": [asdict(entry) for entry in entries]}
    write_atomic(path, json.dumps(content, indent=2) + "\n")


def read_manifest(path: Path) -> list[Entry]:
    from pydantic import TypeAdapter  # slow to import, and `record` does without

    remedy = "Record the program again." if path.name == RECORDING else "Run calibrate again."
    try:
        content = json.loads(path.read_bytes())
        if content["version"] > VERSION:
            raise ModelError(f"{path.parent} is from a newer quantcli. Upgrade this one.")
        entries = TypeAdapter(list[Entry]).validate_python(content["models"])
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ModelError(f"{path} is damaged. {remedy}") from error
    if not entries or not all(is_inside(name) for entry in entries for name in entry.files):
        raise ModelError(f"{path} is damaged. {remedy}")
    return entries


def is_inside(name: str) -> bool:
    """Whether it leads to a place in the folder that it starts from."""
    path = PurePosixPath(name.replace("\\", "/"))
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts
