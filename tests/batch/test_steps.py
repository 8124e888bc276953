"""One job's steps, in this process."""

import json

import quantcli
from quantcli.batch.expand import read_jobs
from quantcli.batch.steps import run_steps


def run(project, entry):
    (job,) = read_jobs(project.write(f"jobs: {{model: net/model.onnx, {entry}}}"))
    project.out.mkdir()
    receipt = run_steps(job, project.out, 1)
    assert receipt.outcome.status == "passed"
    assert {path.name for path in project.out.iterdir()} == set(receipt.outputs) <= {*job.files()}
    return receipt


def test_the_tuned_config_is_kept_and_gives_the_model_again(project, tmp_path):
    config = "{effort: fast, tune: {enabled: true}, gates: {min_sqnr_db: 38}}"
    run(project, f"data: net/calib, config: {config}")
    tune = json.loads((project.out / "report.json").read_text())["calibration"]["tune"]
    assert tune["config_file"] == str(project.out / "model.tuned.yaml")
    assert any(rank["raised_to"] for rank in tune["ranking"])
    data, again = project.root / "net" / "calib", tmp_path / "again.onnx"
    quantcli.calibrate(project.model, data, again, config=tune["config_file"])
    assert again.read_bytes() == (project.out / "model.onnx").read_bytes()


def test_an_earlier_step_keeps_its_tuned_config_under_its_own_name(project):
    config = "{effort: fast, tune: {enabled: true}, gates: {min_sqnr_db: 10}}"
    receipt = run(
        project, f"data: net/calib, steps: [{{command: calibrate, config: {config}}}, fuse]"
    )
    assert "step1-calibrate.tuned.yaml" in receipt.outputs


def test_weights_alone_need_no_data(project):
    outcome = run(project, "config: {bits: {activations: float}}").outcome
    assert outcome.written and outcome.size_ratio < 0.4 and outcome.sqnr_db is None
