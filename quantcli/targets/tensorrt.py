"""NVIDIA's TensorRT, with explicit quantization.

Only a layer's inputs are quantized. The builder moves each QuantizeLinear up, and fuses it with
what comes before.
"""

from collections.abc import Mapping

import onnx_ir as ir

from quantcli.graph import edit
from quantcli.graph.layers import Layer
from quantcli.targets.scheme import FLOAT, FLOAT_COST, INTEGER_COST, W4, W8, W8A8, Kernel
from quantcli.targets.target import Target

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Its int8 convolutions take channels in groups of 32.
_FEW_CHANNELS, _FEW_WEIGHTS = 16, 0.002


def _objection(model: ir.Model) -> str | None:
    for node in model.graph.all_nodes():
        if node.domain not in ("", "trt"):
            return (
                f"{node.name!r} is a {node.op_type} of {node.domain}, which TensorRT does not "
                "parse. Start from the model as it was before onnxruntime's optimizer."
            )
    return None


def _skips(layer: Layer, share: float) -> str | None:
    narrow = layer.op_type == "Conv" and layer.groups == 1 and min(layer.shape[:2]) <= _FEW_CHANNELS
    if narrow and share < _FEW_WEIGHTS:
        return "it has too few channels to fill TensorRT's int8 kernels"
    return None


def _quantize_skips(editor: edit.Editor, layers: Mapping[str, bool | None]) -> None:
    """With its other input in int8 too, a residual Add fuses into the Conv before it."""
    for add in [node for node in editor.model.graph.all_nodes() if edit.is_op(node, "Add")]:
        for index, skip in enumerate(add.inputs):
            other = add.inputs[1 - index]
            conv = other.producer() if other else None
            if skip is None or conv is None or conv.op_type != "Conv" or conv.name not in layers:
                continue
            readers = (x for x in skip.consumers() if x.graph is add.graph)
            quantizer = next((x for x in readers if edit.is_op(x, "QuantizeLinear")), None)
            if quantizer is not None:
                inputs = [quantizer.outputs[0], *quantizer.inputs[1:]]
                add.replace_input_with(
                    index, editor.before(add, "DequantizeLinear", inputs, f"{add.name}_skip")
                )
                break
    editor.model.graph.sort()


TENSORRT = Target(
    # No GPU was timed, so the costs only put the kernels in order.
    schemes={
        W8A8: Kernel("integer", INTEGER_COST),
        W8: Kernel("simulated", FLOAT_COST),
        W4: Kernel("packed", FLOAT_COST, block_sizes=(64, 128)),
        FLOAT: Kernel("float", FLOAT_COST),
    },
    layers=dict.fromkeys(_LAYERS, "never"),
    operators={},
    activation_dtypes=("int8", "auto"),
    symmetric=True,
    bias=lambda *_: "float",
    tables="dequantized",
    provider="tensorrt",
    objection=_objection,
    skips=_skips,
    final_passes=(_quantize_skips,),
)
