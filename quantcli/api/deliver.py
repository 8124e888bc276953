"""The end of every command that writes a model: stage, run, measure, judge, then commit."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnx_ir as ir

from quantcli.api.report import ModelFile, Report, Result
from quantcli.config.loader import config_as_json
from quantcli.data.open import notes_of
from quantcli.evaluate import advice
from quantcli.evaluate.baseline import Baseline, changes, regressions
from quantcli.evaluate.gates import judge, judge_drift
from quantcli.evaluate.job import VERSIONS, Draft, Job
from quantcli.evaluate.measure import check_original, measure, open_candidate
from quantcli.evaluate.record import (
    SCHEMA_VERSION,
    DriftRecord,
    KernelRecord,
    Measurements,
    Origin,
    Verdict,
)
from quantcli.graph.save import staged
from quantcli.quantize.record import CalibrationRecord
from quantcli.runtime.samples import Batch
from quantcli.system.errors import ModelError, QuantcliError
from quantcli.system.progress import step
from quantcli.system.scratch import working_folder

_NOT_MEASURED = (
    "The result is NOT CHECKED, since no output could be compared. If an output's size changed, "
    "`exclude` the layers that decide it, such as a duration predictor and all that feeds it."
)
_ONLY_WHILE_TUNING = (
    "The gates held on the samples that --tune searched on, but not on new ones. "
    "Give more --data, or tune for a stricter limit."
)


def deliver(job: Job, draft: Draft, *, keep_failed: bool = False, dry_run: bool = False) -> Result:
    """Write the draft's model to the job's output, if it holds every gate."""
    model, batches, origin = draft.model, draft.batches, draft.origin
    with ExitStack() as stack:
        output = job.output
        if dry_run or output is None:
            folder = stack.enter_context(working_folder(Path(tempfile.gettempdir())))
            output, dry_run = Path(folder, (output or job.source.path).name), True
        with step("Writing the model"):
            written = stack.enter_context(staged(model, output, job.source))
        warnings = [*draft.warnings, *written.warnings, *notes_of(batches)]
        measured = Measurements()
        try:
            if draft.runnable and batches and draft.measure_drift:
                measured = measure(job, model, written.path, batches, origin, draft.timed)
            elif draft.runnable:
                measured, unchecked = _tried_out(job, model, written.path, batches, origin)
                warnings += unchecked
        except ModelError as error:
            if all(verdict.passed for verdict in draft.verdicts):
                raise _blame(job, batches, error) from error
            warnings.append(str(error))
        size_ratio = written.stored_bytes / job.source.stored_bytes
        report = conclude(
            job,
            ModelFile(path=str(job.output or ""), bytes=written.stored_bytes),
            measured.model_copy(update={"size_ratio": size_ratio}),
            [*draft.verdicts, *_finite(measured.drift)],
            warnings,
            draft.alerts,
            **draft.sections,
        )
        if dry_run or not (report.passed or keep_failed):
            return Result(report)
        written.commit()
        return Result(report.model_copy(update={"written": True}))


def _finite(drift: DriftRecord | None) -> list[Verdict]:
    """The one gate that is always set: the result makes no NaN of its own."""
    return [
        Verdict(gate="finite_outputs", passed=False, output=output.name, note=output.problem or "")
        for output in (drift.outputs if drift else ())
        if output.broken
    ]


def _tried_out(
    job: Job, model: ir.Model, path: Path, batches: Sequence[Batch], origin: Origin
) -> tuple[Measurements, list[str]]:
    """Load the result and run one batch, with a warning if there is none that it takes."""
    with open_candidate(model, path, job.runtime) as candidate:
        reason = None if batches else "no inputs could be made up"
        try:
            if batches:
                candidate.session.run(batches[0])
        except ModelError as error:
            if origin != "generated":
                raise
            reason = str(error).rstrip(".")
        warning = f"The result loads, but has not been run ({reason}). Give --data to check it."
        return Measurements(kernels=candidate.finish()), [warning] if reason else []


def _blame(job: Job, batches: Sequence[Batch], error: ModelError) -> QuantcliError:
    """A failure is the user's model or data if the original fails too, and otherwise ours."""
    check_original(job, batches)
    return QuantcliError(
        f"The original runs but the result does not, so nothing was written. {error} "
        "This is a fault of quantcli; please report it."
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
