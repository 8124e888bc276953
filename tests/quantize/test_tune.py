import numpy as np
import pytest

import quantcli
from quantcli.quantize.search.accuracy import AccuracySearch
from quantcli.quantize.search.levels import FLOAT
from quantcli.quantize.search.trials import Trials
from quantcli.system.seals import BLANK, write_sealed
from tests.nets import Net
from tests.quantize.runs import calibrated

TUNE = {"enabled": True}
METRIC = """
import numpy as np

def error(reference, candidate):
    return float(np.mean([np.abs(reference[x] - candidate[x]).mean() for x in reference]))
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Four layers, of which the third reads a small signal beside a large one that it cancels."""
    net = Net("tune")
    x = net.op("Tanh", net.dense(net.input("x", ["batch", 16, 32]), 32, 32))
    x = net.op("Tanh", net.dense(x, 32, 32))
    x = net.op("Add", x, net.op("Mul", net.input("hum", ["batch", 16, 1]), net.const(10.0)))
    weight = net.rng.normal(0, 0.2, (32, 32))
    x = net.op("MatMul", x, net.const(weight - weight.mean(0)), out="fragile[0]")
    net.output(net.dense(net.op("Tanh", x), 32, 8))
    return net.save(tmp_path_factory.mktemp("tune"))


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_the_one_fragile_layer_is_raised_and_the_config_reproduces_it(source, tmp_path, effort):
    gates = {"min_sqnr_db": 28}
    assert not calibrated(source, tmp_path, gates=gates, effort=effort).report.passed
    run = calibrated(source, tmp_path, gates=gates, effort=effort, tune=TUNE)
    tune = run.report.calibration.tune
    assert run.report.passed
    assert run.sqnr_db > 28
    assert (
        [x.name for x in tune.ranking if x.raised_to] == [tune.ranking[0].name] == ["/fragile[0]"]
    )
    again = calibrated(source, tmp_path, "again", config=tune.config_file)
    assert again.report.calibration.tune is None
    assert again.output.read_bytes() == run.output.read_bytes()


def test_a_gate_that_holds_needs_no_search(source, tmp_path):
    run = calibrated(source, tmp_path, gates={"min_sqnr_db": 3}, tune=TUNE)
    assert (run.report.calibration.tune.trials, run.report.kernels.integer_share) == (1, 1)


def test_gates_that_cannot_hold_fail_with_the_closest_result(source, tmp_path):
    write_sealed(tmp_path / "out.tuned.yaml", f"# An earlier model's. {BLANK}")
    earlier = (tmp_path / "out.tuned.yaml").read_text()
    run = calibrated(source, tmp_path, gates={"min_sqnr_db": 300}, tune=TUNE)
    assert (tmp_path / "out.tuned.yaml").read_text() == earlier
    assert not (run.report.passed or run.report.calibration.tune.met or run.output.exists())
    assert run.report.gates[0].value > 60


def test_the_time_limit_ends_the_search(source, tmp_path):
    tune = TUNE | {"time_limit": 1e-6}
    run = calibrated(source, tmp_path, gates={"min_sqnr_db": 28}, tune=tune)
    assert run.report.calibration.tune.timed_out
    assert run.report.calibration.tune.trials == 2


def test_it_aims_at_the_users_metric(source, tmp_path):
    (tmp_path / "metric.py").write_text(METRIC)
    gates = {"metrics": [{"function": f"{tmp_path}/metric.py:error", "max": 0.015}]}
    run = calibrated(source, tmp_path, gates=gates, tune=TUNE)
    assert run.report.passed
    assert run.report.calibration.tune.ranking[0].raised_to


def test_a_table_is_left_in_float_when_it_alone_fails_the_gate(tmp_path):
    net = Net("table")
    rows = net.op("Gather", net.const(net.rng.normal(size=(200, 32)), "table"), net.tokens(200))
    net.output(net.dense(rows, 32, 8))
    run = calibrated(net, tmp_path, gates={"min_sqnr_db": 60}, tune=TUNE)
    assert run.report.passed
    assert run.constants["table"].dtype == np.float32
    assert {x.name: x.raised_to for x in run.report.calibration.tune.ranking}["table"] == "float"


def test_a_gate_that_the_data_cannot_judge_is_refused(source, tmp_path):
    with pytest.raises(quantcli.DataError, match="no labels"):
        calibrated(source, tmp_path, gates={"max_accuracy_drop": 0.01}, tune=TUNE, effort="fast")


def test_an_answer_that_other_samples_do_not_confirm_is_not_met(source, tmp_path, monkeypatch):
    monkeypatch.setattr(AccuracySearch, "_is_confirmed", lambda *_, **__: False)
    run = calibrated(source, tmp_path, gates={"min_sqnr_db": 28}, tune=TUNE, effort="fast")
    assert not run.report.calibration.tune.met


@pytest.mark.parametrize("refitting_wins", [False, True])
def test_refitting_is_kept_only_if_it_is_no_worse(source, tmp_path, monkeypatch, refitting_wins):
    build, gains = Trials.build, AccuracySearch.gains_by_refitting

    def winner_in_float(trials, levels, thorough=False):
        if thorough == refitting_wins:
            levels = {x.layer.name: FLOAT for x in trials.plan.layers}
        return build(trials, levels, thorough)

    def rigged(search, levels):
        assert search.is_met(levels)
        with monkeypatch.context() as patch:
            patch.setattr(Trials, "build", winner_in_float)
            return gains(search, levels)

    monkeypatch.setattr(AccuracySearch, "gains_by_refitting", rigged)
    settings = {"gates": {"min_sqnr_db": 28}, "methods": {"sequential": True}}
    run = calibrated(source, tmp_path, tune=TUNE, **settings)
    assert run.report.passed
    assert run.methods["sequential"].kept == refitting_wins


def test_the_number_of_trials_does_not_grow_with_the_layers(tmp_path, monkeypatch):
    net, built = Net("deep"), []
    x = net.input("x", ["batch", 16, 8])
    for index in range(60):
        x = net.op(
            "Add", x, net.op("MatMul", x, net.random(8, 8, scale=2 if index == 37 else 0.01))
        )
    net.output(x)
    build = Trials.build
    monkeypatch.setattr(Trials, "build", lambda *given: built.append(1) or build(*given))
    run = calibrated(net, tmp_path, gates={"min_sqnr_db": 48}, tune=TUNE, effort="fast")
    # Its layers are too small to pay for their scales.
    assert [gate.measure for gate in run.report.gates if not gate.passed] == ["size_ratio"]
    assert len(built) < 55
    assert run.report.calibration.tune.ranking[0].name == run.report.calibration.layers[37].name
