"""Clipping a fixed share of the values."""

import numpy as np

from quantcli.calibration.observers.observation import Observation
from quantcli.calibration.plan import Span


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
