import json
import weakref

import numpy as np
import onnx_ir as ir
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from quantcli import ConfigError, InputError, ModelError, QuantcliError
from quantcli.api.deliver import deliver
from quantcli.api.opening import open_job
from quantcli.config.resolve import resolve
from quantcli.evaluate import measure
from quantcli.evaluate.job import Draft, Output
from quantcli.evaluate.record import Verdict
from quantcli.model import runner
from quantcli.model.layout import WHOLE
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Session
from tests.nets import Net, run

X = np.random.default_rng(0).standard_normal((16, 4)).astype(np.float32)
BATCHES = [Batch({"x": X}, 16, "the batch")]


def scaling(factor):
    net = Net()
    net.output(net.op("Mul", net.input("x", ["batch", 4]), net.const(factor), out="y"))
    return net


def opened(command, model, config, output=None, **options):
    outputs = {WHOLE: Output(output, output)} if output else {}
    return open_job(command, model, {WHOLE: model}, outputs, config, **options)


@pytest.fixture
def delivering(tmp_path):
    """Deliver x * factor as the result for a model that computes x * 1."""
    original = scaling(1.0)
    original.model.doc_string = "which no result is larger than " * 8
    model = original.save(tmp_path / "in")

    def call(
        factor,
        batches=BATCHES,
        origin="data",
        gates=None,
        keep_failed=False,
        dry_run=False,
        **fields,
    ):
        candidate = factor if isinstance(factor, ir.Model) else scaling(factor).ir()
        config = resolve(None, "calibrate", gates=gates, threads=1)
        output = tmp_path / "out" / "q.onnx"
        with opened("calibrate", model, config, output) as job:
            return deliver(
                job,
                Draft({WHOLE: candidate}, batches, origin, **fields),
                keep_failed=keep_failed,
                dry_run=dry_run,
            )

    return call


def test_a_result_that_holds_its_gates_is_written(delivering, tmp_path):
    result = delivering(1.01, gates={"min_sqnr_db": 39})
    assert result.passed and result.report.warnings == ()
    assert result.report.drift.outputs[0].sqnr_db == pytest.approx(40, abs=0.01)
    assert result.report.candidate.bytes == result.output.stat().st_size
    np.testing.assert_allclose(run(result.output, [{"x": X}])[0]["y"], 1.01 * X, rtol=1e-6)
    assert list((tmp_path / "out").iterdir()) == [result.output]


def test_a_failed_gate_leaves_the_earlier_output_unless_it_is_kept(delivering):
    path = delivering(1.0).output
    earlier = path.read_bytes()
    failed = delivering(1.5, gates={"min_sqnr_db": 20})
    assert not failed.passed and failed.output is None and path.read_bytes() == earlier
    kept = delivering(1.5, gates={"min_sqnr_db": 20}, keep_failed=True)
    assert not kept.passed and kept.output == path and path.read_bytes() != earlier


def test_a_dry_run_and_a_callers_verdict_write_nothing(delivering, tmp_path):
    assert delivering(1.0, dry_run=True).passed
    assert not delivering(1.0, verdicts=[Verdict(gate="equal", passed=False)]).passed
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_bad_result_fails_without_a_gate(delivering):
    report = delivering(1.5).report
    assert not (report.passed or report.written)
    assert "6.0 dB" in report.alerts[0] and report.alerts[0] in report.warnings


def test_nan_fails_without_a_gate_and_the_json_stays_strict(delivering):
    result = delivering(np.nan)
    assert result.output is None and result.report.gates[0].gate == "finite_outputs"
    parsed = json.loads(result.report.model_dump_json(), parse_constant=pytest.fail)
    assert parsed["drift"]["outputs"][0]["sqnr_db"] is None


def test_calibration_data_and_no_data_are_said_to_be_so(delivering):
    assert "calibration data" in delivering(1.0, origin="calibration").report.warnings[0]
    assert "NOT CHECKED" in delivering(1.0, batches=()).report.alerts[0]


def test_a_result_that_does_not_run_is_our_fault_unless_the_original_fails_too(delivering):
    with pytest.raises(QuantcliError, match="original runs") as caught:
        delivering(np.ones((3, 4)))
    assert caught.value.exit_code == 3
    with pytest.raises(ModelError, match="bad batch"):
        delivering(1.0, [Batch({"x": X[:, :3]}, 16, "bad batch")])


@pytest.fixture
def alive(monkeypatch):
    """How many sessions were alive just after each was loaded."""
    sessions, counts = weakref.WeakSet(), []

    def counted(*arguments, **options):
        sessions.add(session := Session(*arguments, **options))
        counts.append(len(sessions))
        return session

    monkeypatch.setattr(measure, "Session", counted)
    monkeypatch.setattr(runner, "Session", counted)
    monkeypatch.setattr(measure, "_LARGE_BYTES", 0)
    monkeypatch.setattr(measure, "_PACKED_BELOW_BYTES", 0)
    return counts


def test_each_large_model_is_loaded_once_and_alone(delivering, alive):
    report = delivering(1.1).report
    assert report.drift.outputs[0].sqnr_db == pytest.approx(20, abs=0.01)
    assert report.latency is None and "--max-latency" in report.untimed
    assert alive == [1, 1]


def test_a_middling_model_comes_back_to_be_timed_in_pairs(delivering, alive, monkeypatch):
    monkeypatch.setattr(measure, "_PACKED_BELOW_BYTES", 1 << 30)
    latency = delivering(1.1).report.latency
    assert alive == [1, 1, 2] and latency.pairs >= 5 and not latency.note


def test_outputs_that_outweigh_the_model_are_not_kept(delivering, alive, monkeypatch):
    monkeypatch.setattr(measure, "_SPOOLED_BELOW_BYTES", 0)
    assert delivering(1.1, BATCHES * 3).report.drift.samples == 48
    assert alive == [1, 2]


def test_without_drift_the_original_is_only_timed(delivering, alive, monkeypatch):
    monkeypatch.setattr(measure, "_PACKED_BELOW_BYTES", 1 << 30)
    report = delivering(1.1, measure_drift=False).report
    assert report.drift is None and report.latency.ratio > 0 and alive == [1, 1, 2]
    assert delivering(1.0, runnable=False).output is None and alive == [1, 1, 2]


def test_a_latency_gate_times_both_models(delivering):
    report = delivering(1.0, gates={"max_latency_ratio": 1e9}).report
    assert report.passed and report.gates[0].value == report.latency.ratio > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"provider": "NoSuch"}, "which has CPUExecutionProvider"),
        ({"gates": {"outputs": {"Y": {"min_sqnr_db": 1}}}}, "Did you mean 'y'"),
        ({"gates": {"tolerance": {"sqnr_db": 1}}}, "without a baseline"),
        ({"gates": {"baseline": "missing.json"}}, "Cannot read the baseline"),
    ],
)
def test_a_bad_request_is_refused_before_the_work(tmp_path, settings, message):
    config = resolve(None, "compare", **settings)
    model = scaling(1.0).save(tmp_path)
    with pytest.raises(ConfigError, match=message), opened("compare", model, config):
        pytest.fail("the work started")


@pytest.mark.parametrize("data", ["calib", "calib/000.npz"])
def test_the_output_cannot_replace_the_data(tmp_path, data):
    model, output = scaling(1.0).save(tmp_path), tmp_path / "calib" / "000.npz"
    opening = opened("fuse", model, resolve(None, "fuse"), output, inputs=[tmp_path / data])
    with pytest.raises(InputError, match="is an input"), opening:
        pytest.fail("the work started")


def test_threads_limit_numpy_and_the_provider_may_be_short(tmp_path):
    config = resolve(None, "compare", threads=1, provider="cpu")
    with (
        threadpool_limits(2),
        opened("compare", scaling(1.0).save(tmp_path), config) as job,
    ):
        assert {pool["num_threads"] for pool in threadpool_info()} <= {1}
        assert (job.runtime.threads, job.runtime.provider) == (1, "CPUExecutionProvider")
