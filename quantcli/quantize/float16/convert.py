"""Choosing the nodes to convert, and converting them.

Quantized nodes stay as they are, since runtimes fuse them only in float32.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from quantcli.graph import edit, storage
from quantcli.graph.masks import clamp_masks
from quantcli.graph.shapes import infer_shapes
from quantcli.quantize.float16.chains import Chains
from quantcli.quantize.float16.forms import halved_ports, type_outputs
from quantcli.quantize.float16.ranges import Ranges
from quantcli.quantize.record import IN_FLOAT32, FloatRecord
from quantcli.quantize.statistics.collect import Observing
from quantcli.runtime.seeding import drawing

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_MASK = -1e4
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_WORTH_A_CAST, _LARGE_BYTES = 1024, 1 << 20


class Float16Graph:
    """`model` is the result. `rounded` computes in float32 and rounds wherever `model` would.

    onnxruntime's CPU provider widens most float16 operators, and drops the rounding between them.
    """

    def __init__(self, model: ir.Model, observing: Observing, excluded: Collection[str]) -> None:
        model, version = model.clone(), edit.opset(model)
        clamp_masks(edit.Editor(model), _MASK)
        edit.remove_unused(model)
        edit.make_names_unique(model)
        infer_shapes(model, custom=lambda node: type_outputs(node, version))
        # If and Loop keep their types, and what is inside them is converted.
        plain = (node for node in model.graph.all_nodes() if not any(edit.subgraphs(node)))
        nodes = [node for node in plain if _floats(node) and not _is_quantized(node)]

        exact = dict.fromkeys(drawing(model), "it draws random numbers") | Chains(model).reasons
        exact |= {node: "it is excluded" for node in nodes if node.name in excluded}
        free = [node for node in nodes if node not in exact]
        ranges = Ranges(model, dict.fromkeys(x for node in free for x in _floats(node)), observing)
        reasons = {node: exact.get(node) or _obstacle(node, version, ranges) for node in nodes}
        self.kept = tuple(
            FloatRecord(name=node.name or "", op_type=node.op_type, reason=f"{IN_FLOAT32} {why}")
            for node, why in reasons.items()
            if why
        )
        converted = {node.name for node, why in reasons.items() if not why}
        # A layer whose activations need float32 can still store its weight in 16 bits.
        stored = {
            (node.name, index)
            for node in free
            for index, value in enumerate(node.inputs)
            if reasons[node] and value and _is_large_constant(value) and not ranges.objection(value)
        }
        self.model, self.rounded = (
            _Converter(model, is_real).run(converted, stored) for is_real in (True, False)
        )


def _floats(node: ir.Node) -> list[ir.Value]:
    return [x for x in (*node.inputs, *node.outputs) if x is not None and x.dtype == _FLOAT]


def _is_large_constant(value: ir.Value) -> bool:
    content = edit.constant(value)
    return content is not None and value.dtype == _FLOAT and content.size >= _WORTH_A_CAST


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


def _obstacle(node: ir.Node, version: int, ranges: Ranges) -> str | None:
    if (ports := halved_ports(node, version)) is None:
        return f"{node.op_type} has no float16 form here"
    values = [*(node.inputs[i] for i in ports[0]), *(node.outputs[i] for i in ports[1])]
    return next(filter(None, (ranges.objection(value) for value in values if value)), None)


class _Converter:
    """Edits a copy. Unless it `is_real`, each tensor is rounded and then widened again."""

    def __init__(self, model: ir.Model, is_real: bool) -> None:
        self._model, self._is_real = model.clone(), is_real
        self._editor, self._version = edit.Editor(self._model), edit.opset(model)
        # What stands for a float32 value in a converted node. One that is made inside a subgraph
        # serves only there, so the key has that graph.
        self._halves: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def run(
        self, converted: Collection[str | None], stored: Collection[tuple[str | None, int]]
    ) -> ir.Model:
        """Nodes are given by name. Those that are `stored` have one constant input halved."""
        for node in list(self._model.graph.all_nodes()):
            if node.name in converted:
                self._convert(node)
            for index, value in enumerate(node.inputs):
                if value is not None and (node.name, index) in stored:
                    half = self._half(value, node)
                    node.replace_input_with(index, self._cast(half, node, _FLOAT))
        edit.remove_unused(self._model)
        return self._model

    def _convert(self, node: ir.Node) -> None:
        ports = halved_ports(node, self._version)
        assert ports is not None
        for index in ports[0]:
            value = node.inputs[index]
            assert value is not None
            node.replace_input_with(index, self._half(value, node))
        if self._is_real and edit.is_op(node, "Cast") and ports[1]:
            node.attributes["to"] = ir.AttrInt64("to", _HALF)
        for value in [node.outputs[index] for index in ports[1]]:
            wide = self._editor.node("Cast", [None], f"{value.name}_32", to=_FLOAT)
            node.append(wide)
            self._editor.take_over(value, result := wide.outputs[0])
            if self._is_real:
                value.type = ir.TensorType(_HALF)
                wide.replace_input_with(0, value)
                self._halves[result, None] = _without_idle_cast(value)
            else:
                wide.replace_input_with(0, self._cast(value, wide, _HALF))
                self._halves[result, None] = result

    def _half(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if (value, None) in self._halves:
            return self._halves[value, None]
        if (content := edit.constant(value)) is not None:
            content = content.astype(np.float16)
            stored = content if self._is_real else content.astype(np.float32)
            self._halves[value, None] = self._editor.constant(stored, f"{value.name}_16")
            if content.nbytes > _LARGE_BYTES:
                storage.spill(self._model)
            return self._halves[value, None]
        if (value, reader.graph) not in self._halves:
            half = self._cast(value, reader, _HALF)
            half = half if self._is_real else self._cast(half, reader, _FLOAT)
            self._halves[value, reader.graph] = half
        return self._halves[value, reader.graph]

    def _cast(self, value: ir.Value, before: ir.Node, to: ir.DataType) -> ir.Value:
        cast = self._editor.before(before, "Cast", [value], f"{value.name}_{to.bitwidth}", to=to)
        cast.type = ir.TensorType(to)
        return cast


def _without_idle_cast(value: ir.Value) -> ir.Value:
    """Scales that are stored in float16 need no Cast any more."""
    node = value.producer()
    source = node.inputs[0] if node and edit.is_op(node, "Cast") else None
    return source if source is not None and source.dtype == _HALF else value
