import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from quantcli.system.threads import NO_TELEMETRY, SERIAL_BLAS

# On models this small, more threads only spin.
os.environ.update(NO_TELEMETRY | SERIAL_BLAS)

# Workers that share their cores spend a good part of them on spinning threads, so each takes its
# own share. Tests of threading name their number of threads.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def idle_machine(monkeypatch):
    """Tests run side by side, and must not depend on how long they wait for each other."""
    monkeypatch.setattr("quantcli.system.load._waited_by_thread", dict)


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    """No test asserts a speed, so the fewest pairs of runs will do."""
    monkeypatch.setattr("quantcli.evaluate.latency._MOST_SECONDS", 0)


def pytest_collection_finish():
    """The garbage collector need not walk the modules and the tests again and again."""
    gc.freeze()
    gc.set_threshold(20_000)
