"""What makes a finished job run again."""

import os

import numpy as np
import pytest

from quantcli.batch import reuse
from quantcli.batch.expand import read_jobs
from quantcli.batch.job import RECEIPT
from quantcli.batch.steps import run_steps
from tests.graph.files import WIDTH, dense, write

JOB = """
jobs:
  model: big/m.onnx
  data: x.npz
  steps: fuse
  timeout: 100
  config: {gates: {min_sqnr_db: 15, metrics: {function: "metric.py:wait", min: 1}}}
"""


@pytest.fixture
def finished(project):
    write(dense(), project.root / "big" / "m.onnx", external=True)
    np.savez(project.root / "x.npz", x=np.random.default_rng(0).normal(size=(8, WIDTH)))
    (job,) = read_jobs(project.write(JOB))
    project.out.mkdir()
    receipt = run_steps(job, project.out, project.out, 1)
    receipt = receipt.model_copy(update={"inputs": reuse.inputs_hash(job)})
    (project.out / RECEIPT).write_text(receipt.model_dump_json())
    return project


def stands(project):
    (job,) = read_jobs(project.jobs_file)
    return reuse.earlier_outcome(job, project.out, reuse.inputs_hash(job)) is not None


def test_dates_comments_and_the_time_limit_do_not_count(finished):
    finished.write("# A comment.\n" + JOB.replace("100", "200"))
    for path in finished.root.rglob("*"):
        os.utime(path, (1, 1))
    assert stands(finished)


@pytest.mark.parametrize(
    "name",
    [
        "big/m.onnx",
        "big/weights.bin",
        "x.npz",
        "metric.py",
        "out/model.onnx",
        "out/report.json",
        "out/job.json",
    ],
)
def test_one_changed_byte_counts_even_at_the_same_size_and_date(finished, name):
    path = finished.root / name
    before, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not stands(finished)


def test_the_config_and_the_versions_count(finished, monkeypatch):
    finished.write(JOB.replace("15", "16"))
    assert not stands(finished)
    finished.write(JOB)
    assert stands(finished)
    monkeypatch.setattr(reuse, "_versions", lambda: ["another"])
    assert not stands(finished)


def test_data_from_a_function_is_never_taken_for_unchanged(project):
    (job,) = read_jobs(project.write("jobs: {model: net/model.onnx, data: 'slow.py:feeds'}"))
    assert reuse.inputs_hash(job) is None
