"""`--tune` with a latency gate. The clock is replaced by a count of the slow layers."""

import numpy as np
import pytest

from quantcli.evaluate.record import LatencyRecord
from quantcli.graph.layers import weighted_layers
from quantcli.quantize.search.speed import SpeedSearch
from tests.nets import Net
from tests.quantize.runs import calibrated

TUNE = {"enabled": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    net = Net("speed")
    x = net.op("Relu", net.conv(net.image(), 4, 32))
    for index in range(2):
        weight = net.random(32, 1, 3, 3, scale=0.3)
        x = net.op("Conv", x, weight, group=32, pads=[1] * 4, out=f"depthwise{index}")
        x = net.op("Relu", net.conv(net.op("Relu", x), 32, 32))
    net.output(x)
    return net.save(tmp_path_factory.mktemp("speed"))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """On integers, a depthwise layer takes four times as long as in float, and others half."""

    def cost(search, levels):
        layers = weighted_layers(search._trials.build(levels))
        on_integers = [x for x in layers if x.name not in levels]
        return 1 + sum(3 if x.is_depthwise else -0.5 for x in on_integers) / len(layers)

    def timed(_, first, second):
        ratio = second / (first if isinstance(first, float) else 1)
        return LatencyRecord(before_ms=1, after_ms=ratio, ratio=ratio, spread=(ratio, ratio))

    monkeypatch.setattr(SpeedSearch, "_session", cost)
    monkeypatch.setattr(SpeedSearch, "_timed", timed)


def tuned(source, folder, **gates):
    return calibrated(source, folder, gates=gates, tune=TUNE, effort="fast", keep_failed=True)


def test_the_slow_layers_move_to_float_kernels_and_stay_small(source, tmp_path):
    run = tuned(source, tmp_path, max_latency_ratio=0.8)
    tune = run.report.calibration.tune
    assert tune.met and tune.latency_ratio == pytest.approx(0.7)
    assert tune.float_kernels == ("/depthwise0", "/depthwise1")
    assert run.kernels["QLinearConv"] == 3 and run.sqnr_db > 25
    assert all(x.size < 100 for x in run.constants.values() if x.dtype == np.float32)
    again = calibrated(source, tmp_path, "again", config=tune.config_file, keep_failed=True)
    assert again.output.read_bytes() == run.output.read_bytes()


def test_it_says_how_close_it_came(source, tmp_path):
    tune = tuned(source, tmp_path, max_latency_ratio=0.1).report.calibration.tune
    assert not tune.met and tune.latency_ratio == pytest.approx(0.7)


def test_it_works_together_with_a_drift_gate(source, tmp_path):
    plain = calibrated(source, tmp_path, "plain", effort="fast").sqnr_db
    run = tuned(source, tmp_path, max_latency_ratio=0.99, min_sqnr_db=plain + 3)
    assert run.sqnr_db > plain + 3
    assert run.report.calibration.tune.latency_ratio < 1.01


def test_it_keeps_the_integer_share_that_is_asked_for(source, tmp_path):
    run = tuned(source, tmp_path, max_latency_ratio=0.8, min_integer_share=0.999)
    assert run.report.kernels.integer_share == 1
