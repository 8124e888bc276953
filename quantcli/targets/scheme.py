"""How a layer or a table is stored and computed, and what a target runs that on."""

from dataclasses import dataclass
from typing import Literal

FLOAT_BITS = 32


@dataclass(frozen=True)
class Scheme:
    """The widths of weights and activations. Activations without a width stay in float."""

    weight_bits: int
    activation_bits: int | None = None
    # The activations' scales are computed on each run.
    dynamic: bool = False
    # The runtime turns the weights into floats once, when it loads the model.
    at_load: bool = False
    # Of a table that is also the output layer, only the likely rows have all the bits.
    split: bool = False

    @property
    def name(self) -> str:
        """Such as `w8a8`, `w4` or `w8 at load`."""
        if self.weight_bits == FLOAT_BITS:
            return "float"
        name = f"w{self.weight_bits}"
        if self.activation_bits is not None:
            name += f"a{self.activation_bits}"
        variants = {"dynamic": self.dynamic, "at load": self.at_load, "split": self.split}
        return " ".join([name, *(word for word, applies in variants.items() if applies)])

    @property
    def is_static(self) -> bool:
        """Whether its activations have scales that are stored in the model."""
        return self.activation_bits is not None and not self.dynamic

    @property
    def weights_alone(self) -> "Scheme":
        return Scheme(self.weight_bits, at_load=self.at_load)


FLOAT = Scheme(FLOAT_BITS)
W4, W8, W16 = Scheme(4), Scheme(8), Scheme(16)
W8A8, W8A16, W8A8_DYNAMIC = Scheme(8, 8), Scheme(8, 16), Scheme(8, 8, dynamic=True)
W8_AT_LOAD, W16_AT_LOAD = Scheme(8, at_load=True), Scheme(16, at_load=True)
W8_SPLIT = Scheme(8, split=True)


@dataclass(frozen=True)
class LayerCost:
    """A layer's time on one kernel. The unit is one 8-bit multiplication of a large Conv."""

    product: float
    depthwise_product: float
    # For each value that it writes.
    output: float
    # For fetching each weight, once a run. That is most of the time for a single token.
    weight: float
    # For each position of a convolution and each tap of its filter, whatever the channels. This is
    # most of the time of a stem, or of a layer with few channels.
    tap: float = 0
    # How many times dearer a depthwise product is where 16 does not divide the channels.
    unaligned: float = 1


@dataclass(frozen=True)
class NodeCost:
    """The time of the nodes between layers, in the same unit."""

    # For each value that is quantized or dequantized.
    conversion: float = 45
    # For each value that a float Mul or Add passes over. Infinite where none may be added.
    float_pass: float = 100
    # For each value that passes from an integer to a float convolution or back, in another layout.
    layout: float = 0
    # For each call of any node.
    call: float = 150_000


# `python -m benchmarks.costs` measures these and `NodeCost`. They lie between the figures of x86
# processors with VNNI and without it, and stand in for those of a target that has none of its own.
INTEGER_COST = LayerCost(product=1, depthwise_product=10, output=30, weight=7)
FLOAT_COST = LayerCost(product=3, depthwise_product=10, output=30, weight=20)


@dataclass(frozen=True)
class Kernel:
    """What a target makes of a scheme.

    `packed` multiplies float activations by weights that stay compressed. `simulated` dequantizes
    on every run, and then computes in float.
    """

    kind: Literal["integer", "packed", "at load", "simulated", "float"]
    # A config may ask for a kernel without a cost, but the allocator never chooses it.
    cost: LayerCost | None = None
    # If it names any, a block must have one of these sizes, and divide its axis.
    block_sizes: tuple[int, ...] = ()
    # The room that each block's scale takes in the file.
    scale_bytes: int = 4


SIMULATED = Kernel("simulated")


@dataclass(frozen=True)
class Variant:
    """What a config's top level asks for. Without a width, they stay floats."""

    weight_bits: int | None = None
    activation_bits: int | None = None
    is_float16: bool = False
