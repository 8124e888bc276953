"""Gates, metrics and baselines, on real runs of `calibrate`."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.cli.calls import FAST, OUTPUT, calibrate
from tests.nets import Net, run, sqnr_db

pytestmark = pytest.mark.usefixtures("here")

METRICS = """
import numpy as np
def gap(reference, candidate):
    return np.abs(reference - candidate).mean(axis=1)
def undefined(reference, candidate):
    return float("nan")
def faulty(reference, candidate):
    return 1 / 0
"""
EVERY_GATE = """
gates:
  min_sqnr_db: {}
  min_cosine: {}
  max_abs_error: {}
  min_top1_agreement: {}
  max_accuracy_drop: {}
  max_size_ratio: {}
  min_integer_share: {}
  max_latency_ratio: {}
  metrics: {{function: "m.py:gap", output: logits, max: {}}}
"""


@pytest.fixture(autouse=True)
def _labels_and_metrics(here):
    Path("m.py").write_text(METRICS)
    for path in Path("eval").iterdir():
        feeds = dict(np.load(path))
        np.savez(path, **feeds, label=run(Path("model.onnx"), [feeds])[0]["logits"].argmax(1))


def judged(*flags, config=None):
    reports = ["--report", "r.json", "--report", "r.xml"]
    result = calibrate(*FAST, "--eval-data", "eval", *reports, *flags, config=config)
    return result, json.loads(Path("r.json").read_text())


def test_every_gate_can_hold_and_its_figure_is_the_written_models():
    result, report = judged(config=EVERY_GATE.format(15, 0.9, 1, 0.5, 0.5, 0.9, 0.9, 1e6, 1))
    assert result.exit_code == 0 and "PASSED 9 gates" in result.stdout
    feeds = [{"x": np.load(path)["x"]} for path in sorted(Path("eval").iterdir())]
    want, got = ([b["logits"] for b in run(m, feeds, True)] for m in (Path("model.onnx"), OUTPUT))
    gates = {gate["gate"]: gate for gate in report["gates"]}
    gaps = np.abs(np.concatenate(want) - np.concatenate(got))
    expected = {
        "min_sqnr_db": sqnr_db(want, got),
        "max_abs_error": gaps.max(),
        "max m.py:gap": gaps.mean(),
        "max_size_ratio": OUTPUT.stat().st_size / Path("model.onnx").stat().st_size,
    }
    assert {name: gates[name]["value"] for name in expected} == pytest.approx(expected, rel=1e-3)
    low, high = gates["min_sqnr_db"]["interval"]
    assert low < expected["min_sqnr_db"] < high


def test_every_gate_can_fail_and_then_only_reports_are_written():
    gates = EVERY_GATE.format(15, 0.999, 0.01, 1, 0, 0.1, 1, 1e-6, 0.001)
    result, report = judged("--threshold", 0.001, config=gates + "exclude: /conv*")
    assert result.exit_code == 1 and not OUTPUT.exists()
    assert [gate["gate"] for gate in report["gates"] if gate["passed"]] == ["floor"]
    assert ElementTree.parse("r.xml").getroot().get("failures") == "9"


@pytest.mark.parametrize(
    ("gate", "flags", "reason"),
    [
        ("metrics: {function: 'm.py:undefined', min: 0}", [], "NaN"),
        ("max_accuracy_drop: 0.5", ["--eval-data", "calib"], "no labels"),
    ],
)
def test_a_gate_that_cannot_be_evaluated_fails(gate, flags, reason):
    result, _ = judged(*flags, config=f"gates: {{{gate}}}")
    assert result.exit_code == 1 and reason in result.stderr and not OUTPUT.exists()


def test_a_metric_that_raises_is_named_with_its_line():
    result = calibrate(*FAST, config="gates: {metrics: {function: 'm.py:faulty', min: 0}}")
    assert result.exit_code == 2 and "m.py:8: ZeroDivisionError" in result.stderr
    assert not OUTPUT.exists()


def test_too_few_samples_to_decide_are_pointed_out():
    result, report = judged(
        "--eval-data", "eval/000.npz", config="gates: {min_top1_agreement: 0.9}"
    )
    assert report["gates"][0]["undecided"] and "Too few samples (8)" in result.stderr


def test_a_baseline_passes_itself_and_fails_a_regression_with_its_cause():
    metric = "gates: {metrics: {function: 'm.py:gap', output: logits, max: 9}}"
    judged("--report", "old.json", config=metric)
    before = OUTPUT.read_bytes()
    result, report = judged("--baseline", "old.json", config=metric)
    assert (result.exit_code, report["changes"]) == (0, [])

    result, report = judged("--baseline", "old.json", "--threshold", 0.5, config=metric)
    failed = {gate["gate"] for gate in report["gates"] if not gate["passed"]}
    assert result.exit_code == 1 and {"baseline sqnr_db", "baseline m.py:gap"} <= failed
    assert report["changes"] == [{"what": "threshold", "before": "-", "after": "0.5"}]
    assert "Changed since the baseline" in result.stdout and OUTPUT.read_bytes() == before


def test_ruined_scores_do_not_hide_behind_good_boxes(here):
    net = Net("detector")
    features = net.input("x", ["batch", 16])
    boxes = net.op("MatMul", features, net.random(16, 4, scale=100))
    scores = net.op("Sigmoid", net.project(features, 16, 4))
    joined = net.op("Concat", boxes, scores, axis=1)
    net.output(net.op("MatMul", joined, net.const(np.eye(8)), out="detections"))
    net.save(here)
    result, report = judged("--min-sqnr", 20)
    assert report["drift"]["outputs"][0]["sqnr_db"] > 20
    assert result.exit_code == 1 and "worst part" in result.stderr


def test_paths_from_flags_still_hold_in_the_tuned_config():
    judged("--report", "old.json")
    flags = ["--min-sqnr", 20, "--baseline", "old.json", "--cache", "kept", "--tune"]
    assert judged(*flags)[0].exit_code == 0
    result, report = judged("-c", "out/q.tuned.yaml")
    assert result.exit_code == 0 and Path(report["config"]["cache"]).samefile("kept")
