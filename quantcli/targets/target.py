"""What a target is. The engine reads these fields, and never asks which target it has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from quantcli.graph.edit import Editor, attribute, is_op
from quantcli.graph.layers import Layer

# When a layer gives integers: `for_operators` is where an integer operator reads its result.
Output = Literal["always", "for_operators", "never"]
# `int32_before_add` is written, as zeros, even for a layer without a bias if an Add follows it.
Bias = Literal["float", "int32", "int32_before_add"]
# Edits the emitted graph. It is told, for each quantized layer by name, where it gives integers;
# None for a layer that is not meant for an integer kernel.
FinalPass = Callable[[Editor, Mapping[str, bool | None]], None]


@dataclass(frozen=True)
class Traits:
    """How an operator without weights behaves on integers."""

    # Worth quantizing between two layers; the others are quantized only on request.
    smart: bool = False
    # It only moves or picks values, so its output keeps its input's quantization parameters.
    passes_codes: bool = False
    # f(s x) = s f(x) for a positive scale s on each channel.
    keeps_channels: bool = False
    # Every input is data, not just the first.
    variadic: bool = False


@dataclass(frozen=True, eq=False)
class Target:
    """A runtime's operator table, its number formats and its final passes."""

    # The layers with an integer kernel. Quantizing another's input would only add error.
    layers: Mapping[str, Output]
    operators: Mapping[str, Traits]
    # The first is the default, and any other is refused.
    activation_dtypes: tuple[str, ...] = ("uint8", "int8", "auto")
    # Every zero point is 0.
    symmetric: bool = False
    # The limit on |w[2i] + w[2i + 1]| in an integer kernel.
    pair_bound: int | None = None
    # How a layer on an integer kernel takes its bias; None if that kernel is not known to be used.
    bias: Callable[[Layer, ir.Model], Bias] | None = None
    # It can read 16-bit weights.
    wide_weights: bool = True
    # Float layers among integer ones cost it little.
    mixes_float: bool = True
    # It folds a Cast and a Mul at load, but would run a DequantizeLinear on every call.
    decodes_at_load: bool = False
    final_passes: tuple[FinalPass, ...] = ()

    def data_inputs(self, node: ir.Node) -> dict[int, ir.Value]:
        """The inputs that carry activations, by position."""
        inputs = node.inputs if self.operators[node.op_type].variadic else node.inputs[:1]
        return {index: value for index, value in enumerate(inputs) if value is not None}

    def has_integer_form(self, node: ir.Node) -> bool:
        """Whether `node` can run between a DequantizeLinear and a QuantizeLinear."""
        if not is_op(node, *self.operators) or len(node.outputs) != 1:
            return False
        if node.op_type == "Resize" and (
            attribute(node, "mode", "nearest") != "nearest"
            or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        ):
            return False
        return all(value.dtype == ir.DataType.FLOAT for value in self.data_inputs(node).values())
