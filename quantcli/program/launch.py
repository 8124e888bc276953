"""Starting a program with our code inside it, and passing signals on to it."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from quantcli.program import inside
from quantcli.system.errors import InputError

SIGNALLED = 128
_BOOT = Path(inside.__file__).with_name("boot")
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# A process that prints the number of each signal that it gets, until its input is closed.
_WITNESS = """
import os, signal, sys
numbers = list(map(int, sys.argv[1:]))
for number in numbers:
    signal.signal(number, lambda caught, _: os.write(1, bytes([caught])))
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
sys.stdin.read()
"""
_WITNESS_SECONDS = 0.2


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise InputError("There is no program to run. Give it after --, as in -- python app.py.")
    if shutil.which(command[0]) is None:
        hint = f"Try: python {command[0]}" if command[0].endswith(".py") else "Check its name."
        raise InputError(f"{command[0]} is not a program that can be started. {hint}")


def environment_for(shared: Path, **settings: Any) -> dict[str, str]:
    """That of a program which reports to the empty folder `shared`."""
    (shared / inside.NO_FAULT).touch()
    path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
    encoded = json.dumps({"folder": str(shared.absolute()), **settings})
    return {**os.environ, "PYTHONPATH": path, inside.SETTINGS: encoded}


def fault_in(shared: Path) -> str | None:
    """What went wrong with our code inside the program, if anything did."""
    if (shared / inside.NO_FAULT).exists():
        return None
    names = (path.name.removeprefix(inside.FAULT) for path in shared.glob(f"{inside.FAULT}*"))
    return next(names, "the program removed its working folder")


def why_no_model(shared: Path) -> str:
    """For a program that was seen to load none."""
    if not (shared / inside.PYTHON_STARTED).exists():
        return (
            "no Python process was seen to start. It has to be a Python program that heeds "
            "PYTHONPATH, which -I, -E, -S, sudo and containers do not."
        )
    if not (shared / inside.RUNTIME_IMPORTED).exists():
        return (
            "the program never imported onnxruntime. Only its Python package can be watched, and "
            "not a copy inside another library, as in sherpa-onnx or onnxruntime-genai."
        )
    return "the program imported onnxruntime, but loaded no model. Check its arguments."


def ending(code: int) -> str:
    """How a process ended that did not succeed."""
    return f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def run_in_our_place(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run it with our streams and our signals. The code is negative if a signal ended it."""
    started: list[subprocess.Popen[bytes]] = []
    with _passing_signals_to(started) as early:
        try:
            started.append(subprocess.Popen(command, env=environment, close_fds=False))
        except OSError as error:
            raise InputError(f"Cannot start {command[0]}: {error.strerror}.") from error
        for number in early:
            started[0].send_signal(number)
        return started[0].wait()


@contextmanager
def _passing_signals_to(started: Sequence["subprocess.Popen[bytes]"]) -> Iterator[list[int]]:
    """Yields those that come before the program has started.

    Ctrl-C goes to the whole process group, and must not reach the program a second time. Nothing
    in a signal says whether it was for the group, so a witness in the group is asked.
    """
    early: list[int] = []
    with ExitStack() as stack:
        if sys.platform == "win32":  # where only Ctrl-C can be caught, and every process gets it
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: 0))
            yield early
            return
        known = (getattr(signal, name) for name in _PASSED_ON)
        numbers = [number for number in known if signal.getsignal(number) != signal.SIG_IGN]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            command = [sys.executable, "-I", "-S", "-c", _WITNESS, *(f"{x:d}" for x in numbers)]
            witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(witness)

            def pass_on(number: int, _: object) -> None:
                if not started:
                    early.append(number)
                elif not _has_seen(witness, number):
                    started[0].send_signal(number)

            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield early


def _has_seen(witness: "subprocess.Popen[bytes]", number: int) -> bool:
    assert witness.stdout is not None
    ready, _, _ = select.select([witness.stdout], [], [], _WITNESS_SECONDS)
    return bool(ready) and os.read(witness.stdout.fileno(), 1) == bytes([number])
