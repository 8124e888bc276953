"""Measuring a whole process, and writing down the results.

On Linux a child's peak memory starts at its parent's, so a script that measures imports only the
standard library and leaves all work with models to other processes.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

QUANTCLI = Path(sys.executable).with_name("quantcli")
# A result under the floor has its figures too.
KEEP = "--keep-failed"
_MAXRSS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10


@dataclass(frozen=True)
class Cost:
    """What a process took, imports included. A megabyte is 2**20 bytes."""

    seconds: float
    peak_mb: float
    private_mb: float | None
    """The peak without pages mapped from files, sampled 20 times a second; Linux only."""
    error: str | None


def measure(*command: object) -> Cost:
    """Run `command` to its end."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        samples: list[float] = []
        ended = threading.Event()
        threading.Thread(target=_sample, args=(process.pid, samples, ended), daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        ended.set()
        process.returncode = code = os.waitstatus_to_exitcode(status)
        log.seek(0)
        last_words = " ".join(log.read().decode(errors="replace").split())[-300:]
    is_measured = code == 0 or (code == 1 and KEEP in command)
    error = None if is_measured else f"exit code {code}: {last_words}"
    return Cost(seconds, usage.ru_maxrss / _MAXRSS_PER_MB, max(samples, default=None), error)


def _sample(pid: int, samples: list[float], ended: threading.Event) -> None:
    while not ended.wait(0.05):
        with suppress(OSError):
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            samples += [int(line.split()[1]) / 1024 for line in lines if line.startswith("RssAnon")]


def ask(module: str, *arguments: object) -> Any:
    """The JSON that another of these scripts prints."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def machine() -> str:
    """The hardware and the versions, in one line."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).split(": ")[1]
    packages = ", ".join(f"{name} {version(name)}" for name in ("quantcli", "onnxruntime"))
    return f"{processor}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}"


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [columns, ["---"] * len(columns), *rows]
    cells = ([str(cell).replace("|", "/") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def save(stem: Path, markdown: str, results: dict[str, Any]) -> None:
    """Write STEM.md and STEM.json."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(markdown + "\n")
    stem.with_suffix(".json").write_text(json.dumps({"version": 1} | results, indent=1) + "\n")
