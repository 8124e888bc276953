"""A layer's Hessian, H = X^T X over its input rows, factorised for rounding and for fitting."""

from dataclasses import dataclass

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.numerics.products import lower_gram

# Few rows show correlations that are not there, so H is shrunk towards its diagonal: by this much,
# and by the second number for each input that there is a row for.
_DAMPING, _SCARCITY = 0.01, 0.25
# At 4 bits, rounding moves weights so far that a chance correlation does so many times more harm.
_COARSE = 3
# A wider layer is taken in parts, since H grows with the square of the width.
_WIDEST = 6144


@dataclass(frozen=True)
class Hessian:
    """H = L L^T for the inputs in `order`, the quietest first, as [G, K, K]."""

    order: Array
    lower: Array

    def solve(self, right: Array) -> Array:
        """H^-1 `right`, which is [G, K, N] in `order`."""
        from scipy.linalg import lapack

        if len(self.lower) > 16:
            return np.asarray(np.linalg.solve(self.lower @ self.lower.mT, right))
        pairs = zip(self.lower, right, strict=True)
        return np.stack([lapack.spotrs(lower.T, each)[0] for lower, each in pairs])


def parts(depth: int, partners: Array | None) -> list[Array]:
    """Sets of inputs that are narrow enough for one Hessian. Partners stay together."""
    inputs = np.arange(depth)
    part = (
        (inputs if partners is None else np.minimum(inputs, partners))
        * -(-depth // _WIDEST)
        // depth
    )
    return [inputs[part == number] for number in np.unique(part)]


def factorise(
    rows: Array, inputs: Array, centred: bool, threads: int, is_coarse: bool = False
) -> Hessian:
    """For some of the inputs of `rows` [G, R, K]. If `centred`, a bias takes care of the mean."""
    count = rows.shape[1]
    mean = rows.mean(1, keepdims=True)
    variance = np.maximum(np.einsum("grk,grk->gk", rows, rows) / count - mean[:, 0] ** 2, 0)
    order = inputs[np.argsort(variance[:, inputs].sum(0), kind="stable")]
    rows, mean, depth = rows.take(order, 2), mean[..., order], len(order)
    rows -= mean
    moments = lower_gram(rows, threads)
    moments /= count
    variance = moments.diagonal(axis1=1, axis2=2)
    scarcity = _SCARCITY * (_COARSE if is_coarse else 1) * depth / count
    ridge = (_DAMPING + scarcity) * (variance + 0.1 * variance.mean(1)[:, None])
    ridge += 1e-4 * np.square(mean).mean(2) + 1e-20
    if not centred:
        moments += mean.mT * mean
    moments[:, np.arange(depth), np.arange(depth)] += ridge
    return Hessian(order, _cholesky(moments))


def _cholesky(moments: Array) -> Array:
    if moments.shape[1] >= 256:
        from scipy.linalg import lapack  # numpy works in float64, at twice the time and memory

        factors = [lapack.spotrf(m.T) for m in moments]
        if not any(failed for _, failed in factors):
            return (
                factors[0][0].T[None] if len(factors) == 1 else np.stack([x.T for x, _ in factors])
            )
    return np.linalg.cholesky(moments)
