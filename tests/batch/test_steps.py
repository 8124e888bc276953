"""One job's steps, in this process."""

import json

import quantcli
from quantcli.batch.expand import read_jobs
from quantcli.batch.record import Outcome, Summary
from quantcli.batch.steps import run_steps
from quantcli.batch.summary import write_summary


def run(project, entry):
    (job,) = read_jobs(project.write(f"jobs: {{model: net/model.onnx, {entry}}}"))
    project.out.mkdir()
    receipt = run_steps(job, project.out, project.out, 1)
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


def test_the_markdown_of_a_large_batch_fits_a_comment_and_shows_the_failure(tmp_path):
    jobs = [Outcome(name=f"job{i}", status="passed", warnings=("é" * 200,)) for i in range(3000)]
    jobs.append(Outcome(name="broken", status="refused", message="no model", seconds=2))
    for suffix in ("md", "xml"):
        write_summary(Summary(plan="", exit_code=2, jobs=jobs), tmp_path / f"s.{suffix}")
    text = (tmp_path / "s.md").read_text("utf-8")
    assert len(text.encode()) < 65_536 and "| broken |" in text and "broken: no model" in text
    assert 'classname="broken" time="2.000"' in (tmp_path / "s.xml").read_text("utf-8")
