"""A float graph in which the rounding of any weight or activation can be switched on.

Each of them gets an If, whose condition is an optional input. So the graph is loaded only once, and
a layer that is switched off runs on its usual kernel.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from quantcli.graph import edit
from quantcli.numerics.arrays import Array
from quantcli.quantize.plan.plan import LayerPlan, Quantizer
from quantcli.quantize.solve.activations import SolvedQuantizer
from quantcli.quantize.solve.solver import Solution
from quantcli.quantize.transforms import transform
from quantcli.quantize.transforms.transform import GROUP, ROTATION

_ON = np.array(True)


class Probe:
    """`model` computes what the float graph does, unless it is also fed what the methods give."""

    def __init__(
        self,
        floats: ir.Model,
        layers: Iterable[LayerPlan],
        quantizers: Sequence[Quantizer],
        solution: Solution,
    ) -> None:
        self.model = floats.clone()
        self.model.ir_version = max(self.model.ir_version, 4)  # from which inputs have defaults
        self._editor = edit.Editor(self.model)
        self._layer_inputs: dict[str, tuple[str, str, str]] = {}
        self._switches: dict[Quantizer, str] = {}
        nodes = {node.name: node for node in self.model.graph.all_nodes()}
        values = {value.name: value for value in edit.values(self.model)}
        readers = _readers(solution)
        for quantizer in quantizers:
            value = values[quantizer.tensor]
            own = None if quantizer.at_source else {nodes[name] for name in readers[quantizer]}
            self._add_activation(value, own, quantizer, solution.quantizers[quantizer])
        for planned in layers:
            self._add_layer(nodes[planned.layer.name], planned)

    def rounding_activation(self, quantizer: Quantizer) -> dict[str, Array]:
        return {self._switches[quantizer]: _ON}

    def rounding_weight(self, label: str, solution: Solution) -> dict[str, Array]:
        """The inputs that give a layer its weight and bias as they are in `solution`."""
        (planned,) = (x for x in solution.plan.layers if x.layer.label == label)
        layer, (error, bias_error) = planned.layer, _errors(planned, solution)
        switch, weight, bias = self._layer_inputs[label]
        dtype = layer.tensor.dtype.numpy()
        if layer.window:
            bias_error = bias_error.reshape(-1, *(1,) * len(layer.window.kernel))
        stored = layer.stored(layer.matrix() + error).astype(dtype)
        return {switch: _ON, weight: stored, bias: bias_error.astype(dtype)}

    def _input(self, stem: str, dtype: ir.DataType, is_scalar: bool = False) -> ir.Value:
        value = self._editor.constant(np.zeros((), dtype.numpy()), stem)
        value.shape = ir.Shape([]) if is_scalar else None
        self.model.graph.inputs.append(value)
        return value

    def _add_layer(self, node: ir.Node, planned: LayerPlan) -> None:
        """Where it is on, a copy of the node computes its outputs again, with the fed weight."""
        layer, editor = planned.layer, self._editor
        switch = self._input("rounds_weight", ir.DataType.BOOL, is_scalar=True)
        weight, bias = (self._input(stem, layer.tensor.dtype) for stem in ("weight", "bias_error"))
        self._layer_inputs[layer.label] = switch.name or "", weight.name or "", bias.name or ""
        inputs = [weight if i == layer.operand else x for i, x in enumerate(node.inputs)]
        # A dense layer's matrix is [K, N], and has its alpha in it.
        dropped = ("transB", "alpha") if layer.is_dense else ()
        attributes = [x for name, x in node.attributes.items() if name not in dropped]
        outputs = [ir.Value(name=editor.fresh("rounded") if x.name else "") for x in node.outputs]
        body = [ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs)]
        rounded = [x for x in outputs if x.name]
        if layer.is_plain:
            body.append(editor.node("Add", [rounded[0], bias], "corrected"))
            rounded = [body[-1].outputs[0]]
        exact = [x for x in node.outputs if x.name]
        choice = self._if(switch, body, rounded, len(exact))
        node.append(choice)
        for old, new in zip(exact, choice.outputs, strict=True):
            editor.take_over(old, new)
        _pass_on(choice, exact)

    def _add_activation(
        self,
        value: ir.Value,
        readers: set[ir.Node] | None,
        quantizer: Quantizer,
        solved: SolvedQuantizer,
    ) -> None:
        """With no `readers` named, all see the rounded value."""
        switch = self._input("rounds_activation", ir.DataType.BOOL, is_scalar=True)
        self._switches[quantizer] = switch.name or ""
        uses = [use for use in value.uses() if readers is None or use.node in readers]
        body = _Rounding(self._editor, value, quantizer, solved).nodes
        choice = self._if(switch, body, body[-1].outputs, 1)
        if producer := value.producer():
            producer.append(choice)
        else:
            assert value.graph is not None
            value.graph[0].prepend(choice)
        rounded = choice.outputs[0]
        rounded.type, rounded.shape = value.type, value.shape
        for use in uses:
            use.node.replace_input_with(use.idx, rounded)
        if readers is None and value.is_graph_output():
            assert value.graph is not None
            value.name, rounded.name = rounded.name, value.name
            value.graph.outputs[value.graph.outputs.index(value)] = rounded
        _pass_on(choice, [value])

    def _if(
        self, switch: ir.Value, body: Sequence[ir.Node], results: Sequence[ir.Value], count: int
    ) -> ir.Node:
        """An If whose else branch has so many Identity nodes, which `_pass_on` gives inputs."""
        editor = self._editor
        copies = [editor.node("Identity", [None], "exact") for _ in range(count)]
        branches = {
            "then_branch": ir.Graph([], results, nodes=body, name=editor.fresh("on")),
            "else_branch": ir.Graph(
                [], [x.outputs[0] for x in copies], nodes=copies, name=editor.fresh("off")
            ),
        }
        outputs = [ir.Value(name=editor.fresh("probed")) for _ in range(count)]
        return ir.node("If", [switch], branches, outputs=outputs, name=editor.fresh("probe"))


def _pass_on(choice: ir.Node, values: Sequence[ir.Value]) -> None:
    for copy, value in zip(edit.attribute(choice, "else_branch"), values, strict=True):
        copy.replace_input_with(0, value)


def _readers(solution: Solution) -> dict[Quantizer, list[str]]:
    found = {k: [x.layer.name for x in layers] for k, layers in solution.plan.readers().items()}
    for operator in solution.plan.operators:
        for quantizer in operator.inputs.values():
            found[quantizer].append(operator.name)
    return found


def _errors(planned: LayerPlan, solution: Solution) -> tuple[Array, Array]:
    """The solved matrix and bias less the exact ones, in the units of the float graph."""
    layer, solved = planned.layer, solution.layers[planned.layer.label]
    ports = planned.entry, planned.output
    entry, exit_ = (solution.quantizers[port].transform if port else None for port in ports)
    error = solved.qparams.decode(layer.as_matrix(solved.codes.numpy()))
    error -= transform.transformed_matrix(layer, entry, exit_)
    bias_error = np.zeros(error.shape[0] * error.shape[2], np.float32)
    if layer.is_plain and solved.bias is not None:
        exact = transform.transformed_bias(layer, entry, exit_)
        bias_error = solved.bias if exact is None else solved.bias - exact
    if exit_ is not None:
        error *= exit_.scale.reshape(layer.groups, 1, -1)
        bias_error = bias_error * exit_.scale
    if entry is not None:
        error = entry.unrotated(error.mT).mT * layer.along_k(entry.gain)[:, :, None]
        if entry.shift is not None:
            bias_error = bias_error - (layer.along_k(entry.shift)[:, None] @ error).reshape(-1)
    return error, bias_error


class _Rounding:
    """The `nodes` that add one quantizer's error to `value`."""

    def __init__(
        self, editor: edit.Editor, value: ir.Value, quantizer: Quantizer, solved: SolvedQuantizer
    ) -> None:
        self._editor, self.nodes, units = editor, list[ir.Node](), solved.transform
        x = value
        if units is not None:
            if units.shift is not None:
                x = self._op("Sub", x, units.shaped(units.shift))
            x = self._op("Mul", x, units.shaped(units.gain))
            x = self._rotated(x, ROTATION) if units.rotated_rank else x
        rounded = self._static(x, solved) if quantizer.is_static else self._dynamic(x)
        error = self._op("Sub", rounded, x)
        if units is not None:
            error = self._rotated(error, ROTATION.T) if units.rotated_rank else error
            error = self._op("Mul", error, units.shaped(units.scale * (units.gain > 0)))
        self._op("Add", value, error)

    def _op(self, op_type: str, *operands: ir.Value | Array) -> ir.Value:
        editor = self._editor
        inputs = [x if isinstance(x, ir.Value) else editor.constant(x, "grid") for x in operands]
        self.nodes.append(editor.node(op_type, inputs, "rounding"))
        return self.nodes[-1].outputs[0]

    def _static(self, x: ir.Value, solved: SolvedQuantizer) -> ir.Value:
        grid = solved.qparams
        step, low, high = (np.array(each, np.float32) for each in (grid.scale, grid.low, grid.high))
        steps = self._op("Round", self._op("Div", self._op("Clip", x, low, high), step))
        return self._op("Mul", steps, step)

    def _dynamic(self, x: ir.Value) -> ir.Value:
        outputs = [ir.Value(name=self._editor.fresh("dynamic")) for _ in range(3)]
        self.nodes.append(ir.node("DynamicQuantizeLinear", [x], outputs=outputs))
        return self._op("DequantizeLinear", *outputs)

    def _rotated(self, x: ir.Value, rotation: Array) -> ir.Value:
        groups = self._op("Reshape", x, np.array([-1, GROUP], np.int64))
        turned = self._op("MatMul", groups, np.ascontiguousarray(rotation))
        return self._op("Reshape", turned, self._op("Shape", x))
