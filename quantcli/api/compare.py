"""`quantcli compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantcli.api.conclude import conclude
from quantcli.api.inspection import Observed, describe, observable_grids
from quantcli.api.job import Job, PathLike, open_job
from quantcli.api.measure import check_original, measure
from quantcli.api.report import ModelFile, Result
from quantcli.config.resolve import ConfigSource, resolve
from quantcli.core.errors import ModelError
from quantcli.core.samples import Batch
from quantcli.core.spelling import did_you_mean
from quantcli.data.open import DataSource, check_data_keys, notes_of, open_data
from quantcli.drift.clipping import observe
from quantcli.graph.load import Source, load
from quantcli.graph.session import input_specs


def compare(
    reference: PathLike,
    candidate: PathLike,
    data: DataSource,
    *,
    config: ConfigSource = None,
    **settings: Any,
) -> Result:
    """Measure how far `candidate`, from any tool, has drifted from `reference`, and judge it.

    `settings` are config keys, and beat those in `config`.
    """
    resolved = resolve(config, "compare", **settings)
    check_data_keys(resolved, data)
    with open_job("compare", reference, None, resolved) as job:
        other = load(Path(candidate))
        _check_interfaces(job.source, other)
        specs, limit = input_specs(job.source.model), resolved.max_samples
        batches = open_data(data, specs, resolved.data, max_samples=limit, seed=resolved.seed)
        try:
            measured = measure(job, other.model, None, batches, "data")
        except ModelError as error:
            check_original(job, batches)
            raise ModelError(f"{other.path}: {error}") from error
        observed, warnings = _look_inside(job, other, batches)
        ratio = other.stored_bytes / job.source.stored_bytes
        report = conclude(
            job,
            ModelFile(path=str(other.path), bytes=other.stored_bytes),
            measured.model_copy(update={"size_ratio": ratio}),
            warnings=[*notes_of(batches), *warnings],
            inspection=describe(other.model, observed),
        )
        return Result(report)


def _check_interfaces(reference: Source, candidate: Source) -> None:
    remedy = "Compare two forms of one model."
    ours, theirs = (
        {spec.name: spec.dtype for spec in input_specs(source.model) if not spec.optional}
        for source in (reference, candidate)
    )
    if ours != theirs:
        first, second = (
            ", ".join(f"{k} ({v})" for k, v in side.items()) for side in (ours, theirs)
        )
        raise ModelError(
            f"{reference.path} takes {first}, but {candidate.path} takes {second}. {remedy}"
        )
    outputs = [value.name or "" for value in candidate.model.graph.outputs]
    for name in (value.name or "" for value in reference.model.graph.outputs):
        if name not in outputs:
            raise ModelError(
                f"{candidate.path} has no output {name!r}, which {reference.path} has."
                f"{did_you_mean(name, outputs)} {remedy}"
            )


def _look_inside(
    job: Job, candidate: Source, batches: Sequence[Batch]
) -> tuple[Observed, list[str]]:
    try:
        return observe(candidate.model, observable_grids(candidate.model), batches, job.runtime), []
    except ModelError as error:
        return {}, [f"The error of each layer could not be measured. {error}"]
