"""What a target is. The engine reads this data, and never asks which target it has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from quantcli.graph.edit import Editor, is_constant, is_op
from quantcli.graph.layers import Layer
from quantcli.numerics.arrays import Span
from quantcli.targets.scheme import SIMULATED, Kernel, NodeCost, Scheme, Variant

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
    # Its output is quantized too.
    gives_codes: bool = True
    # A final pass quantizes its constant inputs, so only computed floats get a quantizer.
    stores_constants: bool = False
    # The span that the target wants for its output, less one step at the top.
    fixed: Span | None = None
    # It stays in float if its inputs' ranges differ more times than this, or if its input's range
    # is wider than that.
    most_range_ratio: float | None = None
    most_range: float | None = None
    # Whether the kernel takes a node's attributes.
    accepts: Callable[[ir.Node], bool] = lambda _: True


# An input this much narrower than the widest would keep four of its eight bits.
CONCAT_RANGE_RATIO = 16


@dataclass(frozen=True)
class Client:
    """The options with which transformers.js loads a result, and what it adds to a file name."""

    dtype: str
    device: str
    suffix: str
    note: str = ""


@dataclass(frozen=True, eq=False)
class Target:
    """A runtime's schemes and their costs, its operators, and its final passes."""

    # Every scheme that a layer may have, with the kernel that then runs it.
    schemes: Mapping[Scheme, Kernel]
    # The layers with an integer kernel. Quantizing another's input would only add error.
    layers: Mapping[str, Output]
    operators: Mapping[str, Traits]
    # Where a plain matrix product has another kernel than other layers.
    dense_schemes: Mapping[Scheme, Kernel] = field(default_factory=dict)
    node_cost: NodeCost = field(default_factory=NodeCost)
    # For each value, what an operator costs after an integer layer and not after a float one.
    unfused_costs: Mapping[str, float] = field(default_factory=dict)
    # Its costs were measured on its own kernels, so layers may change scheme for speed alone.
    is_timed: bool = False
    # The methods that are not tried unless the config asks for them.
    unsuited_methods: tuple[str, ...] = ()
    # The least `mode` that it can run.
    mode: Literal["smart", "full"] = "smart"
    # The first is the default, and any other is refused.
    activation_dtypes: tuple[str, ...] = ("uint8", "int8", "auto")
    # Every zero point is 0.
    symmetric: bool = False
    # The limit on |w[2i] + w[2i + 1]| in an integer kernel.
    pair_bound: int | None = None
    # How a layer of this type and input takes its bias; None if no integer kernel is known to run.
    bias: Callable[[str, ir.Value, ir.Model], Bias] | None = None
    # A table is looked up as codes and then decoded, or read by onnxruntime's operators for blocks
    # where it can be. Or it is dequantized whole, or is one more constant.
    tables: Literal["decoder", "packed", "dequantized", "constant"] = "decoder"
    # The word in the name of the onnxruntime provider that runs it, if that is not the CPU's. On
    # the CPU its models then run as written, and are not timed.
    provider: str | None = None
    # Why its models are not timed, though they run on this CPU's kernels.
    untimed: str | None = None
    # If it has any, a config has to ask for one of these, which then takes this target's place.
    variants: Mapping[Variant, "Target"] = field(default_factory=dict)
    client: Client | None = None
    # What it cannot take of a prepared model, with the remedy.
    objection: Callable[[ir.Model], str | None] = lambda _: None
    # Why it is better off with a layer in float, given the layer's share of all stored numbers.
    skips: Callable[[Layer, float], str | None] = lambda *_: None
    # The least opset for its float model, and exact rewrites of that model.
    opset: int = 13
    # Fusion raises the opset no further, unless the config says so.
    max_opset: int | None = None
    # It fuses a Gelu by itself, so that one is no reason for a newer opset.
    spells_gelu: bool = False
    lowerings: tuple[Callable[[ir.Model], None], ...] = ()
    final_passes: tuple[FinalPass, ...] = ()
    # The rules of fusion that are applied to the quantized graph, after those.
    late_rules: tuple[str, ...] = ()

    @property
    def encodes_tables(self) -> bool:
        """With the codecs of `quant-embedding`."""
        return self.tables in ("decoder", "packed")

    def kernel(self, layer: Layer, scheme: Scheme) -> Kernel:
        if layer.is_dense and scheme in self.dense_schemes:
            return self.dense_schemes[scheme]
        return self.schemes.get(scheme, SIMULATED)

    def data_inputs(self, node: ir.Node) -> dict[int, ir.Value]:
        """The inputs that carry activations, by position."""
        traits = self.operators[node.op_type]
        inputs = node.inputs if traits.variadic else node.inputs[:1]
        found = {index: value for index, value in enumerate(inputs) if value is not None}
        if traits.stores_constants:
            return {i: x for i, x in found.items() if x.dtype == _FLOAT and not is_constant(x)}
        return found

    def has_integer_form(self, node: ir.Node) -> bool:
        """Whether `node` can run between a DequantizeLinear and a QuantizeLinear."""
        if not is_op(node, *self.operators) or len(node.outputs) != 1:
            return False
        traits = self.operators[node.op_type]
        floats = node.outputs if traits.stores_constants else self.data_inputs(node).values()
        return traits.accepts(node) and all(value.dtype == _FLOAT for value in floats)
