"""With no gate set, a model that is bad or cannot be checked fails."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import quantcli
from quantcli.cli.main import main
from quantcli.runtime.states import states
from tests import tasks
from tests.decoders import export
from tests.nets import Net, describe

X = np.random.default_rng(0).standard_normal((64, 32)).astype("f4")
FOUR_BITS = {"bits": {"weights": 4, "activations": "float"}}


def scaled(**factors):
    """A model whose outputs are its input times these factors."""
    net = Net()
    x = net.input("x", ["batch", 32])
    net.output(*(net.op("Mul", x, net.const(factor), out=k) for k, factor in factors.items()))
    return net


@pytest.fixture
def compare(tmp_path):
    def call(factors, **gates):
        original = scaled(**dict.fromkeys(factors, 1.0)).save(tmp_path / "original")
        candidate = scaled(**factors).save(tmp_path / "candidate")
        return quantcli.compare(original, candidate, X, gates=gates).report

    return call


def failures(report):
    return [(gate.gate, gate.output) for gate in report.gates if not gate.passed]


@pytest.mark.parametrize(("factor", "passes"), [(1.09, True), (1.11, False), (np.inf, False)])
def test_without_a_task_it_is_at_20_db(compare, factor, passes):
    report = compare({"y": factor})
    assert (report.passed, bool(report.alerts)) == (passes, not passes)


def test_a_gate_replaces_it_only_for_the_outputs_that_it_judges(compare):
    poor = {"a": 1.2, "b": 1.2}
    assert failures(compare(poor, min_sqnr_db=12)) == []
    assert failures(compare(poor, outputs={"a": {"min_sqnr_db": 12}})) == [("floor", "b")]
    costs = {"max_size_ratio": 9, "max_latency_ratio": 1e9}
    assert failures(compare(poor, **costs)) == [("floor", "a"), ("floor", "b")]


def test_a_gate_that_accepts_ruin_gets_a_warning(compare):
    report = compare({"y": 2.0}, max_abs_error=100)
    assert report.passed and "far under: y is at 0.0 dB" in report.warnings[0]


def test_a_metric_replaces_it_only_where_its_output_is_known(compare, tmp_path):
    (tmp_path / "f.py").write_text("def f(a, b):\n    return 1\n")
    metric, poor = {"function": f"{tmp_path}/f.py:f", "min": 0}, {"a": 1.2, "b": 1.0}
    assert not compare(poor, metrics=[metric]).passed
    assert compare(poor, metrics=[metric | {"output": "a"}]).passed
    assert compare({"a": 1.2}, metrics=[metric]).passed


def test_only_a_baseline_that_passed_replaces_it(compare, tmp_path):
    for gates in ({}, {"min_sqnr_db": 12}):
        (tmp_path / "base.json").write_text(compare({"y": 1.2}, **gates).model_dump_json())
        assert compare({"y": 1.2}, baseline=tmp_path / "base.json").passed == bool(gates)


def test_ids_are_judged_beside_floats_that_a_gate_accepts(tmp_path):
    net = tasks.regressor()
    fine = net.op("Mul", net.graph.output[0].name, net.const(1000.0))
    net.output(net.op("Cast", fine, to=onnx.TensorProto.INT64, out="bucket"))
    result = quantcli.calibrate(
        net.save(tmp_path), X, tmp_path / "q.onnx", bits=8, gates={"min_sqnr_db": 20}
    )
    assert failures(result.report) == [("floor", "bucket")] and result.output is None


@pytest.mark.parametrize("name", ["hand_present", "past_tense", "state_out"])
def test_an_output_that_no_input_takes_back_is_no_state(compare, name):
    assert failures(compare({"y": 1.0, name: -1.0}, min_sqnr_db=40)) == [("min_sqnr_db", name)]


@pytest.mark.parametrize(("width", "found"), [(32, {"state_out"}), (5, set())])
def test_a_state_has_to_fit_its_input(width, found):
    net = scaled(y=1.0, state_out=1.0)
    net.input("state_in", ["batch", width])
    assert states(net.ir()) == found


def test_a_ruined_state_that_was_not_fed_back_fails(tmp_path):
    paths = []
    for factor in (1.0, -1.0):
        net = scaled(y=1.0, state_out=factor)
        net.input("state_in", ["batch", 32])
        paths.append(net.save(tmp_path / str(factor)))
    report = quantcli.compare(*paths, {"x": X, "state_in": X[::-1]}).report
    assert failures(report) == [("floor", "state_out")]


def test_an_output_whose_length_keeps_changing_fails(tmp_path):
    net = Net()
    z = net.op("Reshape", net.dense(net.input("x", ["batch", 32]), 32, 512), net.const([-1]))
    net.op("Compress", z, net.op("Greater", z, net.const(0.0)), out="y")
    net.graph.output.append(describe("y", ["length"]))
    result = quantcli.calibrate(net.save(tmp_path), X, tmp_path / "q.onnx", effort="fast")
    assert result.output is None and "a typical sample of y is at 0.0 dB" in result.report.alerts[0]


def test_a_result_that_is_larger_fails_whatever_the_gates(tmp_path):
    net = Net()
    weights = net.const(1 + net.rng.normal(0, 0.1, (16, 1, 1, 1)))
    net.output(net.op("Conv", net.image(16), weights, group=16))
    source, gates = net.save(tmp_path), {"max_size_ratio": 9, "min_sqnr_db": 10}
    report = quantcli.calibrate(source, tmp_path / "calib", tmp_path / "q.onnx", gates=gates).report
    assert report.size_ratio > 1 and not report.written and "larger than" in report.alerts[0]


def unlike_channels():
    """Gains that differ a thousandfold, which one dynamic scale cannot span."""
    net, gains = Net(), np.where(np.arange(64) % 16, 1.0, 1000.0)
    x = net.op("LayerNormalization", net.input("x", ["batch", 64]), net.const(gains))
    net.output(net.op("MatMul", x, net.const(net.rng.normal(size=(64, 64)) / gains[:, None])))
    return net


def test_made_up_inputs_catch_ruin(tmp_path):
    source = unlike_channels().save(tmp_path)
    result = quantcli.calibrate(source, None, tmp_path / "q.onnx", activation_scales="dynamic")
    assert result.output is None and "Give --data" in result.report.alerts[0]


def test_made_up_inputs_see_through_an_offset_of_the_logits(tmp_path):
    net = unlike_channels()
    net.output(net.op("Sub", net.graph.output.pop().name, net.const(100.0), out="logits"))
    source = net.save(tmp_path)
    report = quantcli.calibrate(
        source, None, tmp_path / "q.onnx", activation_scales="dynamic"
    ).report
    assert report.drift.outputs[0].sqnr_db > 20 and not report.passed


@pytest.mark.parametrize("last", [None, "Softmax", "Sigmoid"])
def test_made_up_inputs_pass_a_sound_model_of_four_bits(tmp_path, last):
    net = Net()
    x = net.dense(net.op("Relu", net.dense(net.input("x", ["batch", 256]), 256, 256)), 256, 32)
    x = net.op("Sub", net.op("Mul", x, net.const(4.0)), net.const(20.0))
    net.output(net.op(last, x) if last else x)
    report = quantcli.calibrate(net.save(tmp_path), None, tmp_path / "q.onnx", **FOUR_BITS).report
    assert report.written and not report.alerts and report.thin_evidence


def test_made_up_inputs_that_move_no_output_check_nothing(tmp_path):
    net = Net()
    x = net.dense(net.input("x", ["batch", 256]), 256, 32)
    net.output(net.op("Relu", net.op("Sub", x, net.const(100.0))))
    report = quantcli.calibrate(net.save(tmp_path), None, tmp_path / "q.onnx", **FOUR_BITS).report
    assert not report.written and "the same for all made-up inputs" in report.alerts[0]


def test_graphs_that_work_together_are_compared_on_made_up_inputs(tmp_path):
    folder, _ = export(tmp_path / "model", "encoder_model.onnx", "decoder_model_merged.onnx")
    report = quantcli.calibrate(folder, None, tmp_path / "small", **FOUR_BITS).report
    (logits,) = report.drift.outputs
    assert report.passed and report.drift.is_made_up and 5 < logits.logit_sqnr_db < 40


def test_angles_stay_in_float(tmp_path):
    net = Net()
    angles = net.op("MatMul", net.input("x", ["batch", 32]), net.random(32, 64, scale=100))
    net.output(net.dense(net.op("Sin", net.op("Mul", angles, net.const(2.0))), 64, 64))
    report = quantcli.calibrate(net.save(tmp_path), X, tmp_path / "q.onnx").report
    assert report.passed and "angles" in report.calibration.left_in_float[0].reason


def test_a_layer_that_is_more_than_an_angle_is_quantized(tmp_path):
    net = Net()
    hidden = net.dense(net.input("x", ["batch", 32]), 32, 256)
    wave = net.op("Sin", net.op("Mul", hidden, net.const(0.5)))
    snake = net.op("Add", hidden, net.op("Mul", wave, wave))
    net.output(net.dense(snake, 256, 32))
    report = quantcli.calibrate(net.save(tmp_path), X, tmp_path / "q.onnx").report
    assert report.passed and report.size_ratio < 0.35
    assert not [left for left in report.calibration.left_in_float if "angles" in left.reason]


def test_a_batch_fails_it_in_junit_and_its_earlier_steps_take_the_jobs_gates(tmp_path):
    tasks.regressor().save(tmp_path)
    (tmp_path / "j.yaml").write_text("""
        defaults:
          model: model.onnx
          data: calib
          steps: [{command: calibrate, config: {threshold: 0.5}}, fuse]
        jobs: [{name: plain}, {name: lenient, config: {gates: {min_sqnr_db: 1}}}]
    """)
    out = tmp_path / "out"
    result = CliRunner().invoke(main, ["batch", str(tmp_path / "j.yaml"), "-o", str(out)])
    assert result.exit_code == 1 and (out / "junit.xml").read_text().count("<failure") == 1
    assert [path.parent.name for path in out.glob("*/model.onnx")] == ["lenient"]
