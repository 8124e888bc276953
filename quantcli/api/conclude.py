"""From measurements to a report: verdicts, warnings and what changed since the baseline."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from quantcli.api.job import VERSIONS, Job
from quantcli.api.report import ModelFile, Report
from quantcli.calibration.record import CalibrationRecord
from quantcli.config.loader import config_as_json
from quantcli.drift import advice
from quantcli.drift.baseline import Baseline, changes, regressions
from quantcli.drift.gates import judge, judge_drift
from quantcli.drift.record import SCHEMA_VERSION, KernelRecord, Measurements, Verdict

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
    **sections: Any,
) -> Report:
    """Judge `measured`. `verdicts` and the rest are the command's own additions."""
    gates = [*verdicts, *judge(job.config.gates, measured)]
    facts: dict[str, Any] = {
        "schema_version": SCHEMA_VERSION,
        "command": job.command,
        "config": config_as_json(job.config),
        "versions": VERSIONS,
        **dict(measured),
    }
    if job.baseline:
        now = Baseline(**facts, embedding=sections.get("embedding"))
        gates += regressions(job.baseline, now, job.config.gates)
        sections["changes"] = changes(job.baseline, now)
    if measured.drift:
        alerts = [*alerts, *advice.damage(measured.drift, job.command, job.config)]
        if job.command == "calibrate" and all(output.problem for output in measured.drift.outputs):
            alerts = [*alerts, _NOT_MEASURED]
        warnings = [*warnings, *advice.cautions(measured.drift, gates)]
    if measured.kernels and (calibration := sections.get("calibration")):
        warnings = [*warnings, *_simulated(calibration, measured.kernels)]
        failed = not all(x.passed for x in judge_drift(job.config.gates, measured.drift))
        if failed and calibration.tune and calibration.tune.met:
            warnings = [*warnings, _ONLY_WHILE_TUNING]
    if measured.drift and measured.kernels is None:
        warnings = [*warnings, f"The kernels in use under {job.runtime.provider} are unknown."]
    return Report(
        passed=all(gate.passed for gate in gates),
        reference=ModelFile(path=str(job.source.path), bytes=job.source.stored_bytes),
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
