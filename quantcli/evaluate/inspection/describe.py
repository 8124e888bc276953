"""Describing a model, whichever tool made it."""

import math
from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from quantcli.evaluate.inspection import quantizers
from quantcli.evaluate.inspection.quantizers import StoredQuantizer, dtype_name
from quantcli.evaluate.inspection.record import (
    InspectionRecord,
    ObservedRecord,
    PortRecord,
    QuantizedLayerRecord,
    QuantizerRecord,
    TensorRecord,
)
from quantcli.graph import storage
from quantcli.graph.layers import Layer, constant_origins, weighted_layers
from quantcli.numerics.arithmetic import QParams

Observed = Mapping[tuple[str, QParams], ObservedRecord]
_LISTED_FROM_BYTES = 1024


def describe(model: ir.Model, observed: Observed | None = None) -> InspectionRecord:
    """Ports, weights and quantizers. With `observed` values, each layer's error too."""
    tensors = [
        TensorRecord(
            name=value.name or "",
            dtype=dtype_name(tensor.dtype) or "unknown",
            shape=tuple(tensor.shape.numpy()),
            bytes=tensor.nbytes,
        )
        for value, tensor in storage.initializers(model)
    ]
    tensors.sort(key=lambda tensor: -tensor.bytes)
    by_dtype: Counter[str] = Counter()
    for tensor in tensors:
        by_dtype[tensor.dtype] += tensor.bytes
    layers = [layer for layer in weighted_layers(model) if layer.origin.quantized]
    return InspectionRecord(
        producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
        opsets=dict(model.opset_imports),
        inputs=tuple(map(_port, model.graph.inputs)),
        outputs=tuple(map(_port, model.graph.outputs)),
        operators=dict(Counter(node.op_type for node in model.graph.all_nodes()).most_common()),
        bytes_by_dtype=dict(by_dtype.most_common()),
        tensors=tuple(tensor for tensor in tensors if tensor.bytes >= _LISTED_FROM_BYTES),
        layers=tuple(_layer(layer, observed) for layer in layers),
        activations=tuple(dict.fromkeys(_record(q, observed) for q in _activations(model))),
    )


def observable_qparams(model: ir.Model) -> list[tuple[str, QParams]]:
    """The float32 tensors that are quantized on a fixed grid, each with that grid."""
    return [
        (found.tensor.name or "", qparams)
        for found in _activations(model)
        if (qparams := found.qparams()) and found.scale and found.scale.dtype == ir.DataType.FLOAT
    ]


def _activations(model: ir.Model) -> list[StoredQuantizer]:
    constants = constant_origins(model)
    return [
        found
        for node in model.graph.all_nodes()
        if node.op_type != "DequantizeLinear"
        and (found := quantizers.of_node(node))
        and found.tensor not in constants
    ]


def _port(value: ir.Value) -> PortRecord:
    dims = [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]
    dtype = dtype_name(value.dtype) if isinstance(value.type, ir.TensorType) else None
    kind = type(value.type).__name__.removesuffix("Type").lower() if value.type else "unknown"
    shape = None if value.shape is None else tuple(dims)
    return PortRecord(name=value.name or "", dtype=dtype or kind, shape=shape)


def _record(quantizer: StoredQuantizer, observed: Observed | None) -> QuantizerRecord:
    record, qparams = quantizer.record(), quantizer.qparams()
    if observed and qparams and (seen := observed.get((record.tensor, qparams))):
        return record.model_copy(update={"sqnr_db": seen.sqnr_db, "observed": seen})
    return record


def _layer(layer: Layer, observed: Observed | None) -> QuantizedLayerRecord:
    stored, entering = quantizers.of_weight(layer), quantizers.of_input(layer)
    weight = None
    if stored:
        weight = stored.record().model_copy(update={"sqnr_db": stored.rounding_sqnr_db()})
    given = _record(entering, observed) if entering else None
    parts = [side.sqnr_db for side in (weight, given) if side]
    noise = sum(10 ** (-part / 10) for part in parts if part is not None)
    known = observed is not None and parts and None not in parts
    return QuantizedLayerRecord(
        name=layer.name,
        op_type=layer.node.op_type,
        weight=weight,
        input=given,
        sqnr_db=-10 * math.log10(noise) if known else None,
    )
