"""From the float model to the quantized one: choose the recipe, solve it, and emit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from quantcli.api import tuning
from quantcli.api.job import VERSIONS, Job
from quantcli.api.samples import Samples
from quantcli.calibration import methods, suitability
from quantcli.calibration.cache import Cache
from quantcli.calibration.collect import Observing
from quantcli.calibration.engine import Engine, Recipe
from quantcli.calibration.record import CalibrationRecord
from quantcli.calibration.search import Search
from quantcli.calibration.steering import Steering
from quantcli.calibration.summary import left_in_float, summarise
from quantcli.config.schema import Config
from quantcli.core.errors import DataError
from quantcli.core.samples import Batch
from quantcli.data.fingerprint import fingerprint_batches
from quantcli.data.split import count_samples
from quantcli.drift.outputs import record_outputs
from quantcli.embedding.record import EmbeddingRecord
from quantcli.fusion.chance import seeded
from quantcli.graph.saturation import saturates
from quantcli.graph.session import lean_session

_FEW_SAMPLES = _FEW_BATCHES = 8


@dataclass(frozen=True)
class Quantized:
    """A model that is still to be measured. `pinned` gives it again without a search."""

    model: ir.Model
    record: CalibrationRecord
    tables: EmbeddingRecord | None
    warnings: tuple[str, ...]
    pinned: Config


def quantize(job: Job, model: ir.Model, samples: Samples) -> Quantized:
    """Quantize the prepared and fused `model`. The evaluation samples play no part."""
    config, cache = job.config, _cache(job, samples)
    observing = Observing(samples.fitting, job.runtime, config.seed, cache)
    goal = tuning.goal_of(job, samples, partial(_steering, job)) if config.tune.enabled else None
    config, raised_tables = tuning.raise_tables(model, observing, goal) if goal else (config, ())
    engine = Engine(model, config, observing)
    _check_draft(job, engine, samples)
    # With too few samples to set any aside, a check on the fitted ones still catches real harm.
    judged = samples.steering or samples.fitting[:_FEW_BATCHES]
    _, optional = methods.requested(config)
    steering = goal.unfitted if goal else None
    if steering is None and judged and (optional or goal):
        steering = _steering(job, judged)
    chosen, gains = methods.choose(engine, config, steering)
    recipe, tuned = Recipe(config, chosen), None
    if goal and steering:
        recipe, tuned = Search(engine, recipe, goal, steering).run(raised_tables)
    solution, tables = engine.solve(recipe), engine.tables
    suitability.check_not_empty(solution.plan, tables, job.source.path)
    layers, activations = summarise(solution)
    record = CalibrationRecord(
        samples=count_samples(samples.fitting),
        steering_samples=count_samples(samples.steering),
        cache=cache.record() if cache else None,
        layers=layers,
        activations=activations,
        left_in_float=left_in_float(solution),
        methods=gains,
        tune=tuned,
    )
    return Quantized(
        engine.emit(solution),
        record,
        tables if tables.tables or tables.skipped else None,
        tuple(_cautions(job, engine, record)),
        tuning.pinned(recipe, engine),
    )


def _check_draft(job: Job, engine: Engine, samples: Samples) -> None:
    suitability.check_not_empty(engine.draft, engine.tables, job.source.path)
    suitability.check_settings(job.config, engine.draft, engine.tables)
    if engine.draft.sites and not samples.fitting:
        raise DataError(
            "Activations cannot be calibrated without samples. Give --data, or quantize only the "
            "weights with `bits: {activations: float}` in a config."
        )
    suitability.check_weights(engine.draft)


def _cache(job: Job, samples: Samples) -> Cache | None:
    if job.config.cache is None:
        return None
    identity = fingerprint_batches(samples.fitting), repr(VERSIONS), job.runtime.provider
    return Cache(job.config.cache, identity)


def _steering(job: Job, batches: Sequence[Batch]) -> Steering:
    original = lean_session(seeded(job.source.model), job.runtime, optimize=True)
    return Steering(batches, record_outputs(original, batches), job.runtime)


def _cautions(job: Job, engine: Engine, record: CalibrationRecord) -> Iterator[str]:
    if engine.draft.target.pair_bound is None and saturates(job.runtime):
        yield (
            f"This processor overflows on the weights of the target {job.config.target}, so the "
            "model drifts more here than it will there. Calibrate on a processor with VNNI."
        )
    if engine.widened:
        yield "The model keeps its float16 inputs and outputs, but now computes in float32 inside."
    if record.samples < _FEW_SAMPLES and any(layer.input for layer in record.layers):
        yield f"Ranges were taken from only {record.samples} of the samples; others may be clipped."
