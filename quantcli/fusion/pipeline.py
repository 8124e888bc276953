"""`fuse`, from the loaded model to one that is ready to be measured."""

from collections.abc import Sequence

from quantcli.data.batches import Batches
from quantcli.data.companions import Companions
from quantcli.data.open import DataSource, open_for
from quantcli.evaluate.gates import limits_drift, needs_data
from quantcli.evaluate.job import Draft, Job
from quantcli.evaluate.record import FLOOR, Verdict
from quantcli.fusion.check import Reference, verified
from quantcli.fusion.prepare import prepare
from quantcli.fusion.record import Check
from quantcli.model.layout import WHOLE
from quantcli.runtime.made_up import made_up_batches
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import is_random
from quantcli.runtime.session import Session
from quantcli.system.errors import DataError, ModelError
from quantcli.system.progress import step


def fuse_and_check(job: Job, data: DataSource | None) -> Draft:
    """The check runs on `data`, or without it on seeded inputs."""
    with step("Preparing the model"):
        prepared = prepare(job.source.model, fold=False)
    batches, obstacle, loads = _inputs(job, data)
    reference = Reference(job.source.model, batches, job.runtime) if batches else None
    fused, record = verified(reference, prepared, job.config.fusion)
    check = record.check or Check(status="not_run", detail=obstacle)
    unmeasured = _why_not_measured(job)
    return Draft(
        {WHOLE: fused},
        batches,
        batches.origin if isinstance(batches, Batches) else "generated",
        measure_drift=not unmeasured,
        runnable=loads,
        verdicts=[_verdict(job, check)],
        warnings=[unmeasured] if unmeasured else [],
        sections={"fusion": record.model_copy(update={"check": check})},
    )


def _inputs(job: Job, data: DataSource | None) -> tuple[Sequence[Batch], str, bool]:
    """Batches to check on, or else why there are none; and whether the runtime loads the model."""
    config, model = job.config, job.source.model
    batches: Sequence[Batch] = () if data is None else open_for(job.source, data, config)
    try:
        if data is None:
            with step("Making up inputs"):
                head_size = Companions(job.source).head_size
                batches = made_up_batches(model, config.seed, job.runtime, head_size=head_size)
        else:
            Session(model, job.runtime, optimize=False, packed=False)
    except DataError as error:
        return (), f"{error} Give --data", True
    except ModelError as error:
        return (), str(error), False
    return batches, "", True


def _verdict(job: Job, check: Check) -> Verdict:
    if check.status == "different":
        culprit = "No rule is at fault, but the preparation of the model; please report this."
        if rule := check.rule_at_fault:
            culprit = f"The rule at fault is {rule}: run again with --disable {rule}."
        return Verdict(gate="same_outputs", passed=False, note=f"{check.detail}. {culprit}")
    note = ""
    if check.status == "not_run":
        note = f"the result was NOT CHECKED against the original: {check.detail}."
    elif check.stepwise and not limits_drift(job.config.gates):
        note = (
            f"the outputs differ by up to {check.largest_difference:.3g}, although each rewritten "
            f"part matches the original. The model amplifies any rounding: {check.detail}. "
            "To accept that, give --data and a gate on the outputs."
        )
    return Verdict(gate=FLOOR, measure="same_outputs", passed=not note, note=note)


def _why_not_measured(job: Job) -> str | None:
    """Drift that is all chance would be taken for damage."""
    if is_random(job.source.model) and not needs_data(job.config.gates):
        return "Drift is not measured, since the model draws random numbers."
    return None
