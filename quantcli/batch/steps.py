"""Running one job's steps, in the process that is the job's own."""

import shutil
from pathlib import Path
from typing import Any

import quantcli
from quantcli.api.report import Report
from quantcli.api.sources import Sources
from quantcli.api.tuned import tuned_config_of, write_tuned_config
from quantcli.batch.job import MODEL, REPORT_FORMATS, Job, Step
from quantcli.batch.record import Outcome, Receipt, StepOutcome
from quantcli.batch.reuse import external_hashes
from quantcli.config.gates import DRIFT_GATES
from quantcli.config.loader import load_config
from quantcli.config.schema import Config
from quantcli.data.companions import NAMES, beside
from quantcli.data.listing import files_under
from quantcli.data.open import DataSource
from quantcli.evaluate.gates import limits_drift
from quantcli.graph.save import data_files_of
from quantcli.model.opening import open_model
from quantcli.quantize.samples import open_samples
from quantcli.reports.formats import write_report
from quantcli.reports.views.verdict import last_line
from quantcli.runtime.session import load
from quantcli.system.files import file_hash
from quantcli.system.owned_folder import RECORD
from quantcli.system.scratch import working_folder


def run_steps(job: Job, folder: Path, staged: Path, threads: int) -> Receipt:
    """Run the steps until one fails; leave in `staged` the reports and the model for `folder`."""
    external_data = _external_data(job.model) if job.result == MODEL else {}
    reports: list[Report] = []
    with working_folder(staged.parent) as work:
        current, shown_as = job.model, {}
        for number, step in enumerate(job.steps, start=1):
            output = work / str(number) / job.result
            shown_as[str(output)] = f"the result of step {number}"
            report = _call(job, step, current, output, threads)
            if report.tuned_config:
                name = job.tuned_configs()[number - 1]
                _move_tuned_config(Path(report.tuned_config), staged / name, folder)
                report = report.with_tuned_config(folder / name)
            if report.written:
                current = output
                if job.result == MODEL:
                    _copy_companions(job.model, output)
            reports.append(report)
            usable = report.written or step.command == "compare"
            written = usable and (report.passed or job.keep_failed)
            if not written:
                break
        if written:
            _move_result(current, staged)
            shown_as[str(current)] = str(folder / job.result)
        else:  # an earlier model that stays keeps its own config
            (staged / tuned_config_of(Path(MODEL))).unlink(missing_ok=True)
    stems = job.report_stems()
    by_stem = {stem: _renamed(each, shown_as) for stem, each in zip(stems, reports, strict=False)}
    for stem, report in by_stem.items():
        for suffix in REPORT_FORMATS:
            write_report(report, staged / (stem + suffix))
    return Receipt(
        outcome=_outcome(job, by_stem, written),
        external_data=external_data,
        outputs={x.relative_to(staged).as_posix(): file_hash(x) for x in files_under(staged)},
    )


def _move_tuned_config(source: Path, destination: Path, final_folder: Path) -> None:
    write_tuned_config(load_config(source), destination, final_folder)
    source.unlink()


def _copy_companions(model: Path, result: Path) -> None:
    """The next step prepares its data by the files that lie beside the job's model."""
    for name in NAMES:
        if path := beside(model, name):
            (copy := result.parent / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _move_result(result: Path, staged: Path) -> None:
    if result.is_dir():
        (result / RECORD).unlink()  # the job's own record covers these files
    for path in (*data_files_of(result), result):
        path.rename(staged / path.name)


def _external_data(model: Path) -> dict[str, str]:
    """Of a file. All of a folder is hashed anyway."""
    return external_hashes(model, load(model).data_locations)


def _call(job: Job, step: Step, model: Path, output: Path, threads: int) -> Report:
    options: dict[str, Any] = {
        "config": _config_of(job, step),
        "threads": step.config.threads or threads,
    }
    measured_on: DataSource | None = job.eval_data or job.data
    fits = [each for each in job.steps if each.command == "calibrate"]
    if fits and job.data and not job.eval_data and step.command != "calibrate":
        config = fits[0].config
        path = (sources := Sources(config)).local(job.model)
        opened = open_model(path, sources.layout(path), config)
        measured_on = open_samples(opened, config, job.data, None).evaluation
    if step.command == "compare":
        assert measured_on is not None
        return quantcli.compare(job.model, model, measured_on, **options).report
    options["keep_failed"] = job.keep_failed
    if step.command == "calibrate":
        return quantcli.calibrate(
            model, job.data, output, eval_data=job.eval_data, **options
        ).report
    command = quantcli.fuse if step.command == "fuse" else quantcli.quant_embedding
    return command(model, output, data=measured_on, **options).report


def _config_of(job: Job, step: Step) -> Config:
    """A step with no gate on drift takes the job's, which may accept more than the floor does."""
    if limits_drift(step.config.gates) or step.config.tune.enabled:
        return step.config
    whole = job.steps[-1].config.gates
    on_drift = {key: getattr(whole, key) for key in whole.model_fields_set & DRIFT_GATES}
    return step.config.model_copy(update={"gates": step.config.gates.model_copy(update=on_drift)})


def _renamed(report: Report, shown_as: dict[str, str]) -> Report:
    """`report` without the paths of working files, which are gone by the time it is read."""
    files = {"reference": report.reference, "candidate": report.candidate}
    update = {
        role: file.model_copy(update={"path": shown + file.path.removeprefix(working)})
        for role, file in files.items()
        for working, shown in shown_as.items()
        if file and Path(file.path).is_relative_to(working)
    }
    return report.model_copy(update=update)


def _outcome(job: Job, by_stem: dict[str, Report], written: bool) -> Outcome:
    reports = list(by_stem.values())
    failed = next((report for report in reports if not report.passed), None)
    last = reports[-1]
    ratios = [
        output.worst_sqnr_db
        for output in (last.drift.outputs if last.drift and not last.drift.is_made_up else ())
        if not output.state
    ]
    return Outcome(
        name=job.name,
        status="failed" if failed else "passed",
        message=last_line(failed).text if failed else "",
        written=written,
        sqnr_db=min((ratio for ratio in ratios if ratio is not None), default=None),
        task=last.task.name if last.task else None,
        agreement=last.task.agreement if last.task else None,
        latency_ratio=last.latency.ratio if last.latency else None,
        size_ratio=last.candidate.bytes / reports[0].reference.bytes if last.candidate else None,
        warnings=tuple(dict.fromkeys(text for report in reports for text in report.warnings)),
        alerts=tuple(dict.fromkeys(text for report in reports for text in report.alerts)),
        steps=tuple(
            StepOutcome(
                command=report.command,
                report=f"{stem}.json",
                gates=report.gates,
                seconds=report.seconds,
            )
            for stem, report in by_stem.items()
        ),
    )
