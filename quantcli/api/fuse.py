"""Operator fusion, checked against the original."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from quantcli.api.deliver import deliver
from quantcli.api.job import Job, PathLike, open_job
from quantcli.api.report import Result
from quantcli.config.resolve import resolve
from quantcli.config.schema import Config
from quantcli.core.errors import DataError, InputError, ModelError
from quantcli.core.progress import step
from quantcli.core.samples import Batch
from quantcli.data.open import DataSource, check_data_keys, open_data
from quantcli.drift.gates import needs_data
from quantcli.drift.record import Verdict
from quantcli.fusion import driver
from quantcli.fusion.chance import is_random
from quantcli.fusion.check import verified
from quantcli.fusion.inputs import made_up_batches
from quantcli.fusion.record import Check, FusionRecord
from quantcli.graph.prepare import prepare
from quantcli.graph.session import input_specs, lean_session

# Timing keeps both models loaded, each with a packed copy of its weights.
_TIMED_BELOW_BYTES = 1 << 30


def fuse(
    model: PathLike,
    output: PathLike | None,
    *,
    data: DataSource | None = None,
    config: Config | Mapping[str, Any] | PathLike | None = None,
    dry_run: bool = False,
    keep_failed: bool = False,
    **settings: Any,
) -> Result:
    """Fuse `model`'s operators and write the result to `output`, if it computes the same.

    The check runs on `data`, or without it on seeded inputs. `settings` are config keys, such as
    `fusion={"max_opset": 17}`. A dry run does everything but write, and needs no `output`.
    """
    inputs, config = (data, config), resolve(config, "fuse", **settings)
    if output is None and not dry_run:
        raise InputError("There is nowhere to write the model. Give -o FILE, or --dry-run.")
    check_data_keys(config, data)
    with open_job("fuse", model, output, config, data is not None, inputs) as job:
        with step("Preparing the model"):
            prepared = prepare(job.source.model, fold=False)
        batches, obstacle, loads = _inputs(job, data)
        fused, record = _fuse(job, prepared, batches, obstacle)
        assert record.check is not None
        timed = job.source.stored_bytes < _TIMED_BELOW_BYTES
        unmeasured = _why_not_measured(job, record.check)
        too_large = None if timed else "Latency is not measured for a model over 1 GB."
        return deliver(
            job,
            fused,
            batches,
            "generated" if data is None else "data",
            measure_drift=not unmeasured,
            timed=timed,
            runnable=loads,
            keep_failed=keep_failed,
            dry_run=dry_run,
            verdicts=_verdicts(record.check),
            warnings=[note] if (note := unmeasured or too_large) else [],
            alerts=_alerts(record.check),
            fusion=record,
        )


def _inputs(job: Job, data: DataSource | None) -> tuple[Sequence[Batch], str, bool]:
    """Batches to check on, or else why there are none; and whether the runtime loads the model."""
    config, model = job.config, job.source.model
    batches: Sequence[Batch] = ()
    if data is not None:
        specs, limit = input_specs(model), config.max_samples
        batches = open_data(data, specs, config.data, max_samples=limit, seed=config.seed)
    try:
        if data is None:
            with step("Making up inputs"):
                batches = made_up_batches(model, config.seed, job.runtime)
        else:
            lean_session(model, job.runtime)
    except DataError as error:
        return (), f"{error} Give --data", True
    except ModelError as error:
        return (), str(error), False
    return batches, "", True


def _fuse(
    job: Job, prepared: ir.Model, batches: Sequence[Batch], obstacle: str
) -> tuple[ir.Model, FusionRecord]:
    if batches:
        return verified(job.source.model, prepared, job.config.fusion, batches, job.runtime)
    with step("Fusing"):
        fused, record = driver.fuse(prepared, job.config.fusion)
    return fused, record.model_copy(update={"check": Check(status="not_run", detail=obstacle)})


def _verdicts(check: Check) -> list[Verdict]:
    if check.status != "different":
        return []
    culprit = "No rule is at fault, but the preparation of the model; please report this."
    if rule := check.rule_at_fault:
        culprit = f"The rule at fault is {rule}: run again with --disable {rule}."
    return [Verdict(gate="same_outputs", passed=False, note=f"{check.detail}. {culprit}")]


def _why_not_measured(job: Job, check: Check) -> str | None:
    """Drift that is all chance, or amplified rounding, would be taken for damage."""
    if needs_data(job.config.gates):
        return None
    if is_random(job.source.model):
        return "Drift and latency are not measured, since the model draws random numbers."
    if check.stepwise:
        return "Drift and latency are not measured, since the outputs amplify rounding."
    return None


def _alerts(check: Check) -> list[str]:
    if check.status == "not_run":
        return [f"The result was NOT CHECKED against the original: {check.detail}."]
    if check.status == "equal" and check.stepwise:
        return [
            f"The outputs differ by up to {check.largest_difference:.3g}, although each rewritten "
            f"part matches the original. The model amplifies any rounding: {check.detail}."
        ]
    return []
