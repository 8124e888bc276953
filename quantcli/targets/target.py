"""What a target is. The engine reads these fields, and never asks which target it has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from quantcli.graph.edit import Editor, attribute, is_constant, is_op
from quantcli.graph.layers import Layer
from quantcli.numerics.arrays import Span

_FLOAT = ir.DataType.FLOAT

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
    # The span that the target wants for its output, less one step at the top.
    fixed: Span | None = None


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
    # How a layer of this type and input takes its bias; None if no integer kernel is known to run.
    bias: Callable[[str, ir.Value, ir.Model], Bias] | None = None
    # What a config may ask for. Activations are also `float`, or `dynamic` in 8 bits.
    weight_bits: tuple[int, ...] = (4, 8, 16)
    activations: tuple[int | str, ...] = (4, 8, 16, "float", "dynamic")
    # The widths of activations that its integer kernels take.
    kernel_bits: tuple[int, ...] = (8,)
    # If it names any, a block must have one of these sizes, and divide its axis.
    block_sizes: tuple[int, ...] = ()
    # A table is looked up as codes and then decoded, dequantized whole, or one more constant.
    tables: Literal["decoder", "dequantized", "constant"] = "decoder"
    # Every operator runs on integers, so no node may be added; final passes quantize constants.
    all_integer: bool = False
    # Outlier channels may pass a quantizer in float.
    bypasses: bool = True
    # This machine's kernels say nothing about it, so models run as written, and are not timed.
    is_foreign: bool = False
    # For a foreign one, the word in the name of an onnxruntime provider that does run it.
    provider: str | None = None
    # What it cannot take of a prepared model, with the remedy.
    objection: Callable[[ir.Model], str | None] = lambda _: None
    # Why it is better off with a layer in float, given the layer's share of all stored numbers.
    skips: Callable[[Layer, float], str | None] = lambda *_: None
    # The least opset for its float model, and exact rewrites of that model.
    opset: int = 13
    lowerings: tuple[Callable[[ir.Model], None], ...] = ()
    # `--tune` may give a layer 16-bit weights and float activations.
    raises_to_wide: bool = True
    # Float layers among integer ones cost it little.
    mixes_float: bool = True
    # It folds a Cast and a Mul at load, but would run a DequantizeLinear on every call.
    decodes_at_load: bool = False
    final_passes: tuple[FinalPass, ...] = ()

    def data_inputs(self, node: ir.Node) -> dict[int, ir.Value]:
        """The inputs that carry activations, by position."""
        inputs = node.inputs if self.operators[node.op_type].variadic else node.inputs[:1]
        found = {index: value for index, value in enumerate(inputs) if value is not None}
        if not self.all_integer:
            return found
        return {i: x for i, x in found.items() if x.dtype == _FLOAT and not is_constant(x)}

    def has_integer_form(self, node: ir.Node) -> bool:
        """Whether `node` can run between a DequantizeLinear and a QuantizeLinear."""
        if not is_op(node, *self.operators) or len(node.outputs) != 1:
            return False
        if self.all_integer:
            return node.outputs[0].dtype == _FLOAT
        if node.op_type == "Resize" and (
            attribute(node, "mode", "nearest") != "nearest"
            or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        ):
            return False
        return all(value.dtype == _FLOAT for value in self.data_inputs(node).values())
