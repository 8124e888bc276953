"""How many samples a verdict rests on, and what the last line then says."""

import numpy as np
import pytest
import soundfile

import quantcli
from quantcli.data.likeness import Sketches
from quantcli.evaluate.record import LatencyRecord
from quantcli.reports.views.verdict import last_line
from quantcli.runtime.samples import Batch
from tests import tasks
from tests.decoders import WORDS, export
from tests.nets import Net

X = np.random.default_rng(0).standard_normal((256, 32)).astype("f4")
GATE = {"min_sqnr_db": 20}


@pytest.fixture
def calibrate(tmp_path):
    def call(data, net=None, name="q.onnx", **settings):
        source = (net or tasks.regressor()).save(tmp_path)
        return quantcli.calibrate(source, data, tmp_path / name, effort="fast", **settings).report

    return call


@pytest.mark.parametrize(
    ("count", "held"), [(23, 3), (24, 8), (32, 8), (47, 8), (48, 16), (100, 16), (256, 32)]
)
def test_enough_samples_are_held_out(calibrate, count, held):
    assert calibrate(X[:count]).drift.independent == held


def test_also_where_they_come_in_batches_or_with_copies(calibrate):
    assert calibrate([{"x": x} for x in np.split(X[:50], 10)]).drift.independent == 20
    assert calibrate(np.tile(X[:48], (5, 1))).drift.independent == 16


def test_the_users_share_stands(calibrate):
    assert calibrate(X[:48], holdout=0.125).drift.samples == 6


def test_a_tuned_config_repeats_a_raised_share(calibrate, tmp_path):
    tuned = calibrate(X[:48], gates=GATE, tune={"enabled": True})
    again = calibrate(X[:48], name="again.onnx", config=tuned.tuned_config)
    assert (again.drift.samples, again.drift.digest) == (16, tuned.drift.digest)
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "q.onnx").read_bytes()


def test_on_seven_samples_no_gate_on_drift_passes(calibrate):
    gates = GATE | {"max_size_ratio": 1}
    enough, thin = (calibrate(X[8:], eval_data=X[:n], gates=gates) for n in (8, 7))
    assert enough.passed and enough.thin_evidence is None
    assert [gate.gate for gate in thin.gates if not gate.passed] == ["min_sqnr_db"]
    assert not thin.written and "evidence is too thin" in last_line(thin).text
    ungated = calibrate(X[8:], eval_data=X[:7])
    assert ungated.written and "evidence is too thin" in last_line(ungated).text


def test_nor_where_the_original_never_varies(calibrate):
    net = tasks.regressor()
    net.output(net.op("Max", net.graph.output.pop().name, net.const(100.0)))
    report = calibrate(X, net, gates=GATE)
    assert not report.passed and "same for every sample" in report.thin_evidence


def test_nor_one_on_agreement_where_it_always_gives_one_class(calibrate):
    net = tasks.regressor()
    bias = net.const(100.0 * (np.arange(10) == 3))
    net.output(net.op("Add", net.graph.output.pop().name, bias, out="logits"))
    assert calibrate(X, net, gates=GATE).passed
    report = calibrate(X, net, gates={"min_agreement": 0.5})
    assert not report.passed and "evidence is too thin" in last_line(report).text


def test_a_long_document_counts_for_several_but_padding_does_not(tmp_path):
    folder, text = export(tmp_path / "model", "model.onnx")
    words = np.random.default_rng(0).choice(WORDS[3:], 512)
    for count, independent in ((512, 8), (100, 1)):
        text.write_text(" ".join(words[:count]))
        report = quantcli.compare(folder, folder, text, gates={"max_kl": 0.1}).report
        assert (report.drift.independent, report.passed) == (independent, independent == 8)
    padded = np.pad(np.arange(1, 20), (0, 1000))[None]
    assert Sketches([Batch({"input_ids": padded}, 1, "")]).independent() == 1


def test_one_long_recording_is_cut_so_that_some_of_it_can_judge(calibrate, tmp_path):
    net = Net()
    net.output(net.dense(net.input("sound", [1, 800]), 800, 8))
    soundfile.write(tmp_path / "long.wav", np.random.default_rng(0).normal(0, 0.1, 100_000), 1000)
    source = net.save(tmp_path)
    settings = {"config": {"data": {"audio": {"sample_rate": 1000}}}, "effort": "fast"}
    report = quantcli.calibrate(
        source, tmp_path / "long.wav", tmp_path / "q.onnx", **settings
    ).report
    assert report.drift.data == "held_out" and 16 <= report.drift.independent <= 20


def test_a_long_clip_of_arrays_counts_for_several():
    frames = np.random.default_rng(0).normal(0, 0.15, (640, 32)).cumsum(0)
    frames += np.random.default_rng(1).normal(0, 0.3, frames.shape)
    assert Sketches([Batch({"x": frames.astype("f4")}, 640, "")]).independent() == 10


@pytest.mark.parametrize(("low", "is_fit"), [(0.9, True), (1.2, False)])
def test_a_clearly_slower_model_is_not_fit_to_ship_however_small(calibrate, low, is_fit):
    latency = LatencyRecord(before_ms=0.01, after_ms=0.013, ratio=1.3, spread=(low, 1.4))
    line = last_line(calibrate(X).model_copy(update={"latency": latency})).text
    assert ("Fit to ship." in line, "It is slower" in line) == (is_fit, not is_fit)


def test_a_target_that_was_never_run_is_named(calibrate):
    report = calibrate(X, target="tensorrt")
    assert "never run on tensorrt" in last_line(report).text
    ran = report.model_copy(update={"placement": {"TensorrtExecutionProvider": 1}})
    assert "Fit to ship." in last_line(ran).text
