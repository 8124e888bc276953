import numpy as np
import pytest

import quantcli
from quantcli.quantize.allocate import harm
from quantcli.quantize.allocate.trials import Trials
from quantcli.quantize.methods.sequential import Sequential
from quantcli.system.seals import BLANK, write_sealed
from tests.nets import Net
from tests.quantize.runs import calibrated

TUNE = {"enabled": True}
# Wide enough for integer kernels to pay.
WIDTH = 128
METRIC = """
import numpy as np

def error(reference, candidate):
    return float(np.mean([np.abs(reference[x] - candidate[x]).mean() for x in reference]))
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Four layers, of which the third reads a small signal beside a large one that it cancels."""
    net = Net("tune")
    x = net.op("Tanh", net.dense(net.input("x", ["batch", 16, WIDTH]), WIDTH, WIDTH))
    x = net.op("Tanh", net.dense(x, WIDTH, WIDTH))
    x = net.op("Add", x, net.op("Mul", net.input("hum", ["batch", 16, 1]), net.const(10.0)))
    weight = net.rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH))
    x = net.op("MatMul", x, net.const(weight - weight.mean(0)), out="fragile[0]")
    net.output(net.dense(net.op("Tanh", x), WIDTH, WIDTH))
    return net.save(tmp_path_factory.mktemp("tune"))


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_the_one_fragile_layer_is_raised_and_the_config_reproduces_it(source, tmp_path, effort):
    gates = {"min_sqnr_db": 28}
    assert not calibrated(
        source, tmp_path, gates=gates, effort=effort, float_layers=False
    ).report.passed
    run = calibrated(source, tmp_path, gates=gates, effort=effort, tune=TUNE)
    tune = run.report.calibration.tune
    assert run.report.passed
    assert run.sqnr_db > 28
    assert list(run.changed) == [tune.ranking[0].name] == ["/fragile[0]"]
    assert "too much harm" in run.changed["/fragile[0]"].reason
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
    assert run.report.calibration.tune.conflict == ("min_sqnr_db",)


@pytest.mark.parametrize(
    ("gates", "conflict"),
    [
        ({"min_sqnr_db": 70, "max_size_ratio": 0.5, "min_cosine": 0.5}, "max_size_ratio"),
        ({"min_sqnr_db": 28, "max_size_ratio": 0.99, "min_integer_share": 1}, "min_integer_share"),
    ],
)
def test_a_failure_names_the_gates_that_conflict_and_no_other(source, tmp_path, gates, conflict):
    report = calibrated(source, tmp_path, gates=gates, tune=TUNE, effort="fast").report
    assert not report.calibration.tune.met
    assert report.calibration.tune.conflict == ("min_sqnr_db", conflict)
    assert any(f"min_sqnr_db and {conflict} conflict" in text for text in report.warnings)


def test_weights_get_four_bits_only_if_the_size_needs_it_and_the_config_names_no_width(tmp_path):
    net = Net("wide")
    x = net.op("Tanh", net.dense(net.input("x", ["batch", 16, 128]), 128, 128))
    quiet = net.op("Mul", net.op("Tanh", net.dense(x, 128, 128)), net.const(0.01))
    net.output(net.op("Add", x, quiet))
    settings = {"gates": {"min_sqnr_db": 30, "max_size_ratio": 0.24}, "tune": TUNE}
    run = calibrated(net, tmp_path, **settings)
    assert run.report.passed and run.sqnr_db > 30
    assert [x.weight.dtype for x in run.report.calibration.layers] == ["int8", "uint4"]
    named = calibrated(run.source, tmp_path, "named", bits=8, **settings)
    assert named.report.calibration.tune.conflict == ("max_size_ratio",)


def test_a_width_that_an_override_gives_stands(source, tmp_path):
    overrides = [{"match": "/fragile*", "bits": 8}]
    settings = {"gates": {"min_sqnr_db": 28}, "effort": "fast", "overrides": overrides}
    run = calibrated(source, tmp_path, tune=TUNE, **settings)
    assert not run.report.passed and "/fragile[0]" not in run.changed


def test_it_is_not_met_if_the_result_fails_on_other_samples(source, tmp_path):
    rng = np.random.default_rng(0)
    louder = {"x": rng.normal(0, 5, (32, 16, WIDTH)), "hum": rng.normal(size=(32, 16, 1))}
    settings = {"gates": {"min_sqnr_db": 28}, "effort": "fast", "eval_data": louder}
    report = calibrated(source, tmp_path, tune=TUNE, **settings).report
    assert not (report.passed or report.calibration.tune.met or report.calibration.tune.conflict)
    assert any("not on new ones" in text for text in report.warnings)


def test_the_time_limit_ends_the_search(source, tmp_path):
    tune = TUNE | {"time_limit": 1e-6}
    run = calibrated(source, tmp_path, gates={"min_sqnr_db": 28}, tune=tune, effort="fast")
    assert run.report.calibration.tune.timed_out
    assert run.report.calibration.tune.trials == 2 and run.report.passed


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


@pytest.mark.parametrize("spoils", [False, True])
def test_refitting_is_kept_only_if_it_is_no_worse(source, tmp_path, monkeypatch, spoils):
    if spoils:
        monkeypatch.setattr(Sequential, "refit", lambda _, problem: problem.matrix * 1.1)
    settings = {"gates": {"min_sqnr_db": 28}, "methods": {"sequential": True, "rounding": False}}
    run = calibrated(source, tmp_path, tune=TUNE, **settings)
    assert run.report.passed
    assert run.methods["sequential"].kept != spoils


def test_the_numbers_of_probes_and_trials_do_not_grow_with_the_layers(tmp_path, monkeypatch):
    net, built, probed = Net("deep"), [], []
    x = net.input("x", ["batch", 16, 8])
    for index in range(60):
        x = net.op(
            "Add", x, net.op("MatMul", x, net.random(8, 8, scale=2 if index == 37 else 0.01))
        )
    net.output(x)
    build, measure = Trials.build, harm._harm
    monkeypatch.setattr(Trials, "build", lambda *given: built.append(1) or build(*given))
    monkeypatch.setattr(harm, "_harm", lambda *given: probed.append(1) or measure(*given))
    monkeypatch.setattr(harm, "_MOST_PROBES", 60)
    run = calibrated(net, tmp_path, gates={"min_sqnr_db": 48}, tune=TUNE, effort="fast")
    # Its layers are too small to pay for their scales.
    assert [gate.measure for gate in run.report.gates if not gate.passed] == ["size_ratio"]
    assert len(built) < 12 and len(probed) <= 60
    assert run.report.calibration.tune.ranking[0].name == run.report.calibration.regions[37].name
