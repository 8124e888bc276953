import numpy as np
import pytest

from quantcli import Config
from quantcli.config.gates import Gates
from quantcli.numerics.arithmetic import UINT8, qparams_for
from tests.evaluate.replay import damage, drift_of, judge_drift


def on_one_grid(values):
    """Drift when the whole output shares one 8-bit scale."""
    values = values.astype(np.float32)
    return drift_of([values], [qparams_for(values.min(), values.max(), UINT8).snap(values)])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def detections(rng, shape, classes):
    rare = sigmoid(rng.normal(-6, 1, (*shape, classes)) + rng.normal(0, 2, classes))
    return np.concatenate([rng.uniform(0, 640, (*shape, 4)), rare], -1)


def pose(rng):
    points = rng.uniform(0, 1, (4, 50, 17, 3)) * [640, 640, 1]
    return points.reshape(4, 50, 51)


MIXED = {
    "[..., 4:10]": lambda rng: detections(rng, (4, 20), 6),
    "[:, 4:84]": lambda rng: detections(rng, (2, 300), 80).transpose(0, 2, 1),
    "[..., 4:6]": lambda rng: detections(rng, (1,), 2),
    "[..., 2|5|8|...]": pose,
    "[..., 1]": lambda rng: rng.normal(size=(64, 3)) * [1e4, 1, 1e4],
    "[..., 32:64]": lambda rng: rng.normal(size=(64, 64)) * np.repeat([300, 1], 32),
}


@pytest.mark.parametrize("where", MIXED)
def test_a_ruined_part_cannot_hide_behind_a_good_total(where):
    drift = on_one_grid(MIXED[where](np.random.default_rng(0)))
    assert drift.outputs[0].sqnr_db > 30
    for gates in (Gates(min_sqnr_db=20), Gates(min_cosine=0.99)):
        (verdict,) = judge_drift(gates, drift)
        assert not verdict.passed and where in verdict.note
    (alert,) = damage(drift, "calibrate", Config())
    assert "y is at" in alert and f"its worst part, {where}" in alert


def test_sound_parts_pass():
    values = detections(np.random.default_rng(0), (4, 20), 6).astype(np.float32)
    drift = drift_of([values], [values * 1.01])
    assert len(drift.outputs[0].parts) == 2
    assert judge_drift(Gates(min_sqnr_db=39), drift)[0].passed


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def with_columns(rng, columns, factor):
    values = rng.normal(size=(8, 12, 384))
    values[..., columns] *= factor
    return values


ORDINARY = {
    "logits": lambda rng: rng.normal(size=(64, 1000)) * 3,
    "logits of one sample": lambda rng: np.array([[0.003, -5, 2, 7]]),
    "logits of two samples": lambda rng: rng.normal(size=(2, 10)),
    "softmax with a blank class": lambda rng: softmax(
        rng.normal(size=(4, 40, 99)) + 12 * np.eye(99)[0]
    ),
    "multi-label scores": lambda rng: sigmoid(rng.normal(size=(64, 6)) - [0, 9, 9, 9, 14, 14]),
    "probability map": lambda rng: sigmoid(
        rng.normal(-12, 1, (2, 1, 32, 32)) + 20 * (np.arange(32) > 20)
    ),
    "embedding": lambda rng: rng.normal(size=(32, 384)) * rng.lognormal(0, 0.5, 384),
    "embedding with dead dimensions": lambda rng: with_columns(rng, [127, 223, 319], 1e-4),
    "embedding with outlier dimensions": lambda rng: with_columns(rng, [77, 308], 30),
    "rectified features": lambda rng: np.maximum(
        0, rng.normal(size=(32, 512)) + rng.normal(size=512)
    ),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_outputs_are_not_split(kind):
    for seed in range(5):
        assert on_one_grid(ORDINARY[kind](np.random.default_rng(seed))).outputs[0].parts == ()
