"""The public functions: one for each command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantcli.api.conclude import conclude, described
from quantcli.api.deliver import deliver
from quantcli.api.folder import Outputs, into_folder
from quantcli.api.inputs import check_not_input
from quantcli.api.members import model_records
from quantcli.api.opening import PathLike, open_job
from quantcli.api.report import Result
from quantcli.api.sources import Sources
from quantcli.api.tuned import tuned_config_of
from quantcli.config.resolve import ConfigSource, resolve
from quantcli.config.schema import Config
from quantcli.data.batches import Batches
from quantcli.data.open import DataSource, check_data_keys, open_for
from quantcli.evaluate.chance import check_labels
from quantcli.evaluate.gates import needs_data
from quantcli.evaluate.inspection.describe import (
    OBSERVED_RUNS,
    Observed,
    describe,
    observable_qparams,
    observe,
)
from quantcli.evaluate.inspection.record import InspectionRecord
from quantcli.evaluate.job import Job
from quantcli.evaluate.joining import joined
from quantcli.evaluate.measure import check_original, look_at, made_up_inputs, measure
from quantcli.fusion.pipeline import fuse_and_check
from quantcli.graph.load import Source
from quantcli.model.layout import WHOLE, Layout, graph_in, layout_of
from quantcli.model.model import Model
from quantcli.model.recorded import Recorded
from quantcli.model.runner import Runner
from quantcli.program.manifest import is_recording
from quantcli.quantize.embedding.pipeline import compress, with_lean_reference
from quantcli.quantize.members import quantize_members
from quantcli.quantize.methods import load_methods
from quantcli.quantize.pipeline import quantize
from quantcli.quantize.samples import open_samples
from quantcli.runtime.session import input_specs, load
from quantcli.system.errors import ConfigError, DataError, InputError, ModelError, did_you_mean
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
    A recording as the `model` brings its own data.
    A failed gate or floor is `result.passed == False`; bad input raises `InputError`.
    """
    resolved, inputs = resolve(config, "calibrate", **settings), (data, eval_data, config)
    has_calls = is_recording(Path(model))
    _check_request(resolved, data, eval_data, has_calls)
    has_data = data is not None or eval_data is not None or has_calls
    sources = Sources(resolved)
    layout = sources.layout(path := sources.local(model))

    def write(outputs: Outputs) -> Result:
        with open_job("calibrate", path, layout, outputs, resolved, has_data, inputs) as job:
            if resolved.tune.enabled:
                tuned = tuned_config_of(outputs[job.model.driver.main].path)
                check_not_input(tuned, inputs, resolved)
                check_replaceable(tuned)
            if isinstance(driver := job.model.driver, Recorded):
                return deliver(job, quantize_members(job, driver), keep_failed=keep_failed)
            samples = open_samples(job.model, resolved, data, eval_data)
            check_labels(job, samples.of_data, "--data")
            if eval_data is not None:
                check_labels(job, samples.evaluation, "--eval-data")
            job = samples.noted_in(job)
            return deliver(job, quantize(job, samples), keep_failed=keep_failed)

    return sources.named(into_folder(path, layout, Path(output), inputs, resolved, write))


def _check_request(
    config: Config, data: DataSource | None, eval_data: DataSource | None, has_calls: bool
) -> None:
    """A recording `has_calls`, which are its data."""
    if has_calls:
        if data is not None or eval_data is not None:
            raise DataError("A recording holds its own data. Remove --data and --eval-data.")
        void = [("data", "on a recording")]
    else:
        check_data_keys(config, data, eval_data)
        void = [("holdout", "with --eval-data")] if eval_data is not None else []
        void += [(key, "without --data") for key in ("holdout", "cache") if data is None]
    for key, when in void:
        if key in config.model_fields_set:
            raise config._origin.error((key,), f"has no effect {when}. Remove it.")
    if config.tune.enabled and not (needs_data(config.gates) or config.gates.max_size_ratio):
        raise ConfigError("--tune needs a gate to aim at. Add --min-sqnr or --max-size, say.")
    asked = {k for x in (config.methods, *config.graph_methods.values()) for k, on in x if on}
    needy = [name for name, method in load_methods().items() if method.needs_data and name in asked]
    if data is None and not has_calls and (config.tune.enabled or needy):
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
    sources = Sources(resolved)
    layout = {WHOLE: graph_in(path := sources.local(model), resolved.graphs)}

    def write(outputs: Outputs) -> Result:
        with open_job("quant-embedding", path, layout, outputs, resolved, has_data, inputs) as job:
            batches = () if data is None else open_for(job.source, data, resolved)
            check_labels(job, batches, "--data")
            draft = compress(job, batches)
            job = with_lean_reference(job)
            if not batches:
                draft = replace(draft, batches=made_up_inputs(job))
            return deliver(job, draft, keep_failed=keep_failed)

    return sources.named(into_folder(path, layout, Path(output), inputs, resolved, write))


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
    sources = Sources(resolved)
    layout = {WHOLE: graph_in(path := sources.local(model), resolved.graphs)}

    def write(outputs: Outputs) -> Result:
        with open_job("fuse", path, layout, outputs, resolved, data is not None, inputs) as job:
            return deliver(job, fuse_and_check(job, data), keep_failed=keep_failed, dry_run=dry_run)

    if output is None:
        return sources.named(write({}))
    return sources.named(into_folder(path, layout, Path(output), inputs, resolved, write))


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
    places = Sources(resolved)
    reference, candidate = places.local(reference), places.local(candidate)
    layout, theirs = _layouts(reference, candidate, resolved.graphs)
    with open_job("compare", reference, layout, {}, resolved) as job:
        sources = {part: load(path) for part, path in theirs.items()}
        for part, source in sources.items():
            _check_interfaces(job.model.graphs[part], source)
        other = Model.of(candidate, sources, resolved.data)
        batches = open_for(job.model.entry, data, resolved, job.model.driver.sample_inputs)
        check_labels(job, batches, "--data")
        graphs = {part: source.model for part, source in sources.items()}
        try:
            measured, notes = measure(job, graphs, {}, batches, batches.origin)
        except ModelError as error:
            check_original(job, batches)
            raise ModelError(f"{other.path}: {error}") from error
        inspection, warnings = _look_inside(job, other, batches)
        report = conclude(
            job,
            described(other),
            measured.model_copy(update={"size_ratio": other.stored_bytes / job.model.stored_bytes}),
            warnings=[*batches.notes, *notes, *warnings],
            preprocessing=batches.remarks,
            inspection=inspection,
        )
        return places.named(Result(report))


def _layouts(reference: Path, candidate: Path, wanted: Sequence[str]) -> tuple[Layout, Layout]:
    if is_recording(reference) or is_recording(candidate):
        raise ModelError(
            "compare takes no recording. `quantcli replay` compares a program's models."
        )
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
    job: Job, candidate: Model, batches: Batches
) -> tuple[InspectionRecord | None, list[str]]:
    """Each layer's own error, on what its graph is fed while the original runs."""
    few = batches[:OBSERVED_RUNS]
    fed = job.model.driver.fed(lambda: Runner.load(job.model, job.runtime).sessions, few)
    records, warnings = {}, []
    for part, source in candidate.graphs.items():
        observed: Observed = {}
        try:
            qparams = observable_qparams(source.model)
            observed = observe(source.model, qparams, fed[part], job.runtime)
        except ModelError as error:
            warnings.append(f"The error of each layer could not be measured. {error}")
        records[part] = describe(source.model, observed)
    return joined(candidate, records), warnings


def inspect(model: PathLike, **settings: Any) -> Result:
    """Describe `model`, even one that this onnxruntime cannot load."""
    resolved = resolve(None, "inspect", **settings)
    sources = Sources(resolved)
    path = sources.local(model)
    with open_job("inspect", path, sources.layout(path), {}, resolved) as job:
        measured, warnings = look_at(job)
        if isinstance(driver := job.model.driver, Recorded):
            measured = measured.model_copy(update={"models": model_records(driver, {}, {})})
            warnings += (
                f"{entry.name} is not fully recorded, since {problem}."
                for entry in driver.entries.values()
                for problem in entry.problems
            )
        records = {part: describe(source.model) for part, source in job.model.graphs.items()}
        inspection = joined(job.model, records)
        report = conclude(job, None, measured, warnings=warnings, inspection=inspection)
        return sources.named(Result(report))
