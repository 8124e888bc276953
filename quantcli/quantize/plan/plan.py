"""Which tensors and weights are quantized, and how. A plan holds no measured number."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from quantcli.config.quantization import Observer
from quantcli.evaluate.tasks.task import Usage
from quantcli.graph.activations import Demand
from quantcli.graph.layers.layer import Layer
from quantcli.numerics.arithmetic import IntType
from quantcli.numerics.arrays import UNBOUNDED, Span
from quantcli.quantize.embedding.record import Skipped
from quantcli.quantize.embedding.table import Table
from quantcli.quantize.record import FloatRecord
from quantcli.quantize.settings import NodeSettings
from quantcli.targets.scheme import Scheme
from quantcli.targets.target import Bias, Target

PER_CHANNEL_OPSET, _OTHER_WIDTHS_OPSET = 13, 21


@dataclass(frozen=True)
class ActivationFormat:
    """The settings that decide an activation's quantization parameters.

    Only a `static` tensor has them in the model. Methods may rescale the channels of the others.
    """

    bits: int
    dtype: str
    observer: Observer
    threshold: float | None
    kind: Literal["static", "dynamic", "float"] = "static"


@dataclass(frozen=True)
class WeightFormat:
    """The settings that decide a weight's quantization parameters."""

    type: IntType
    per_channel: bool
    block_size: int | None
    pair_bound: int | None


@dataclass(frozen=True)
class Quantizer:
    """One activation quantizer.

    A quantizer `at_source` follows its producer directly, so that every reader sees quantized
    values; any other stands only in front of the planned layers and operators that read it.
    """

    tensor: str
    format: ActivationFormat
    at_source: bool
    # The channel axis, if every planned neighbour agrees on one.
    axis: int | None
    # The limits of an absorbed Relu or Clip, which the grid has to stay within.
    clamp: Span = UNBOUNDED
    demand: Demand = field(default_factory=Demand)
    # How many nodes it takes to scale its channels, and to shift them as well.
    nodes_to_scale: int = 1
    nodes_to_shift: int = 2
    # The span that it must have, whatever is observed.
    fixed: Span | None = None

    @property
    def useful(self) -> Span:
        return self.demand.useful

    @property
    def is_static(self) -> bool:
        return self.format.kind == "static"


@dataclass(frozen=True)
class LayerPlan:
    """A layer to quantize."""

    layer: Layer
    scheme: Scheme
    weights: WeightFormat
    entry: Quantizer | None
    output: Quantizer | None
    dynamic: bool
    # The target is expected to run it on an integer kernel, with static scales.
    fuses: bool
    bias: Bias
    # Other layers read the same weight, so changing it for this one would store it twice.
    shared: bool
    # The runtime decodes the weight when it loads the model, and then has a float layer.
    at_load: bool
    # Methods may give it a bias. Where nodes are dear, a new one costs more than it gains.
    takes_bias: bool = True
    # A 1 x 1 Conv that is written as a MatMul over its pixels, and so has a float output.
    as_matmul: bool = False
    # Its only other reader is a twin, which takes its solution.
    leads: bool = False
    twin_of: "LayerPlan | None" = None

    @property
    def input(self) -> Quantizer | None:
        """The `entry`, unless the input is float or scaled at run time."""
        return self.entry if self.entry and self.entry.is_static else None

    @property
    def is_among_4_bit_weights(self) -> bool:
        """Whether it has 4-bit weights and float activations, or is among such layers."""
        return self.entry is not None and self.entry.format.kind == "float"

    @property
    def is_observed(self) -> bool:
        return self.layer.is_plain or self.input is not None

    @property
    def is_adaptable(self) -> bool:
        return self.layer.is_plain and (self.leads or not self.shared)


@dataclass(frozen=True)
class OperatorPlan:
    """An operator without weights that runs on integers. Inputs are keyed by position."""

    name: str
    op_type: str
    inputs: dict[int, Quantizer]
    output: Quantizer | None
    # Scaling a channel of every input scales that channel of the output alike.
    keeps_channels: bool
    joins_channels: bool


@dataclass(frozen=True)
class TablePlan:
    """A table to compress. `static_heads` has the input of each head whose range is observed."""

    table: Table
    settings: NodeSettings
    static_heads: dict[str, str]
    # For a table that is split, or that the choice of widths may split, its head's input.
    hidden: str | None = None

    @property
    def key(self) -> Hashable:
        return self.table.name, self.settings, *self.static_heads


@dataclass(frozen=True)
class Plan:
    """Everything is in graph order."""

    target: Target
    tables: tuple[TablePlan, ...]
    skipped_tables: tuple[Skipped, ...]
    layers: tuple[LayerPlan, ...] = ()
    operators: tuple[OperatorPlan, ...] = ()
    quantizers: tuple[Quantizer, ...] = ()
    # Sets of quantizers that must have the same parameters.
    ties: tuple[tuple[Quantizer, ...], ...] = ()
    left_in_float: tuple[FloatRecord, ...] = ()
    usage: Usage = field(default_factory=Usage)

    @property
    def key(self) -> Hashable:
        """Equal for plans of one model that give the same solution."""
        layers = (
            (x.layer.label, x.weights, x.entry, x.output, x.dynamic, x.at_load) for x in self.layers
        )
        return *layers, *(x.name for x in self.operators), *(x.key for x in self.tables)

    @property
    def is_mixed_width(self) -> bool:
        """Whether it has blocks, or any width but 8 bits that is not decoded at load."""
        widths = {x.format.bits for x in self.quantizers if x.is_static}
        widths |= {x.weights.type.bits for x in self.layers if not x.at_load}
        return bool(widths - {8}) or any(planned.weights.block_size for planned in self.layers)

    @property
    def opset(self) -> int:
        """The oldest opset that can express it."""
        return _OTHER_WIDTHS_OPSET if self.is_mixed_width else PER_CHANNEL_OPSET

    @property
    def twins(self) -> dict[Quantizer, Quantizer]:
        """The input of each twin, with its leader's."""
        pairs = ((x.entry, x.twin_of.entry) for x in self.layers if x.twin_of)
        return {own: leading for own, leading in pairs if own and leading}

    @property
    def read_on_integers(self) -> set[Quantizer | None]:
        operands = (x for operator in self.operators for x in operator.inputs.values())
        return {*(planned.input for planned in self.layers), *operands}

    def readers(self) -> dict[Quantizer, list[LayerPlan]]:
        found: dict[Quantizer, list[LayerPlan]] = {quantizer: [] for quantizer in self.quantizers}
        for planned in self.layers:
            if planned.entry is not None:
                found[planned.entry].append(planned)
        return found
