"""What an allocation has to keep to, and what it should seek within that."""

from collections.abc import Callable
from dataclasses import dataclass, field

from quantcli.config.gates import Gates
from quantcli.config.schema import Config
from quantcli.evaluate.gates import limits_drift
from quantcli.quantize.allocate.regions import Region
from quantcli.targets.scheme import W4, W8, W8_SPLIT, Scheme

# With any of these keys, the scheme is the user's.
_SCHEME_KEYS = ("bits", "observer", "threshold", "mode", "activation_dtype", "activation_scales")
# At this price of harm, time and size only decide between equals.
MOST_EXACT = 1000.0


@dataclass(frozen=True)
class Budget:
    """Within its limits, the assignment with the least sum of time, size and priced harm is taken.

    Each of the three counts as a share of what it is at the start.
    """

    # Trial models are measured against these.
    gates: Gates = field(default_factory=Gates)
    # Which of its other schemes a region may get.
    allows: Callable[[Region, Scheme], bool] = lambda *_: True
    # If not, no region keeps static scales for its activations, unless it has no other scheme.
    trusts_ranges: bool = True
    harm_price: float = 0.0
    # The harm has to fall to this share, or as far as it can.
    harm_share: float | None = None
    # By what share the estimate of time may grow.
    spare_time: float | None = None
    # Between about equal times, a float kernel is taken and not the scheme of the start.
    prefers_float: bool = False
    # A region that the start has taken off the config's scheme does not go back to it.
    keeps_changes: bool = False
    # It opens so few regions that most of the harm is not measured.
    is_partial: bool = False
    # Harms are measured in about so many passes over the calibration data.
    # More give steadier choices from longer runs.
    passes: float = 0.0

    @property
    def seeks_accuracy(self) -> bool:
        return self.harm_price > 0


def is_narrower(region: Region, scheme: Scheme) -> bool:
    return scheme.split or scheme.weight_bits < region.scheme.weight_bits


def mixes_widths(config: Config) -> bool:
    searches = config.effort == "balanced" or config.tune.enabled
    return config.bits.are_4_bit_weights and config.mixed_widths and searches


def names_width(config: Config) -> bool:
    return "weights" in config.bits.model_fields_set


def has_aim(config: Config) -> bool:
    """Whether the config leaves the schemes to quantcli."""
    if config.float_layers is not None:
        return config.float_layers
    return config.effort == "balanced" and config.model_fields_set.isdisjoint(_SCHEME_KEYS)


def for_widths(size_ratio: float) -> Budget:
    """The best mix of 4 and 8 bits that has this size."""
    return Budget(Gates(max_size_ratio=size_ratio), _mixes, harm_price=MOST_EXACT, passes=2)


def _mixes(region: Region, scheme: Scheme) -> bool:
    return scheme == W8_SPLIT or (region.scheme == W4 and scheme == W8)


def for_gates(config: Config, narrows: bool = False) -> Budget:
    """That of `--tune`. Only if it `narrows` may weights get fewer bits than the config's."""

    def allows(region: Region, scheme: Scheme) -> bool:
        if mixes_widths(config) and _mixes(region, scheme):
            return True
        if not config.mixed_widths and _mixes(region, scheme):
            return False
        return narrows or not is_narrower(region, scheme)

    if limits_drift(config.gates):
        return Budget(config.gates, allows, passes=6)
    if fills_size(config):
        return Budget(config.gates, allows, harm_price=MOST_EXACT, passes=2)
    return Budget(config.gates, allows)


def fills_size(config: Config) -> bool:
    """Whether `--tune` is to make the most accurate model that fits."""
    gates = config.gates
    return config.tune.enabled and gates.max_size_ratio is not None and not limits_drift(gates)
