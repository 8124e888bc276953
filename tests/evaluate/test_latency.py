"""The clock is scripted, so nothing here is timed."""

from itertools import chain, cycle, repeat
from types import SimpleNamespace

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

    def follow(self, batch, _):
        self.run(batch)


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


@pytest.mark.parametrize(
    ("after", "gated", "pairs"), [(5, False, 5), (20, False, 30), (5, True, 500)]
)
def test_timing_goes_past_its_share_only_for_a_warning_or_a_gate(monkeypatch, after, gated, pairs):
    clock = SimpleNamespace(perf_counter=chain([0], repeat(0.5)).__next__)
    monkeypatch.setattr("quantcli.evaluate.latency.time", clock)
    assert measure_latency(Scripted(10), Scripted(after), None, 0, gated).pairs == pairs
