"""A folder with a model, data and a jobs file, and ways to run a batch over it."""

import json
import time
from pathlib import Path

import psutil
from click.testing import CliRunner

from quantcli.cli.main import main
from tests.nets import Net

# A gate's metric runs when the model is staged but not yet committed: a good place to be killed.
METRIC = """
import os, pathlib, time

def wait(reference, candidate):
    here = pathlib.Path(__file__).parent
    if (here / "hold").exists():
        (here / "pid.part").write_text(str(os.getpid()))
        (here / "pid.part").replace(here / "pid")
        time.sleep(600)
    return 1.0

def blas_threads(reference, candidate):
    import scipy.linalg, threadpoolctl
    return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())

def crash(reference, candidate):
    os.kill(os.getpid(), 9)
"""

JOBS = """
version: 1
defaults:
  model: net/model.onnx
  data: net/calib
  eval_data: net/eval
  config: {gates: {min_sqnr_db: 15}}
jobs:
  - name: good
  - name: strict
    config: {effort: fast, gates: {min_sqnr_db: 120}}
  - name: chain
    steps: [fuse, calibrate]
    config:
      effort: fast
      gates: {max_size_ratio: 0.9, metrics: {function: "metric.py:wait", min: 1}}
  - name: corrupt
    model: corrupt.onnx
  - name: slow
    data: "slow.py:feeds"
    timeout: 0.3
"""
VERDICTS = {
    "good": "passed",
    "strict": "failed",
    "chain": "passed",
    "corrupt": "refused",
    "slow": "timed_out",
}


class Project:
    def __init__(self, root: Path) -> None:
        self.root, self.out, self.jobs_file = root, root / "out", root / "jobs.yaml"
        net = Net()
        net.output(net.conv(net.op("Relu", net.norm(net.conv(net.image(), 4, 32), 32)), 32, 32))
        self.model = net.save(root / "net")
        (root / "corrupt.onnx").write_bytes(self.model.read_bytes()[:1000])
        (root / "metric.py").write_text(METRIC)
        (root / "slow.py").write_text("import time\ndef feeds():\n    time.sleep(600)\n")
        self.write(JOBS)

    def write(self, jobs: str) -> Path:
        self.jobs_file.write_text(jobs, encoding="utf-8")
        return self.jobs_file

    def arguments(self, *flags) -> list[str]:
        return ["batch", str(self.jobs_file), "-o", str(self.out), *map(str, flags)]

    def run(self, *flags):
        return CliRunner().invoke(main, self.arguments(*flags))

    def outcomes(self, name="summary.json") -> dict[str, dict]:
        return {job["name"]: job for job in json.loads((self.out / name).read_text())["jobs"]}

    def verdicts(self) -> dict[str, str]:
        return {name: job["status"] for name, job in self.outcomes().items()}

    def models(self) -> dict[str, bytes]:
        return {path.parent.name: path.read_bytes() for path in self.out.glob("*/model.onnx")}

    def hold(self) -> None:
        """Make the job `chain` stop midway."""
        (self.root / "hold").touch()

    def held_job(self) -> psutil.Process:
        """Wait for the process that has stopped midway; later ones will run through."""
        eventually((self.root / "pid").exists)
        (self.root / "hold").unlink()
        return psutil.Process(int((self.root / "pid").read_text()))


def eventually(condition, seconds=240) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
