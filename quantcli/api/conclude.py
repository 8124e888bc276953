"""From measurements to a report: verdicts, warnings and what changed since the baseline."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from quantcli.api.report import Report
from quantcli.config.loader import config_as_json
from quantcli.evaluate import advice
from quantcli.evaluate.baseline import (
    Baseline,
    changes,
    drift_regressions,
    mismatches,
    model_regressions,
)
from quantcli.evaluate.floor import judge_floor
from quantcli.evaluate.gates import judge_costs, judge_drift
from quantcli.evaluate.job import VERSIONS, Job, Request
from quantcli.evaluate.privacy import without_samples
from quantcli.evaluate.record import SCHEMA_VERSION, KernelRecord, Measurements, ModelFile, Verdict
from quantcli.evaluate.trust import on_evidence
from quantcli.graph.edit import opset
from quantcli.model.model import Model
from quantcli.quantize.embedding.record import EmbeddingRecord
from quantcli.quantize.record import CalibrationRecord, TuneRecord

_ONLY_WHILE_TUNING = (
    "The gates held on the samples that --tune searched on, but not on new ones. "
    "Give more --data, or tune for a stricter limit."
)


def described(model: Model, hashed: bool = False) -> ModelFile:
    return ModelFile(
        path=str(model.path),
        bytes=model.stored_bytes,
        opset=max(opset(source.model) for source in model.graphs.values()),
        digest=model.digest() if hashed else None,
    )


@dataclass(frozen=True)
class Judgement:
    gates: Sequence[Verdict]
    thin_evidence: str | None
    alerts: Sequence[str]
    warnings: Sequence[str]


def conclude(
    job: Job,
    candidate: ModelFile | None,
    measured: Measurements,
    verdicts: Sequence[Verdict] = (),
    warnings: Sequence[str] = (),
    **sections: Any,
) -> Report:
    """Judge `measured`. `verdicts` and the rest are the command's own additions."""
    reference = described(job.model, hashed=measured.size_ratio is not None)
    now = as_baseline(job, reference, measured, sections.get("embedding"))
    gates, thin = judged(job, now, verdicts)
    has_data, advised = now.real_drift is not None, list[str]()
    alerts = list(advice.alerts(gates, not has_data, job.command, job.config))
    if thin and has_data:
        advised.append(advice.more_evidence(thin, now))
    advised += advice.cautions(now, gates, job.command, job.config)
    # A decoder spends its time on single tokens.
    if latency := (now.generation and now.generation.decode) or now.latency:
        advised += advice.slowness(latency, job.command, job.config)
    if calibration := sections.get("calibration"):
        if now.kernels:
            advised += _simulated(calibration, now.kernels)
        if calibration.tune and not all(gate.passed for gate in gates):
            advised += _why_unmet(calibration.tune, job, now)
    if has_data and now.kernels is None and not now.placement:
        advised.append(f"The kernels in use under {job.device.provider} are unknown.")
    judgement = Judgement(gates, thin, alerts, advised)
    return assembled(job, now, candidate, judgement, warnings, **sections)


def as_baseline(
    request: Request,
    reference: ModelFile,
    measured: Measurements,
    embedding: EmbeddingRecord | None = None,
) -> Baseline:
    """This run, in the form in which it is compared with an earlier one."""
    if not request.config.show_samples:
        measured = without_samples(measured)
    facts = {
        "schema_version": SCHEMA_VERSION,
        "command": request.command,
        "config": config_as_json(request.config),
        "versions": VERSIONS,
        "reference": reference,
        "embedding": embedding,
    }
    return Baseline.model_validate(facts | dict(measured))


def assembled(
    request: Request,
    now: Baseline,
    candidate: ModelFile | None,
    judgement: Judgement,
    warnings: Sequence[str],
    **sections: Any,
) -> Report:
    if request.baseline:
        sections["changes"] = changes(request.baseline, now)
        warnings = [*warnings, *mismatches(request.baseline, now)]
    if (calibration := sections.get("calibration")) and calibration.tune:
        tune = _with_verdict(calibration.tune, judgement.gates)
        sections["calibration"] = calibration.model_copy(update={"tune": tune})
    facts = ("command", "config", "versions", "reference", *Measurements.model_fields)
    return Report(
        passed=all(gate.passed for gate in judgement.gates),
        thin_evidence=judgement.thin_evidence,
        candidate=candidate,
        seconds=round(time.monotonic() - request.started, 3),
        alerts=tuple(judgement.alerts),
        warnings=tuple(dict.fromkeys([*judgement.alerts, *warnings, *judgement.warnings])),
        gates=tuple(judgement.gates),
        **{key: getattr(now, key) for key in facts},
        **sections,
    )


def judged(job: Request, now: Baseline, own: Sequence[Verdict]) -> tuple[list[Verdict], str | None]:
    """The user's gates, the command's `own` and the floor; and any reason that evidence is thin."""
    if job.command == "inspect":
        return [], None
    limits, baseline = job.config.gates, job.baseline
    on_drift, on_model = list(judge_drift(limits, now)), list(judge_costs(limits, now))
    replacing = list(on_drift)
    if baseline:
        regressions = drift_regressions(baseline, now, limits)
        on_drift += regressions
        on_model += model_regressions(baseline, now, limits)
        if baseline.was_accepted:  # or else two ruined models would vouch for each other
            replacing += regressions
    on_drift, thin = on_evidence(on_drift, now)
    is_exact = job.command == "fuse"
    if is_exact and not on_drift:  # equal outputs take no statistics to show
        thin = None
    return [*on_drift, *on_model, *judge_floor(now, replacing, is_exact), *own], thin


def _with_verdict(tune: TuneRecord, gates: Sequence[Verdict]) -> TuneRecord:
    """Only the written model, on the held-out samples, says whether tuning met the gates."""
    if all(gate.passed for gate in gates):
        return tune.model_copy(update={"met": True, "conflict": ()})
    return tune.model_copy(update={"met": False})


def _why_unmet(tune: TuneRecord, job: Job, measured: Measurements) -> Iterator[str]:
    if len(tune.conflict) > 1:
        yield (
            f"The gates {' and '.join(tune.conflict)} conflict: --tune found no model that meets "
            "them together. Loosen one."
        )
    elif tune.conflict:
        yield f"--tune found no model that meets {tune.conflict[0]}. Loosen it."
    elif not tune.timed_out and not all(x.passed for x in judge_drift(job.config.gates, measured)):
        yield _ONLY_WHILE_TUNING


def _simulated(calibration: CalibrationRecord, kernels: KernelRecord) -> Iterator[str]:
    """A layer whose input is quantized for nothing is worth a word."""
    simulated = {layer.name for layer in kernels.layers if layer.kernel != "integer"}
    names = [x.name for x in calibration.layers if x.input and x.name in simulated]
    if names:
        yield (
            f"onnxruntime only simulates {len(names)} of the quantized layers, {names[0]} first: "
            "they are smaller, but no faster. Its integer kernels are for 8-bit weights and "
            "activations, under the ort targets."
        )
