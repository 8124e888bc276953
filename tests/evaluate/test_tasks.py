"""Each task's own measures, against values worked out by hand."""

import numpy as np
import pytest

import quantcli
from quantcli.evaluate.tasks import recognise
from quantcli.evaluate.tasks.ctc import edits
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.meter import Meter
from quantcli.runtime.samples import Batch
from tests import tasks
from tests.nets import Net, run


def judged(name, want, got, **feeds):
    net, size = Net(), len(want)
    net.output(net.op("Identity", net.input("x", [1]), out="y"))
    batch, want = Batch(feeds, size, "batch"), {"y": np.asarray(want, "f4")}
    meter = Meter(recognise(Evidence(net.ir(), batch, want), name))
    meter.add(want, {"y": np.asarray(got, "f4")}, batch)
    return meter.result(0, size, size)


def head(*boxes):
    rows = np.zeros((20, 6))
    rows[:, 0], rows[: len(boxes)] = 50, boxes
    return rows.T[None]


def test_boxes_are_suppressed_and_then_matched_within_their_class():
    cat, twin, dog = [10, 10, 8, 8, 0.9, 0], [11, 10, 8, 8, 0.8, 0], [30, 30, 8, 8, 0, 0.7]
    faint, other = [50, 50, 8, 8, 0.2, 0], [30, 30, 8, 8, 0.7, 0]
    found = judged("detection", head(cat, twin, dog, faint), head(other, twin))
    assert (found.kept, found.lost, found.new, found.agreement) == (1, 1, 1, 0.5)
    assert {x.name: (x.kept, x.lost, x.new) for x in found.classes} == {
        "0": (1, 0, 1),
        "1": (0, 1, 0),
    }
    assert "only 2 boxes" in found.problem


def test_boxes_are_capped_only_after_suppression():
    def crowd(objects):
        """Ten anchors find each object, and the surest come first."""
        rows, number = np.zeros((1000, 6)), np.arange(1000) // 10
        rows[:, 0], rows[:, 1], rows[:, 2:4] = 30 * (number % 10), 30 * (number // 10), 20
        rows[:, 4] = np.where(number < objects, 0.9 - number / 250, 0)
        return rows.T[None]

    found = judged("detection", crowd(60), crowd(30))
    assert (found.kept, found.lost, found.new) == (30, 30, 0)


def test_a_ranking_counts_the_pairs_that_keep_their_order():
    assert judged("ranking", [[-9], [-8], [-7], [-6]], [[1], [3], [2], [4]]).agreement == 5 / 6
    assert judged("ranking", [[1], [1], [2]], [[0], [5], [5]]).agreement == 0.75
    assert "same score" in judged("ranking", [[1], [1]], [[1], [2]]).problem


def test_speech_is_judged_by_its_spectrum_and_length_and_not_its_phase():
    wave = np.random.default_rng(0).normal(0, 0.1, (2, 20_000))
    found = judged("speech", wave, wave * [[-1], [2]])
    assert (found.agreement, found.mel_distance_db) == pytest.approx((0.5, 6.02 / 2), abs=0.01)
    found = judged("speech", wave, np.hstack([wave, wave[:, :2000]]))
    assert (found.agreement, found.length_change) == pytest.approx((0, 0.1))


def test_vectors_that_are_all_mirrored_no_longer_fit_the_originals_index():
    want = np.random.default_rng(0).normal(size=(64, 32))
    assert judged("embedding", want, want * np.resize([1, -1], 32)).agreement < 0.3


def test_masks_give_their_iou():
    want, got = np.zeros((2, 1, 1, 8, 8))
    want[..., :4, :], got[..., 1:5, :] = 1, 1
    assert judged("segmentation", want, got).agreement == 24 / 40
    assert "finds nothing" in judged("segmentation", 0 * want, got).problem


def test_lines_are_decoded_before_they_are_compared():
    want = np.eye(4)[[[1, 1, 0, 2, 0], [1, 0, 1, 3, 0]]]
    got = np.eye(4)[[[0, 1, 2, 2, 0], [1, 1, 1, 3, 0]]]
    found = judged("ctc", want, got)
    assert (found.agreement, found.character_edits) == (0.5, 1 / 5)
    assert (edits("kitten", "sitting"), edits("", "ab"), edits("ab", "")) == (3, 2, 2)


def test_kl_and_perplexity_leave_padding_out():
    want, got = np.log([[[0.75, 0.25]] * 3]), np.log([[[0.4, 0.6], [0.4, 0.6], [1e-9, 1]]])
    found = judged(
        "language-model", want, got, ids=np.array([[1, 1, 0]]), mask=np.array([[1, 1, 0]])
    )
    assert found.kl == pytest.approx(0.75 * np.log(0.75 / 0.4) + 0.25 * np.log(0.25 / 0.6))
    assert (found.perplexity_before, found.perplexity_after) == pytest.approx((4, 1 / 0.6))
    assert found.agreement == 0


def test_vectors_are_pooled_without_padding():
    want = np.random.default_rng(0).normal(size=(8, 3, 16))
    got = np.concatenate([want[:, :2], -9 * want[:, 2:]], 1)
    found = judged("embedding", want, got, mask=np.array([[1, 1, 0]] * 8))
    assert (found.agreement, found.worst_cosine) == (1, 1)
    got[0] = -got[0]
    found = judged("embedding", want, got, mask=np.array([[1, 1, 0]] * 8))
    assert (found.worst_cosine, found.mean_cosine) == pytest.approx((-1, 0.75))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: tasks.scores(10, "ArgMax", axis=1, keepdims=0), "classification"),
        (lambda: tasks.mask(4, "ArgMax", axis=1, keepdims=0), "segmentation"),
        (lambda: tasks.suppressed(indices_only=True), "detection"),
    ],
)
def test_ids_are_a_task_too(tmp_path, make, name):
    source = make().save(tmp_path)
    good, bad = (
        quantcli.calibrate(
            source, tmp_path / "calib", tmp_path / "q.onnx", eval_data=tmp_path / "eval", **x
        ).report
        for x in ({}, {"threshold": 0.05})
    )
    assert (good.task.name, good.alerts) == (name, ()) and good.task.agreement > 0.8
    assert bad.alerts and not bad.passed


def test_a_cache_is_listed_apart_and_no_general_gate_concerns_it(tmp_path):
    source, gates = (
        tasks.language_model().save(tmp_path),
        {"min_sqnr_db": 25, "max_kl": 0.01, "max_perplexity_ratio": 1.05},
    )
    report = quantcli.calibrate(source, tmp_path / "calib", tmp_path / "q.onnx", gates=gates).report
    _, cache = report.drift.outputs
    assert cache.state and cache.sqnr_db < 10
    assert report.passed and not report.alerts
    assert [gate.gate != "floor" for gate in report.gates].count(True) == 3
    assert cache.name not in [gate.output for gate in report.gates]


def test_a_task_that_does_not_suit_the_outputs_is_refused(tmp_path):
    net = tasks.regressor()
    with pytest.raises(quantcli.ConfigError, match="detection needs boxes"):
        quantcli.calibrate(
            net.save(tmp_path), tmp_path / "calib", tmp_path / "q.onnx", task="detection"
        )


def test_tuning_aims_at_the_agreement(tmp_path):
    net, settings = (
        tasks.scores(10),
        {"bits": 4, "effort": "fast", "gates": {"min_agreement": 0.97}},
    )
    source, data = net.save(tmp_path), net.batches(64)
    assert not quantcli.calibrate(source, data, tmp_path / "q.onnx", **settings).passed
    assert quantcli.calibrate(
        source, data, tmp_path / "q.onnx", tune={"enabled": True}, **settings
    ).passed
    want, got = (
        np.vstack([x["logits"] for x in run(m, data)]) for m in (source, tmp_path / "q.onnx")
    )
    assert (want.argmax(1) == got.argmax(1)).mean() > 0.97
