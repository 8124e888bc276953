"""The end of every command that writes a model: stage, run, measure, judge, then commit."""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import onnx_ir as ir

from quantcli.api.conclude import conclude
from quantcli.api.job import Job
from quantcli.api.measure import check_original, measure, open_candidate
from quantcli.api.report import ModelFile, Result
from quantcli.calibration.record import CalibrationRecord
from quantcli.core.errors import ModelError, QuantcliError
from quantcli.core.progress import step
from quantcli.core.samples import Batch
from quantcli.core.scratch import working_folder
from quantcli.data.open import notes_of
from quantcli.drift.outputs import Outputs
from quantcli.drift.record import DriftRecord, Measurements, Origin, Verdict
from quantcli.embedding.record import EmbeddingRecord
from quantcli.fusion.record import FusionRecord
from quantcli.graph.save import staged


def deliver(
    job: Job,
    model: ir.Model,
    batches: Sequence[Batch] = (),
    origin: Origin = "data",
    *,
    measure_drift: bool = True,
    runnable: bool = True,
    reference: Iterable[Outputs] | None = None,
    timed: bool = False,
    keep_failed: bool = False,
    dry_run: bool = False,
    verdicts: Sequence[Verdict] = (),
    warnings: Sequence[str] = (),
    alerts: Sequence[str] = (),
    calibration: CalibrationRecord | None = None,
    embedding: EmbeddingRecord | None = None,
    fusion: FusionRecord | None = None,
) -> Result:
    """Write `model` to the job's output if it holds every gate on `batches`.

    Without `measure_drift` the original is not loaded, and `model` is run on one batch only.
    Where the original is not `runnable`, neither is loaded.
    `reference` is the original's outputs for `batches`, where the caller has them already.
    """
    with ExitStack() as stack:
        output = job.output
        if dry_run or output is None:
            folder = stack.enter_context(working_folder(Path(tempfile.gettempdir())))
            output, dry_run = Path(folder, (output or job.source.path).name), True
        with step("Writing the model"):
            written = stack.enter_context(staged(model, output, job.source))
        warnings = [*warnings, *written.warnings, *notes_of(batches)]
        measured = Measurements()
        try:
            if runnable and batches and measure_drift:
                measured = measure(job, model, written.path, batches, origin, timed, reference)
            elif runnable:
                measured, unchecked = _tried_out(job, model, written.path, batches, origin)
                warnings += unchecked
        except ModelError as error:
            if all(verdict.passed for verdict in verdicts):
                raise _blame(job, batches, error) from error
            warnings.append(str(error))
        size_ratio = written.stored_bytes / job.source.stored_bytes
        report = conclude(
            job,
            ModelFile(path=str(job.output or ""), bytes=written.stored_bytes),
            measured.model_copy(update={"size_ratio": size_ratio}),
            [*verdicts, *_finite(measured.drift)],
            warnings,
            alerts,
            calibration=calibration,
            embedding=embedding,
            fusion=fusion,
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
        session = candidate.session
        reason = None if batches else "no inputs could be made up"
        try:
            if batches:
                session.run(batches[0])
        except ModelError as error:
            if origin != "generated":
                raise
            reason = str(error).rstrip(".")
        del session
        warning = f"The result loads, but has not been run ({reason}). Give --data to check it."
        return Measurements(kernels=candidate.finish()), [warning] if reason else []


def _blame(job: Job, batches: Sequence[Batch], error: ModelError) -> QuantcliError:
    """A failure is the user's model or data if the original fails too, and otherwise ours."""
    check_original(job, batches)
    return QuantcliError(
        f"The original runs but the result does not, so nothing was written. {error} "
        "This is a fault of quantcli; please report it."
    )
