"""Observers choose the range that an activation's grid spans."""

from collections.abc import Callable

from quantcli.numerics.arrays import Span
from quantcli.quantize.observers import entropy, extremes, mse
from quantcli.quantize.observers.extremes import Observation

OBSERVERS: dict[str, Callable[[Observation], Span]] = {
    "abs_max": extremes.abs_max,
    "min_max": extremes.min_max,
    "avg": extremes.avg,
    "percentile": extremes.percentile,
    "entropy": entropy.entropy,
    "mse": mse.mse,
    "auto": mse.cautious_mse,
}
