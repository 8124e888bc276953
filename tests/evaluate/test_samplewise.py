"""The measure that needs no task, and what a task leaves to it."""

import numpy as np
import onnx
import pytest

import quantcli
from quantcli import Config
from tests import tasks
from tests.evaluate.replay import damage, drift_of, output_of
from tests.nets import Net


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def figures(want, got, batches=1):
    sides = (np.split(x.astype("f4"), batches) for x in (want, got))
    return {x.where: (x.typical_db, x.bad_db) for x in output_of(*sides).by_sample}


@pytest.mark.parametrize("batches", [1, 8, 256])
def test_an_offset_of_each_value_hides_nothing(rng, batches):
    varying, anchors = rng.normal(size=(256, 200)), rng.uniform(100, 200, 200)
    ((typical, bad),) = figures(varying + anchors, 1.1 * varying + anchors, batches).values()
    assert 19.5 < bad <= typical < 20.5


def test_loud_samples_hide_nothing(rng):
    levels = np.resize([1, 1000, 1000, 1000], (256, 1))
    want = rng.normal(size=(256, 200)) * np.sqrt(levels)
    got = want + rng.choice([-1, 1], want.shape)
    ((typical, bad),) = figures(want, got).values()
    assert (typical, bad) == pytest.approx((30, 0), abs=0.5)
    (alert,) = damage(drift_of([want], [got]), "calibrate", Config())
    assert "a tenth of the samples of y" in alert


def test_a_part_that_varies_little_counts_like_the_others(rng):
    want = 50 + rng.normal(size=(256, 4)) * [10, 10, 10, 0.01]
    found = figures(want, want + 0.01 * rng.choice([-1, 1], want.shape))
    assert found["[..., 0:3]"][0] > 55 and found["[..., 3]"][0] < 0


def test_a_single_number_near_its_mean_is_no_bad_sample(rng):
    want = rng.normal(size=(1024, 1))
    ((typical, bad),) = figures(want, want + rng.normal(0, 0.05, want.shape)).values()
    assert typical > 20 and bad > 10


def test_outputs_of_varying_length_lose_the_offset_of_each_channel(rng):
    offsets = rng.uniform(100, 200, 64)
    varying = [rng.normal(size=(1, length, 64)) for length in range(40, 72)]
    want, got = ([(offsets + factor * x).astype("f4") for x in varying] for factor in (1, 1.1))
    assert output_of(want, got).by_sample[0].typical_db == pytest.approx(20, abs=0.3)


@pytest.mark.parametrize(("resized", "passes"), [(1, True), (8, False)])
def test_a_sample_of_another_size_counts_as_ruined(rng, resized, passes):
    want = [rng.normal(size=(1, 9, 4)).astype("f4") for _ in range(32)]
    got = [x[:, 1:] for x in want[:resized]] + want[resized:]
    assert (damage(drift_of(want, got), "calibrate", Config()) == []) == passes


def compared(tmp_path, make, change, data, **settings):
    """`make(0)` is the original, and `make(change)` the candidate."""
    paths = [make(x).save(tmp_path / name) for name, x in (("a", 0 * change), ("b", change))]
    return quantcli.compare(*paths, data, **settings).report


def test_the_logits_of_rare_events_show_what_the_scores_cannot(tmp_path, rng):
    def alarm(shift):
        net = Net()
        logit = net.op(
            "Add", net.project(net.input("x", ["batch", 32]), 32, 1), net.const(shift - 40)
        )
        return tasks.finished(net, net.op("Sigmoid", logit))

    data = rng.normal(size=(64, 32)).astype("f4")
    sound, ruined = (compared(tmp_path, alarm, x, data) for x in (0.01, 2.0))
    assert sound.passed and ruined.drift.outputs[0].sqnr_db == 200
    assert "as logits" in ruined.alerts[0]


def pose(change):
    net, x = tasks.pictures("pose")
    boxes, logits = tasks.candidates(net, x, 1, -2.0)
    joints = net.op("Reshape", net.conv(x, 8, 4), net.const([0, 4, 256]))
    anchors = np.tile(np.indices((16, 16)).reshape(2, -1) * 40.0, (2, 1))
    joints = net.op("Add", net.op("Mul", joints, net.const(1 - change)), net.const(anchors))
    return tasks.finished(net, net.op("Concat", boxes, net.op("Sigmoid", logits), joints, axis=1))


@pytest.mark.parametrize("gates", [{}, {"min_agreement": 0.9}])
def test_keypoints_beside_intact_boxes_are_judged(tmp_path, gates):
    data = pose(0.0).batches(4)
    sound, collapsed = (compared(tmp_path, pose, x, data, gates=gates) for x in (0.01, 1.0))
    assert (collapsed.task.name, collapsed.task.agreement) == ("detection", 1)
    assert sound.passed and "a typical sample" in collapsed.alerts[0]


def test_a_voice_stays_aligned_and_its_durations_are_judged_apart(tmp_path):
    def slower(change):
        net = tasks.voice(samples_a_frame=8)
        (offset,) = (x for x in net.graph.initializer if x.raw_data == np.float32(1.5).tobytes())
        offset.raw_data = np.float32(1.5 + change).tobytes()
        return net

    data = slower(0).batches(32)
    sound, drawling = (compared(tmp_path, slower, x, data) for x in (0.01, 0.3))
    for report in (sound, drawling):
        wave, durations = report.drift.outputs
        assert (report.task.name, wave.sqnr_db, durations.decides_size) == ("none", 200, True)
    assert sound.passed and "size-deciding value" in drawling.alerts[0]


def test_frames_without_any_points_are_fine(tmp_path):
    net = Net()
    heat = net.op("Squeeze", net.dense(net.input("x", [1, 32]), 32, 64), net.const([0]))
    points = net.op("Transpose", net.op("NonZero", net.op("Greater", heat, net.const(2.5))))
    net.op("GatherND", heat, points, out="scores")
    net.graph.output.append(onnx.helper.make_tensor_value_info("scores", 1, ["points"]))
    net.output(points)
    source, data = net.save(tmp_path), net.batches(64)
    assert quantcli.compare(source, source, data).passed
    assert quantcli.calibrate(source, data, tmp_path / "q.onnx").report.task.name == "none"
