"""The clock is scripted, so nothing here is timed."""

from itertools import cycle

import pytest

from quantcli.config.schema import Config
from quantcli.evaluate.advice import slowness
from quantcli.evaluate.latency import measure_latency


class Scripted:
    threads = 1

    def __init__(self, *milliseconds):
        self.seconds, self._times = [], cycle(milliseconds)

    def run(self, _):
        self.seconds.append(next(self._times) / 1000)


@pytest.mark.parametrize(
    ("before", "after", "ratio", "warned"),
    [
        ([10], [5], 0.5, False),
        ([10], [12], 1.2, True),
        ([0.1], [0.2], 2, False),
        ([10], [9, 11, 13], 1.1, False),
    ],
)
def test_only_a_clearly_slower_model_of_some_size_is_warned_of(before, after, ratio, warned):
    latency = measure_latency(Scripted(*before), Scripted(*after), None, elapsed=0)
    assert (
        latency.ratio == pytest.approx(ratio)
        and latency.spread[0] <= latency.ratio <= latency.spread[1]
    )
    assert ["--max-latency" in text for text in slowness(latency, "calibrate", Config())] == [
        True
    ] * warned


def test_long_runs_that_measured_the_drift_are_not_repeated():
    sessions = Scripted(200), Scripted(100)
    for session in sessions * 8:
        session.run(None)
    assert measure_latency(*sessions, None, elapsed=100).pairs == 7
    assert len(sessions[0].seconds) == 8
