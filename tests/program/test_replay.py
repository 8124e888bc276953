import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import quantcli
from quantcli.cli.main import main
from quantcli.evaluate.lines import compare_lines
from tests.program.apps import PIPELINE, QUANTCLI, app, mlp, report

pytestmark = pytest.mark.usefixtures("pipeline")
COMMAND = [sys.executable, "app.py", "100", "300"]


def replay(*flags, command=COMMAND):
    words = ["replay", "small", "--report", "report.json", *map(str, flags), "--", *command]
    return CliRunner().invoke(main, words)


def test_it_reports_what_the_program_prints_with_the_new_models_in_place():
    result = replay("--min-agreement", 0.9)
    assert result.exit_code == 0 and "Fit to ship" in result.stdout and not result.stderr
    dropped_in = [sys.executable, "../app.py", *COMMAND[2:]]
    want = subprocess.check_output(COMMAND).splitlines()
    got = subprocess.check_output(dropped_in, cwd="small").splitlines()
    found = report()
    assert found["task"]["agreement"] == pytest.approx(sum(map(bytes.__eq__, want, got)) / 200)
    after = found["program"]["after"]
    assert after["lines"] == 200 and after["cpu_seconds"] > 0 and after["peak_bytes"] > 1e7


def test_the_floor_fails_and_the_model_to_blame_is_named_without_quoting_a_line():
    mlp("small/front/model.onnx")  # with other weights
    app(PIPELINE.replace("print(seed,", "print('secret',"))
    result = replay("--report", "r.html")
    assert result.exit_code == 1 and "front/model.onnx is most to blame" in result.stderr
    back, front, scale = (model["changed_lines"] for model in report()["models"])
    assert back < 10 and front > 30 and scale is None
    assert "secret" not in result.output + Path("r.html").read_text() + str(report())


def test_a_program_that_breaks_with_the_new_models_fails_whatever_the_gate():
    mlp("small/back/model.onnx", 4, "logits")
    Path("small/front/model.onnx").write_bytes(b"no model")
    result = replay("--min-agreement", 0)
    assert result.exit_code == 1 and "exited with code 1" in result.stderr


def test_every_run_gets_the_piped_input_and_models_from_bytes_are_swapped():
    mlp("small/back/model.onnx", 4, "logits")
    command = app("""
        back = load(open("back/model.onnx", "rb").read())
        for line in sys.stdin:
            print("class", back.run(None, {"x": row(int(line))})[0].argmax())
        """)
    words = [*QUANTCLI, "replay", "small", "--show-samples", "--report", "report.json", "--"]
    lines = "".join(f"{n}\n" for n in range(40))
    done = subprocess.run([*words, *command], input=lines, capture_output=True, text=True)
    assert done.returncode == 1 and "did not load front/model.onnx" in done.stderr
    found = report()
    assert (found["program"]["runs"], found["program"]["after"]["lines"]) == (3, 40)
    assert found["task"]["changed"][0]["before"]["text"].startswith("class ")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("load('back/model.onnx'); print(os.getpid())", "changes from run to run"),
        ("load('small/back/model.onnx'); print(1)", "Give it the originals"),
        ("load('back/model.onnx')", "prints nothing"),
        ("sys.exit('no such samples')", "exited with code 1: no such samples"),
    ],
)
def test_there_is_no_verdict_on_a_program_that_shows_nothing(body, message):
    result = replay(command=app(body))
    assert result.exit_code == 2 and message in result.stderr and not Path("report.json").exists()


def test_one_line_is_too_little_for_a_gate():
    command = app("load('back/model.onnx'); print('done')")
    found = quantcli.replay("small", command, gates={"min_agreement": 0.9}).report
    assert not found.passed and found.thin_evidence


@pytest.mark.parametrize(
    ("models", "settings", "message"),
    [
        ("rec", {}, "is a recording"),
        ("front", {}, "calibrate made from a recording"),
        ("small", {"gates": {"min_sqnr_db": 20}}, "no effect in replay"),
    ],
)
def test_bad_requests_are_refused_before_the_program_runs(models, settings, message):
    with pytest.raises(quantcli.InputError, match=message):
        quantcli.replay(models, ["touch", "ran"], **settings)
    assert not Path("ran").exists()


def test_a_lost_line_does_not_spoil_those_after_it():
    lines = [b"%d" % n for n in range(10)]
    assert compare_lines(lines, lines[:2] + lines[3:]).task.agreement == 0.9
