"""Whether other programs keep this one's threads from running."""

import time
from contextlib import suppress
from pathlib import Path

# Up to this share of waiting, two models that are timed in turns keep their ratio to a few percent.
_BUSY_SHARE = 0.15


class Load:
    """From its creation on. Only Linux says how long a thread has waited for a core."""

    def __init__(self) -> None:
        self._started, self._waited = time.perf_counter(), _waited_by_thread()

    def is_busy(self) -> bool:
        waited = sum(x - self._waited.get(thread, 0) for thread, x in _waited_by_thread().items())
        return waited > _BUSY_SHARE * (time.perf_counter() - self._started)


def _waited_by_thread() -> dict[str, float]:
    found = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            found[path.parent.name] = int(path.read_bytes().split()[1]) / 1e9
    return found
