"""What an observer is given."""

from dataclasses import dataclass

from quantcli.config.quantization import Observer
from quantcli.numerics.statistics import Histogram


@dataclass(frozen=True)
class Observation:
    """A tensor's values, and the grid that is to hold them."""

    histogram: Histogram
    bits: int
    # The zero point is fixed, so a grid that holds negative values is symmetric.
    symmetric: bool
    options: Observer
