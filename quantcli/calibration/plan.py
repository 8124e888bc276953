"""Which tensors and weights are quantized, and how. A plan holds no measured number."""

import math
from dataclasses import dataclass

from quantcli.calibration.layers import Layer
from quantcli.calibration.record import FloatRecord
from quantcli.config.calibration import Observer
from quantcli.core.arithmetic import IntType
from quantcli.core.targets import Target

Span = tuple[float, float]
UNBOUNDED: Span = (-math.inf, math.inf)


@dataclass(frozen=True)
class ActivationScheme:
    """The settings that decide an activation's grid."""

    bits: int
    dtype: str
    observer: Observer
    threshold: float | None


@dataclass(frozen=True)
class WeightScheme:
    """The settings that decide a weight's grid."""

    type: IntType
    per_channel: bool
    block_size: int | None
    pair_bound: int | None


@dataclass(frozen=True)
class Site:
    """One activation quantizer.

    A site `at_source` follows its producer directly, so that every reader sees quantized values;
    any other stands only in front of the planned layers and operators that read it.
    """

    tensor: str
    scheme: ActivationScheme
    at_source: bool
    # The channel axis, if every planned neighbour agrees on one.
    axis: int | None
    # The limits of an absorbed Relu or Clip, which the grid has to stay within.
    clamp: Span = UNBOUNDED
    # Beyond this span the tensor's reader is flat, so clipping costs nothing.
    useful: Span = UNBOUNDED


@dataclass(frozen=True)
class LayerPlan:
    """A layer to quantize. With no input site, its input is float or scaled at run time."""

    layer: Layer
    weights: WeightScheme
    input: Site | None
    output: Site | None
    dynamic: bool
    # The target is expected to run it on an integer kernel, with static scales.
    fuses: bool
    integer_bias: bool
    # Other layers read the same weight, so changing it for this one would store it twice.
    shared: bool

    @property
    def is_adaptable(self) -> bool:
        return self.layer.is_plain and not self.shared


@dataclass(frozen=True)
class OperatorPlan:
    """An operator without weights that runs on integers. Inputs are keyed by position."""

    name: str
    op_type: str
    inputs: dict[int, Site]
    output: Site | None
    # Scaling a channel of every input scales that channel of the output alike.
    keeps_channels: bool
    joins_channels: bool


@dataclass(frozen=True)
class Plan:
    """Everything is in graph order."""

    target: Target
    layers: tuple[LayerPlan, ...]
    operators: tuple[OperatorPlan, ...]
    sites: tuple[Site, ...]
    # Sets of sites that must have one grid.
    ties: tuple[tuple[Site, ...], ...]
    left_in_float: tuple[FloatRecord, ...]

    def readers(self) -> dict[Site, list[LayerPlan]]:
        """The layers that read each site."""
        found: dict[Site, list[LayerPlan]] = {site: [] for site in self.sites}
        for planned in self.layers:
            if planned.input is not None:
                found[planned.input].append(planned)
        return found
