"""onnxruntime's CPU provider.

Its optimizer is steered with barriers: a Sum of one input, which it cannot see through.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantcli.graph import edit
from quantcli.graph.activations import absorbed_clamp, is_gate
from quantcli.numerics.arithmetic import SMALLEST_SCALE, IntType, QParams
from quantcli.numerics.arrays import Array
from quantcli.targets.scheme import (
    FLOAT,
    FLOAT_COST,
    INTEGER_COST,
    SIMULATED,
    W4,
    W8,
    W8_AT_LOAD,
    W8A8,
    W8A8_DYNAMIC,
    W16,
    W16_AT_LOAD,
    Kernel,
    LayerCost,
    NodeCost,
    Scheme,
)
from quantcli.targets.target import CONCAT_RANGE_RATIO, Bias, Target, Traits

# It runs any widths as they are written, though it has kernels for few.
ANY_WIDTHS = {
    Scheme(weights, activations, dynamic): SIMULATED
    for weights in (4, 8, 16)
    for activations, dynamic in ((4, False), (8, False), (8, True), (16, False), (None, False))
}


def _schemes(integer: LayerCost, floats: LayerCost) -> dict[Scheme, Kernel]:
    """It folds a Cast and a Mul at load, but would run a DequantizeLinear on every call."""
    return ANY_WIDTHS | {
        W8A8: Kernel("integer", integer),
        W8A8_DYNAMIC: Kernel("integer", integer),
        W8: Kernel("at load"),
        W8_AT_LOAD: Kernel("at load", floats),
        W16: Kernel("at load", floats),
        W16_AT_LOAD: Kernel("at load"),
        FLOAT: Kernel("float", floats),
    }


def _packed(floats: LayerCost, w4: float, w8: float) -> dict[Scheme, Kernel]:
    """MatMulNBits, with these costs for a weight. It is slower than float on many rows."""
    cost = replace(floats, product=1.23 * floats.product)
    return {
        W4: Kernel("packed", replace(cost, weight=w4), scale_bytes=2),
        W8: Kernel("packed", replace(cost, weight=w8)),
    }


def _picks_nearest(resize: ir.Node) -> bool:
    crops = edit.attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return edit.attribute(resize, "mode", "nearest") == "nearest" and not crops


_BY_CHANNEL = Traits(smart=True, keeps_channels=True)
OPERATORS = {
    # A narrow input does no harm in a sum, until it is less than a single step.
    "Add": replace(_BY_CHANNEL, variadic=True, most_range_ratio=256),
    "Concat": replace(_BY_CHANNEL, variadic=True, most_range_ratio=CONCAT_RANGE_RATIO),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "LeakyRelu"), _BY_CHANNEL),
    "MaxPool": replace(_BY_CHANNEL, passes_codes=True),
    "Resize": replace(_BY_CHANNEL, passes_codes=True, accepts=_picks_nearest),
    "Mul": Traits(variadic=True),
    "MatMul": Traits(variadic=True, gives_codes=False),
    # Steps of more than a half would change probabilities by a quarter.
    "Softmax": Traits(most_range=128),
    **dict.fromkeys(("Sigmoid", "Relu", "Clip"), Traits()),
    **dict.fromkeys(
        ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"), Traits(passes_codes=True)
    ),
}
# The runtime moves a DequantizeLinear down through these.
_TRANSPARENT = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity")

_FLOAT16_MAX, _CLOSE = float(np.finfo(np.float16).max), 2.0**-10

_Layers = Mapping[str, bool | None]


def _bias(op_type: str, x: ir.Value, model: ir.Model) -> Bias:
    """A MatMul is faster with a float bias. But on a matrix or a fixed shape, the runtime makes a
    float Gemm of it and any float Add, unless an integer bias stands between them."""
    if op_type != "MatMul":
        return "int32"
    free = any(map(_has_free_size, model.graph.inputs)) and _has_free_size(x)
    return "float" if free and len(x.shape or ()) > 2 else "int32_before_add"


def _has_free_size(value: ir.Value) -> bool:
    return not all(isinstance(dim, int) and dim >= 0 for dim in value.shape or ())


def add_barriers(editor: edit.Editor, layers: _Layers) -> None:
    """Make the runtime fuse what the plan means it to, and nothing else."""
    for node in list(editor.model.graph.all_nodes()):
        if node.name not in layers and edit.is_op(node, "Conv", "ConvTranspose", "Gemm"):
            weight = node.inputs[1]
            if not (weight and edit.is_op(weight.producer(), "DequantizeLinear")):
                _keep_in_float(editor, node)
        elif (gives_codes := layers.get(node.name or "")) is not None:
            _keep_on_integers(editor, node, gives_codes)
        elif (found := _qparams_of(node)) and found.type.bits == 4:
            _isolate(editor, node)


def _unshare_signed_codes(editor: edit.Editor, _: _Layers) -> None:
    for node in list(editor.model.graph.all_nodes()):
        if (found := _qparams_of(node)) and found.type == IntType(8, True):
            _unshare(editor, node)


def _keep_plain_norms(editor: edit.Editor, layers: _Layers) -> None:
    """The runtime would fuse an Add and a LayerNormalization into a kernel that is slower."""
    for node in list(editor.model.graph.all_nodes()):
        add = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
        if add and edit.is_op(node, "LayerNormalization") and edit.is_op(add, "Add"):
            add.op_type = "Add" if any(map(edit.is_constant, add.inputs)) else "Sum"


def _keep_silu_whole(editor: edit.Editor, _: _Layers) -> None:
    """The runtime would dequantize once for each half of x * sigmoid(x), and not fuse the two."""
    for node in list(editor.model.graph.all_nodes()):
        readers = node.outputs[0].consumers() if edit.is_op(node, "DequantizeLinear") else ()
        if any(edit.is_op(x, "Sigmoid") and is_gate(x, node.outputs[0]) for x in readers):
            _shield_readers(editor, node)


def _halve_block_scales(editor: edit.Editor, _: _Layers) -> None:
    """Store them in float16, which saves half a bit a weight. The runtime casts them at load."""
    for node in list(editor.model.graph.all_nodes()):
        if not (edit.is_op(node, "DequantizeLinear") and edit.attribute(node, "block_size")):
            continue
        stored, scales = node.inputs[1], edit.constant(node.inputs[1])
        if stored is None or scales is None or scales.dtype != np.float32:
            continue
        if (halves := as_float16_scales(scales)) is not None:
            given = editor.constant(halves, f"{stored.name}_float16")
            cast = editor.before(node, "Cast", [given], f"{given.name}_cast", to=ir.DataType.FLOAT)
            node.replace_input_with(1, cast)


def as_float16_scales(scales: Array) -> Array | None:
    """Those of [blocks, outputs], if that hardly changes any output."""
    halves = scales.clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16)
    allowed = _CLOSE * np.abs(scales).max(0) + 2 * SMALLEST_SCALE
    return halves if (np.abs(halves - scales) <= allowed).all() else None


def _shield(editor: edit.Editor, node: ir.Node) -> None:
    barrier = editor.before(node, "Sum", node.inputs[:1], f"{node.name}_barrier")
    node.replace_input_with(0, barrier)


def _shield_readers(editor: edit.Editor, node: ir.Node) -> None:
    value, barrier = node.outputs[0], editor.node("Sum", [None], f"{node.name}_barrier")
    node.append(barrier)
    editor.take_over(value, barrier.outputs[0])
    barrier.replace_input_with(0, value)


def _qparams_of(quantizer: ir.Node | None) -> QParams | None:
    if quantizer is None or not edit.is_op(quantizer, "QuantizeLinear"):
        return None
    scale, zero_point = (edit.constant(edit.operand(quantizer, index)) for index in (1, 2))
    dtype = quantizer.inputs[-1].dtype if quantizer.inputs[-1] else None
    if scale is None or zero_point is None or dtype is None or scale.size > 1:
        return None
    type_ = IntType(dtype.bitwidth, dtype.is_signed())
    return QParams(scale.item(), zero_point.astype(np.int32).item(), type_)


def _keep_in_float(editor: edit.Editor, layer: ir.Node) -> None:
    """The runtime would itself quantize a float layer that reads a DequantizeLinear."""
    source = layer.inputs[0]
    while source is not None and (producer := source.producer()) is not None:
        if edit.is_op(producer, "DequantizeLinear"):
            _shield(editor, layer)
        source = producer.inputs[0] if edit.is_op(producer, *_TRANSPARENT) else None


def _keep_on_integers(editor: edit.Editor, layer: ir.Node, gives_codes: bool) -> None:
    """A Relu or Clip that no quantizer can stand in for would make its layer run in float."""
    clamp = edit.sole_consumer(layer.outputs[0])
    if clamp is None or not edit.is_op(clamp, "Relu", "Clip"):
        return
    result, (low, high) = absorbed_clamp(layer.outputs[0])
    reader = edit.sole_consumer(result)
    qparams = _qparams_of(reader)
    if qparams is not None and low <= qparams.low and qparams.high <= high:
        return
    if not gives_codes or reader is None:
        _shield(editor, clamp)
        return
    # Rounding to the same grid before the clamp as after it changes nothing.
    stem, parameters = f"{layer.name}_unclamped", reader.inputs[1:]
    codes = editor.before(clamp, "QuantizeLinear", [layer.outputs[0], *parameters], stem)
    clamp.replace_input_with(
        0, editor.before(clamp, "DequantizeLinear", [codes, *parameters], stem)
    )


def _isolate(editor: edit.Editor, quantizer: ir.Node) -> None:
    """The runtime would hand 4-bit codes to its 8-bit kernels, and then refuse its own graph."""
    _shield(editor, quantizer)
    for dequantizer in quantizer.outputs[0].consumers():
        _shield_readers(editor, dequantizer)


def _unshare(editor: edit.Editor, quantizer: ir.Node) -> None:
    """int8 codes with several readers would make all their neighbours run in float."""
    readers, qparams, stem = quantizer.outputs[0].consumers(), quantizer.inputs[1:], quantizer.name
    if len(readers) < 2:
        return
    nodes = [editor.node("DequantizeLinear", [quantizer.outputs[0], *qparams], f"{stem}_shared")]
    value = nodes[0].outputs[0]
    for reader in readers:
        # In a chain, because the runtime would merge equal nodes that read the same value.
        nodes.append(editor.node("Sum", [value], f"{stem}_barrier"))
        value = nodes[-1].outputs[0]
        own = editor.before(reader, "QuantizeLinear", [value, *qparams], f"{stem}_own")
        reader.replace_input_with(0, own)
    quantizer.append(nodes)


ANY_CPU = Target(
    schemes=_schemes(replace(INTEGER_COST, tap=550, unaligned=3), FLOAT_COST),
    dense_schemes=_packed(FLOAT_COST, w4=5.5, w8=7),
    # A float Conv does a HardSwish as it writes, and keeps a PRelu's terms in its own layout.
    unfused_costs={"HardSwish": 160, "PRelu": 200},
    node_cost=NodeCost(layout=80),
    is_timed=True,
    layers={"Conv": "always", "Gemm": "for_operators", "MatMul": "never"},
    operators=OPERATORS,
    bias=_bias,
    # Without VNNI, x86 kernels add adjacent uint8 x int8 products in int16, which holds 255 x 128.
    pair_bound=128,
    final_passes=(
        add_barriers,
        _unshare_signed_codes,
        _keep_plain_norms,
        _keep_silu_whole,
        _halve_block_scales,
    ),
    spells_gelu=True,
    late_rules=("prelu",),
)

# An integer product is faster here, so in that unit all else is dearer.
_VNNI_INTEGER = LayerCost(
    product=1, depthwise_product=10, output=30, weight=12, tap=700, unaligned=4
)
_VNNI_FLOAT = LayerCost(product=4, depthwise_product=10, output=35, weight=38)
VNNI = replace(
    ANY_CPU,
    schemes=_schemes(_VNNI_INTEGER, _VNNI_FLOAT),
    dense_schemes=_packed(_VNNI_FLOAT, w4=8.3, w8=9.8),
    node_cost=NodeCost(conversion=60, layout=100),
    unfused_costs={"HardSwish": 200, "PRelu": 250},
    pair_bound=None,
)
