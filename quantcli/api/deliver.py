"""The end of every command that writes a model: stage, run, measure, judge, then commit."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from quantcli.api.conclude import conclude
from quantcli.api.members import joined_report
from quantcli.api.report import ClientRecord, Report, Result
from quantcli.api.tuned import tuned_config_of, write_tuned_config
from quantcli.config.schema import Config
from quantcli.config.target import target_of
from quantcli.data.open import notes_of, remarks_of
from quantcli.evaluate.floor import size_verdict
from quantcli.evaluate.job import Draft, Job, Output
from quantcli.evaluate.measure import Files, check_original, measure, try_out
from quantcli.evaluate.record import Measurements, ModelFile
from quantcli.evaluate.staging import staged_graphs
from quantcli.graph.edit import opset
from quantcli.graph.save import Staged
from quantcli.model.layout import WHOLE
from quantcli.runtime.samples import Batch
from quantcli.system.errors import ModelError, QuantcliError
from quantcli.system.progress import step
from quantcli.system.seals import set_aside_unsealed
from quantcli.system.signals import uninterrupted


def deliver(job: Job, draft: Draft, *, keep_failed: bool = False, dry_run: bool = False) -> Result:
    """Write the draft's graphs and any tuned config to the job's outputs, if they pass."""
    dry_run = dry_run or not job.outputs
    with ExitStack() as stack:
        with step("Writing the model"):
            written = stack.enter_context(staged_graphs(job, draft.graphs, is_trial=dry_run))
        report = _judge(job, draft, written)
        if dry_run or not (report.passed or keep_failed):
            return Result(report)
        with uninterrupted():
            for each in written.values():
                each.commit()
            if draft.tuned:
                report = _with_tuned_config(report, draft.tuned, job.outputs[job.model.driver.main])
        return Result(report.model_copy(update={"written": True}))


def _judge(job: Job, draft: Draft, written: Mapping[str, Staged]) -> Report:
    before, after = job.model.stored_bytes, sum(x.stored_bytes for x in written.values())
    after += before - sum(job.model.graphs[part].stored_bytes for part in written)
    version = max(map(opset, draft.graphs.values()))
    candidate = ModelFile(path=_final_path(job), bytes=after, opset=version)
    if draft.members:
        reports = {k: _judge(*member, {WHOLE: written[k]}) for k, member in draft.members.items()}
        return joined_report(job, draft, reports, candidate)

    batches, verdicts = draft.batches, list(draft.verdicts)
    warnings = [*draft.warnings, *(text for x in written.values() for text in x.warnings)]
    warnings += notes_of(batches)
    measured, notes = Measurements(), list[str]()
    try:
        measured, notes = _measured(job, draft, {part: x.path for part, x in written.items()})
    except ModelError as error:
        if all(verdict.passed for verdict in verdicts):
            raise _blame(job, batches, error) from error
        warnings.append(str(error))
    if job.command != "fuse":  # which is for speed, and loses nothing
        originals = [source.model for source in job.model.graphs.values()]
        verdicts.append(size_verdict(before, after, originals, draft.graphs.values()))
    return conclude(
        job,
        candidate,
        measured.model_copy(update={"size_ratio": after / before}),
        verdicts,
        [*warnings, *notes],
        preprocessing=tuple(dict.fromkeys([*draft.remarks, *remarks_of(batches)])),
        client=ClientRecord.of(client) if (client := target_of(job.config).client) else None,
        **draft.sections,
    )


def _final_path(job: Job) -> str:
    """The result's file, or its folder if it has several."""
    if not job.outputs:
        return ""
    output = job.outputs[job.model.driver.main]
    return str(output.folder if job.model.has_parts else output.final)


def _measured(job: Job, draft: Draft, files: Files) -> tuple[Measurements, list[str]]:
    """The result in `files` beside the original; and what the data lacks."""
    batches = draft.batches
    if not draft.runnable:
        return Measurements(), []
    if not (batches and draft.measure_drift):
        return try_out(job, draft.graphs, files, batches), []
    if not (draft.rounded and job.device.is_cpu):
        return measure(job, draft.graphs, files, batches, draft.origin, draft.task)
    ran = try_out(job, draft.graphs, files, batches)
    measured, notes = measure(job, draft.rounded, {}, batches, draft.origin, draft.task)
    update: dict[str, object] = {
        "kernels": ran.kernels,
        "latency": ran.latency,
        "untimed": ran.untimed,
    }
    if measured.generation:  # whose times are not those of the written graphs
        untimed = {"prefill": None, "decode": None}
        update["generation"] = measured.generation.model_copy(update=untimed)
    return measured.model_copy(update=update), notes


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
