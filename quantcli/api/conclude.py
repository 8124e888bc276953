"""From measurements to a report: verdicts, warnings and what changed since the baseline."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from quantcli.api.report import ModelFile, Report
from quantcli.config.loader import config_as_json
from quantcli.evaluate import advice
from quantcli.evaluate.baseline import Baseline, changes, mismatches, regressions
from quantcli.evaluate.gates import judge, judge_drift
from quantcli.evaluate.job import VERSIONS, Job
from quantcli.evaluate.privacy import without_samples
from quantcli.evaluate.record import SCHEMA_VERSION, KernelRecord, Measurements, Verdict
from quantcli.graph.edit import opset
from quantcli.quantize.record import CalibrationRecord

_NOT_MEASURED = (
    "The result is NOT CHECKED, since no output could be compared. If an output's size changed, "
    "`exclude` the layers that decide it, such as a duration predictor and all that feeds it."
)
_ONLY_WHILE_TUNING = (
    "The gates held on the samples that --tune searched on, but not on new ones. "
    "Give more --data, or tune for a stricter limit."
)


def conclude(
    job: Job,
    candidate: ModelFile | None,
    measured: Measurements,
    verdicts: Sequence[Verdict] = (),
    warnings: Sequence[str] = (),
    alerts: Sequence[str] = (),
    reference: ModelFile | None = None,
    **sections: Any,
) -> Report:
    """Judge `measured`. `verdicts` and the rest are the command's own additions."""
    if not job.config.show_samples:
        measured = without_samples(measured)
    gates = [*verdicts, *judge(job.config.gates, measured)]
    facts: dict[str, Any] = {
        "schema_version": SCHEMA_VERSION,
        "command": job.command,
        "config": config_as_json(job.config),
        "versions": VERSIONS,
        "reference": reference
        or ModelFile(
            path=str(job.source.path),
            bytes=job.source.stored_bytes,
            opset=opset(job.source.model),
            digest=job.source.digest() if measured.size_ratio is not None else None,
        ),
        **dict(measured),
    }
    if job.baseline:
        now = Baseline(**facts, embedding=sections.get("embedding"))
        gates += regressions(job.baseline, now, job.config.gates)
        sections["changes"] = changes(job.baseline, now)
        warnings = [*warnings, *mismatches(job.baseline, now)]
    if measured.drift:
        alerts = [*alerts, *advice.damage(measured, job.command, job.config)]
        if (
            job.command == "calibrate"
            and all(output.problem for output in measured.drift.outputs if not output.state)
            and not (measured.task and measured.task.agreement is not None)
        ):
            alerts = [*alerts, _NOT_MEASURED]
        warnings = [*warnings, *advice.cautions(measured, gates, job.command, job.config)]
    # A decoder spends its time on single tokens.
    if latency := (measured.generation and measured.generation.decode) or measured.latency:
        warnings = [*warnings, *advice.slowness(latency, job.command, job.config)]
    if measured.kernels and (calibration := sections.get("calibration")):
        warnings = [*warnings, *_simulated(calibration, measured.kernels)]
        failed = not all(x.passed for x in judge_drift(job.config.gates, measured))
        if failed and calibration.tune and calibration.tune.met:
            warnings = [*warnings, _ONLY_WHILE_TUNING]
    if measured.drift and measured.kernels is None and not measured.placement:
        warnings = [*warnings, f"The kernels in use under {job.device.provider} are unknown."]
    return Report(
        passed=all(gate.passed for gate in gates),
        candidate=candidate,
        seconds=round(time.monotonic() - job.started, 3),
        alerts=tuple(alerts),
        warnings=tuple(dict.fromkeys([*alerts, *warnings])),
        gates=tuple(gates),
        **facts,
        **sections,
    )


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
