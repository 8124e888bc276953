"""Models and requests that `calibrate` refuses."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantcli.calibration.plan import Plan
from quantcli.config.calibration import LayerSettings
from quantcli.config.schema import Config
from quantcli.core.errors import ConfigError, ModelError
from quantcli.embedding.finder import decoder_nodes
from quantcli.embedding.record import EmbeddingRecord
from quantcli.graph.edit import constant
from quantcli.graph.layers import INTEGER_OPS, WEIGHT_ONLY_OPS

_QUANTIZED = {"QuantizeLinear", "DequantizeLinear", *INTEGER_OPS, *WEIGHT_ONLY_OPS}
_REASONS_SHOWN = 3


def check_float(model: ir.Model, path: Path) -> None:
    """Refuse a quantized model. Compressed tables do not count."""
    decoders = decoder_nodes(model)
    for node in model.graph.all_nodes():
        if node.op_type in _QUANTIZED and node not in decoders:
            raise ModelError(
                f"{path} is quantized already: it has {node.op_type} nodes. Start from the float "
                "model, or look at this one with `quantcli inspect` and `quantcli compare`."
            )


def check_weights(plan: Plan) -> None:
    """Refuse a layer that holds NaN or infinity."""
    for layer in (planned.layer for planned in plan.layers):
        for value in filter(None, (layer.weight, layer.bias)):
            if not np.isfinite(np.asarray(constant(value))).all():
                raise ModelError(
                    f"Layer {layer.name!r} has NaN or infinity in {value.name!r}. "
                    "Mend the model, or list the layer under `exclude`."
                )


def check_not_empty(plan: Plan, tables: EmbeddingRecord, path: Path) -> None:
    """Refuse to write a model in which nothing would change."""
    if plan.layers or plan.operators or tables.tables:
        return
    reasons = [x.reason for x in plan.left_in_float] + [x.reason for x in tables.skipped]
    raise ModelError(f"{path} has nothing to quantize. {_why(reasons)}")


def _why(reasons: Iterable[str]) -> str:
    common = Counter(reasons).most_common(_REASONS_SHOWN)
    if not common:
        return "It has no Conv, Gemm, MatMul or table in float; check that it is the right file."
    listed = "; ".join(f"{reason} ({count})" for reason, count in common)
    return f"Its layers would all stay in float: {listed}. Change the config or the export."


def check_settings(config: Config, plan: Plan, tables: EmbeddingRecord) -> None:
    """Refuse keys that this model gives nothing to act on."""
    given: list[Config | LayerSettings] = [config, *config.operators.values(), *config.overrides]
    blocks = any(x.weights.block_size for x in plan.layers) or any(
        table.block_size for table in tables.tables
    )
    if any(settings.block_size for settings in given) and not blocks:
        raise ConfigError(
            "block_size has no effect: the model has no table in blocks, and no weight-only "
            "MatMul or Gemm. Remove it."
        )
    if any(settings.codec not in (None, "auto") for settings in given) and not tables.tables:
        raise ConfigError("codec has no effect: the model has no table to compress. Remove it.")
