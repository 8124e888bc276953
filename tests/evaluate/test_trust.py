"""Data and outputs that would give a green result to a bad model."""

import numpy as np
import onnx
import pytest

import quantcli
from quantcli.data.likeness import Sketches
from quantcli.runtime.samples import Batch
from tests import tasks
from tests.nets import Net, run

GATE = {"min_sqnr_db": 30}


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((512, 32)).astype("f4")


@pytest.fixture
def calibrate(tmp_path):
    def call(data, net=None, **settings):
        source = (net or tasks.regressor()).save(tmp_path)
        return quantcli.calibrate(source, data, tmp_path / "q.onnx", threads=1, **settings).report

    return call


def independent(x):
    return Sketches([Batch({"x": np.asarray(x, "f4")}, len(x), "")]).independent()


def test_sound_data_and_a_sound_model_give_no_warning(calibrate, x):
    report = calibrate(x[:256], eval_data=x[256:], gates=GATE)
    assert report.passed and report.warnings == () and report.drift.independent_samples == 256


def test_copies_give_the_model_of_the_samples_that_they_copy(calibrate, x, tmp_path):
    once = calibrate(x[:64]).drift
    content = (tmp_path / "q.onnx").read_bytes()
    assert calibrate(np.tile(x[:64], (8, 1))).drift.samples == once.samples == 16
    assert (tmp_path / "q.onnx").read_bytes() == content


def test_near_copies_are_all_used_but_count_once_and_stay_on_one_side(calibrate, x):
    jitter = 1 + 0.003 * np.random.default_rng(1).standard_normal((512, 32))
    report = calibrate(np.tile(x[:64], (8, 1)) * jitter, effort="fast")
    assert (report.calibration.samples, report.drift.samples) == (384, 128)
    assert report.drift.independent == 16


@pytest.mark.parametrize(("dtype", "padding"), [("i8", 1), ("i8", 0), ("f4", -1.5), ("f4", 500)])
@pytest.mark.parametrize("length", [128, 4096])
def test_padding_does_not_make_samples_alike(dtype, padding, length):
    rng, rows = np.random.default_rng(0), np.full((128, length), padding, dtype)
    for row, used in zip(rows, rng.integers(length // 24, length // 6, 128), strict=True):
        row[:used] = rng.integers(2, 200, used) if dtype == "i8" else rng.normal(size=used)
    sketches = Sketches([Batch({"x": rows}, 128, "")])
    assert len(set(sketches.exact_copies())) == 128
    assert sketches.independent(by_length=False) >= (128 if dtype == "i8" else 8)


def test_samples_that_differ_only_in_a_shared_input_are_no_copies(x):
    batches = [Batch({"x": x[:4], "gain": np.float32(gain)}, 4, "") for gain in (1, 2, 1)]
    assert Sketches(batches).exact_copies().tolist() == [*range(8), *range(4)]


def test_near_copies_are_sought_only_among_the_first_samples(x, monkeypatch):
    monkeypatch.setattr("quantcli.data.likeness._MOST_COMPARED", 64)
    rows = np.vstack([x[:32], x[:32] * 1.0001, x[:32] * 1.0002, x[:32]])
    assert Sketches([Batch({"x": rows}, 128, "")]).independent() == 64


def test_what_counts_as_independent(x):
    rng = np.random.default_rng(1)
    clips = np.vstack([start + rng.normal(0, 0.15, (30, 32)).cumsum(0) for start in x[:5]])
    assert (independent(x), independent(np.tile(x[:8], (9, 1))), independent(clips)) == (512, 8, 5)
    assert independent(x[0] + 1e-4 * x) == 1
    assert independent(x[:, :2]) == independent(x * np.geomspace(1, 1e6, 32) + 1e3) == 512
    assert independent(x * np.geomspace(1e-3, 1, 512)[rng.permutation(512), None]) == 512


def test_a_clip_stays_on_one_side(calibrate, x):
    rng = np.random.default_rng(1)
    clips = np.vstack([start + rng.normal(0, 0.15, (20, 32)).cumsum(0) for start in x[:16]])
    assert calibrate(clips).drift.independent_samples <= 3


def test_data_that_proves_little_is_named(calibrate, x):
    copies = np.tile(x[:4], (64, 1))
    assert "only 4 independent" in calibrate(copies, gates=GATE).warnings[0]
    assert "--eval-data are copies" in calibrate(x[4:], eval_data=copies).warnings[0]
    assert "are blank" in calibrate(np.vstack([x, 0 * x])).warnings[0]


def test_blank_data_is_refused_and_checks_nothing(calibrate, x):
    with pytest.raises(quantcli.DataError, match="is blank"):
        calibrate(0 * x)
    report = calibrate(x, eval_data=0 * x)
    assert not report.passed and "every sample is blank" in report.alerts[0]
    assert any("of --eval-data are blank" in text for text in report.warnings)


def test_evaluation_data_that_calibration_saw(calibrate, x):
    assert "saw 50% of --eval-data" in calibrate(x[:256], eval_data=x[128:384] * 1.001).warnings[0]


def test_labels_near_chance_or_of_no_use(calibrate, x):
    net = tasks.scores(10)
    labels = run(net.proto(), [{"x": x}])[0]["logits"].argmax(1)
    assert calibrate({"x": x, "label": labels}, net).warnings == ()
    wrong = {"x": x, "label": np.roll(labels, 1)}
    with pytest.raises(quantcli.DataError, match="labels of --data, and chance gives"):
        calibrate(wrong, net)
    with pytest.raises(quantcli.DataError, match="labels of --eval-data"):
        calibrate(x, net, eval_data=wrong)
    weak = np.where(np.arange(len(x)) % 4, np.roll(labels, 1), labels)
    assert calibrate({"x": x, "label": weak}, net).passed
    barely = np.where(np.arange(len(x)) % 12, np.roll(labels, 1), labels)
    assert "near chance" in calibrate({"x": x, "label": barely}, net, holdout=0.9).warnings[0]
    by_class = np.argsort(labels)
    assert calibrate({"x": x[by_class], "label": labels[by_class]}, net).passed
    assert "from 0 to 9" in calibrate({"x": x, "label": labels + 1}, net).warnings[0]


def test_one_sigmoid_column_has_an_accuracy(calibrate, x):
    net = tasks.scores(1, "Sigmoid")
    (p,) = run(net.proto(), [{"x": x}])[0].values()
    report = calibrate(
        {"x": x, "label": (p[:, 0] > 0.5) * 1}, net, gates={"max_accuracy_drop": 0.1}
    )
    assert report.passed and report.drift.outputs[0].accuracy_before == 1


@pytest.mark.parametrize("offsets", [1013.0, 100.0 * np.arange(5, 15)])
def test_an_offset_is_no_signal(calibrate, x, offsets):
    net = tasks.regressor()
    net.output(net.op("Add", net.graph.output.pop().name, net.const(offsets)))
    report = calibrate(x, net, threshold=0.05, gates=GATE)
    assert report.drift.outputs[0].sqnr_db > 50
    assert not report.passed and "about its mean" in report.gates[0].note


def test_a_loud_member_of_a_sequence_hides_no_other(tmp_path, x):
    net = tasks.regressor()
    model = net.proto()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(300), "gain"))
    members = ["loud", model.graph.output.pop().name]
    model.graph.node.append(onnx.helper.make_node("Mul", ["x", "gain"], ["loud"]))
    model.graph.node.append(onnx.helper.make_node("SequenceConstruct", members, ["s"]))
    model.graph.output.append(onnx.helper.make_tensor_sequence_value_info("s", 1, None))
    onnx.save(model, tmp_path / "m.onnx")
    report = quantcli.calibrate(
        tmp_path / "m.onnx", x, tmp_path / "q.onnx", threshold=0.05, gates=GATE
    ).report
    assert not report.passed and "[1]" in report.gates[0].note


def test_weights_outside_known_layers_count_in_the_integer_share(calibrate):
    net = Net("hidden")
    y = net.op("Mul", net.dense(net.input("x", ["batch", 96, 32]), 32, 32), net.random(96, 32))
    net.output(y)
    kernels = calibrate(net.batches(8), net, bits=8).kernels
    assert (kernels.other_weights, kernels.integer_share) == (96 * 32, 0.25)


def test_a_baseline_of_another_model_or_other_data_is_named(calibrate, x, tmp_path):
    (tmp_path / "base.json").write_text(calibrate(x, tasks.scores(10)).model_dump_json())
    gates = {"baseline": tmp_path / "base.json"}
    same = calibrate(x, tasks.scores(10), gates=gates)
    assert (
        same.passed and not same.warnings and "baseline agreement" in [x.gate for x in same.gates]
    )
    assert "from other data" in calibrate(-x, tasks.scores(10), gates=gates).warnings[0]
    assert "from another model," in calibrate(x, tasks.scores(10, "Neg"), gates=gates).warnings[0]


def test_a_metric_that_only_the_baseline_has_fails(calibrate, x, tmp_path):
    (tmp_path / "f.py").write_text("def f(a, b):\n    return 1\n")
    first = calibrate(x, gates={"metrics": [{"function": f"{tmp_path}/f.py:f", "min": 0.5}]})
    (tmp_path / "base.json").write_text(first.model_dump_json())
    assert not calibrate(x, gates={"baseline": tmp_path / "base.json"}).passed
