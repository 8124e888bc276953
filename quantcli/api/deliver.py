"""The end of every command that writes a model: stage, run, measure, judge, then commit."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from quantcli.api.conclude import conclude
from quantcli.api.report import ModelFile, Report, Result
from quantcli.api.tuned import tuned_config_of, write_tuned_config
from quantcli.config.schema import Config
from quantcli.data.open import notes_of, remarks_of
from quantcli.evaluate.floor import size_verdict
from quantcli.evaluate.job import Draft, Job, Output
from quantcli.evaluate.measure import check_original, measure, try_out
from quantcli.evaluate.record import Measurements
from quantcli.graph.edit import opset
from quantcli.graph.save import staged
from quantcli.runtime.samples import Batch
from quantcli.system.errors import ModelError, QuantcliError
from quantcli.system.progress import step
from quantcli.system.scratch import working_folder
from quantcli.system.seals import set_aside_unsealed
from quantcli.system.signals import uninterrupted


def deliver(job: Job, draft: Draft, *, keep_failed: bool = False, dry_run: bool = False) -> Result:
    """Write the draft's model and any tuned config to the job's output, if it passes."""
    model, batches = draft.model, draft.batches
    with ExitStack() as stack:
        output = job.output
        if dry_run or output is None:
            folder = stack.enter_context(working_folder(Path(tempfile.gettempdir())))
            scratch = folder / (output.path if output else job.source.path).name
            output, dry_run = Output(scratch, scratch), True
        with step("Writing the model"):
            written = stack.enter_context(staged(model, output.path, job.source, output.data_name))
        warnings = [*draft.warnings, *written.warnings, *notes_of(batches)]
        measured, notes = Measurements(), list[str]()
        try:
            measured, notes = _measured(job, draft, written.path)
        except ModelError as error:
            if all(verdict.passed for verdict in draft.verdicts):
                raise _blame(job, batches, error) from error
            warnings.append(str(error))
        verdicts = list(draft.verdicts)
        if job.command != "fuse":  # which is for speed, and loses nothing
            sizes = job.source.stored_bytes, written.stored_bytes
            verdicts.append(size_verdict(*sizes, [job.source.model], [model]))
        size_ratio = written.stored_bytes / job.source.stored_bytes
        path = str(job.output.final) if job.output else ""
        report = conclude(
            job,
            ModelFile(path=path, bytes=written.stored_bytes, opset=opset(model)),
            measured.model_copy(update={"size_ratio": size_ratio}),
            verdicts,
            [*warnings, *notes],
            preprocessing=tuple(dict.fromkeys([*draft.remarks, *remarks_of(batches)])),
            **draft.sections,
        )
        if dry_run or not (report.passed or keep_failed):
            return Result(report)
        with uninterrupted():
            written.commit()
            if draft.tuned:
                report = _with_tuned_config(report, draft.tuned, output)
        return Result(report.model_copy(update={"written": True}))


def _measured(job: Job, draft: Draft, path: Path) -> tuple[Measurements, list[str]]:
    """The result at `path` beside the original; and what the data lacks."""
    batches = draft.batches
    if not draft.runnable:
        return Measurements(), []
    if not (batches and draft.measure_drift):
        return try_out(job, draft.model, path, batches), []
    if not (draft.rounded and job.device.is_cpu):
        return measure(job, draft.model, path, batches, draft.origin, draft.task)
    ran = try_out(job, draft.model, path, batches)
    measured, notes = measure(job, draft.rounded, None, batches, draft.origin, draft.task)
    return measured.model_copy(update={"kernels": ran.kernels, "latency": ran.latency}), notes


def _with_tuned_config(report: Report, config: Config, output: Output) -> Report:
    path = tuned_config_of(output.path)
    if remark := set_aside_unsealed(path):
        report = report.model_copy(update={"warnings": (*report.warnings, remark)})
    write_tuned_config(config, path, output.final.parent)
    return report.with_tuned_config(tuned_config_of(output.final))


def _blame(job: Job, batches: Sequence[Batch], error: ModelError) -> QuantcliError:
    """A failure is the user's model or data if the original fails too, and otherwise ours."""
    check_original(job, batches)
    return QuantcliError(
        f"The original runs but the result does not, so nothing was written. {error} "
        "This is a fault of quantcli; please report it."
    )
