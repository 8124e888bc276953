"""`calibrate`: post-training quantization."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from quantcli.api import tuning
from quantcli.api.deliver import deliver
from quantcli.api.float_model import float_model
from quantcli.api.job import VERSIONS, Job, PathLike, open_job
from quantcli.api.overwrite import check_not_input
from quantcli.api.report import Result
from quantcli.api.samples import Samples, open_samples
from quantcli.calibration import methods, suitability
from quantcli.calibration.cache import Cache
from quantcli.calibration.collect import Observing
from quantcli.calibration.engine import Engine, Recipe
from quantcli.calibration.record import CalibrationRecord
from quantcli.calibration.search import Search
from quantcli.calibration.steering import Steering
from quantcli.calibration.summary import left_in_float, summarise
from quantcli.config.resolve import resolve
from quantcli.config.schema import Config
from quantcli.core.errors import ConfigError, DataError
from quantcli.core.files import check_writable
from quantcli.core.samples import Batch
from quantcli.data.fingerprint import fingerprint_batches
from quantcli.data.open import DataSource, check_data_keys
from quantcli.data.split import count_samples
from quantcli.drift.gates import judge_drift
from quantcli.drift.outputs import record_outputs
from quantcli.fusion.chance import seeded
from quantcli.fusion.check import lean_session
from quantcli.fusion.inputs import made_up_batches

_FEW_SAMPLES = _FEW_BATCHES = 8


def calibrate(
    model: PathLike,
    data: DataSource | None,
    output: PathLike,
    *,
    config: Config | Mapping[str, Any] | PathLike | None = None,
    eval_data: DataSource | None = None,
    keep_failed: bool = False,
    **settings: Any,
) -> Result:
    """Quantize `model`, calibrated on `data`, and write the result to `output`.

    `data` may be None for weight-only or dynamic quantization. Drift is measured on `eval_data`,
    or else on a part of `data` that is held out. `settings` are config keys, and win over `config`.
    A failed gate is `result.passed == False`; bad input raises `InputError`.
    """
    resolved, inputs = resolve(config, "calibrate", **settings), (data, eval_data, config)
    _check_request(resolved, data, eval_data)
    has_data = data is not None or eval_data is not None
    with open_job("calibrate", model, output, resolved, has_data, inputs) as job:
        if resolved.tune.enabled:
            check_not_input(tuning.tuned_config_path(Path(output)), inputs, resolved)
        samples = open_samples(job, data, eval_data)
        batches = samples.evaluation or _made_up(job)
        fused = float_model(job, samples.fitting or batches)
        engine, recipe, record = _choose(job, fused.model, samples)
        solution = engine.solve(recipe)
        suitability.check_not_empty(solution.plan, engine.tables, job.source.path)
        layers, activations = summarise(solution)
        left = left_in_float(solution)
        record = record.model_copy(
            update={"layers": layers, "activations": activations, "left_in_float": left}
        )
        quantized, tables = engine.emit(solution), engine.tables
        warnings = [*samples.notes, *fused.warnings, *_cautions(engine, samples)]
        del engine, solution
        return deliver(
            job,
            quantized,
            batches,
            samples.origin,
            measure_drift=has_data,
            keep_failed=keep_failed,
            verdicts=fused.verdicts,
            warnings=warnings,
            calibration=record,
            embedding=tables if tables.tables or tables.skipped else None,
            fusion=fused.fusion,
        )


def _check_request(config: Config, data: DataSource | None, eval_data: DataSource | None) -> None:
    check_data_keys(config, data, eval_data)
    void = {
        "holdout": "with --eval-data"
        if eval_data is not None
        else data is None and "without --data",
        "cache": data is None and "without --data",
    }
    for key, when in void.items():
        if when and key in config.model_fields_set:
            raise config._origin.error((key,), f"has no effect {when}. Remove it.")
    if config.tune.enabled and not judge_drift(config.gates, None):
        raise ConfigError("--tune needs a gate on the outputs to aim at. Add --min-sqnr, say.")
    needy = config.tune.enabled or config.methods.rounding or config.methods.bias_correction
    if needy and data is None:
        raise DataError("Tuning, rounding and bias correction need data. Give --data.")


def _choose(
    job: Job, model: ir.Model, samples: Samples
) -> tuple[Engine, Recipe, CalibrationRecord]:
    """Decide on the methods and on each layer's precision, and record why."""
    config, cache = job.config, _cache(job, samples)
    observing = Observing(samples.fitting, job.runtime, config.seed, cache)
    goal = tuning.goal_of(job, samples, partial(_steering, job)) if config.tune.enabled else None
    config, tables = tuning.raise_tables(model, observing, goal) if goal else (config, ())
    engine = Engine(model, config, observing)
    _check_plan(job, engine, samples)
    _, optional = methods.requested(config)
    # With too few samples to set any aside, a check on the fitted ones still catches real harm.
    judged = samples.steering or samples.fitting[:_FEW_BATCHES]
    steering = _steering(job, judged) if judged and (optional or goal) else None
    chosen, gains = methods.choose(engine, config, steering)
    recipe, tuned = Recipe(config, chosen), None
    if goal and steering and job.output:
        recipe, tuned = Search(engine, recipe, goal, steering).run()
        path = tuning.tuned_config_path(job.output)
        tuning.save_recipe(recipe, path)
        tuned = tuned.model_copy(
            update={"ranking": tables + tuned.ranking, "config_file": str(path)}
        )
    record = CalibrationRecord(
        samples=count_samples(samples.fitting),
        steering_samples=count_samples(samples.steering),
        cache=cache.summary() if cache else None,
        methods=gains,
        tune=tuned,
    )
    return engine, recipe, record


def _check_plan(job: Job, engine: Engine, samples: Samples) -> None:
    plan = engine.draft(job.config)
    suitability.check_not_empty(plan, engine.tables, job.source.path)
    suitability.check_settings(job.config, plan, engine.tables)
    if plan.sites and not samples.fitting:
        raise DataError(
            "Activations cannot be calibrated without samples. Give --data, or quantize only the "
            "weights with `bits: {activations: float}` in a config."
        )
    suitability.check_weights(plan)


def _made_up(job: Job) -> Sequence[Batch]:
    """Something to run the result on; the report says so if there is nothing."""
    with suppress(DataError):
        return made_up_batches(job.source.model, job.config.seed, job.runtime)
    return ()


def _cache(job: Job, samples: Samples) -> Cache | None:
    if job.config.cache is None:
        return None
    check_writable(job.config.cache / "statistics")
    identity = fingerprint_batches(samples.fitting), repr(VERSIONS), job.runtime.provider
    return Cache(job.config.cache, identity)


def _steering(job: Job, batches: Sequence[Batch]) -> Steering:
    original = lean_session(seeded(job.source.model), job.runtime, optimize=True)
    return Steering(batches, record_outputs(original, batches), job.runtime)


def _cautions(engine: Engine, samples: Samples) -> Iterator[str]:
    if engine.widened:
        yield "The model keeps its float16 inputs and outputs, but now computes in float32 inside."
    if samples.fitting and (count := count_samples(samples.fitting)) < _FEW_SAMPLES:
        yield f"Ranges were taken from only {count} of your samples; new inputs may be clipped."
