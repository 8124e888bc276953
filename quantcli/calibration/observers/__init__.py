"""Observers choose the range that an activation's grid spans."""

from collections.abc import Callable

from quantcli.calibration.observers import entropy, extremes, mse, percentile
from quantcli.calibration.observers.observation import Observation
from quantcli.calibration.plan import Span

OBSERVERS: dict[str, Callable[[Observation], Span]] = {
    "abs_max": extremes.abs_max,
    "min_max": extremes.min_max,
    "avg": extremes.avg,
    "percentile": percentile.percentile,
    "entropy": entropy.entropy,
    "mse": mse.mse,
    "auto": mse.cautious_mse,
}
