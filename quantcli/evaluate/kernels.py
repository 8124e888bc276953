"""Which kernel each weighted layer runs on, read from the graph as onnxruntime optimizes it."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from quantcli.evaluate.record import Kernel, KernelRecord, LayerKernel
from quantcli.graph.edit import operand
from quantcli.graph.layers import KINDS, Layer, constant_origins, kernel_of, weighted_layers

# What the runtime's passes append to the names of the nodes that they replace.
_SUFFIX = re.compile(r"(_token_\d+|_nhwc|/MatMulAddFusion/?|_quant)+$")


def depends_on_optimizer(model: ir.Model) -> bool:
    """Whether the runtime could turn any float operator of `model` into a quantized kernel."""
    nodes = [*model.graph.all_nodes(), *(n for f in model.functions.values() for n in f)]
    return any(n.op_type == "DequantizeLinear" for n in nodes) and "float" in map(kernel_of, nodes)


def read_kernels(model: ir.Model, optimized: Path | None) -> KernelRecord:
    """The kernels of `model`. `optimized` may be None unless it `depends_on_optimizer`."""
    if model.functions:
        model = InlinePass()(model.clone()).model
    layers = weighted_layers(model)
    fused: dict[ir.Node, Kernel] = {}
    executed = model
    if optimized is not None:
        executed = ir.serde.deserialize_model(onnx.ModelProto.FromString(optimized.read_bytes()))
        fused = _match(layers, weighted_layers(executed))
    kernels = [(x, fused.get(x.node) or _as_written(x)) for x in layers]
    integer = [layer.weights for layer, kernel in kernels if kernel == "integer"]
    total = sum(layer.weights for layer in layers)
    return KernelRecord(
        integer_layers=len(integer),
        integer_share=sum(integer) / total if total else None,
        dynamic=_has_dynamic_scales(executed),
        layers=tuple(
            LayerKernel(name=x.name, op_type=x.op_type, weights=x.weights, kernel=kernel)
            for x, kernel in kernels
        ),
    )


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
