"""The public functions: one for each command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantcli.api import together
from quantcli.api.conclude import conclude
from quantcli.api.deliver import deliver
from quantcli.api.folder import Outputs, into_folder
from quantcli.api.inputs import check_not_input
from quantcli.api.layout import WHOLE, Layout, graph_in, layout_of
from quantcli.api.opening import PathLike, open_job
from quantcli.api.report import ModelFile, Result
from quantcli.api.tuned import tuned_config_of
from quantcli.config.resolve import ConfigSource, resolve
from quantcli.config.schema import Config
from quantcli.data.open import DataSource, check_data_keys, open_for
from quantcli.evaluate.chance import check_labels
from quantcli.evaluate.gates import needs_data
from quantcli.evaluate.inspection.describe import Observed, describe, observable_qparams, observe
from quantcli.evaluate.job import Job
from quantcli.evaluate.measure import check_original, look_at, made_up_inputs, measure
from quantcli.fusion.pipeline import fuse_and_check
from quantcli.graph.load import Source
from quantcli.quantize.embedding.pipeline import compress, with_lean_reference
from quantcli.quantize.methods import load_methods
from quantcli.quantize.pipeline import quantize
from quantcli.quantize.samples import open_samples
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import input_specs, load
from quantcli.system.errors import ConfigError, DataError, InputError, ModelError, did_you_mean
from quantcli.system.files import settled
from quantcli.system.seals import check_replaceable


def calibrate(
    model: PathLike,
    data: DataSource | None,
    output: PathLike,
    *,
    config: ConfigSource = None,
    eval_data: DataSource | None = None,
    keep_failed: bool = False,
    **settings: Any,
) -> Result:
    """Quantize `model`, calibrated on `data`, and write the result to `output`.

    `data` may be None for weight-only or dynamic quantization. Drift is measured on `eval_data`,
    or else on a part of `data` that is held out. `settings` are config keys, and win over `config`.
    A failed gate or floor is `result.passed == False`; bad input raises `InputError`.
    """
    resolved, inputs = resolve(config, "calibrate", **settings), (data, eval_data, config)
    _check_request(resolved, data, eval_data)
    has_data = data is not None or eval_data is not None
    layout = layout_of(Path(model), resolved.graphs)

    def write(outputs: Outputs) -> Result:
        if WHOLE not in layout:
            with together.open_jobs("calibrate", layout, outputs, resolved, has_data, inputs) as x:
                folders = Path(model), settled(Path(output))
                return together.calibrate(folders, x, data, eval_data, keep_failed)
        destination = outputs[WHOLE]
        with open_job("calibrate", layout[WHOLE], destination, resolved, has_data, inputs) as job:
            if resolved.tune.enabled:
                check_not_input(tuned := tuned_config_of(destination.path), inputs, resolved)
                check_replaceable(tuned)
            samples = open_samples(job.source, resolved, data, eval_data)
            check_labels(job, samples.of_data, "--data")
            if eval_data is not None:
                check_labels(job, samples.evaluation, "--eval-data")
            job = samples.noted_in(job)
            return deliver(job, quantize(job, samples), keep_failed=keep_failed)

    return into_folder(Path(model), layout, Path(output), inputs, resolved, write)


def _check_request(config: Config, data: DataSource | None, eval_data: DataSource | None) -> None:
    check_data_keys(config, data, eval_data)
    void = [("holdout", "with --eval-data")] if eval_data is not None else []
    void += [(key, "without --data") for key in ("holdout", "cache") if data is None]
    for key, when in void:
        if key in config.model_fields_set:
            raise config._origin.error((key,), f"has no effect {when}. Remove it.")
    if config.tune.enabled and not (needs_data(config.gates) or config.gates.max_size_ratio):
        raise ConfigError("--tune needs a gate to aim at. Add --min-sqnr or --max-size, say.")
    needy = [k for k, x in load_methods().items() if x.needs_data and getattr(config.methods, k)]
    if data is None and (config.tune.enabled or needy):
        raise DataError(
            f"{f'The method {needy[0]}' if needy else 'Tuning'} needs data. Give --data."
        )


def quant_embedding(
    model: PathLike,
    output: PathLike,
    *,
    data: DataSource | None = None,
    config: ConfigSource = None,
    keep_failed: bool = False,
    **settings: Any,
) -> Result:
    """Compress the embedding tables of `model` and write the result to `output`.

    With `data`, the model's drift is measured and can be gated. `settings` are config keys, and
    win over `config`. A failure is `result.passed == False`; bad input raises `InputError`.
    """
    resolved = resolve(config, "quant-embedding", **settings)
    check_data_keys(resolved, data)
    has_data, inputs = data is not None, (data, config)

    graph = graph_in(Path(model), resolved.graphs)

    def write(outputs: Outputs) -> Result:
        with open_job("quant-embedding", graph, outputs[WHOLE], resolved, has_data, inputs) as job:
            batches = () if data is None else open_for(job.source, data, resolved)
            check_labels(job, batches, "--data")
            draft = compress(job, batches)
            job = with_lean_reference(job)
            if not batches:
                draft = replace(draft, batches=made_up_inputs(job))
            return deliver(job, draft, keep_failed=keep_failed)

    return into_folder(Path(model), {WHOLE: graph}, Path(output), inputs, resolved, write)


def fuse(
    model: PathLike,
    output: PathLike | None,
    *,
    data: DataSource | None = None,
    config: ConfigSource = None,
    dry_run: bool = False,
    keep_failed: bool = False,
    **settings: Any,
) -> Result:
    """Fuse `model`'s operators and write the result to `output`, if it computes the same.

    The check runs on `data`, or without it on seeded inputs. `settings` are config keys, such as
    `fusion={"max_opset": 17}`. A dry run does everything but write, and needs no `output`.
    """
    inputs, resolved = (data, config), resolve(config, "fuse", **settings)
    if output is None and not dry_run:
        raise InputError("There is nowhere to write the model. Give -o FILE, or --dry-run.")
    check_data_keys(resolved, data)

    graph = graph_in(Path(model), resolved.graphs)

    def write(outputs: Outputs) -> Result:
        with open_job("fuse", graph, outputs.get(WHOLE), resolved, data is not None, inputs) as job:
            return deliver(job, fuse_and_check(job, data), keep_failed=keep_failed, dry_run=dry_run)

    if output is None:
        return write({})
    return into_folder(Path(model), {WHOLE: graph}, Path(output), inputs, resolved, write)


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
    folders = Path(reference), Path(candidate)
    layout, theirs = _layouts(*folders, resolved.graphs)
    if WHOLE not in layout:
        with together.open_jobs("compare", layout, {}, resolved) as jobs:
            others = {part: load(path) for part, path in theirs.items()}
            for part, each in others.items():
                _check_interfaces(jobs[part].source, each)
            return together.compare(folders, jobs, others, data)
    with open_job("compare", layout[WHOLE], None, resolved) as job:
        other = load(theirs[WHOLE])
        _check_interfaces(job.source, other)
        batches = open_for(job.source, data, resolved)
        check_labels(job, batches, "--data")
        try:
            measured, notes = measure(job, other.model, None, batches, batches.origin)
        except ModelError as error:
            check_original(job, batches)
            raise ModelError(f"{other.path}: {error}") from error
        observed, warnings = _look_inside(job, other, batches)
        ratio = other.stored_bytes / job.source.stored_bytes
        report = conclude(
            job,
            ModelFile(path=str(other.path), bytes=other.stored_bytes),
            measured.model_copy(update={"size_ratio": ratio}),
            warnings=[*batches.notes, *notes, *warnings],
            preprocessing=batches.remarks,
            inspection=describe(other.model, observed),
        )
        return Result(report)


def _layouts(reference: Path, candidate: Path, wanted: Sequence[str]) -> tuple[Layout, Layout]:
    ours = layout_of(reference, wanted)
    same = {part: candidate / x.relative_to(reference) for part, x in ours.items() if wanted}
    theirs = same if same and all(x.is_file() for x in same.values()) else layout_of(candidate)
    if ours.keys() != theirs.keys():
        first, second = (", ".join(x.name for x in side.values()) for side in (ours, theirs))
        raise ModelError(
            f"{reference} is {first}, but {candidate} is {second}. Compare two forms of one model."
        )
    return ours, theirs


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
        return observe(
            candidate.model, observable_qparams(candidate.model), batches, job.runtime
        ), []
    except ModelError as error:
        return {}, [f"The error of each layer could not be measured. {error}"]


def inspect(model: PathLike, **settings: Any) -> Result:
    """Describe `model`, even one that this onnxruntime cannot load."""
    resolved = resolve(None, "inspect", **settings)
    if WHOLE not in (layout := layout_of(Path(model), resolved.graphs)):
        with together.open_jobs("inspect", layout, {}, resolved) as jobs:
            return together.inspect(Path(model), jobs)
    with open_job("inspect", layout[WHOLE], None, resolved) as job:
        (measured, warnings), found = look_at(job), describe(job.source.model)
        return Result(conclude(job, None, measured, warnings=warnings, inspection=found))
