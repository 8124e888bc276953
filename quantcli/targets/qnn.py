"""Qualcomm's NPUs, through onnxruntime's QNN provider.

An operator runs on integers only as a unit: DequantizeLinear on each input, constants included,
and QuantizeLinear on its output.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from quantcli.graph import edit
from quantcli.graph.layers import read_layer
from quantcli.graph.masks import clamp_masks
from quantcli.graph.shapes import dimensions, infer_shapes
from quantcli.numerics.arithmetic import INT32, UINT8, IntType, QParams, qparams_for, quantize
from quantcli.targets.scheme import INTEGER_COST, W8A8, W8A16, Kernel, NodeCost
from quantcli.targets.target import CONCAT_RANGE_RATIO, Target, Traits

# A masked score has to share a grid with the real ones, and still vanish in the Softmax.
_MASK = -40.0
# Times an id, so large a factor overflows 32 bits.
_HASH_FACTOR = 1 << 16
_NORMS = ("LayerNormalization", "InstanceNormalization")
_MOVERS = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Gather", "Expand")
_TRAITS = {
    "Add": Traits(keeps_channels=True, variadic=True),
    # It computes nothing, so it alone may stay in float.
    "Concat": Traits(keeps_channels=True, variadic=True, most_range_ratio=CONCAT_RANGE_RATIO),
    **dict.fromkeys(("Sub", "Mul", "Div", "Pow", "Min", "Max", "Where"), Traits(variadic=True)),
    **dict.fromkeys(("MatMul", "PRelu"), Traits(variadic=True)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "LeakyRelu"), Traits(keeps_channels=True)),
    **dict.fromkeys(("MaxPool", "Resize"), Traits(keeps_channels=True, passes_codes=True)),
    **dict.fromkeys((*_MOVERS, "Tile", "DepthToSpace", "SpaceToDepth"), Traits(passes_codes=True)),
    **dict.fromkeys(("Relu", "Clip", "Gelu", "HardSwish", "HardSigmoid", "Elu", "Pad"), Traits()),
    **dict.fromkeys(("Abs", "Neg", "Sqrt", "Exp", "Log", "Sin", "Cos", "LogSoftmax"), Traits()),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", *_NORMS), Traits()),
    **dict.fromkeys(("Sigmoid", "Softmax"), Traits(fixed=(0.0, 1.0))),
    "LpNormalization": Traits(),
    "Tanh": Traits(fixed=(-1.0, 1.0)),
}
_OPERATORS = {name: replace(traits, stores_constants=True) for name, traits in _TRAITS.items()}


def _objection(model: ir.Model) -> str | None:
    for value in model.graph.inputs:
        if not all(isinstance(dim, int) for dim in dimensions(value) or ()):
            example = "x".join(
                str(x) if isinstance(x, int) else "N" for x in dimensions(value) or ()
            )
            return (
                f"its input {value.name!r} has a free size, so QNN would leave every node on the "
                f"CPU. Fix each N in --shape {value.name}={example}."
            )
    for node in model.graph.all_nodes():
        if any(edit.subgraphs(node)):
            return f"QNN has no {node.op_type} ({node.name!r}). Export it without control flow."
        if edit.is_op(node, "Mul") and node.outputs[0].dtype == ir.DataType.INT64:
            factors = (x for value in node.inputs if (x := edit.constant(value)) is not None)
            if any(np.abs(x).max(initial=0) >= _HASH_FACTOR for x in factors):
                return (
                    f"{node.name!r} needs 64-bit integers, as a hash does, and QNN narrows them to "
                    "32 bits. Compute the ids outside the model."
                )
    return None


def _lower(model: ir.Model) -> None:
    """No unit has a float between a product and its bias, and all of a Split's share one grid."""
    editor = edit.Editor(model)
    for node in list(model.graph):
        if edit.is_op(node, "MatMul"):
            _to_gemm(editor, node)
        elif edit.is_op(node, "Split"):
            _to_slices(editor, node)
    clamp_masks(editor, _MASK)
    edit.remove_unused(model)
    infer_shapes(model)


def _sizes(value: ir.Value) -> list[int]:
    """Empty unless all are known."""
    sizes = [dim for dim in dimensions(value) or () if isinstance(dim, int)]
    return sizes if sizes == dimensions(value) else []


def _to_gemm(editor: edit.Editor, node: ir.Node) -> None:
    layer = read_layer(node)
    if not layer or layer.obstacle() or not layer.is_dense or not (sizes := _sizes(layer.input)):
        return
    name, result, bias = node.name or "", layer.output, [layer.bias] if layer.bias else []
    flat = editor.constant([math.prod(sizes[:-1]), sizes[-1]], f"{name}_rows")
    rows = editor.before(node, "Reshape", [layer.input, flat], f"{name}_rows")
    gemm = editor.node("Gemm", [rows, layer.weight, *bias], f"{name}_product")
    node.prepend(gemm)
    node.name, gemm.name = None, name
    shape = editor.constant([*sizes[:-1], layer.shape[1]], f"{name}_shape")
    editor.take_over(
        result, editor.before(node, "Reshape", [gemm.outputs[0], shape], f"{name}_back")
    )


def _to_slices(editor: edit.Editor, node: ir.Node) -> None:
    axis, start, stem = edit.attribute(node, "axis", 0), 0, f"{node.name}_part"
    for output in node.outputs if all(map(_sizes, node.outputs)) else ():
        stop = start + _sizes(output)[axis]
        limits = (editor.constant([x], stem) for x in (start, stop, axis))
        editor.take_over(output, editor.before(node, "Slice", [node.inputs[0], *limits], stem))
        start = stop


def _grid(node: ir.Node | None) -> QParams | None:
    """That of a QuantizeLinear or DequantizeLinear, with the least of several scales."""
    if node is None or not edit.is_op(node, "QuantizeLinear", "DequantizeLinear"):
        return None
    scale, zero_point = (edit.constant(edit.operand(node, index)) for index in (1, 2))
    if scale is None or zero_point is None:
        return None
    type_ = IntType(8 * zero_point.itemsize, zero_point.dtype.kind == "i")
    return QParams(float(scale.min()), int(zero_point.flat[0]), type_)


def _quantize_constants(editor: edit.Editor, _: Mapping[str, bool | None]) -> None:
    for node in list(editor.model.graph):
        traits = _OPERATORS.get(node.op_type)
        output = _grid(edit.sole_consumer(node.outputs[0]))
        given = [_grid(value.producer()) if value else None for value in node.inputs]
        if (grid := output or next(filter(None, given), None)) is None:
            continue
        has_bias = edit.is_op(node, "ConvTranspose", *_NORMS)
        for index, value in enumerate(node.inputs):
            is_data = has_bias or (traits and (traits.variadic or index == 0))
            if not is_data or (content := edit.constant(value)) is None or content.dtype != "f4":
                continue
            if has_bias and index == 2:
                _integer_bias(editor, node)
                continue
            finite = content[np.isfinite(content)]
            type_ = UINT8 if has_bias else grid.type  # a gain counts as a weight
            own = qparams_for(float(finite.min(initial=0)), float(finite.max(initial=0)), type_)
            own = grid if traits and traits.passes_codes else own
            _store(editor, node, index, np.float32(own.scale), own.zero_point, own.type)


def _integer_bias(editor: edit.Editor, node: ir.Node) -> None:
    sources = [value.producer() if value else None for value in node.inputs[:2]]
    if all(map(_grid, sources)):
        steps = [np.asarray(edit.constant(source.inputs[1])) for source in sources if source]
        groups = edit.attribute(node, "group", 1) if steps[1].size > 1 else None
        scale = steps[0] * (steps[1] if groups is None else np.tile(steps[1], groups))
        _store(editor, node, 2, scale, 0, INT32)


def _store(
    editor: edit.Editor, node: ir.Node, index: int, scale: ArrayLike, zero: int, type_: IntType
) -> None:
    content, stem = np.asarray(edit.constant(node.inputs[index])), f"{node.name}_constant"
    parts = quantize(content, scale, zero, type_), scale, np.full_like(scale, zero, type_.container)
    inputs = [editor.constant(part, stem) for part in parts]
    attributes = {"axis": 0} if np.ndim(scale) else {}
    node.replace_input_with(
        index, editor.before(node, "DequantizeLinear", inputs, stem, "", **attributes)
    )


QNN = Target(
    # No NPU was timed, so the costs only put the kernels in order.
    schemes={
        W8A8: Kernel("integer", INTEGER_COST),
        W8A16: Kernel("integer", replace(INTEGER_COST, product=2, depthwise_product=20, output=60)),
    },
    node_cost=NodeCost(float_pass=math.inf),
    mode="full",
    layers=dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), "always"),
    operators=_OPERATORS,
    activation_dtypes=("uint8",),
    bias=lambda *_: "int32",
    tables="constant",
    provider="qnn",
    objection=_objection,
    opset=21,
    lowerings=(_lower,),
    unsuited_methods=("outliers", "hadamard", "pointwise"),
    final_passes=(_quantize_constants,),
)
