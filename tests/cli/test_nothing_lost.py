"""`calibrate` when it is stopped, cannot write, or meets what it does not know."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner
from onnx.helper import make_opsetid

from quantcli.cli.main import main
from quantcli.graph import save, storage
from quantcli.system.threads import NO_TELEMETRY
from tests.cli.calls import CALIBRATE, FAST, OUTPUT, calibrate, files_in
from tests.nets import Net, describe, worst_sqnr_db
from tests.peers import small_classifier

pytestmark = pytest.mark.usefixtures("here")

# A metric runs while the result is staged and every scratch file exists.
STOP = "import os, time\ndef stop(a, b):\n    os.kill(os.getpid(), {:d})\n    time.sleep(60)\n"


@pytest.fixture
def earlier(here, monkeypatch):
    """The files of an earlier output, which has external data."""
    net = small_classifier()
    net.external_data = True
    net.save(here)
    monkeypatch.setattr(save, "EXTERNAL_FROM_BYTES", 0)
    monkeypatch.setattr(storage, "STORED_FROM_BYTES", 8192)
    assert calibrate(*FAST, "--observer", "abs_max").exit_code == 0
    assert len(files_in()) == 2
    return files_in()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_signal_leaves_the_earlier_output_and_in_the_end_no_litter(earlier, number, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    Path("m.py").write_text(STOP.format(number))
    Path("c.yaml").write_text("gates: {metrics: {function: 'm.py:stop', min: 0}}")
    environment = {name: x for name, x in os.environ.items() if name not in NO_TELEMETRY}
    done = subprocess.run(
        [sys.executable, "-m", "quantcli", *CALIBRATE, *FAST, "-c", "c.yaml"],
        env=environment | {"TMPDIR": str(scratch)},
        # A test run in the background would pass on its deafness to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
    )
    if number == signal.SIGKILL:
        assert done.returncode == -number
        assert {name: x for name, x in files_in().items() if name[0] != "."} == earlier
        calibrate(*FAST, "--observer", "abs_max")
    else:
        assert (done.returncode, done.stderr) == (128 + number, "Interrupted.\n")
        assert not list(scratch.iterdir())
    assert files_in() == earlier


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize("room", [0, 1500, 6000])
def test_a_full_disk_exits_3_and_leaves_the_earlier_output(earlier, room, effort):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        result = calibrate("--effort", effort)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 3 and "space" in result.stderr, result.stderr
    assert len(result.stderr.splitlines()) == 1 and files_in() == earlier


@pytest.mark.parametrize("flag", ["-o", "--report", "--cache"])
def test_a_place_that_cannot_be_written_is_refused_before_the_data_is_run(flag, monkeypatch):
    monkeypatch.setattr("onnxruntime.InferenceSession", lambda *_, **__: pytest.fail("it ran"))
    result = calibrate(flag, "model.onnx/inside.json")
    assert result.exit_code == 2 and "Cannot write" in result.stderr


def test_operators_of_other_domains_pass_through_unchanged(here):
    net = Net("foreign")
    net.model.opset_import.extend([make_opsetid("com.microsoft", 1), make_opsetid("ai.onnx.ml", 3)])
    hidden = net.dense(net.input("x", ["batch", 32]), 32, 32)
    hidden = net.op("QuickGelu", hidden, domain="com.microsoft", alpha=1.5)
    net.graph.value_info.append(describe(hidden, ["batch", 32]))
    scores = net.dense(hidden, 32, 8)
    net.output(net.op("Scaler", scores, domain="ai.onnx.ml", offset=[0.5], scale=[2.0], out="y"))
    net.graph.output[0].CopyFrom(describe("y", ["batch", 8]))
    model = net.save(here)
    assert calibrate().exit_code == 0

    def foreign(path):
        nodes = onnx.load(path).graph.node
        return [(n.domain, n.op_type, n.name, list(n.attribute)) for n in nodes if n.domain]

    assert foreign(OUTPUT) == foreign(model) and len(foreign(model)) == 2
    assert 25 < worst_sqnr_db(model, OUTPUT, net.batches()) < 80


def test_an_operator_that_the_runtime_lacks_is_named(here):
    model = onnx.load("model.onnx")
    model.opset_import.append(make_opsetid("acme", 1))
    node = next(node for node in model.graph.node if node.op_type == "Relu")
    node.domain, node.op_type = "acme", "Wobble"
    onnx.save(model, "model.onnx")
    result = calibrate()
    assert result.exit_code == 2 and "Wobble" in result.stderr and not OUTPUT.exists()


@pytest.mark.parametrize("name", ["r.json", "r.xml", "r.md", "r.html"])
def test_a_report_replaces_only_an_unchanged_report(name):
    for _ in range(2):
        assert calibrate(*FAST, "--report", name).exit_code == 0
    Path(name).write_text(edited := Path(name).read_text() + "my notes")
    result = calibrate(*FAST, "--report", name)
    assert result.exit_code == 2 and "has been changed" in result.stderr
    assert Path(name).read_text() == edited


def test_tuning_replaces_only_its_own_unchanged_config():
    flags, tuned = (*FAST, "--tune", "--max-size", 0.9), Path("out/q.tuned.yaml")
    for _ in range(2):
        assert calibrate(*flags).exit_code == 0
    tuned.write_text(edited := tuned.read_text() + "seed: 3\n")
    assert calibrate(*flags).exit_code == 2 and tuned.read_text() == edited


@pytest.mark.parametrize("flag", ["-o", "--report"])
def test_linked_files_and_those_beside_the_model_are_inputs(flag):
    Path("config.json").write_text("{}")
    Path("calib/000.npz").rename("linked.json")
    Path("calib/000.npz").symlink_to("../linked.json")
    for name in ("config.json", "linked.json", "missing/../config.json"):
        result = calibrate(*FAST, flag, name)
        assert result.exit_code == 2 and "is an input" in result.stderr


def test_a_batch_replaces_no_file_of_the_users():
    Path("j.yaml").write_text("jobs: [{name: a, model: model.onnx, steps: fuse}]")
    Path("out/a").mkdir(parents=True)
    Path("out/a/model.onnx").write_text("mine")
    assert CliRunner().invoke(main, ["batch", "j.yaml", "-o", "out"]).exit_code == 2
    assert files_in("out/a") == {"model.onnx": b"mine"}
