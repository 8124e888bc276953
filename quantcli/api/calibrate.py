"""`calibrate`: post-training quantization."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantcli.api import tuning
from quantcli.api.deliver import deliver
from quantcli.api.float_model import float_model
from quantcli.api.job import Job, PathLike, open_job
from quantcli.api.overwrite import check_not_input
from quantcli.api.quantize import quantize
from quantcli.api.report import Result
from quantcli.api.samples import open_samples
from quantcli.config.resolve import resolve
from quantcli.config.schema import Config
from quantcli.core.errors import ConfigError, DataError
from quantcli.core.samples import Batch
from quantcli.data.open import DataSource, check_data_keys
from quantcli.drift.gates import judge_drift
from quantcli.fusion.inputs import made_up_batches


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
        quantized = quantize(job, fused.model, samples)
        result = deliver(
            job,
            quantized.model,
            batches,
            samples.origin,
            measure_drift=has_data,
            keep_failed=keep_failed,
            verdicts=fused.verdicts,
            warnings=[*samples.notes, *fused.warnings, *quantized.warnings],
            calibration=quantized.record,
            embedding=quantized.tables,
            fusion=fused.fusion,
        )
        return tuning.with_saved_config(result, quantized.pinned)


def _check_request(config: Config, data: DataSource | None, eval_data: DataSource | None) -> None:
    check_data_keys(config, data, eval_data)
    void = [("holdout", "with --eval-data")] * (eval_data is not None)
    void += [(key, "without --data") for key in ("holdout", "cache") if data is None]
    for key, when in void:
        if key in config.model_fields_set:
            raise config._origin.error((key,), f"has no effect {when}. Remove it.")
    if config.tune.enabled and not judge_drift(config.gates, None):
        raise ConfigError("--tune needs a gate on the outputs to aim at. Add --min-sqnr, say.")
    needy = config.tune.enabled or config.methods.rounding or config.methods.bias_correction
    if needy and data is None:
        raise DataError("Tuning, rounding and bias correction need data. Give --data.")


def _made_up(job: Job) -> Sequence[Batch]:
    """Something to run the result on; the report says so if there is nothing."""
    with suppress(DataError):
        return made_up_batches(job.source.model, job.config.seed, job.runtime)
    return ()
