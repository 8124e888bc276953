"""Whether other programs keep this one's threads from running."""

import os
import time
from contextlib import suppress
from pathlib import Path

# Up to this share of waiting, two models that are timed in turns keep their ratio to a few percent.
_BUSY_SHARE = 0.15
# The machine's CPU time is counted in ticks, and is off by up to a few of them.
_TICKS_SECONDS = 0.03


class Load:
    """From its creation on. Only Linux says how long a thread has waited for a core."""

    def __init__(self) -> None:
        self._started, self._waited = time.perf_counter(), _waited_by_thread()
        self._others = _seconds_of_others()

    def is_busy(self) -> bool:
        """Our own threads also wait for each other now and then, on an idle machine too."""
        elapsed = time.perf_counter() - self._started
        waited = sum(x - self._waited.get(thread, 0) for thread, x in _waited_by_thread().items())
        others = _seconds_of_others() - self._others
        return waited > _BUSY_SHARE * elapsed and others > _BUSY_SHARE * elapsed + _TICKS_SECONDS


def _seconds_of_others() -> float:
    """The CPU time of the whole machine, less this process's."""
    with suppress(OSError):
        user, nice, system = map(int, Path("/proc/stat").read_bytes().split()[1:4])
        return (user + nice + system) / os.sysconf("SC_CLK_TCK") - time.process_time()
    return 0.0


def _waited_by_thread() -> dict[str, float]:
    found = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            found[path.parent.name] = int(path.read_bytes().split()[1]) / 1e9
    return found
