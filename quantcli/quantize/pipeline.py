"""`calibrate`, from the opened model to one that is ready to be measured."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantcli.config.matching import check_patterns, matches
from quantcli.evaluate.job import Draft, Job
from quantcli.evaluate.joining import joined
from quantcli.evaluate.measure import made_up_inputs
from quantcli.model.layout import WHOLE
from quantcli.quantize.allocate.allocator import allocate, first_guess
from quantcli.quantize.allocate.folds import with_better_folds
from quantcli.quantize.allocate.problem import Problem
from quantcli.quantize.allocate.tuned import tuned_config
from quantcli.quantize.embedding.record import EmbeddingRecord
from quantcli.quantize.float16.convert import Float16Graph
from quantcli.quantize.part import Part
from quantcli.quantize.plan import refusals
from quantcli.quantize.plan.plan import Plan
from quantcli.quantize.record import CalibrationRecord
from quantcli.quantize.samples import Samples
from quantcli.quantize.selection import Methods
from quantcli.quantize.settings import UNQUANTIZED, Settings
from quantcli.quantize.summary import left_in_float, summarise
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import saturates

_FEW_SAMPLES = 8


def quantize(job: Job, samples: Samples) -> Draft:
    """The evaluation samples play no part, but to be handed on."""
    judged_on = samples.evaluation or made_up_inputs(job)
    parts = _prepared(job, samples, judged_on)
    check_names(job, parts)
    drafts = [part.draft for part in parts.values()]
    refusals.check_not_empty(job, drafts)
    refusals.check_settings(job.config, drafts)
    for part in parts.values():
        refusals.check_draft(part.engine.draft, part.samples)
    return replace(quantize_parts(job, samples, parts), batches=judged_on)


def quantize_parts(job: Job, samples: Samples, parts: Mapping[str, Part]) -> Draft:
    """The graphs have been prepared, and what the config cannot give has been refused."""
    # Choose the quick methods, the schemes, and then the slow methods. Each trial plans, solves
    # and emits.
    for part in parts.values():
        part.methods.observe()
    guess = first_guess(Problem(job, samples, parts))
    for name, part in parts.items():
        part.methods.begin(guess.settings(name))
    parts = {name: with_better_folds(part) for name, part in parts.items()}
    allocation = allocate(Problem(job, samples, parts))

    results = {
        name: _finish(part, allocation.settings(name), allocation.methods(name))
        for name, part in parts.items()
    }
    refusals.check_not_empty(job, [(x.plan, x.tables) for x in results.values()])
    calibration = joined(job.model, {name: x.record for name, x in results.items()})
    assert calibration is not None
    calibration = calibration.model_copy(
        update={
            "samples": samples.fitting.samples,
            "steering_samples": samples.validation.samples,
            "regions": allocation.records(job.model),
            "aim": allocation.aim,
            "tune": allocation.tune,
        }
    )
    tables = joined(job.model, {name: x.tables for name, x in results.items()})
    floats = {name: part.floats for name, part in parts.items()}
    return Draft(
        {name: x.graph for name, x in results.items()},
        samples.evaluation,
        samples.evaluation.origin,
        task=parts[WHOLE].task if WHOLE in parts else None,
        rounded={name: x.rounded for name, x in results.items() if x.rounded},
        verdicts=[verdict for x in floats.values() for verdict in x.verdicts()],
        warnings=[
            *samples.notes,
            *(text for x in floats.values() for text in x.warnings()),
            *_cautions(job, [x.plan for x in results.values()], samples),
        ],
        remarks=samples.fitting.remarks,
        tuned=tuned_config(job, allocation) if job.config.tune.enabled else None,
        sections={
            "calibration": calibration,
            "embedding": tables if tables and (tables.tables or tables.skipped) else None,
            "fusion": joined(job.model, {name: x.fusion for name, x in floats.items()}),
        },
    )


def _prepared(job: Job, samples: Samples, judged_on: Sequence[Batch]) -> dict[str, Part]:
    parts = {}
    for name, fed in samples.by_graph(job).items():
        own = job.for_graph(name)
        if fed.fitting:
            parts[name] = Part(own, fed, fed.fitting, has_data=True)
        elif job.model.has_parts:
            parts[name] = Part(own, fed, made_up_inputs(own), has_data=False)
        else:
            parts[name] = Part(own, fed, judged_on, has_data=bool(samples.evaluation))
    return parts


def check_names(job: Job, parts: Mapping[str, Part]) -> None:
    by_file = {job.model.prefix(name).removesuffix(": "): part for name, part in parts.items()}
    names = {file: part.engine.names for file, part in by_file.items()}
    check_patterns(
        job.config, names, {file: x.floats.original_names for file, x in by_file.items()}
    )


@dataclass(frozen=True)
class _Finished:
    graph: ir.Model
    # With float16, what its drift is measured on.
    rounded: ir.Model | None
    plan: Plan
    record: CalibrationRecord
    tables: EmbeddingRecord


def _finish(part: Part, settings: Settings, methods: Methods) -> _Finished:
    engine, config = part.engine, part.job.config
    plan = engine.plan(settings, methods)  # which collects the statistics
    solution = engine.solve(plan, methods)
    graph, rounded = engine.emit(solution), None  # which ends with the target's final passes
    left = tuple(x for x in left_in_float(solution) if x.reason != UNQUANTIZED)
    if config.float_type == "float16":
        excluded = {
            name for name in settings.nodes if any(matches(x, name) for x in config.exclude)
        }
        halved = Float16Graph(graph, part.observing, excluded)
        graph, rounded = halved.model, halved.rounded
        left = (*halved.kept, *(left if plan.layers else ()))
    layers, activations = summarise(solution)
    record = CalibrationRecord(
        samples=part.samples.fitting.samples,
        steering_samples=part.samples.validation.samples,
        cache=part.cache.record() if part.cache else None,
        layers=layers,
        activations=activations,
        left_in_float=left,
        methods=part.methods.records(methods),
    )
    return _Finished(graph, rounded, plan, record, engine.tables(plan, methods))


def _cautions(job: Job, plans: Sequence[Plan], samples: Samples) -> Iterator[str]:
    on_integers = any(x.fuses or x.dynamic for plan in plans for x in plan.layers)
    is_unbounded = on_integers and plans[0].target.pair_bound is None
    if is_unbounded and not job.runtime.foreign and saturates(job.runtime):
        yield (
            f"This processor overflows on the weights of the target {job.config.target}, so the "
            "model drifts more here than it will there. Calibrate on a processor with VNNI."
        )
    count = samples.fitting.samples
    if count < _FEW_SAMPLES and any(x.is_static for plan in plans for x in plan.quantizers):
        yield f"Ranges were taken from only {count} of the samples; others may be clipped."
