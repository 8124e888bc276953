"""A refused run leaves no earlier pass, and the exit code survives closed streams."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from quantcli.cli import run
from quantcli.cli.main import main
from tests.cli.calls import CALIBRATE, FAST, OUTPUT, calibrate

pytestmark = pytest.mark.usefixtures("here")

REPORTS = [f"r.{suffix}" for suffix in ("json", "xml", "md", "html")]
FLAGS = [word for name in REPORTS for word in ("--report", name)]


@pytest.mark.parametrize(
    "fault", [["--data", "none"], ["--bits", "x"], ["--bogus"], ["-c", "none"]]
)
def test_a_refused_run_removes_the_earlier_reports(fault):
    assert calibrate(*FAST, *FLAGS).exit_code == 0
    assert calibrate(*fault, *FLAGS).exit_code == 2
    assert not any(Path(name).exists() for name in REPORTS)


def test_it_spares_a_baseline_and_a_file_that_is_no_report():
    calibrate(*FAST, *FLAGS)
    Path("r.md").write_text("my notes")
    assert calibrate("--baseline", "r.json", *FLAGS).exit_code == 2
    assert calibrate(*FLAGS, config="gates: {baseline: r.json").exit_code == 2
    assert Path("r.json").exists() and Path("r.md").exists()


def test_a_refused_batch_removes_its_summaries_and_steps_are_judged_on_held_out_samples():
    job = "{name: a, model: model.onnx, data: calib, steps: [calibrate, fuse]}"
    Path("j.yaml").write_text(f"jobs: [{job}]")
    assert CliRunner().invoke(main, ["batch", "j.yaml", "-o", "out"]).exit_code == 0
    assert '"data": "held_out"' in Path("out/a/report.json").read_text()
    Path("j.yaml").write_text(f"jbos: [{job}]")
    assert CliRunner().invoke(main, ["batch", "j.yaml", "-o", "out"]).exit_code == 2
    assert [path.name for path in Path("out").iterdir()] == ["a"]


@pytest.mark.parametrize("closed", [1, 2])
def test_a_closed_stream_does_not_change_the_exit_code(closed):
    command = [sys.executable, "-m", "quantcli", *CALIBRATE, *FAST]
    codes = [
        subprocess.run(command + extra, preexec_fn=lambda: os.close(closed)).returncode
        for extra in ([], ["--bits", "3"])
    ]
    assert codes == [0, 2] and OUTPUT.exists()


def test_an_interrupt_that_a_library_turns_into_an_error_exits_130(monkeypatch):
    def loading(*_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    monkeypatch.setattr(run, "_check_destinations", loading)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    result = calibrate()
    signal.signal(signal.SIGINT, previous)
    assert (result.exit_code, result.stderr) == (130, "Interrupted.\n")


def test_a_newline_in_an_error_starts_no_line():
    assert len(calibrate("--data", "a\nPASSED").stderr.splitlines()) == 1
