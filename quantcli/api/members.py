"""One report for a recording, from those of its models."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantcli.api.conclude import Judgement, as_baseline, assembled, described
from quantcli.api.report import Report
from quantcli.evaluate.baseline import model_regressions
from quantcli.evaluate.floor import unchecked
from quantcli.evaluate.gates import judge_costs
from quantcli.evaluate.job import Draft, Job
from quantcli.evaluate.joining import joined, joined_kernels
from quantcli.evaluate.record import LatencyRecord, Measurements, ModelFile, ModelRecord, Verdict
from quantcli.model.recorded import Recorded

_SECTIONS = ("calibration", "embedding", "fusion")


def joined_report(
    job: Job, draft: Draft, reports: Mapping[str, Report], candidate: ModelFile
) -> Report:
    """Each model has been judged on its drift. Size, time and kernels are judged here."""
    model, limits = job.model, job.config.gates
    assert isinstance(model.driver, Recorded)
    models = model_records(model.driver, reports, draft.unchanged)
    measured = Measurements(
        size_ratio=candidate.bytes / model.stored_bytes,
        drift=joined(model, {part: x.drift for part, x in reports.items()}),
        kernels=joined_kernels(model, {part: x.kernels for part, x in reports.items()}),
        placement=next(iter(reports.values())).placement,
        latency=_total_time(models),
        models=models,
    )
    sections: dict[str, Any] = {
        key: joined(model, {part: getattr(x, key) for part, x in reports.items()})
        for key in _SECTIONS
    }
    sections["client"] = next(iter(reports.values())).client
    now = as_baseline(job, described(model, hashed=True), measured, sections["embedding"])

    gates = [_named(x, model.prefix(part)) for part, own in reports.items() for x in own.gates]
    gates += [*judge_costs(limits, now), *_of_unchanged(job, draft)]
    if job.baseline:
        gates += model_regressions(job.baseline, now, limits)

    def told(key: str) -> list[str]:
        return [model.prefix(k) + text for k, x in reports.items() for text in getattr(x, key)]

    thin = (model.prefix(k) + x.thin_evidence for k, x in reports.items() if x.thin_evidence)
    judgement = Judgement(gates, next(thin, None), told("alerts"), told("warnings"))
    return assembled(job, now, candidate, judgement, draft.warnings, **sections)


def model_records(
    driver: Recorded, reports: Mapping[str, Report], unchanged: Mapping[str, str]
) -> tuple[ModelRecord, ...]:
    records = []
    for part, entry in driver.entries.items():
        record = ModelRecord(
            name=entry.name,
            bytes_before=entry.bytes,
            bytes_after=entry.bytes if part in unchanged else None,
            calls=entry.calls,
            recorded_calls=entry.kept,
            unchanged=unchanged.get(part),
        )
        if (report := reports.get(part)) and report.candidate:
            own = {key: getattr(report, key) for key in ("task", "drift", "latency")}
            record = record.model_copy(update=own | {"bytes_after": report.candidate.bytes})
        records.append(record)
    return tuple(records)


def _named(verdict: Verdict, prefix: str) -> Verdict:
    output = prefix + verdict.output if verdict.output else prefix.removesuffix(": ")
    return verdict.model_copy(update={"output": output})


def _of_unchanged(job: Job, draft: Draft) -> list[Verdict]:
    """A metric that is named for a model which was only copied has not been worked out."""
    prefixes = tuple(job.model.prefix(part) for part in draft.unchanged)
    outputs = (metric.gate.output or "" for metric in job.metrics)
    return [unchecked("its model is unchanged", x) for x in outputs if x.startswith(prefixes)]


def _total_time(models: Sequence[ModelRecord]) -> LatencyRecord | None:
    """Each quantized model counts as often as the program called it."""
    quantized = [model for model in models if model.unchanged is None]
    timed = [(model.calls or 0, model.latency) for model in quantized if model.latency]
    if len(timed) < len(quantized):
        return None
    before = sum(calls * latency.before_ms for calls, latency in timed)
    after = sum(calls * latency.before_ms * latency.ratio for calls, latency in timed)
    note = "for all of the program's calls of the quantized models"
    return LatencyRecord(before_ms=before, after_ms=after, ratio=after / before, note=note)
