"""Which kernel each weighted layer runs on, read from the graph as onnxruntime optimizes it."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import InlinePass

from quantcli.graph import storage
from quantcli.graph.edit import operand
from quantcli.graph.layers import (
    FLOAT_OPS,
    INTEGER_OPS,
    WEIGHT_ONLY_OPS,
    Layer,
    constant_origins,
    weighted_layers,
)

Kernel = Literal["integer", "weight_only", "simulated", "float"]
_HUGE_TENSOR_BYTES = 256 << 20
# What the runtime's passes append to the names of the nodes that they replace.
_SUFFIX = re.compile(r"(_token_\d+|_nhwc|/MatMulAddFusion/?|_quant)+$")


@dataclass(frozen=True)
class Kernels:
    """Each weighted layer with its kernel, and whether any scale is computed at run time."""

    layers: tuple[tuple[Layer, Kernel], ...]
    dynamic: bool


def depends_on_optimizer(model: ir.Model) -> bool:
    """Whether the runtime could turn any float operator of `model` into a quantized kernel."""
    nodes = [*model.graph.all_nodes(), *(n for f in model.functions.values() for n in f)]
    kinds = {node.op_type for node in nodes}
    return "DequantizeLinear" in kinds and not kinds.isdisjoint(FLOAT_OPS)


def save_optimized(options: ort.SessionOptions, model: ir.Model, path: Path) -> None:
    """Make the session that is loaded with `options` leave its optimized graph at `path`."""
    options.optimized_model_filepath = str(path)
    # With a side file the graph stays small, but the runtime copies each tensor whole to write
    # it. Without one it keeps references to external data, which suits a huge table.
    if all(tensor.nbytes < _HUGE_TENSOR_BYTES for _, tensor in storage.initializers(model)):
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", f"{path.name}.data"
        )


def read_kernels(model: ir.Model, optimized: Path | None) -> Kernels:
    """The kernels of `model`. `optimized` may be None unless it `depends_on_optimizer`."""
    if model.functions:
        model = InlinePass()(model.clone()).model
    layers = weighted_layers(model)
    fused: dict[ir.Node, Kernel] = {}
    executed = model
    if optimized is not None:
        executed = ir.serde.deserialize_model(onnx.ModelProto.FromString(optimized.read_bytes()))
        fused = _match(layers, weighted_layers(executed))
    return Kernels(
        tuple((layer, fused.get(layer.node) or _as_written(layer)) for layer in layers),
        _has_dynamic_scales(executed),
    )


def _as_written(layer: Layer) -> Kernel:
    if layer.node.op_type in INTEGER_OPS:
        return "integer"
    if layer.node.op_type in WEIGHT_ONLY_OPS:
        return "weight_only"
    return "simulated" if layer.origin.quantized else "float"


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
            kernels[layer.node] = _as_written(layer if kernel.node.op_type in FLOAT_OPS else kernel)
        executed = unmatched
    return kernels


def _has_dynamic_scales(model: ir.Model) -> bool:
    constants = constant_origins(model)
    return any(
        node.op_type.startswith("DynamicQuantize")
        or (node.op_type == "QuantizeLinear" and operand(node, 1) not in constants)
        for node in model.graph.all_nodes()
    )
