"""Which kernel each weighted layer runs on, read from the graph as onnxruntime optimizes it."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from quantcli.evaluate.record import Kernel, KernelRecord, LayerKernel
from quantcli.graph import maps
from quantcli.graph.edit import is_decoder, is_op, operand
from quantcli.graph.layers import KINDS, Layer, constant_origins, kernel_of, weighted_layers

_LOOKUPS = ("EmbedLayerNormalization", "RotaryEmbedding", "GroupQueryAttention")
_SMALLEST_WEIGHT = 1024
# What the runtime's passes append to the names of the nodes that they replace.
_SUFFIX = re.compile(r"(_token_\d+|_nhwc|/MatMulAddFusion/?|_quant)+$")


def depends_on_optimizer(model: ir.Model) -> bool:
    """Whether the runtime could turn any float operator of `model` into a quantized kernel."""
    nodes = [*model.graph.all_nodes(), *(n for f in model.functions.values() for n in f)]
    return any(n.op_type == "DequantizeLinear" for n in nodes) and "float" in map(kernel_of, nodes)


def read_kernels(
    model: ir.Model, optimized: Path | None, target: str | None = None
) -> KernelRecord:
    """The kernels of `model`. `optimized` may be None unless it `depends_on_optimizer`."""
    if model.functions:
        model = InlinePass()(model.clone()).model
    layers = weighted_layers(model)
    fused: dict[ir.Node, Kernel] = {}
    executed = model
    for layer in layers if target else ():
        dequantized = (x and is_op(x.producer(), "DequantizeLinear") for x in layer.node.inputs[:2])
        if layer.origin.quantized:
            fused[layer.node] = "integer" if all(dequantized) else "weight_only"
    if optimized is not None:
        executed = maps.deserialize(onnx.ModelProto.FromString(optimized.read_bytes()))
        fused = _match(layers, weighted_layers(executed))
    kernels = [(x, fused.get(x.node) or _as_written(x)) for x in layers]
    integer = [layer.weights for layer, kernel in kernels if kernel == "integer"]
    others = _other_weights(model, layers)
    total = sum(layer.weights for layer in layers) + others
    return KernelRecord(
        integer_layers=len(integer),
        integer_share=sum(integer) / total if total else None,
        other_weights=others,
        target=target,
        dynamic=_has_dynamic_scales(executed),
        layers=tuple(
            LayerKernel(
                name=x.name,
                op_type=x.op_type,
                weights=x.weights,
                kernel=kernel,
                at_load=kernel == "simulated" and _is_decoded_at_load(x),
            )
            for x, kernel in kernels
        ),
    )


def _is_decoded_at_load(layer: Layer) -> bool:
    """The runtime folds a Cast and a Mul, but runs a DequantizeLinear on every call."""
    weight = layer.node.inputs[layer.operand]
    return weight is not None and is_op(weight.producer(), "Mul", "Cast")


def _other_weights(model: ir.Model, layers: list[Layer]) -> int:
    """Stored matrices that are neither tables nor part of a known layer, such as fused experts."""
    origins, nodes = constant_origins(model), {layer.node for layer in layers}
    known, read = set[ir.Value](), set[ir.Value]()
    for node in model.graph.all_nodes():
        given = {origins[value].stored for value in node.inputs if value in origins}
        if node in nodes or is_decoder(node) or _looks_up(node):
            known |= given
        elif node.outputs[0] not in origins:
            read |= given
    tensors = (value.const_value for value in read - known)
    return sum(x.size for x in tensors if x is not None and _is_weight(x))


def _looks_up(node: ir.Node) -> bool:
    """Whether it reads rows of a table, and not whole matrices to multiply by."""
    as_weights = any(kernel_of(reader) and index == 1 for reader, index in node.outputs[0].uses())
    return (node.op_type.startswith("Gather") and not as_weights) or node.op_type in _LOOKUPS


def _is_weight(tensor: ir.TensorProtocol) -> bool:
    """A mask has only a value or two, and indices are wide integers."""
    matrix = sum(size > 1 for size in tensor.shape.numpy()) > 1 and tensor.size >= _SMALLEST_WEIGHT
    if not matrix or not (tensor.dtype.is_floating_point() or tensor.dtype.bitwidth <= 8):
        return False
    return len(np.unique(tensor.numpy().flat[:: 1 + tensor.size // 997].astype(float))) > 2


def _as_written(layer: Layer) -> Kernel:
    kernel = KINDS[layer.op_type].kernel
    return "simulated" if kernel == "float" and layer.origin.quantized else kernel


def _match(layers: list[Layer], executed: list[Layer]) -> dict[ir.Node, Kernel]:
    """Pair layers with executed nodes by whatever the optimizer left alone, surest sign first."""
    signs: list[Callable[[Layer], Hashable]] = [
        lambda layer: layer.node.name and (layer.node.name, layer.weights),
        lambda layer: layer.node.name and (_SUFFIX.sub("", layer.node.name), layer.weights),
        lambda layer: (layer.node.outputs[0].name, layer.weights),
        lambda layer: layer.origin.stored.name,
        lambda layer: (layer.weights, layer.origin.quantized),
    ]
    kernels: dict[ir.Node, Kernel] = {}
    for sign in signs:
        waiting: dict[Hashable, list[Layer]] = defaultdict(list)
        for layer in reversed(layers):
            if layer.node not in kernels and (key := sign(layer)):
                waiting[key].append(layer)
        unmatched = []
        for kernel in executed:
            if not (same := waiting[sign(kernel)]):
                unmatched.append(kernel)
                continue
            layer = same.pop()
            kernels[layer.node] = _as_written(
                layer if kernel_of(kernel.node) == "float" else kernel
            )
        executed = unmatched
    return kernels


def _has_dynamic_scales(model: ir.Model) -> bool:
    constants = constant_origins(model)
    return any(
        node.op_type.startswith("DynamicQuantize")
        or (node.op_type == "QuantizeLinear" and operand(node, 1) not in constants)
        for node in model.graph.all_nodes()
    )
