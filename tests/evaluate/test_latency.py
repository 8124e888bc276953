"""The clock is scripted, so nothing here is timed."""

from itertools import chain, count, cycle, repeat
from types import SimpleNamespace

import pytest

import quantcli
from quantcli.config.schema import Config
from quantcli.evaluate.advice import slowness
from quantcli.evaluate.latency import measure_latency
from tests.decoders import export


class Scripted:
    threads, counts_cpu_time = 1, False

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


@pytest.mark.parametrize("busy", [False, True])
def test_where_threads_wait_for_a_core_it_goes_by_one_threads_cpu_time(tmp_path, monkeypatch, busy):
    waits = count(step=1000 * busy)
    monkeypatch.setattr("quantcli.system.load._waited_by_thread", lambda: {"1": next(waits)})
    monkeypatch.setattr("quantcli.system.load._seconds_of_others", count(step=1000).__next__)
    folder, text = export(tmp_path / "model", "model.onnx")
    report = quantcli.compare(folder, folder, text, threads=2).report
    for latency in (report.latency, report.generation.prefill, report.generation.decode):
        assert (latency.threads, "CPU time" in latency.note) == (1 if busy else 2, busy)
