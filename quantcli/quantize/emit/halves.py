"""`--float16`: converting what is not quantized, as far as its values allow.

Quantized nodes stay as they are, since runtimes fuse them only in float32.
"""

from collections.abc import Callable, Collection
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from quantcli.graph import edit, storage
from quantcli.graph.masks import clamp_masks
from quantcli.graph.shapes import infer_shapes
from quantcli.numerics.arrays import Span
from quantcli.quantize.record import FloatRecord
from quantcli.quantize.statistics.collect import Collector, Observing
from quantcli.quantize.statistics.requests import Extremes

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
# New data may go further than calibration did. Under the least, float16 has few digits left.
_MOST, _LEAST = 65504 / 4, 6.2e-5
# Under this share of their size, the differences between values would keep five bits or fewer.
_LEAST_SPREAD = 1 / 32
_MASK = -1e4
_MOST_BATCHES = 32
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
# Their floats are positions or sizes, or pile up.
_EXACT = ("Range", "CumSum", "Floor", "Ceil", "Round", "Mod", "NonMaxSuppression", "GridSample")


class Float16Graph:
    """`model` is the result. `rounded` computes in float32 and rounds wherever `model` would.

    onnxruntime's CPU provider widens most float16 operators, and drops the rounding between them.
    """

    def __init__(self, model: ir.Model, observing: Observing, excluded: Collection[str]) -> None:
        model = model.clone()
        clamp_masks(edit.Editor(model), _MASK)
        edit.remove_unused(model)
        edit.make_names_unique(model)
        infer_shapes(model)
        nodes = [x for x in model.graph if _floats(x) and not _is_quantized(x)]
        span_of = _spans(model, nodes, observing)
        reasons = {
            node: "it is excluded" if node.name in excluded else _obstacle(model, node, span_of)
            for node in nodes
        }
        self.kept = tuple(
            FloatRecord(name=node.name or "", op_type=node.op_type, reason=f"in float32, as {why}")
            for node, why in reasons.items()
            if why
        )
        names = {node.name for node, why in reasons.items() if not why}
        self.converted = len(names)
        self.model, self.rounded = (_converted(model, names, real) for real in (True, False))


def _floats(node: ir.Node) -> list[ir.Value]:
    return [x for x in (*node.inputs, *node.outputs) if x is not None and x.dtype == _FLOAT]


def _is_quantized(node: ir.Node) -> bool:
    """Or part of a decoder, or between a quantized layer and the QuantizeLinear of its result."""
    sources = [value.producer() for value in node.inputs if value is not None]
    if edit.is_op(node, *_QUANTIZED) or any(
        key.startswith("quantcli") for key in node.metadata_props
    ):
        return True
    dequantized = [edit.is_op(source, "DequantizeLinear") for source in sources]
    reader = edit.sole_consumer(node.outputs[0])
    if edit.is_op(node, "Relu", "Clip", "Sum", "Cast", "Mul") and sources[0] is not None:
        clamps = edit.is_op(reader, "QuantizeLinear") and node.op_type in ("Relu", "Clip", "Sum")
        scales = edit.is_op(sources[0], "MatMulInteger", "ConvInteger", "DynamicQuantizeLinear")
        if scales or (clamps and _is_quantized(sources[0])):
            return True
    gives_codes = edit.is_op(reader, "QuantizeLinear", "Relu", "Clip")
    return any(dequantized[1:]) or (any(dequantized) and gives_codes)


def _spans(
    model: ir.Model, nodes: list[ir.Node], observing: Observing
) -> Callable[[ir.Value], Span | None]:
    """The least and the most of a constant, or of what the data gives."""
    computed = (x for node in nodes for x in _floats(node) if not edit.is_constant(x))
    requests = {value: Extremes(value.name or "") for value in computed}
    batches = observing.batches[:: -(-len(observing.batches) // _MOST_BATCHES) or 1]
    collector = Collector(model, Observing(batches, observing.runtime, observing.seed), ())
    collector.gather(requests.values())

    @cache
    def span_of(value: ir.Value) -> Span | None:
        if (content := edit.constant(value)) is not None:
            finite = content[np.isfinite(content)]
            return (float(finite.min()), float(finite.max())) if finite.size else None
        seen = collector[requests[value]] if collector.has_data else None
        return (seen.low, seen.high) if seen and seen.low <= seen.high else None

    return span_of


def _data_inputs(model: ir.Model, node: ir.Node) -> list[int] | None:
    """The float inputs that change their type with the node; None if it has no float16 form."""
    if node.domain or not onnx.defs.has(node.op_type) or any(edit.subgraphs(node)):
        return None
    schema = onnx.defs.get_schema(node.op_type, edit.opset(model))
    inputs, outputs = (
        {
            index: "tensor(float16)" in formal[min(index, len(formal) - 1)].types
            for index, value in enumerate(values)
            if value is not None and value.dtype == _FLOAT
        }
        for values, formal in ((node.inputs, schema.inputs), (node.outputs, schema.outputs))
    )
    plain = all(
        isinstance(x.type, ir.TensorType) for x in (*node.inputs, *node.outputs) if x and x.name
    )
    if not plain or not all(outputs.values()) or (inputs and not any(inputs.values())):
        return None
    return [index for index, takes in inputs.items() if takes]


def _obstacle(
    model: ir.Model, node: ir.Node, span_of: Callable[[ir.Value], Span | None]
) -> str | None:
    indices = _data_inputs(model, node)
    if indices is None or (not indices and node.op_type != "Cast"):
        return f"{node.op_type} has no float16 form here"
    if edit.is_op(node, *_EXACT):
        return f"{node.op_type} needs exact values"
    for value in (*(node.inputs[index] for index in indices), *node.outputs):
        if value is None or value.dtype != _FLOAT or (span := span_of(value)) is None:
            continue
        peak = max(-span[0], span[1])
        if peak > _MOST:
            return f"{value.name} reaches {peak:.3g}"
        if 0 < peak < _LEAST:
            return f"{value.name} is under {_LEAST:g}"
        if value.producer() and 0 < span[1] - span[0] < _LEAST_SPREAD * peak:
            return f"{value.name} varies by only {(span[1] - span[0]) / peak:.1%}"
    return None


def _converted(model: ir.Model, names: Collection[str | None], real: bool) -> ir.Model:
    model = model.clone()
    editor, halves = edit.Editor(model), dict[ir.Value, ir.Value]()

    def rounded(value: ir.Value, before: ir.Node) -> ir.Value:
        if (content := edit.constant(value)) is not None:
            content = content.astype(np.float16)
            half = editor.constant(content if real else content.astype("f4"), f"{value.name}_16")
            if content.nbytes > 1 << 20:
                storage.spill(model)
            return half
        half = editor.before(before, "Cast", [value], f"{value.name}_16", to=_HALF)
        return half if real else editor.before(before, "Cast", [half], half.name or "", to=_FLOAT)

    for node in [x for x in model.graph if x.name in names]:
        for index in _data_inputs(model, node) or ():
            value = node.inputs[index]
            assert value is not None
            if value not in halves:
                halves[value] = rounded(value, node)
            node.replace_input_with(index, halves[value])
        if real and edit.is_op(node, "Cast") and node.outputs[0].dtype == _FLOAT:
            node.attributes["to"] = ir.AttrInt64("to", _HALF)
        for value in [x for x in node.outputs if x.dtype == _FLOAT]:
            wide = editor.node("Cast", [None], f"{value.name}_32", to=_FLOAT)
            node.append(wide)
            editor.take_over(value, wide.outputs[0])
            value.type = ir.TensorType(_HALF) if real else value.type
            narrow = (
                value if real else editor.before(wide, "Cast", [value], wide.name or "", to=_HALF)
            )
            wide.replace_input_with(0, narrow)
            halves[wide.outputs[0]] = value if real else wide.outputs[0]
    edit.remove_unused(model)
    return model
