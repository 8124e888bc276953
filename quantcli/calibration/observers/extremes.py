"""Observers that look only at the largest values."""

from quantcli.calibration.observers.observation import Observation
from quantcli.calibration.plan import Span


def min_max(seen: Observation) -> Span:
    """The observed range."""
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
