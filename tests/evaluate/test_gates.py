import numpy as np
import pytest

from quantcli import Config
from quantcli.config.gates import Gates
from quantcli.evaluate import gates as judging
from quantcli.evaluate.gates import needs_data
from quantcli.evaluate.metric import load_metrics
from quantcli.evaluate.record import (
    DriftRecord,
    KernelRecord,
    LatencyRecord,
    Measurements,
    OutputDrift,
)
from quantcli.system.errors import ConfigError
from tests.evaluate.replay import cautions, damage, drift_of, judge_drift

LOGITS = OutputDrift(
    name="logits",
    classifier=True,
    sqnr_db=30,
    cosine=0.99,
    max_abs_error=0.5,
    top1_agreement=0.98,
    accuracy_drop=0.93 - 0.92,
)
HIDDEN = OutputDrift(name="hidden", sqnr_db=15, top1_agreement=0.3)
IDS = OutputDrift(name="ids", kind="integer", classifier=True, sqnr_db=3, top1_agreement=0.98)
# A limit that is just met, and one that is just missed.
LIMITS = {
    "min_sqnr_db": (30, 30.1),
    "min_cosine": (0.99, 0.991),
    "max_abs_error": (0.5, 0.49),
    "min_top1_agreement": (0.98, 0.99),
    "max_accuracy_drop": (0.01, 0.009),
    "max_size_ratio": (0.3, 0.29),
    "min_integer_share": (0.9, 0.91),
    "max_latency_ratio": (0.8, 0.7),
}


def drift(*outputs, samples=1000, data="data"):
    return DriftRecord(data=data, samples=samples, outputs=outputs)


def judge(gates, measured):
    return (*judging.judge_drift(gates, measured), *judging.judge_costs(gates, measured))


@pytest.mark.parametrize("gate", LIMITS)
def test_each_gate_passes_at_its_limit_and_fails_past_it(gate):
    measured = Measurements(
        size_ratio=0.3,
        drift=drift(LOGITS),
        kernels=KernelRecord(integer_layers=1, integer_share=0.9, dynamic=False, layers=()),
        latency=LatencyRecord(before_ms=1, after_ms=0.8, ratio=0.8),
    )
    (met,), (missed,) = (judge(Gates(**{gate: limit}), measured) for limit in LIMITS[gate])
    assert met.passed and met.margin == 0
    assert not missed.passed
    assert missed.margin == pytest.approx(-abs(LIMITS[gate][0] - LIMITS[gate][1]))


@pytest.mark.parametrize("gate", LIMITS)
@pytest.mark.parametrize(
    "measured",
    [
        Measurements(),
        Measurements(drift=drift()),
        Measurements(drift=drift(OutputDrift(name="y", problem="NaN"))),
        Measurements(drift=drift(OutputDrift(name="y", sqnr_db=np.nan)), size_ratio=np.nan),
    ],
)
def test_a_gate_that_cannot_be_evaluated_never_passes(gate, measured):
    (verdict,) = judge(Gates(**{gate: LIMITS[gate][0]}), measured)
    assert not verdict.passed and verdict.margin is None
    assert verdict.note.startswith("cannot be evaluated")


def test_general_gates_go_to_the_outputs_of_their_kind():
    empty = OutputDrift(name="cache", kind="empty", problem="it is always empty")
    gates = Gates(min_sqnr_db=10, min_top1_agreement=0.9, max_accuracy_drop=0.1)
    verdicts = judge_drift(gates, drift(LOGITS, HIDDEN, IDS, empty))
    assert all(verdict.passed for verdict in verdicts)
    assert [verdict.title for verdict in verdicts] == [
        "min_sqnr_db on logits",
        "min_sqnr_db on hidden",
        "min_top1_agreement on logits",
        "min_top1_agreement on ids",
        "max_accuracy_drop on logits",
    ]


def test_an_outputs_own_limit_replaces_the_general_one():
    gates = Gates(
        min_sqnr_db=25, outputs={"hidden": {"min_sqnr_db": 12}, "ids": {"min_sqnr_db": 5}}
    )
    verdicts = judge_drift(gates, drift(LOGITS, HIDDEN, IDS))
    assert [(v.output, v.margin) for v in verdicts] == [("logits", 5), ("hidden", 3), ("ids", -2)]


def test_which_gates_need_data():
    assert needs_data(Gates(max_size_ratio=0.5, min_integer_share=0.5)) == []
    gates = Gates(outputs={"y": {"min_cosine": 0.9}}, max_latency_ratio=1)
    assert needs_data(gates) == ["min_cosine", "max_latency_ratio"]


@pytest.mark.parametrize(
    ("count", "gates", "undecided"),
    [
        (20, Gates(min_sqnr_db=5), False),
        (20, Gates(min_sqnr_db=40), True),
        (20, Gates(min_top1_agreement=0.99), True),
        (1000, Gates(min_top1_agreement=0.99), False),
    ],
)
def test_too_few_samples_to_decide(count, gates, undecided):
    rng = np.random.default_rng(0)
    want = np.eye(4, dtype="f4")[rng.integers(0, 4, count)]
    noise = rng.standard_normal(want.shape)
    found = drift_of([want], [want + 0.01 * noise * np.linalg.norm(want) / np.linalg.norm(noise)])
    verdicts = judge_drift(gates, found)
    assert verdicts[0].undecided == undecided
    assert any("Too few samples" in text for text in cautions(found, verdicts)) == undecided


def test_three_samples_decide_nothing():
    want = np.eye(4, dtype="f4")[:3]
    (verdict,) = judge_drift(Gates(min_sqnr_db=5), drift_of([want], [1.01 * want]))
    assert verdict.undecided


def test_the_advice_is_what_has_not_been_tried():
    ruined = drift(OutputDrift(name="y", sqnr_db=3))
    (usual,) = damage(ruined, "calibrate", Config())
    (rough,) = damage(ruined, "calibrate", Config(effort="fast", threshold=1, bits=4))
    for remedy in ("--effort balanced", "threshold", "--bits 8"):
        assert remedy in rough and remedy not in usual


def test_advice():
    assert damage(drift(OutputDrift(name="y", sqnr_db=20)), "calibrate", Config()) == []
    (alert,) = damage(drift(OutputDrift(name="y", sqnr_db=9.9)), "calibrate", Config())
    assert "y is at 9.9 dB" in alert and "--tune" in alert
    assert list(cautions(drift(LOGITS, HIDDEN), ())) == []
    assert "--eval-data" in next(cautions(drift(LOGITS, data="calibration"), ()))


def judged_by(tmp_path, body, **gate):
    (tmp_path / "mine.py").write_text(f"import numpy as np\ndef score{body}\n")
    gates = Gates(metrics=[{"function": f"{tmp_path}/mine.py:score", "max": 2.0, **gate}])
    want = [np.zeros((3, 2), "f4"), np.zeros((1, 2), "f4")]
    labels = [np.zeros(3, int), np.ones(1, int)]
    found = drift_of(want, [want[0] + 1, want[1] + 5], labels, metrics=load_metrics(gates))
    return found, judge_drift(gates, found)[-1]


@pytest.mark.parametrize(
    ("body", "gate", "mean"),
    [
        ("(a, b): return np.abs(a['y'] - b['y']).mean()", {}, 2.0),
        ("(a, b): return np.abs(a - b).mean(1)", {"output": "y"}, 2.0),
        ("(a, b, labels): return labels", {}, 0.25),
    ],
)
def test_the_users_metric_is_averaged_over_samples(tmp_path, body, gate, mean):
    _, verdict = judged_by(tmp_path, body, **gate)
    assert (verdict.gate, verdict.value, verdict.passed) == ("max mine.py:score", mean, True)


def test_a_metric_that_gives_nan_fails(tmp_path):
    assert not judged_by(tmp_path, "(a, b): return float('nan')")[1].passed


@pytest.mark.parametrize(
    "body", ["(a, b): pass", "(a, b): 1 / 0", "(a): return 1", "(a, b): return [1, 2]"]
)
def test_a_faulty_metric_is_the_users_error(tmp_path, body):
    with pytest.raises(ConfigError, match=r"mine\.py"):
        judged_by(tmp_path, body)
