"""`--tune` with a latency gate.

Every model is really built, loaded and run. Only the clock is replaced: a run takes as long as the
kernels that onnxruntime chose for it would take on an imagined processor.
"""

import onnx
import onnxruntime as ort
import pytest

from quantcli.runtime import session
from tests.nets import Net
from tests.quantize.runs import calibrated

TUNE = {"enabled": True}
# On integers, a depthwise layer takes four times as long as in float, and the others half as long.
SECONDS = {("QLinearConv", True): 4.0, ("QLinearConv", False): 0.5}
FLOAT_SECONDS, BEST_RATIO = 1.0, (3 * 0.5 + 2) / 5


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
def clock(monkeypatch, tmp_path):
    load, run = ort.InferenceSession, session.Session.run

    def loading(content, options, **others):
        options.graph_optimization_level = min(
            options.graph_optimization_level,
            ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
            key=int,
        )
        path = options.optimized_model_filepath or str(tmp_path / "executed.onnx")
        options.optimized_model_filepath = path
        loaded = load(content, options, **others)
        nodes = onnx.load(path, load_external_data=False).graph.node
        loaded.seconds = sum(map(seconds_of, nodes))
        return loaded

    def running(self, *arguments):
        outputs = run(self, *arguments)
        self.last_seconds = self._session.seconds
        return outputs

    monkeypatch.setattr(ort, "InferenceSession", loading)
    monkeypatch.setattr(session.Session, "run", running)
    monkeypatch.setattr("quantcli.evaluate.latency._MOST_PAIRS", 5)


def seconds_of(node):
    is_depthwise = any(x.name == "group" and x.i > 1 for x in node.attribute)
    usual = FLOAT_SECONDS if node.op_type in ("Conv", "FusedConv") else 0
    return SECONDS.get((node.op_type, is_depthwise), usual)


def tuned(source, folder, **gates):
    return calibrated(source, folder, gates=gates, tune=TUNE, effort="fast", keep_failed=True)


def test_the_slow_layers_move_to_float_kernels_and_stay_small(source, tmp_path):
    run = tuned(source, tmp_path, max_latency_ratio=0.8)
    tune = run.report.calibration.tune
    assert run.report.passed and run.report.latency.ratio == pytest.approx(BEST_RATIO)
    assert tune.met and tune.latency_ratio == pytest.approx(BEST_RATIO)
    assert tune.float_kernels == ("/depthwise0", "/depthwise1")
    assert run.kernels["QLinearConv"] == 3 and run.sqnr_db > 25
    assert all(x.size < 100 for x in run.constants.values() if x.dtype == "float32")
    again = calibrated(source, tmp_path, "again", config=tune.config_file, keep_failed=True)
    assert again.output.read_bytes() == run.output.read_bytes()


def test_it_says_how_close_it_came(source, tmp_path):
    report = tuned(source, tmp_path, max_latency_ratio=0.1).report
    assert report.calibration.tune.conflict == ("max_latency_ratio",)
    assert not report.passed and report.latency.ratio == pytest.approx(BEST_RATIO)


def test_drift_size_and_time_are_met_together(source, tmp_path):
    plain = calibrated(source, tmp_path, "plain", effort="fast")
    gates = {"min_sqnr_db": plain.sqnr_db + 3, "max_size_ratio": plain.report.size_ratio}
    run = tuned(source, tmp_path, max_latency_ratio=1.1, **gates)
    assert plain.report.latency.ratio > 1.1
    assert run.report.passed and run.sqnr_db > plain.sqnr_db + 3


def test_an_integer_share_that_rules_the_gain_out_is_named(source, tmp_path):
    run = tuned(source, tmp_path, max_latency_ratio=0.8, min_integer_share=0.999)
    assert run.report.kernels.integer_share == 1
    assert set(run.report.calibration.tune.conflict) == {"max_latency_ratio", "min_integer_share"}
