"""Threads: using several cores with the results of one, and the libraries' own settings."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from itertools import islice
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
# onnxruntime's official builds otherwise report to Microsoft, and leave a file in TMPDIR.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}

# BLAS adds in another order for each number of threads, which moves the rounding of weights.
SERIAL_BLAS = dict.fromkeys(
    ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


# A container's CPU time and its period, in version 2 and version 1 of Linux's control groups.
_CGROUP = Path("/sys/fs/cgroup")
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def cores() -> int:
    """The cores that this process may run on, or fewer under a container's quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in _QUOTAS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((_CGROUP / x).read_text() for x in files).split())
            count = min(count, -(-quota // period)) if quota > 0 else count
    return count


def ahead(items: Iterator[T]) -> Iterator[T]:
    """`items`, each made in another thread while the caller works on the last."""
    context = copy_context()

    def advance() -> list[T]:
        return list(islice(items, 1))

    with ThreadPoolExecutor(1) as worker:
        pending = worker.submit(context.run, advance)
        while made := pending.result():
            pending = worker.submit(context.run, advance)
            yield made.pop()


def mapped(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`map` in threads. An error or an interrupt cancels what has not started."""
    if workers <= 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
