import os
import resource
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from quantcli.program.manifest import RECORDING
from tests.program.apps import QUANTCLI, app, calls, entries, mlp, record, row

TEN_CALLS = """
session = load("m.onnx")
for seed in range(10):
    session.run(None, {"x": row(seed)})
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mlp("m.onnx")


def seeds_in(name):
    by_content = {row(seed).tobytes(): seed for seed in range(100)}
    return sorted(by_content[batch.feeds["x"].tobytes()] for batch in calls(name))


def test_every_way_to_run_a_model_is_recorded():
    done = record(
        app("""
        import multiprocessing, subprocess, threading
        session = ort.InferenceSession(path_or_bytes="m.onnx")
        if sys.argv[1:]:
            session.run(None, {"x": row(0)})
            sys.exit()
        subprocess.run([sys.executable, "app.py", "child"], check=True)
        value = ort.OrtValue.ortvalue_from_numpy
        session.run(output_names=None, input_feed={"x": row(1)})
        session.run(None, {"x": row(2).tolist()})
        session.run(None, {"x": value(row(3))})
        session.run_with_ort_values(None, {"x": value(row(4))})

        binding, buffer = session.io_binding(), row(5)
        binding.bind_output("y")
        binding.bind_cpu_input("x", buffer)
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_input("x", value(row(6)))
        session.run_with_iobinding(binding)
        # Filled after it is bound, and then overwritten by the run.
        binding.bind_input("x", "cpu", 0, np.float32, (1, 64), buffer.ctypes.data)
        binding.bind_output("y", "cpu", 0, np.float32, (1, 64), buffer.ctypes.data)
        buffer[:] = row(7)
        session.run_with_iobinding(iobinding=binding)

        session = load("m.onnx")
        def run(*seeds):
            for seed in seeds:
                session.run(None, {"x": row(seed)})
        forked = multiprocessing.get_context("fork").Process(target=run, args=(8, 9))
        threads = [threading.Thread(target=run, args=range(n, n + 10)) for n in (10, 20, 30)]
        for worker in (forked, *threads):
            worker.start()
        for worker in (forked, *threads):
            worker.join()
        """)
    )
    assert done.returncode == 0, done.stderr
    assert seeds_in("m.onnx") == list(range(40))
    assert entries()["m.onnx"].calls == 40


def test_models_are_kept_whole_under_names_that_do_not_collide():
    for name in ("a/model.onnx", "b/model.onnx", "c/other.onnx", "d/third.onnx"):
        mlp(name, save_as_external_data=name > "c", location="weights.bin")
    mlp("made.bin"), mlp("gone.onnx")
    gone = Path("gone.onnx").read_bytes()
    done = record(
        app("""
        given = ["a/model.onnx", "b/model.onnx", "c/other.onnx", "d/third.onnx", "gone.onnx"]
        for model in (*given, *(open(name, "rb").read() for name in ("m.onnx", "made.bin"))):
            load(model).run(None, {"x": row(0)})
        os.remove("gone.onnx")
        """)
    )
    assert done.returncode == 0, done.stderr
    found = entries()
    nameless = found.pop(next(name for name in found if name.startswith("model-")))
    assert Path("rec", nameless.name).read_bytes() == Path("made.bin").read_bytes()
    assert Path("rec", found.pop("gone.onnx").name).read_bytes() == gone
    kept = sorted(name for entry in found.values() for name in entry.files)
    assert kept == [
        *("a/model.onnx", "b/model.onnx", "c/other.onnx", "c/weights.bin"),
        *("d/third.onnx", "d/weights.bin", "m.onnx"),
    ]
    assert all(Path("rec", name).read_bytes() == Path(name).read_bytes() for name in kept)


def test_the_program_runs_as_it_would_alone_and_the_recording_is_private():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("OWN = True")
    body = """
        import sitecustomize
        print(sys.stdin.read(), sitecustomize.OWN, "quantcli" in sys.modules, sys.argv[1:])
        print("a remark", file=sys.stderr)
        open("its own", "w").close()
        sys.exit(7)
        """
    command = [*app(TEN_CALLS + body.replace(" " * 8, "")), "-o", "--quiet"]
    environment = {**os.environ, "PYTHONPATH": "site"}
    done = record(command, input="typed", env=environment, umask=0o022)
    assert (done.returncode, done.stdout) == (7, "typed True False ['-o', '--quiet']\n")
    assert done.stderr.startswith("a remark\n") and "exited with code 7" in done.stderr
    assert stat.S_IMODE(Path("its own").stat().st_mode) == 0o644
    assert all(x.stat().st_mode & 0o077 == 0 for x in (Path("rec"), *Path("rec").rglob("*")))


@pytest.mark.parametrize(
    ("end", "code"), [("raise ValueError", 1), ("os.kill(os.getpid(), signal.SIGKILL)", 137)]
)
def test_the_calls_before_a_crash_or_a_kill_are_kept(end, code):
    assert record(app(TEN_CALLS + end)).returncode == code
    assert seeds_in("m.onnx") == list(range(10))


def listening():
    """A recorded program that waits for a signal, and then says how many it got."""
    body = """
import time
caught = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: caught.append(1))
print("ready", flush=True)
while not caught:
    time.sleep(0.01)
time.sleep(0.4)
print(len(caught))
"""
    command = [*QUANTCLI, "record", "-o", "rec", "--", *app(TEN_CALLS + body)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    assert process.stdout.readline() == "ready\n"
    return process


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_a_signal_reaches_the_program_once(send, number):
    with listening() as process:
        send(process.pid, number)
        assert (process.stdout.read(), process.wait()) == ("1\n", 0)
    assert entries()["m.onnx"].kept == 10


def test_a_killed_recorder_leaves_no_recording_and_the_next_run_tidies_up():
    with listening() as process:
        os.killpg(process.pid, signal.SIGKILL)
    (left,) = Path().glob(".quantcli-*")
    assert not Path("rec").exists() and left.stat().st_mode & 0o077 == 0
    assert record(app(TEN_CALLS)).returncode == 0 and not left.exists()


def test_a_full_disk_leaves_the_program_running_and_the_earlier_recording_whole():
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert record(app(TEN_CALLS)).returncode == 0
    done = record(app(TEN_CALLS.replace("10", "500") + "print('done')"), preexec_fn=small_disk)
    assert (done.returncode, done.stdout) == (3, "done\n")
    assert "Nothing was recorded" in done.stderr and "File too large" in done.stderr
    assert entries()["m.onnx"].kept == 10 and not list(Path().glob(".quantcli-*"))


def test_a_new_recording_replaces_only_an_earlier_one():
    mlp("n.onnx")
    assert record(app(TEN_CALLS)).returncode == 0
    Path("rec/notes.txt").write_text("mine")
    assert record(app(TEN_CALLS.replace("m.onnx", "n.onnx"))).returncode == 0
    names = {path.name for path in Path("rec").glob("[!.]*")}
    assert names == {"n.onnx", "n.onnx.calls", "notes.txt", RECORDING}
    done = record(["touch", "ran"], output=".")
    assert done.returncode == 2 and "holds other files" in done.stderr and not Path("ran").exists()


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["true"], "no Python process"),
        ([sys.executable, "-I", "-c", "pass"], "no Python process"),
        ([sys.executable, "-c", "pass"], "never imported onnxruntime"),
        ([sys.executable, "-c", "import onnxruntime"], "loaded no model"),
        (
            [sys.executable, "-c", "import onnxruntime as o; o.InferenceSession('m.onnx')"],
            "ran none",
        ),
        (["app.py"], "Try: python app.py"),
        ([], "no program to run"),
    ],
)
def test_it_says_why_nothing_was_recorded(command, why):
    done = record(command)
    assert done.returncode == 2 and why in done.stderr and not Path("rec").exists()


def test_the_limits_hold_for_all_processes_together():
    body = """
        session = load("m.onnx")
        for first in (0, 30, 60):
            if os.fork() == 0:
                for seed in 3 * [*range(first, first + 30)]:
                    session.run(None, {"x": row(seed)})
                os._exit(0)
            os.wait()
        """
    assert record(app(body), "--max-megabytes", 20 * 256e-6).returncode == 0
    seeds = seeds_in("m.onnx")
    assert len(seeds) == 20 and set(np.array(seeds) // 30) == {0, 1, 2}
    assert entries()["m.onnx"].calls == 270
