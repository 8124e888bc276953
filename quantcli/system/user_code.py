"""Running a function that the user names as `file.py:function`."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from quantcli.system.errors import InputError, did_you_mean

# The current folder that each file's code has moved to, if it has.
_FOLDERS: dict[Path, Path] = {}


def parse_reference(reference: str) -> tuple[Path, str] | None:
    """The file and the function, if `reference` has the form `file.py:function`."""
    file, _, name = reference.rpartition(":")
    return (Path(file), name) if file.endswith(".py") and name.isidentifier() else None


def load_function(reference: str, error_type: type[InputError] = InputError) -> Callable[..., Any]:
    """Import the file and return the function. Call it inside `running(reference)`."""
    parsed = parse_reference(reference)
    if parsed is None:
        raise error_type(f"{reference!r} does not name a function. Write it as file.py:function.")
    path, name = parsed
    if not path.is_file():
        raise error_type(f"{path} does not exist. Check the path in {reference!r}.")
    # A name of its own, so that a file called json.py shadows nothing.
    module_name = "_quantcli_user_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(module_name, file := path.absolute())
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    _FOLDERS.pop(file, None)
    with running(reference, error_type):
        # Not the spec's loader, which would leave a __pycache__ among the user's data.
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if callable(value)]
        raise error_type(f"{path} has no function {name!r}.{did_you_mean(name, defined)}")
    return function


@contextmanager
def running(reference: str, error_type: type[InputError] = InputError) -> Iterator[None]:
    """Run user code: it can import its neighbours, prints to stderr, and its faults are input.

    If it changes the current folder, it does so for itself alone, and no output moves.
    """
    path = Path(reference.rpartition(":")[0])
    file, folder, ours = path.absolute(), str(path.resolve().parent), Path.cwd()
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr), chdir(_FOLDERS.get(file, ours)):
            yield
            if Path.cwd() != ours:
                _FOLDERS[file] = Path.cwd()
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(file)]
        raise error_type(
            f"{path}{lines[-1] if lines else ''}: {type(error).__name__}: {error}. "
            f"Mend {reference}."
        ) from error
    finally:
        if folder in sys.path:
            sys.path.remove(folder)
