"""What `calibrate` refuses: whole requests, and the nodes that the statistics rule out."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from quantcli.config.quantization import LayerSettings
from quantcli.config.schema import Config
from quantcli.evaluate.job import Job
from quantcli.graph.edit import constant
from quantcli.graph.layers import weighted_layers
from quantcli.quantize.embedding.record import EmbeddingRecord
from quantcli.quantize.plan.plan import OperatorPlan, Plan, Quantizer
from quantcli.quantize.samples import Samples
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Values
from quantcli.system.errors import ConfigError, DataError, ModelError
from quantcli.targets.target import Target

_REASONS_SHOWN = 3
# Masks are filled with the lowest float, or with a round number such as -1e9.
_MASK_FROM = 1e9


# Each graph's plan, with what becomes of its tables.
Drafts = Sequence[tuple[Plan, EmbeddingRecord]]


class NothingToQuantize(ModelError):
    """`reason` is a clause, for a report in which the model is one of several."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


def check_draft(plan: Plan, samples: Samples, data: str = "--data") -> None:
    """Refuse what can be told of one graph before any statistics are collected."""
    if plan.quantizers and not samples.fitting:
        raise DataError(
            "Activations cannot be calibrated without samples. Give --data, or quantize only the "
            "weights with `bits: {activations: float}` in a config."
        )
    if samples.is_single and any(quantizer.is_static for quantizer in plan.quantizers):
        raise DataError(
            f"{data} is a single sample, or near copies of one, and scales fitted to it would clip "
            "others. Give about a hundred varied ones, or use --weight-only, which needs none."
        )
    for layer in (planned.layer for planned in plan.layers):
        for value in filter(None, (layer.weight, layer.bias)):
            if not np.isfinite(np.asarray(constant(value))).all():
                raise ModelError(
                    f"Layer {layer.name!r} has NaN or infinity in {value.name!r}. "
                    "Mend the model, or list the layer under `exclude`."
                )


def check_not_empty(job: Job, drafts: Drafts) -> None:
    """Refuse to write a model in which nothing would change."""
    if job.config.float_type == "float16":
        return
    if any(plan.layers or plan.operators or tables.tables for plan, tables in drafts):
        return
    if job.config.bits.weights == "float":
        raise ConfigError("--bits float alone would change nothing. Add --float16.")
    path, graphs = job.model.path, [source.model for source in job.model.graphs.values()]
    quantized = any(x.origin.quantized for graph in graphs for x in weighted_layers(graph))
    reasons = [x.reason for plan, _ in drafts for x in plan.left_in_float]
    reasons += [x.reason for _, tables in drafts for x in tables.skipped]
    if quantized:
        raise NothingToQuantize(
            f"{path} is quantized already. Start from the float model, or look at this one with "
            "`quantcli inspect` and `quantcli compare`.",
            "it is quantized already",
        )
    common = Counter(reasons).most_common(_REASONS_SHOWN)
    listed = "; ".join(f"{reason} ({count})" for reason, count in common)
    why, remedy = f"its layers would all stay in float: {listed}", "Change the config or the export"
    if not common:
        why = "it has no Conv, Gemm, MatMul or table in float"
        remedy = "Check that it is the right file"
    raise NothingToQuantize(f"{path} has nothing to quantize: {why}. {remedy}.", why)


def check_settings(config: Config, drafts: Drafts) -> None:
    """Refuse keys that this model gives nothing to act on."""
    given: list[Config | LayerSettings] = [config, *config.operators.values(), *config.overrides]
    tables = [table for _, record in drafts for table in record.tables]
    blocks = any(x.weights.block_size for plan, _ in drafts for x in plan.layers)
    blocks = blocks or any(table.block_size for table in tables)
    if any(settings.block_size for settings in given) and not blocks:
        raise ConfigError(
            "block_size has no effect: the model has no table in blocks, and no weight-only "
            "MatMul or Gemm. Remove it."
        )
    if any(settings.codec not in (None, "auto") for settings in given) and not tables:
        raise ConfigError("codec has no effect: the model has no table to compress. Remove it.")


def vetoes(plan: Plan, collector: Collector) -> dict[str, str]:
    """The nodes that have to stay in float, each with its reason."""
    found = {x.layer.name: _unfit([x.input, x.output], collector) for x in plan.layers}
    for operator in plan.operators:
        quantizers = [*operator.inputs.values(), operator.output]
        found[operator.name] = _unfit(quantizers, collector) or _crushed(
            operator, collector, plan.target
        )
    return {name: reason for name, reason in found.items() if reason}


def _unfit(quantizers: Iterable[Quantizer | None], collector: Collector) -> str | None:
    for quantizer in filter(None, quantizers):
        seen = collector[Values.of(quantizer)]
        if not seen.finite:
            return f"{quantizer.tensor} holds NaN or infinity"
        if not seen.size:
            return "the calibration data never reaches it"
        if (
            seen.low <= -_MASK_FROM
            and seen.high < -seen.low / 1e6
            and not quantizer.format.threshold
        ):
            return f"{quantizer.tensor} holds mask values ({seen.low:.2g})"
    return None


def _crushed(operator: OperatorPlan, collector: Collector, target: Target) -> str | None:
    traits = target.operators[operator.op_type]
    seen = (collector[Values.of(quantizer)] for quantizer in operator.inputs.values())
    widths = [x.high - x.low for x in seen if x.high > x.low] or [1.0]
    ratio = max(widths) / min(widths)
    if traits.most_range_ratio and ratio > traits.most_range_ratio:
        return f"its inputs' ranges differ {ratio:.0f} times, so one scale would crush the least"
    if traits.most_range and widths[0] > traits.most_range:
        return f"its input spans {widths[0]:.3g}, too wide for 8 bits"
    return None
