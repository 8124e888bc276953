"""The commands on a folder whose graphs work together, such as an encoder and a decoder."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from quantcli.api.conclude import conclude
from quantcli.api.layout import Layout
from quantcli.api.opening import open_job
from quantcli.api.report import ModelFile, Result
from quantcli.config.schema import Config
from quantcli.data.batches import Batches
from quantcli.data.open import DataSource
from quantcli.evaluate.floor import size_verdict
from quantcli.evaluate.inspection.describe import describe
from quantcli.evaluate.job import Draft, Output
from quantcli.evaluate.measure import look_at
from quantcli.evaluate.record import Measurements
from quantcli.evaluate.together import (
    Jobs,
    joined,
    joined_kernels,
    measure_made_up,
    measure_together,
)
from quantcli.graph.edit import opset
from quantcli.graph.load import Source
from quantcli.graph.save import Staged, staged
from quantcli.quantize.together import open_sources, quantize_together
from quantcli.runtime.decoding import DECODER, ENCODER
from quantcli.runtime.session import load
from quantcli.runtime.states import join_states
from quantcli.system.progress import step


@contextmanager
def open_jobs(
    command: str,
    layout: Layout,
    outputs: Mapping[str, Output],
    config: Config,
    has_data: bool = True,
    inputs: Iterable[object] = (),
) -> Iterator[Jobs]:
    if config.shapes or config.data.states:
        keys = ("shapes",) if config.shapes else ("data", "states")
        raise config._origin.error(keys, "is for one graph. Name a file, or remove it.")
    with open_job(command, layout[DECODER], outputs.get(DECODER), config, has_data, inputs) as job:
        jobs = {
            part: job if part == DECODER else replace(job, source=load(x), output=outputs.get(part))
            for part, x in layout.items()
        }
        join_states([each.source.model for each in jobs.values()])
        yield jobs


def _described(folder: Path, sources: Iterable[Source], hashed: bool = False) -> ModelFile:
    listed = list(sources)
    digest = hashlib.sha256("".join(x.digest() for x in listed if hashed).encode()).hexdigest()
    return ModelFile(
        path=str(folder),
        bytes=sum(x.stored_bytes for x in listed),
        opset=max(opset(x.model) for x in listed),
        digest=digest[:16] if hashed else None,
    )


def calibrate(
    folders: tuple[Path, Path],
    jobs: Jobs,
    data: DataSource | None,
    eval_data: DataSource | None,
    keep: bool,
) -> Result:
    """Write every graph, if together they hold every gate, or with `keep`."""
    samples = open_sources(jobs, data, eval_data)
    drafts, whole = quantize_together(jobs, samples)
    with ExitStack() as stack:
        with step("Writing the model"):
            written = {
                part: stack.enter_context(
                    staged(drafts[part].model, job.output.path, job.source, job.output.data_name)
                )
                for part, job in jobs.items()
                if job.output
            }
        measured, notes = _measured(jobs, drafts, written, samples.evaluation)
        original = _described(folders[0], (job.source for job in jobs.values()), hashed=True)
        size = sum(x.stored_bytes for x in written.values())
        originals, results = (
            [x.source.model for x in jobs.values()],
            [x.model for x in drafts.values()],
        )
        report = conclude(
            samples.noted_in(jobs[DECODER]),
            ModelFile(
                path=str(folders[1]), bytes=size, opset=max(opset(x.model) for x in drafts.values())
            ),
            measured.model_copy(update={"size_ratio": size / original.bytes}),
            [*whole.verdicts, size_verdict(original.bytes, size, originals, results)],
            [
                *whole.warnings,
                *(text for x in written.values() for text in x.warnings),
                *samples.evaluation.notes,
                *notes,
            ],
            reference=original,
            preprocessing=tuple(dict.fromkeys([*whole.remarks, *samples.evaluation.remarks])),
            **whole.sections,
        )
        if not (report.passed or keep):
            return Result(report)
        for each in written.values():
            each.commit()
        return Result(report.model_copy(update={"written": True}))


def _measured(
    jobs: Jobs, drafts: Mapping[str, Draft], written: Mapping[str, Staged], batches: Batches
) -> tuple[Measurements, list[str]]:
    models = {
        k: (x.rounded, None) if x.rounded else (x.model, written[k].path) for k, x in drafts.items()
    }
    if not batches:
        return measure_made_up(jobs, models, drafts[ENCODER].batches if ENCODER in jobs else ())
    return measure_together(jobs, models, batches, not any(x.rounded for x in drafts.values()))


def compare(
    folders: tuple[Path, Path], jobs: Jobs, others: Mapping[str, Source], data: DataSource
) -> Result:
    batches = replace(open_sources(jobs, None, data).evaluation, origin="data")
    models = {part: (other.model, None) for part, other in others.items()}
    measured, notes = measure_together(jobs, models, batches, timed=True)
    original = _described(folders[0], (job.source for job in jobs.values()), hashed=True)
    candidate = _described(folders[1], others.values())
    report = conclude(
        jobs[DECODER],
        candidate,
        measured.model_copy(update={"size_ratio": candidate.bytes / original.bytes}),
        warnings=[*batches.notes, *notes],
        reference=original,
        preprocessing=batches.remarks,
        inspection=joined(jobs, {part: describe(x.model) for part, x in others.items()}),
    )
    return Result(report)


def inspect(folder: Path, jobs: Jobs) -> Result:
    seen = {part: look_at(job) for part, job in jobs.items()}
    report = conclude(
        jobs[DECODER],
        None,
        Measurements(kernels=joined_kernels(jobs, {k: x.kernels for k, (x, _) in seen.items()})),
        warnings=[text for _, warnings in seen.values() for text in warnings],
        reference=_described(folder, (job.source for job in jobs.values())),
        inspection=joined(jobs, {part: describe(job.source.model) for part, job in jobs.items()}),
    )
    return Result(report)
