"""From measurements to a report: verdicts, warnings and what changed since the baseline."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from quantcli.api.report import ModelFile, Report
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
from quantcli.evaluate.job import VERSIONS, Job
from quantcli.evaluate.privacy import without_samples
from quantcli.evaluate.record import SCHEMA_VERSION, KernelRecord, Measurements, Verdict
from quantcli.evaluate.trust import on_evidence
from quantcli.graph.edit import opset
from quantcli.model.model import Model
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


def conclude(
    job: Job,
    candidate: ModelFile | None,
    measured: Measurements,
    verdicts: Sequence[Verdict] = (),
    warnings: Sequence[str] = (),
    **sections: Any,
) -> Report:
    """Judge `measured`. `verdicts` and the rest are the command's own additions."""
    if not job.config.show_samples:
        measured = without_samples(measured)
    facts: dict[str, Any] = {
        "schema_version": SCHEMA_VERSION,
        "command": job.command,
        "config": config_as_json(job.config),
        "versions": VERSIONS,
        "reference": described(job.model, hashed=measured.size_ratio is not None),
        **dict(measured),
    }
    now = Baseline(**facts, embedding=sections.get("embedding"))
    gates, thin = _judged(job, now, verdicts)
    if job.baseline:
        sections["changes"] = changes(job.baseline, now)
        warnings = [*warnings, *mismatches(job.baseline, now)]
    has_data = now.real_drift is not None
    alerts = list(advice.alerts(gates, not has_data, job.command, job.config))
    if thin and has_data:
        warnings = [*warnings, advice.more_evidence(thin, measured)]
    warnings = [*warnings, *advice.cautions(measured, gates, job.command, job.config)]
    # A decoder spends its time on single tokens.
    if latency := (measured.generation and measured.generation.decode) or measured.latency:
        warnings = [*warnings, *advice.slowness(latency, job.command, job.config)]
    if measured.kernels and (calibration := sections.get("calibration")):
        warnings = [*warnings, *_simulated(calibration, measured.kernels)]
    if (calibration := sections.get("calibration")) and calibration.tune:
        tune = _with_verdict(calibration.tune, gates)
        sections["calibration"] = calibration.model_copy(update={"tune": tune})
        warnings = [*warnings, *_why_unmet(tune, job, measured)]
    if has_data and measured.kernels is None and not measured.placement:
        warnings = [*warnings, f"The kernels in use under {job.device.provider} are unknown."]
    return Report(
        passed=all(gate.passed for gate in gates),
        thin_evidence=thin,
        candidate=candidate,
        seconds=round(time.monotonic() - job.started, 3),
        alerts=tuple(alerts),
        warnings=tuple(dict.fromkeys([*alerts, *warnings])),
        gates=tuple(gates),
        **facts,
        **sections,
    )


def _judged(job: Job, now: Baseline, own: Sequence[Verdict]) -> tuple[list[Verdict], str | None]:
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
