"""The files in v1/ are in version 1 of their formats. They are never regenerated."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import quantcli
from quantcli.cli.main import main
from quantcli.config.migration import migrated
from quantcli.system.owned_folder import OwnedFolder
from quantcli.system.seals import standing
from tests.program.apps import calls, row

LENET = [f"sample_models/lenet/{name}" for name in ("model.onnx", "calib.npz", "eval.npz")]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    here = Path(__file__).parent
    monkeypatch.chdir(shutil.copytree(here / "v1", tmp_path / "v1"))
    shutil.copytree(here.parents[1] / "sample_models/lenet", "sample_models/lenet")


def assert_holds(new, old):
    """Fields may have been added."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def test_a_report_opens_whole():
    text = Path("report.json").read_text()
    report = quantcli.Report.model_validate_json(text)
    assert_holds(report.model_dump(mode="json"), json.loads(text))


def test_a_config_means_the_same_and_a_baseline_still_gates():
    def run(**settings):
        options = {"config": "config.yaml", "eval_data": LENET[2]}
        gates = {"baseline": "report.json", "tolerance": {"sqnr_db": 2}}
        return quantcli.calibrate(*LENET[:2], "out.onnx", gates=gates, **options, **settings).report

    report = run()
    assert report.passed and "baseline sqnr_db" in [gate.gate for gate in report.gates]
    assert_holds(
        report.config | {"gates": None},
        {**migrated(json.loads(Path("report.json").read_text())["config"]), "gates": None},
    )
    assert not run(bits=4).passed


def test_the_summaries_of_shards_merge():
    result = CliRunner().invoke(main, ["batch", "jobs.yaml", "-o", "out", "--merge", "."])
    assert result.exit_code == 0, result.output
    shards = [json.loads(path.read_text())["jobs"][0] for path in sorted(Path().glob("summary-*"))]
    assert_holds(json.loads(Path("out/summary.json").read_text())["jobs"], shards)


def test_a_report_without_a_seal_is_kept_when_a_run_takes_its_name():
    earlier = json.dumps(json.loads(Path("report.json").read_text()), indent=2).encode()
    Path("report.json").write_bytes(earlier)  # laid out as quantcli wrote it
    result = CliRunner().invoke(main, ["inspect", LENET[0], "--report", "report.json"])
    assert result.exit_code == 0 and "report.json.bak" in result.stderr
    assert Path("report.json.bak").read_bytes() == earlier


def test_a_folders_record_still_proves_its_files():
    folder = OwnedFolder(Path("folder"))
    folder.check(["config.json"])
    Path("folder/config.json").write_text("edited")
    with pytest.raises(quantcli.InputError, match="would be replaced"):
        folder.check(["config.json"])


def test_a_seal_still_proves_its_file():
    assert standing(Path("sealed.yaml")) == "ours"


def test_a_jobs_folder_without_a_record_is_taken_over():
    jobs = Path("j.yaml")
    jobs.write_text(f"jobs: [{{name: a, model: {LENET[0]}, steps: fuse}}]")
    assert CliRunner().invoke(main, ["batch", "j.yaml", "-o", "out"]).exit_code == 0
    Path("out/a/.quantcli.json").unlink()
    jobs.write_text(jobs.read_text().replace("fuse", "fuse, config: {seed: 1}"))
    assert CliRunner().invoke(main, ["batch", "j.yaml", "-o", "out"]).exit_code == 0
    assert json.loads(Path("out/a/report.json").read_text())["config"]["seed"] == 1


def test_a_recording_gives_all_its_calls():
    report = quantcli.calibrate("program/recording", None, "again").report
    assert report.passed and report.models[0].task.agreement > 0.9
    kept = {batch.feeds["x"].tobytes() for batch in calls("model.onnx", "program/recording")}
    assert kept == {row(seed).tobytes() for seed in range(48)}


def test_a_programs_result_still_replays():
    shutil.copy("program/recording/model.onnx", ".")
    program = [sys.executable, "program/app.py", "100", "200"]
    result = CliRunner().invoke(main, ["replay", "program/small", "--", *program])
    assert result.exit_code == 0 and "Fit to ship" in result.stdout
