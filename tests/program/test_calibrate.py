import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import quantcli
from quantcli.cli.main import main
from quantcli.program.manifest import RECORDING, RESULT
from tests.nets import run, sqnr_db
from tests.program.apps import report, row

pytestmark = pytest.mark.usefixtures("pipeline")
QUANTIZED = ["back/model.onnx", "front/model.onnx"]


def invoke(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def calibrate(output="out", **settings):
    return quantcli.calibrate("rec", None, output, **{"effort": "fast"} | settings).report


def contents(folder):
    files = (x for x in Path(folder).rglob("[!.]*") if x.is_file())
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in files}


def test_the_result_has_every_model_and_none_of_the_data(recorded):
    found, written = recorded[1], contents("small")
    assert set(written) == {*QUANTIZED, "scale.onnx", RESULT}
    assert written["scale.onnx"] == Path("scale.onnx").read_bytes()
    assert found.passed and not found.warnings and found.size_ratio < 0.4
    assert found.candidate.bytes == sum(len(x) for name, x in written.items() if name != RESULT)
    assert str(recorded[0]).encode() not in written[RESULT]
    back, front, scale = found.models
    assert (back.task.name, front.task.name) == ("classification", "none")
    assert "no Conv, Gemm, MatMul or table" in scale.unchanged and not back.unchanged
    feeds = [{"x": 2 * row(seed)} for seed in range(200, 232)]
    want, got = (run(Path(x, "front/model.onnx"), feeds) for x in (".", "small"))
    assert sqnr_db([x["y"] for x in want], [x["y"] for x in got]) > 30


def test_the_report_sends_the_user_on_to_replay():
    result = invoke("calibrate", "rec", "-o", "out", "--effort", "fast", "--report", "r.html")
    assert "scale.onnx is copied as it is" in result.stdout
    assert "quantcli replay" in result.stdout and "Fit to ship" not in result.stdout


def test_one_model_under_the_floor_fails_them_all():
    found = calibrate(overrides=[{"match": "front/model.onnx: *", "threshold": 0.01}])
    assert not found.passed and not Path("out").exists()
    assert [x.output for x in found.gates if not x.passed] == ["front/model.onnx: y"]
    assert found.alerts[0].startswith("front/model.onnx: The model is probably unusable")


def test_a_gate_is_for_the_models_that_it_fits():
    gates = {"min_agreement": 0.5, "outputs": {"front/model.onnx: y": {"min_sqnr_db": 99}}}
    found = calibrate(gates=gates | {"max_size_ratio": 0.5})
    assert [(x.title, x.passed) for x in found.gates if x.gate != "floor"] == [
        ("min_agreement on back/model.onnx", True),
        ("min_sqnr_db on front/model.onnx: y", False),
        ("max_size_ratio", True),
    ]


@pytest.mark.parametrize(
    "settings", [{"exclude": "front/model.onnx: *"}, {"graphs": "back/model.onnx"}]
)
def test_a_model_can_be_kept_as_it_is_with_its_external_data(settings):
    assert calibrate(**settings).models[1].unchanged
    assert contents("out/front") == contents("front")


def test_a_search_meets_gates_on_drift_and_size_and_its_config_gives_the_same_models():
    least = min(x.sqnr_db for x in calibrate().drift.outputs) + 6
    gates = {"min_sqnr_db": least, "max_size_ratio": 0.8}
    tuned = calibrate("tuned", gates=gates, tune={"enabled": True})
    assert tuned.passed and tuned.calibration.tune.met
    assert calibrate("again", config=tuned.tuned_config).passed
    assert all(contents("again")[name] == contents("tuned")[name] for name in QUANTIZED)


def test_each_model_is_held_to_its_own_baseline():
    Path("base.json").write_text(calibrate(bits=16).model_dump_json())
    failed = {x.title for x in calibrate(gates={"baseline": "base.json"}).gates if not x.passed}
    assert "baseline sqnr_db on front/model.onnx: y" in failed


def test_it_is_a_job_of_a_batch():
    Path("jobs.yaml").write_text("jobs: [{model: rec, config: {effort: fast}}]")
    assert invoke("batch", "jobs.yaml", "-o", "jobs").exit_code == 0
    assert set(contents("jobs/rec/model")) == set(contents("small"))


def test_inspect_describes_it():
    assert "recorded" in invoke("inspect", "rec", "--report", "report.json").stdout
    described = [(x["name"], x["calls"], x["recorded_calls"]) for x in report()["models"]]
    assert described == [(name, 96, 96) for name in (*QUANTIZED, "scale.onnx")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("calibrate rec -o out --data rec", "holds its own data"),
        ("calibrate rec -o out.onnx", "has to name a folder"),
        ("calibrate rec -o other", "is a recording"),
        ("calibrate rec -o out --graph scale.onnx", "nothing to quantize"),
        ("calibrate rec -o out --graph front/model.onnx --min-agreement 0.9", "fits no model"),
        ("fuse rec -o out", "is a recording"),
        ("compare rec small --data rec", "replay"),
    ],
)
def test_what_does_not_suit_a_recording_is_refused(words, message):
    before = contents(shutil.copytree("rec", "other"))
    result = invoke(*words.split())
    assert result.exit_code == 2 and message in result.stderr
    assert contents("other") == before and not Path("out").exists()


def edited(**changes):
    content = json.loads(Path("rec", RECORDING).read_text())
    content["version"] = changes.pop("version", 1)
    content["models"][0] |= changes
    Path("rec", RECORDING).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: edited(version=2), "newer quantcli"),
        (lambda: edited(name="../scale.onnx"), "is damaged"),
        (lambda: edited(kept=97), "missing or damaged"),
        (lambda: Path("rec/scale.onnx").unlink(), "is missing"),
        (lambda: Path("rec/scale.onnx.calls").write_bytes(b"\1" * 99), "missing or damaged"),
    ],
)
def test_a_damaged_recording_is_refused(damage, message):
    damage()
    with pytest.raises(quantcli.InputError, match=message):
        calibrate()
