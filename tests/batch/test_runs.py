"""Whole batches, with real processes."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from quantcli.batch import cluster
from tests.batch.project import VERDICTS, Project, eventually, has_ended
from tests.nets import worst_sqnr_db

# One worker takes them all, so that the unbroken run is made once.


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("unbroken"))
    project.result = project.run("--jobs", 2, "--report", project.root / "summary.html")
    return project


@contextmanager
def started(*arguments):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **quiet) as process:
        try:
            yield process
        finally:
            process.kill()


def hidden_in(folder):
    return {path.name for path in folder.rglob(".*")}


def test_each_job_gets_its_own_verdict_and_the_batch_the_worst(unbroken):
    assert unbroken.verdicts() == VERDICTS
    assert unbroken.result.exit_code == 3
    outcomes = unbroken.outcomes()
    assert "min_sqnr_db" in outcomes["strict"]["message"]
    assert "corrupt.onnx is not an ONNX model" in outcomes["corrupt"]["message"]
    assert "timeout" in outcomes["slow"]["message"]
    pages = [(unbroken.root / name).read_text() for name in ("summary.html", "out/summary.md")]
    for text in (unbroken.result.stdout, *pages):
        assert "2 passed, 1 failed, 1 refused, 1 timed out" in text
    assert "\x1b" not in unbroken.result.output and "Traceback" not in unbroken.result.output
    assert hidden_in(unbroken.out) == {".quantcli.json"}


def test_only_jobs_that_pass_leave_a_model(unbroken):
    assert set(unbroken.models()) == {"good", "chain"}
    feeds = [dict(np.load(path)) for path in (unbroken.root / "net" / "eval").iterdir()]
    for name in ("good", "chain"):
        model = unbroken.out / name / "model.onnx"
        onnx.checker.check_model(model, full_check=True)
        assert worst_sqnr_db(unbroken.model, model, feeds) > 20
    assert not json.loads((unbroken.out / "strict" / "report.json").read_text())["passed"]


def test_several_steps_are_judged_against_the_original(unbroken):
    folder = unbroken.out / "chain"
    steps = unbroken.outcomes()["chain"]["steps"]
    assert [step["command"] for step in steps] == ["fuse", "calibrate", "compare"]
    report = json.loads((folder / steps[-1]["report"]).read_text())
    assert report["reference"]["path"] == str(unbroken.model)
    assert report["candidate"]["path"] == str(folder / "model.onnx")
    assert report["size_ratio"] == len(unbroken.models()["chain"]) / unbroken.model.stat().st_size
    assert "max_size_ratio" in [gate["gate"] for gate in report["gates"]]


def test_junit_has_a_suite_for_each_job(unbroken):
    root = ElementTree.parse(unbroken.out / "junit.xml").getroot()
    counts = {s.get("name"): (int(s.get("failures")), int(s.get("errors"))) for s in root}
    clean, error = (0, 0), (0, 1)
    assert counts == {
        "good": clean,
        "strict": (1, 0),
        "chain": clean,
        "corrupt": error,
        "slow": error,
    }
    assert int(root.get("tests")) == len(root.findall("testsuite/testcase"))
    assert root.find("testsuite/testcase[failure]").get("name").startswith("min_sqnr_db")


def test_a_rerun_elsewhere_skips_what_has_finished(unbroken, project):
    shutil.copytree(unbroken.out, project.out)
    project.write(project.jobs_file.read_text().partition("  - name: corrupt")[0])
    result = project.run("-q")
    assert all(job["reused"] for job in project.outcomes().values())
    assert (result.exit_code, result.stdout) == (1, "")
    assert "strict: FAILED" in result.stderr


def test_killed_midway_and_rerun_it_ends_the_same(unbroken, project):
    project.hold()
    with started("quantcli", *project.arguments()) as batch:
        job = project.held_job()
        batch.send_signal(signal.SIGKILL)
    eventually(lambda: has_ended(job))
    assert set(project.models()) == {"good"}
    project.run()
    assert project.verdicts() == VERDICTS
    assert project.models() == unbroken.models()
    assert hidden_in(project.out) == {".quantcli.json"}


def test_sigterm_ends_the_jobs_and_leaves_no_verdict(project):
    config = "{gates: {metrics: {function: 'metric.py:wait', min: 1}}}"
    project.write(f"jobs: {{model: net/model.onnx, data: net/eval, steps: fuse, config: {config}}}")
    assert project.run().exit_code == 0
    earlier = project.models()
    project.write(project.jobs_file.read_text().replace("min: 1", "min: 0"))
    project.hold()
    with started("quantcli", *project.arguments()) as batch:
        job = project.held_job()
        batch.terminate()
        assert batch.wait() == 128 + signal.SIGTERM
    assert has_ended(job)
    left = sorted(path.name for path in project.out.rglob("*"))
    assert left == [".quantcli.json", "model.onnx", "net"] and project.models() == earlier


def test_a_crash_costs_one_job_and_keep_failed_keeps_the_model(project, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    project.write("""
        defaults: {model: net/model.onnx, data: net/eval, steps: fuse}
        jobs:
          - {name: dies, config: {gates: {metrics: {function: "metric.py:crash", min: 1}}}}
          - name: kept
            keep_failed: true
            config:
              threads: 2
              gates: {max_size_ratio: 0.01, metrics: {function: "metric.py:blas_threads", max: 1}}
    """)
    assert project.run().exit_code == 3
    assert project.verdicts() == {"dies": "crashed", "kept": "failed"}
    assert "memory" in project.outcomes()["dies"]["message"]
    assert set(project.models()) == {"kept"}
    # With more threads than one, runners of different sizes would round weights differently.
    assert project.outcomes()["kept"]["steps"][0]["gates"][0]["value"] == 1
    assert hidden_in(project.out) == {".quantcli.json"}


def test_merged_shards_agree_with_one_run(unbroken, project):
    assert project.run("--shard", "2/2").exit_code == 2
    assert project.run("--merge", project.out).exit_code == 3
    assert project.verdicts() == dict.fromkeys(VERDICTS, "missing") | {
        name: VERDICTS[name] for name in ("strict", "corrupt")
    }
    project.run("--shard", "1/2")
    assert project.run("--merge", project.out).exit_code == 3
    assert list(project.verdicts().items()) == list(VERDICTS.items())
    assert project.models() == unbroken.models()
    assert len(ElementTree.parse(project.out / "junit.xml").getroot()) == len(VERDICTS)

    shutil.copytree(project.out, project.root / "copy")
    assert "both report on" in project.run("--merge", project.root).stderr
    project.write(project.jobs_file.read_text().replace("15", "16"))
    assert "different jobs file" in project.run("--merge", project.out).stderr


@contextmanager
def dask_cluster(folder):
    """A scheduler in this process and two worker processes, all on loopback."""
    from distributed import LocalCluster

    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    flags = [*loopback, "--no-nanny", "--nthreads", 1, "--local-directory", folder]
    with ExitStack() as stack:
        local = LocalCluster(
            n_workers=0,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
        address = stack.enter_context(local).scheduler_address
        command = ("distributed.cli.dask_worker", address, *flags)
        workers = [stack.enter_context(started(*command)) for _ in range(2)]
        eventually(lambda: len(local.scheduler.workers) == 2)
        yield address, workers


def test_dask_agrees_though_a_worker_is_killed_mid_job(unbroken, project):
    project.hold()
    with dask_cluster(project.root / "dask") as (address, workers), ThreadPoolExecutor(1) as pool:

        def kill_the_worker():
            job = project.held_job()
            next(worker for worker in workers if worker.pid == job.ppid()).kill()
            eventually(lambda: has_ended(job))

        killing = pool.submit(kill_the_worker)
        result = project.run("--scheduler", address)
        killing.result()
    assert result.exit_code == 3
    assert project.verdicts() == VERDICTS
    assert project.models() == unbroken.models()


def test_a_bad_scheduler_address_and_a_missing_extra_are_usage_errors(project, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.1)
    result = project.run("--scheduler", "pigeon://127.0.0.1")
    assert result.exit_code == 2 and "No Dask scheduler" in result.stderr
    monkeypatch.setitem(sys.modules, "distributed", None)
    result = project.run("--scheduler", "pigeon://127.0.0.1")
    assert result.exit_code == 2 and "[dask]" in result.stderr
    assert not project.out.exists()
