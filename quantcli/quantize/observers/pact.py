"""Learning a tensor's clipping value, alpha (PACT: Choi et al. 2018, arXiv 1805.06085).

Alpha descends on the output error of the layers that read the tensor. PACT's own gradient sees
only clipping, so the rounding term of LSQ (Esser et al. 2020) is added to pull alpha down.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantcli.config.quantization import Observer
from quantcli.numerics.arrays import Array, Span

_ROWS_PER_STEP = 256
_MOMENTUM, _SMOOTHING = 0.8, 0.99


@dataclass(frozen=True)
class Reader:
    """A layer as `rows[G, R, K] @ matrix[G, K, N]`."""

    rows: Array
    matrix: Array


def clipped_span(alpha: float, span: Span) -> Span:
    """What is left of the wrapped observer's `span`."""
    return max(span[0], -alpha), min(span[1], alpha)


def quantized(x: Array, alpha: float, span: Span, steps: int) -> tuple[Array, Array]:
    """`x` clipped and rounded, and its straight-through derivative with respect to alpha."""
    low, high = clipped_span(alpha, span)
    step = (high - low) / steps
    step_slope = ((low == -alpha) + (high == alpha)) / steps
    inside = np.clip(x, low, high)
    residue = np.rint(inside / step) - inside / step
    slope = residue * step_slope + np.sign(x) * (np.abs(inside) >= alpha)
    return inside + residue * step, slope


def loss_and_gradient(reader: Reader, alpha: float, span: Span, steps: int) -> tuple[float, float]:
    """The reader's output error relative to its output power, and the slope of that in alpha."""
    rounded, slope = quantized(reader.rows, alpha, span, steps)
    error = (rounded - reader.rows) @ reader.matrix
    power = float(np.square(reader.rows @ reader.matrix).sum()) or 1.0
    gradient = 2 * float((error * (slope @ reader.matrix)).sum())
    return float(np.square(error).sum()) / power, gradient / power


def learn_alpha(
    readers: Sequence[Reader], span: Span, steps: int, options: Observer, seed: int
) -> tuple[float, float]:
    """Alpha before and after. Adam on log alpha makes the rate independent of any scale."""
    reach = max(-span[0], span[1])
    before = options.init_value or reach
    if reach == 0:
        return before, before
    alpha, mean, square = min(before, reach), 0.0, 0.0
    rng = np.random.default_rng(seed)
    for done in range(options.steps):
        gradient = 2 * options.l2 * alpha
        for reader in readers:
            rows = reader.rows[:, rng.integers(reader.rows.shape[1], size=_ROWS_PER_STEP)]
            gradient += loss_and_gradient(Reader(rows, reader.matrix), alpha, span, steps)[1]
        mean += (1 - _MOMENTUM) * (gradient * alpha - mean)
        square += max(1 - _SMOOTHING, 1 / (done + 1)) * ((gradient * alpha) ** 2 - square)
        rate = options.learning_rate * (1 - done / options.steps)
        alpha = min(alpha * float(np.exp(-rate * mean / (np.sqrt(square) + 1e-30))), reach)
    return before, alpha
