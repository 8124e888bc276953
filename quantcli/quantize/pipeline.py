"""`calibrate`, from the loaded model to one that is ready to be measured."""

from collections.abc import Collection, Iterator

from quantcli.config.matching import matches
from quantcli.data.fingerprint import fingerprint_batches
from quantcli.evaluate.job import VERSIONS, Draft, Job
from quantcli.evaluate.measure import made_up_inputs
from quantcli.evaluate.tasks.task import Task
from quantcli.quantize.emit.halves import Halves
from quantcli.quantize.engine import Engine
from quantcli.quantize.plan import refusals
from quantcli.quantize.plan.plan import Plan
from quantcli.quantize.prepare.float_model import FloatModel
from quantcli.quantize.record import CalibrationRecord, MethodRecord
from quantcli.quantize.samples import Samples
from quantcli.quantize.search.levels import Levels, pinned, raised
from quantcli.quantize.search.methods import choose_methods, requested
from quantcli.quantize.search.tune import tune
from quantcli.quantize.search.validation import Validation
from quantcli.quantize.search.widths import choose_widths, mixes_widths
from quantcli.quantize.settings import UNQUANTIZED
from quantcli.quantize.statistics.cache import Cache
from quantcli.quantize.statistics.collect import Observing
from quantcli.quantize.summary import left_in_float, summarise
from quantcli.runtime.session import saturates
from quantcli.system.files import settled

_FEW_SAMPLES = _FEW_BATCHES = 8


def quantize(job: Job, samples: Samples) -> Draft:
    config, cache = job.config, _cache(job, samples)
    batches = samples.evaluation or made_up_inputs(job)

    # Prepare, fuse, lower and check. Then resolve the settings, and refuse what they cannot give.
    floats = FloatModel(job, samples.fitting or batches)
    task = floats.task(job) if samples.evaluation else None
    observing = Observing(samples.fitting, job.runtime, config.seed, cache)
    engine = Engine(floats, job, observing, task)
    refusals.check_draft(job, engine.draft, engine.tables(engine.draft), samples)

    # Search. Each trial runs the three stages below, and the evaluation samples play no part.
    validation = _validation(
        job, task if engine.draft.layers or config.tune.enabled else None, samples
    )
    widths: Levels | None = None

    def mix_widths(quick: Collection[str]) -> None:
        nonlocal widths
        if validation and mixes_widths(config):
            widths = choose_widths(job, engine, validation, quick)
            engine.settings = raised(engine.settings, widths)

    methods, gains = choose_methods(engine, config, validation, mix_widths)
    levels: Levels = {}
    tuned = None
    if config.tune.enabled and validation:
        levels, methods, tuned = tune(job, samples, validation, engine, methods)

    plan = engine.plan(raised(engine.settings, levels), methods)  # which collects the statistics
    solution, tables = engine.solve(plan, methods), engine.tables(plan, methods)
    refusals.check_not_empty(job, plan, tables)
    model = engine.emit(solution)  # which ends with the target's final passes

    rounded, left = None, tuple(x for x in left_in_float(solution) if x.reason != UNQUANTIZED)
    if config.float_type == "float16":
        nodes = engine.settings.nodes
        excluded = {name for name in nodes if any(matches(x, name) for x in config.exclude)}
        halves = Halves(model, observing, excluded)
        model, rounded = halves.model, halves.rounded
        left = (*halves.kept, *(left if plan.layers else ()))

    layers, activations = summarise(solution)
    record = CalibrationRecord(
        samples=samples.fitting.samples,
        steering_samples=samples.validation.samples,
        cache=cache.record() if cache else None,
        layers=layers,
        activations=activations,
        left_in_float=left,
        methods=tuple(x if x.name in methods or not x.kept else _given_up(x) for x in gains),
        tune=tuned,
    )
    embedding = tables if tables.tables or tables.skipped else None
    return Draft(
        model,
        batches,
        samples.evaluation.origin,
        task=task,
        rounded=rounded,
        verdicts=list(floats.verdicts()),
        warnings=[*samples.notes, *floats.warnings(), *_cautions(job, plan, record)],
        remarks=samples.fitting.remarks,
        tuned=pinned(config, engine, methods, widths, levels) if config.tune.enabled else None,
        sections={"calibration": record, "embedding": embedding, "fusion": floats.fusion},
    )


def _given_up(method: MethodRecord) -> MethodRecord:
    return method.model_copy(update={"kept": False, "note": "--tune met the gates only without it"})


def _cache(job: Job, samples: Samples) -> Cache | None:
    if job.config.cache is None:
        return None
    identity = fingerprint_batches(samples.fitting), repr(VERSIONS), job.runtime.provider
    return Cache(settled(job.config.cache), identity)


def _validation(job: Job, task: Task | None, samples: Samples) -> Validation | None:
    """With too few samples to set any aside, a check on the fitted ones still catches real harm."""
    batches = samples.validation or samples.fitting[:_FEW_BATCHES]
    searches = requested(job.config)[1] or job.config.tune.enabled or mixes_widths(job.config)
    return Validation(job, task, batches) if task and batches and searches else None


def _cautions(job: Job, plan: Plan, record: CalibrationRecord) -> Iterator[str]:
    if not plan.target.is_foreign and plan.target.pair_bound is None and saturates(job.runtime):
        yield (
            f"This processor overflows on the weights of the target {job.config.target}, so the "
            "model drifts more here than it will there. Calibrate on a processor with VNNI."
        )
    if record.samples < _FEW_SAMPLES and any(x.is_static for x in plan.quantizers):
        yield f"Ranges were taken from only {record.samples} of the samples; others may be clipped."
