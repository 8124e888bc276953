"""What an allocation has to keep to, and what it should seek within that."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from quantcli.config.gates import Gates
from quantcli.config.schema import Config
from quantcli.evaluate.gates import limits_drift
from quantcli.quantize.allocate.regions import Region
from quantcli.targets.scheme import FLOAT_BITS, W4, W8, W8_SPLIT, Scheme

# Without gates, a model that is this good is not slowed down for more accuracy, and pays for no
# measuring of harms. A higher figure gives more exact models from longer runs; see `make bench`.
GOOD_DB = 30.0
# For a worse one, each 1% of time or size has to remove 1% of the harm, and time may grow by 3%.
# A higher price or limit gives more exact and slower models; `make bench` shows both.
_HARM_PRICE, _SPARE_TIME = 1.0, 0.03
# A small layer, such as a stem, has under this share of the average weights. A higher share takes
# in a transformer's layers, whose harms are slow to measure and too even to gain from.
_SMALL = 0.2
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
    # Limits that only estimates are held to: by what share the time may grow, and what share of
    # the weights may leave integer kernels.
    spare_time: float | None = None
    spare_integers: float | None = None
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


def has_float_layers(config: Config) -> bool:
    return config.effort == "balanced" if config.float_layers is None else config.float_layers


def for_float_layers(config: Config, share: float, db: float, average_weights: float) -> Budget:
    """For a model at `db`, of which this `share` of the weights may leave integer kernels.

    Depthwise layers may, since integers make them no faster. In a poor model, small layers may too.
    """

    def allows(region: Region, scheme: Scheme) -> bool:
        if region.table or scheme.activation_bits is not None or is_narrower(region, scheme):
            return False
        if names_width(config) and scheme.weight_bits not in (
            region.scheme.weight_bits,
            FLOAT_BITS,
        ):
            return False
        is_small = region.layer_weights < _SMALL * average_weights
        return region.layers[0].layer.is_depthwise or (is_small and db < GOOD_DB)

    gates = config.gates
    kept = Gates(max_size_ratio=gates.max_size_ratio, min_integer_share=gates.min_integer_share)
    budget = Budget(kept, allows, spare_time=0, spare_integers=share)
    if db >= GOOD_DB:
        return budget
    return replace(budget, harm_price=_HARM_PRICE, spare_time=_SPARE_TIME, passes=0.5)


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
