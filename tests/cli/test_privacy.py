"""Reports and logs, which CI systems publish, hold nothing of the user's data or machine."""

import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from quantcli.cli.main import main
from tests.cli.calls import FAST, calibrate
from tests.decoders import export
from tests.tasks import EXAMPLES

pytestmark = pytest.mark.usefixtures("here")

REPORTS = ["r.json", "r.html", "r.md", "r.xml"]
FLAGS = [word for name in REPORTS for word in ("--report", name)]


def published(*paths):
    return "".join(Path(path).read_text("utf-8") for path in paths)


@pytest.mark.parametrize("flags", [[], ["--show-samples"]], ids=["by default", "on request"])
def test_pictures_are_shown_only_on_request(flags):
    EXAMPLES["detection"][0]().save(Path("net"))
    Path("j.yaml").write_text("jobs: [{name: a, model: net/model.onnx, data: net/calib}]")
    CliRunner().invoke(main, ["batch", "j.yaml", "-o", "out", *flags])
    assert json.loads(published("out/a/report.json"))["task"]["changed"]
    for name in ("report.json", "report.html"):
        assert ("data:image/jpeg" in published(f"out/a/{name}")) == bool(flags)


@pytest.mark.parametrize("flags", [[], ["--show-samples"]], ids=["by default", "on request"])
def test_text_is_shown_only_on_request(flags):
    folder, text = export(Path("tiny/model"), "model.onnx")
    text.write_text("w71 w72 w73 w74 w75 w76\n")
    arguments = ["compare", str(folder), str(folder), "--data", str(text), "-v", *FLAGS, *flags]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0
    assert ("w71" in result.output + published(*REPORTS)) == bool(flags)


def test_no_absolute_path_is_published_that_the_user_did_not_give(here):
    Path("m.py").write_text("def one(a, b):\n    return 1\n")
    gates = "gates: {metrics: {function: 'm.py:one', min: 0}}"
    flags = (*FAST, *FLAGS, "--tune", "--eval-data", "eval", "--cache", "cache")
    result = calibrate(*flags, config=gates)
    assert result.exit_code == 0
    texts = result.output + published(*REPORTS, "out/q.tuned.yaml")
    assert here.name not in texts and str(here.parent) not in texts


def test_nor_by_a_batch_whose_job_prints_a_traceback(here):
    Path("d.py").write_text("import json, traceback\ntraceback.print_stack()\njson.loads('')\n")
    Path("j.yaml").write_text(
        "defaults: {model: model.onnx, steps: [fuse, calibrate], config: {effort: fast}}\n"
        "jobs: [{name: a, data: calib}, {name: b, data: 'd.py:feeds'}]"
    )
    result = CliRunner().invoke(main, ["batch", "j.yaml", "-o", "out"])
    written = [x for x in Path("out").rglob("*.*") if x.suffix != ".onnx"]
    texts = result.output + published(*written)
    assert result.exit_code == 2 and "d.py" in published("out/b/log.txt")
    assert str(here.parent) not in texts and sys.prefix not in texts


def test_the_cache_is_for_its_owner_alone():
    assert calibrate(*FAST, "--cache", "cache").exit_code == 0
    paths = [Path("cache"), *Path("cache").rglob("*")]
    assert len(paths) > 2 and not any(path.stat().st_mode & 0o077 for path in paths)
