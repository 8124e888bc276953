"""Describing a model, whichever tool made it, and what its quantizers do to real values."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import onnx_ir as ir

from quantcli.evaluate.error import Error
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
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch, InputSpec
from quantcli.runtime.session import Runtime, Session, input_specs
from quantcli.runtime.taps import tapped
from quantcli.system.progress import step

Observed = Mapping[tuple[str, QParams], ObservedRecord]
_LISTED_FROM_BYTES = 1024
OBSERVED_RUNS = 16
_BINS = 48
# The histogram reaches this far past each end of the grid; its last bins hold what is beyond.
_MARGIN = 0.25
_RELU6 = 6.0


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


class _Watch:
    def __init__(self, qparams: QParams) -> None:
        self.qparams = qparams
        margin = _MARGIN * (qparams.high - qparams.low)
        self.span = qparams.low - margin if qparams.low else 0.0, qparams.high + margin
        self.counts = np.zeros(_BINS, np.int64)
        self.clipped, self.error = 0, Error()

    def add(self, tensor: Array) -> None:
        # In float64, since a grid that spans a mask of -3e38 has margins beyond float32.
        qparams, values = self.qparams, tensor[np.isfinite(tensor)].astype(np.float64)
        # Tools drop a Relu or Relu6 and leave its work to the quantizer: that is not an error.
        if qparams.low == 0:
            values = values.clip(
                0, _RELU6 if math.isclose(qparams.high, _RELU6, rel_tol=1e-4) else None
            )
        self.counts += np.histogram(values.clip(*self.span), _BINS, self.span)[0]
        outside = (values < qparams.low - qparams.scale / 2) | (
            values > qparams.high + qparams.scale / 2
        )
        self.clipped += int(np.count_nonzero(outside))
        with np.errstate(over="ignore"):
            self.error.add(values, qparams.snap(values))

    def record(self) -> ObservedRecord:
        return ObservedRecord(
            sqnr_db=self.error.sqnr_db,
            grid=(self.qparams.low, self.qparams.high),
            clipped=self.clipped / int(self.counts.sum()),
            span=self.span,
            counts=tuple(self.counts.tolist()),
        )


def observe(
    model: ir.Model,
    qparams: Sequence[tuple[str, QParams]],
    batches: Sequence[Batch],
    runtime: Runtime,
) -> dict[tuple[str, QParams], ObservedRecord]:
    """Watch the named float32 tensors, each against a grid, on the first few samples."""
    if not qparams:
        return {}
    watches = {key: _Watch(key[1]) for key in qparams}
    with step("Looking inside the candidate"):
        opened, outputs = tapped(model, dict.fromkeys(name for name, _ in qparams))
        session = Session(opened, runtime)
        for batch in islice(_singly(batches, input_specs(model)), OBSERVED_RUNS):
            seen = session.run(batch, list(outputs.values()))
            for (name, _), watch in watches.items():
                found = seen[outputs[name]]
                for tensor in found if isinstance(found, list) else [found]:
                    watch.add(tensor)
    return {key: watch.record() for key, watch in watches.items() if watch.counts.any()}


def _singly(batches: Sequence[Batch], specs: Sequence[InputSpec]) -> Iterator[Batch]:
    """One sample at a time where the model allows, since every tensor is in memory at once."""
    free = all(not spec.shape or not isinstance(spec.shape[0], int) for spec in specs)
    for batch in batches:
        if free and all(array.shape[:1] == (batch.size,) for array in batch.feeds.values()):
            for i in range(batch.size):
                yield Batch({k: v[i : i + 1] for k, v in batch.feeds.items()}, 1, batch.source)
        else:
            yield batch
