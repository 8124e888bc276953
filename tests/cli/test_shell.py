import errno
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import quantcli
from quantcli.api import commands as compare_module
from quantcli.cli.main import main
from tests.cli.calls import CALIBRATE
from tests.peers import quantize_static, small_classifier

COMPARE = ["compare", "model.onnx", "q.onnx", "--data", "eval", "--threads", "1"]
COMMANDS = [
    "calibrate",
    "quant-embedding",
    "fuse",
    "compare",
    "inspect",
    "record",
    "replay",
    "batch",
    "config",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("shell"), small_classifier()
    quantize_static(net.save(folder), folder / "q.onnx", net.batches())
    return folder


@pytest.fixture(autouse=True)
def _inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def invoke(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), prog_name="quantcli", **options)


def test_results_go_to_stdout_without_colour_even_where_it_is_forced():
    result = invoke(*COMPARE, "--min-sqnr", 10, env={"FORCE_COLOR": "1"})
    assert (result.exit_code, result.stderr) == (0, "")
    assert "logits" in result.stdout and "PASSED 1 gate" in result.stdout
    assert "\x1b" not in result.stdout and result.stdout.isascii()


def test_a_failed_gate_exits_1_and_still_writes_every_report(tmp_path):
    reports = [tmp_path / "new" / f"report.{kind}" for kind in ("json", "HTML", "md", "xml")]
    flags = [part for path in reports for part in ("--report", path)]
    result = invoke(*COMPARE, "--min-sqnr", 99, "-q", *flags)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "Gate failed: min_sqnr_db on logits: measured" in result.stderr
    assert all("min_sqnr_db" in path.read_text("utf-8") for path in reports)
    assert sorted(reports[0].parent.iterdir()) == sorted(reports)


def test_flags_beat_the_file_and_leave_its_other_gates(tmp_path):
    (tmp_path / "c.yaml").write_text("gates: {min_sqnr_db: 99, max_size_ratio: 0.9}")
    flags = ["-c", tmp_path / "c.yaml", "--min-sqnr", 10, "--report", tmp_path / "r.json"]
    assert invoke(*COMPARE, *flags).exit_code == 0
    gates = json.loads((tmp_path / "r.json").read_text())["gates"]
    assert [gate["limit"] for gate in gates] == [10, 0.9]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--report", "r.txt"], "End it in one of"),
        (["--report", "model.onnx/r.json"], "Cannot write"),
        (["--report", "old.json", "--baseline", "./old.json"], "is an input"),
        (["--report", "c.json", "-c", "c.json"], "is an input"),
        (["--report", "old.json", "-c", "c.json"], "is an input"),
        (["--provider", "TPU"], "which has CPUExecutionProvider"),
        (["--min-sqnr", "nan"], "min_sqnr_db"),
    ],
)
def test_bad_usage_exits_2_before_the_work(flags, message, monkeypatch):
    Path("old.json").write_text("{}")
    Path("c.json").write_text('{"gates": {"baseline": "old.json"}}')
    monkeypatch.setattr(compare_module, "measure", lambda *_: pytest.fail("the work started"))
    result = invoke(*COMPARE, *flags)
    assert result.exit_code == 2 and message in result.stderr
    assert len(result.stderr.splitlines()) == 1 and Path("old.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["-o", "eval/000.npz"], "is an input"), (["-o", "a.json", "--report", "a.json"], "both")],
)
def test_the_model_replaces_neither_data_nor_report(flags, message):
    result = invoke("fuse", "model.onnx", "--data", "eval", *flags)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (quantcli.DataError("Bad \x1b[31m[red]data."), 2, "Error: Bad \\x1b[31m[red]data."),
        (OSError(errno.ENOSPC, "No space left on device"), 3, "TMPDIR"),
        (MemoryError(), 3, "Out of memory"),
        (KeyError("oops"), 3, "fault of quantcli"),
        (ModuleNotFoundError(name="onnxruntime"), 3, "onnxruntime is not installed"),
        (KeyboardInterrupt(), 130, "Interrupted"),
    ],
)
def test_errors_become_one_line_and_an_exit_code(error, code, message, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(compare_module, "measure", fail)
    result = invoke(*COMPARE)
    assert result.exit_code == code and message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert ("Traceback" in invoke(*COMPARE, "-v").stderr) == (code == 3)


def test_a_terminal_gets_progress_and_a_closed_pipe_keeps_the_exit_code():
    screen, terminal = pty.openpty()
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "quantcli", *COMPARE]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=writer, stderr=terminal, env=environment) as process:
        os.close(terminal), os.close(writer)
        shown = b""
        try:
            while piece := os.read(screen, 4096):
                shown += piece
        except OSError:  # how Linux ends a terminal's output
            pass
        os.close(screen)
    assert process.returncode == 0
    assert b"Measuring drift" in shown and b"Error" not in shown


def test_threads_also_limit_a_library_that_is_loaded_late(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    (tmp_path / "m.py").write_text(
        "def threads(a, b):\n    import scipy.linalg, threadpoolctl\n"
        "    return max(pool['num_threads'] for pool in threadpoolctl.threadpool_info())\n"
    )
    (tmp_path / "c.yaml").write_text("gates: {metrics: {function: 'm.py:threads', max: 1}}")
    command = [sys.executable, "-m", "quantcli", *CALIBRATE, "-o", tmp_path / "q.onnx"]
    done = subprocess.run([*command, "-c", tmp_path / "c.yaml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_help_and_config_check_leave_onnx_alone(tmp_path):
    (tmp_path / "c.yaml").write_text("bits: 8")
    calls = [["--help"], ["config", "check", str(tmp_path / "c.yaml")]]
    calls += [[name, "--help"] for name in COMMANDS]
    program = (
        "import sys; from quantcli.cli.main import main\n"
        f"for call in {calls!r}: assert not main(call, standalone_mode=False)\n"
        "assert not {'onnx', 'onnxruntime', 'onnx_ir'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_an_example(name):
    assert f"\n    quantcli {name} " in invoke(name, "-h").stdout.partition("Example")[2]


def test_version_and_a_misspelt_command():
    assert invoke("--version").stdout == f"quantcli {quantcli.__version__}\n"
    result = invoke("quant_embedding")
    assert result.exit_code == 2 and "Did you mean 'quant-embedding'" in result.stderr


@pytest.mark.parametrize(
    ("words", "offered"),
    [("comp", "plain,compare"), ("compare --bas", "plain,--baseline"), ("inspect mo", "file,mo")],
)
def test_shell_completion(words, offered):
    environment = {"COMP_WORDS": f"quantcli {words}", "COMP_CWORD": str(len(words.split()))}
    result = invoke(env=environment | {"_QUANTCLI_COMPLETE": "bash_complete"})
    assert result.stdout.split() == [offered]


def test_the_public_names():
    assert all(getattr(quantcli, name).__name__ == name for name in quantcli.__all__)
    assert not hasattr(quantcli, "deliver")


def test_no_summary_of_a_command_is_cut_short():
    assert "..." not in invoke("-h", terminal_width=78).stdout.partition("Commands:")[2]
