"""The weights and biases of quantized layers."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantcli.graph import edit
from quantcli.graph.layers.stored import Stored
from quantcli.numerics.arithmetic import INT32, quantize
from quantcli.numerics.arrays import Array
from quantcli.quantize.emit.activations import Activations
from quantcli.quantize.plan.plan import LayerPlan
from quantcli.quantize.solve.solver import SolvedLayer, integer_tensor


class Layers:
    """Rewrites layers in place, so that each keeps its name."""

    def __init__(
        self, editor: edit.Editor, activations: Activations, nodes: Mapping[str, ir.Node]
    ) -> None:
        self._editor, self._activations, self._nodes = editor, activations, nodes
        self._shared: dict[Any, ir.Value] = {}

    def rewrite(self, planned: LayerPlan, solved: SolvedLayer) -> None:
        layer, node = planned.layer, self._nodes[planned.layer.name]
        if isinstance(layer, Stored):
            node.replace_input_with(layer.operand, self._weight(node, planned, solved))
            return
        if layer.bias_add is not None:
            self._drop(self._nodes[layer.bias_add.name or ""], node)
        addend = self._normalise_gemm(node, planned) if node.op_type == "Gemm" else None
        if planned.entry and not planned.input:
            node.replace_input_with(0, self._activations.transformed(planned.entry, node))
        if planned.dynamic:
            self._scale_at_run_time(node, planned, solved)
        elif planned.as_matmul:
            self._as_matmul(node, planned, solved)
        else:
            self._dequantize_operands(node, planned, solved)
        if addend is not None:
            self._follow(node, "Add", addend)

    def _as_matmul(self, node: ir.Node, planned: LayerPlan, solved: SolvedLayer) -> None:
        """The runtime keeps channels last between integer layers, so most Transposes cancel.

        A Gemm would need the shape worked out on every run. Such tiny tensors among large ones
        fragment the heap of a session without an arena, and raise its memory by half.
        """
        assert planned.input is not None
        rank, weight = len(planned.layer.shape), solved.codes.numpy()
        codes, last = self._activations.codes(planned.input, node), [0, *range(2, rank), 1]
        rows = self._editor.before(node, "Transpose", [codes], f"{node.name}_rows", perm=last)
        node.op_type = "MatMul"
        node.attributes.clear()
        node.resize_inputs(2)
        self._follow(node, "Transpose", perm=[0, rank - 1, *range(1, rank - 1)])
        matrix = ir.tensor(np.ascontiguousarray(weight.reshape(weight.shape[:2]).T))
        self._dequantize_operands(node, planned, replace(solved, codes=matrix), rows)

    def _dequantize_operands(
        self, node: ir.Node, planned: LayerPlan, solved: SolvedLayer, codes: ir.Value | None = None
    ) -> None:
        if planned.input is not None:
            node.replace_input_with(0, self._activations.read(planned.input, node, codes))
        node.replace_input_with(1, self._weight(node, planned, solved))
        if solved.outlier_weight is not None:
            self._follow(node, "Add", self._outlier_product(node, planned, solved.outlier_weight))
        if node.op_type == "ConvTranspose":
            return
        bias = solved.bias
        if bias is None and planned.bias == "int32_before_add":
            before_add = any(edit.is_op(n, "Add") for n in node.outputs[0].consumers())
            bias = np.zeros(solved.codes.shape.numpy()[-1], np.float32) if before_add else None
        if bias is None:
            return
        value = self._bias(node, planned, solved, bias)
        if node.op_type == "MatMul":
            self._follow(node, "Add", value)
        else:
            node.resize_inputs(3)
            node.replace_input_with(2, value)

    def _drop(self, add: ir.Node, matmul: ir.Node) -> None:
        self._rebind(add.outputs[0], matmul.outputs[0])
        assert add.graph is not None
        add.graph.remove(add, safe=True)

    def _rebind(self, old: ir.Value, new: ir.Value) -> None:
        self._activations.rebind(old, new)
        self._editor.take_over(old, new)

    def _follow(self, node: ir.Node, op_type: str, *operands: ir.Value, **attributes: Any) -> None:
        """Apply one more operator directly to the output of `node`."""
        value = node.outputs[0]
        follower = self._editor.node(
            op_type, [None, *operands], f"{node.name}_{op_type}", **attributes
        )
        node.append(follower)
        self._rebind(value, follower.outputs[0])
        follower.replace_input_with(0, value)
        value.type = value.shape = None

    def _normalise_gemm(self, node: ir.Node, planned: LayerPlan) -> ir.Value | None:
        """Leave a plain product, and return any addend that is not a bias."""
        addend = edit.operand(node, 2) if planned.layer.bias is None else None
        if addend is not None and (beta := edit.attribute(node, "beta", 1.0)) != 1:
            factor = self._editor.constant(np.float32(beta), "beta")
            addend = self._editor.before(node, "Mul", [addend, factor], f"{node.name}_beta")
        node.resize_inputs(2)
        node.attributes.clear()
        return addend

    def _codes(self, node: ir.Node, planned: LayerPlan, solved: SolvedLayer) -> ir.Value:
        name = planned.layer.weight.name
        if not planned.shared:
            return self._editor.constant(solved.codes, f"{name}_q")
        # Readers may differ in orientation, alpha or format, so only equal codes are stored once.
        digest = hashlib.sha256(solved.codes.tobytes()).digest()
        key = name, solved.codes.dtype, solved.codes.shape.numpy(), digest, _home(node, planned)
        if key not in self._shared:
            self._shared[key] = self._editor.constant(solved.codes, f"{name}_q")
        return self._shared[key]

    def _weight(self, node: ir.Node, planned: LayerPlan, solved: SolvedLayer) -> ir.Value:
        layer, format_, qparams = planned.layer, planned.weights, solved.qparams
        attributes = {"axis": 1 if layer.is_dense or planned.as_matmul else layer.output_axis}
        scale, zero_point = (_per_output(x, planned) for x in (qparams.scale, qparams.zero_point))
        if planned.at_load:
            scale = scale.reshape(layer.scale_shape if format_.per_channel else ())
            return self._decoded(
                node, self._codes(node, planned, solved), scale, layer.tensor.dtype
            )
        if isinstance(layer, Stored):
            attributes = {"axis": int(np.argmax(layer.scale_shape or 0))}
            scale, zero_point = (x.squeeze() for x in (scale, zero_point))
        if format_.block_size is not None:
            scale, zero_point = qparams.scale[0], qparams.zero_point[0]
            attributes = {"axis": 0, "block_size": format_.block_size}
        key = format_.type, zero_point.shape, zero_point.tobytes(), _home(node, planned)
        if key not in self._shared:
            tensor = integer_tensor(zero_point, format_.type.name)
            self._shared[key] = self._editor.constant(tensor, "zero_point")
        stem = layer.weight.name
        scales = self._editor.constant(scale, f"{stem}_scale")
        inputs = [self._codes(node, planned, solved), scales, self._shared[key]]
        if (home := _home(node, planned)) is not None:
            for value in inputs:
                _move(value, home)
        return self._editor.before(node, "DequantizeLinear", inputs, f"{stem}_dq", "", **attributes)

    def _decoded(
        self, node: ir.Node, codes: ir.Value, scale: Array, dtype: ir.DataType
    ) -> ir.Value:
        editor, stem = self._editor, codes.name or ""
        value = editor.before(node, "Cast", [codes], f"{stem}_cast", to=ir.DataType.FLOAT)
        value = editor.before(node, "Mul", [value, editor.constant(scale, f"{stem}_scale")], stem)
        if dtype == ir.DataType.FLOAT:
            return value
        return editor.before(node, "Cast", [value], stem, to=dtype)

    def _bias(
        self, node: ir.Node, planned: LayerPlan, solved: SolvedLayer, bias: Array
    ) -> ir.Value:
        editor, stem = self._editor, f"{node.name}_bias"
        if planned.bias == "float" or planned.input is None:
            return editor.constant(bias.astype(np.float32), stem)
        step = np.float32(self._activations.quantizers[planned.input].qparams.scale)
        scale = _per_output(solved.qparams.scale, planned) * step
        codes = editor.constant(quantize(bias, scale, 0, INT32), f"{stem}_q")
        if (key := (INT32, scale.shape)) not in self._shared:  # some converters need one
            self._shared[key] = editor.constant(np.zeros(scale.shape, np.int32), "zero_point")
        inputs = [codes, editor.constant(scale, f"{stem}_scale"), self._shared[key]]
        return editor.before(node, "DequantizeLinear", inputs, stem, axis=0)

    def _outlier_product(self, node: ir.Node, planned: LayerPlan, weight: Array) -> ir.Value:
        assert planned.entry is not None
        transform = self._activations.quantizers[planned.entry].transform
        assert transform is not None
        editor, stem = self._editor, f"{node.name}_outliers"
        key = planned.entry, node.graph
        if key not in self._shared:
            inputs = [
                self._activations.original(planned.entry),
                editor.constant(transform.outliers, stem),
            ]
            self._shared[key] = editor.before(node, "Gather", inputs, stem, axis=-1)
        return editor.before(
            node, "MatMul", [self._shared[key], editor.constant(weight, stem)], stem
        )

    def _scale_at_run_time(self, node: ir.Node, planned: LayerPlan, solved: SolvedLayer) -> None:
        """Integer product, Cast, Mul by both scales, Add: the form that the runtime fuses."""
        editor, stem = self._editor, f"{node.name}_dynamic"
        key = node.inputs[0], node.graph
        if key not in self._shared:
            outputs = [ir.Value(name=editor.fresh(stem)) for _ in range(3)]
            name = editor.fresh(stem)
            node.prepend(
                ir.node("DynamicQuantizeLinear", node.inputs[:1], outputs=outputs, name=name)
            )
            self._shared[key] = outputs[0]
        quantizer = self._shared[key].producer()
        assert quantizer is not None
        codes, step, zero_point = quantizer.outputs
        shape = (-1, *(1,) * (len(planned.layer.shape) - 2)) if node.op_type == "Conv" else (-1,)
        scales = editor.constant(_per_output(solved.qparams.scale, planned).reshape(shape), stem)
        scale = editor.before(node, "Mul", [step, scales], stem)
        node.op_type = "ConvInteger" if node.op_type == "Conv" else "MatMulInteger"
        node.resize_inputs(3)
        for index, value in enumerate((codes, self._codes(node, planned, solved), zero_point)):
            node.replace_input_with(index, value)
        if solved.outlier_weight is not None:
            self._follow(node, "Add", self._outlier_product(node, planned, solved.outlier_weight))
        if solved.bias is not None:
            self._follow(node, "Add", editor.constant(solved.bias.reshape(shape), stem))
        self._follow(node, "Mul", scale)
        self._follow(node, "Cast", to=ir.DataType.FLOAT)


def _home(node: ir.Node, planned: LayerPlan) -> ir.Graph | None:
    """A weight-only kernel packs its weight, which it cannot take from an outer graph."""
    return (
        node.graph
        if planned.layer.is_dense and not (planned.fuses or planned.dynamic or planned.at_load)
        else None
    )


def _move(constant: ir.Value, graph: ir.Graph) -> None:
    if constant.graph is not None and constant.graph is not graph:
        del constant.graph.initializers[constant.name or ""]
        graph.register_initializer(constant)


def _per_output(values: Array, planned: LayerPlan) -> Array:
    flat = values.reshape(-1)
    return flat if planned.weights.per_channel else np.asarray(flat[0])
