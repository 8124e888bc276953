"""What an observer is given, and those that look only at the largest values."""

from dataclasses import dataclass

import numpy as np

from quantcli.config.quantization import Observer
from quantcli.numerics.arrays import Span
from quantcli.numerics.statistics import Histogram


@dataclass(frozen=True)
class Observation:
    """A tensor's values, and the grid that is to hold them."""

    histogram: Histogram
    bits: int
    # The zero point is fixed, so a grid that holds negative values is symmetric.
    symmetric: bool
    options: Observer


def min_max(seen: Observation) -> Span:
    return seen.histogram.low, seen.histogram.high


def abs_max(seen: Observation) -> Span:
    """The largest magnitude, on both sides of zero."""
    peak = max(-seen.histogram.low, seen.histogram.high)
    return -peak, peak


def avg(seen: Observation) -> Span:
    """The observed range, cut at the mean of each sample's largest magnitude."""
    histogram = seen.histogram
    peak = histogram.peak_sum / max(histogram.samples, 1)
    return max(histogram.low, -peak), min(histogram.high, peak)


def percentile(seen: Observation) -> Span:
    """The observed range, cut at a percentile of the non-zero magnitudes.

    Zeros are not counted, so a very sparse tensor is not erased.
    """
    histogram = seen.histogram
    values, counts = histogram.occupied()
    if not len(values):
        return 0.0, 0.0
    share = seen.options.percentile / 100
    limit = float(np.quantile(np.abs(values), share, weights=counts, method="inverted_cdf"))
    limit += histogram.width
    return max(histogram.low, -limit), min(histogram.high, limit)
