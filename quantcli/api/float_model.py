"""The float model that `calibrate` works on: prepared, fused, and checked against the original."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantcli.api.job import Job
from quantcli.calibration.emit import PER_CHANNEL_OPSET
from quantcli.calibration.suitability import check_float
from quantcli.config.matching import check_patterns
from quantcli.core.progress import step
from quantcli.core.samples import Batch
from quantcli.drift.record import Verdict
from quantcli.embedding.finder import table_names
from quantcli.fusion import driver
from quantcli.fusion.chance import is_random
from quantcli.fusion.check import verified
from quantcli.fusion.record import Check, FusionRecord
from quantcli.fusion.standard import to_standard
from quantcli.graph.opset import raise_opset
from quantcli.graph.prepare import prepare


@dataclass(frozen=True)
class FloatModel:
    """`verdicts` holds a failure if the model no longer equals the original."""

    model: ir.Model
    fusion: FusionRecord
    verdicts: tuple[Verdict, ...]
    warnings: tuple[str, ...]


def float_model(job: Job, batches: Sequence[Batch]) -> FloatModel:
    """Prepare and fuse the job's model, and check the result on the first of `batches`."""
    with step("Preparing the model"):
        prepared = prepare(job.source.model, fold=False)
        check_float(prepared, job.source.path)
        prepared = raise_opset(to_standard(prepared), PER_CHANNEL_OPSET)
    if batches:
        settings = job.config.fusion
        fused, record = verified(job.source.model, prepared, settings, batches[:1], job.runtime)
    else:
        fused, record = driver.fuse(prepared, job.config.fusion)
    check_patterns(
        job.config, [*(n.name or "" for n in fused.graph.all_nodes()), *table_names(fused)]
    )
    check = record.check or Check(status="not_run", detail="there are no inputs to run it on")
    verdicts, warnings = [], []
    if check.status == "not_run":
        warnings.append(f"The prepared model was not checked against the original: {check.detail}.")
    if check.stepwise:
        warnings.append(
            f"The model amplifies any rounding, so its drift looks large: {check.detail}."
        )
    if is_random(fused):
        warnings.append("The model draws random numbers; drift is measured with equal seeds.")
    if check.status == "different":
        remedy = "This is a fault of quantcli; please report it."
        if check.rule_at_fault:
            remedy = f"Set `fusion: {{disable: {check.rule_at_fault}}}`, the rule at fault."
        note = f"before quantizing, {check.detail}. {remedy}"
        verdicts.append(Verdict(gate="same_outputs", passed=False, note=note))
    return FloatModel(fused, record, tuple(verdicts), tuple(warnings))
