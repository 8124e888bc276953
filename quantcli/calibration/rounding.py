"""Choosing a weight's scales and codes. Matrices are [G, K, N], with one scale for each (G, N)."""

from dataclasses import dataclass

import numpy as np

from quantcli.calibration.plan import WeightScheme
from quantcli.core.arithmetic import quantize, usable_scale
from quantcli.core.samples import Array

_BLOCK = 64
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
_DAMPING = 0.01
_SCARCITY = 0.1


@dataclass(frozen=True)
class WeightGrid:
    """`scale` and `zero_point` are [G, blocks, N]; without a block size there is one block."""

    scale: Array
    zero_point: Array
    scheme: WeightScheme
    partners: Array | None

    def per_row(self, values: Array, depth: int) -> Array:
        """`scale` or `zero_point` in a shape that broadcasts over the matrix."""
        size = self.scheme.block_size
        return values if size is None else np.repeat(values, size, axis=1)[:, :depth]

    def decode(self, codes: Array) -> Array:
        values = codes.astype(np.float32)
        if not self.scheme.type.signed:
            values -= self.per_row(self.zero_point, codes.shape[1])
        values *= self.per_row(self.scale, codes.shape[1])
        return values


def choose_grid(
    matrix: Array, scheme: WeightScheme, partners: Array | None, least_scale: Array | None = None
) -> WeightGrid:
    """The finest grid that holds `matrix` within the pair bound."""
    if scheme.pair_bound is None:
        partners = None
    if scheme.block_size is not None:
        return WeightGrid(*_block_grid(matrix, scheme, scheme.block_size), scheme, None)
    scale = np.maximum(matrix.max(1), -matrix.min(1)) / scheme.type.high
    if partners is not None and scheme.pair_bound is not None:
        first = np.flatnonzero(partners > np.arange(len(partners)))
        sums = matrix[:, first]
        sums += matrix[:, partners[first]]
        scale = np.maximum(scale, np.abs(sums, out=sums).max(1, initial=0) / scheme.pair_bound)
    if least_scale is not None:
        scale = np.maximum(scale, least_scale)
    if not scheme.per_channel:
        scale = np.full_like(scale, scale.max())
    scale = usable_scale(scale)[:, None]
    return WeightGrid(scale, np.zeros(scale.shape, scheme.type.container), scheme, partners)


def _block_grid(matrix: Array, scheme: WeightScheme, size: int) -> tuple[Array, Array]:
    """For each block, the range that loses least, out of a few that clip more and more."""
    type_, (groups, depth, width) = scheme.type, matrix.shape
    blocks = np.pad(matrix, ((0, 0), (0, -depth % size), (0, 0))).reshape(groups, -1, size, width)
    low, high = (f(blocks, 2, keepdims=True, initial=0) for f in (np.min, np.max))
    span = np.maximum(high, -low) / type_.high if type_.signed else (high - low) / type_.high
    best = np.full(span.shape, np.inf), span, np.zeros_like(span)
    for shrink in _SHRINKS if type_.bits == 4 else _SHRINKS[:1]:
        scale = usable_scale(span * shrink)
        zero = np.zeros_like(scale)
        if not type_.signed:
            zero = np.clip(np.rint(-low * shrink / scale), 0, type_.high)
        error = (quantize(blocks, scale, zero, type_) - zero) * scale - blocks
        loss = np.einsum("gbkn,gbkn->gbn", error, error)[:, :, None]
        better = loss < best[0]
        best = (
            np.where(better, loss, best[0]),
            np.where(better, scale, best[1]),
            np.where(better, zero, best[2]),
        )
    return usable_scale(best[1][:, :, 0]), best[2][:, :, 0].astype(type_.container)


def round_to_nearest(matrix: Array, grid: WeightGrid) -> Array:
    """The nearest codes that keep the pair bound."""
    depth, bound = matrix.shape[1], grid.scheme.pair_bound
    scale, zero_point = grid.per_row(grid.scale, depth), grid.per_row(grid.zero_point, depth)
    codes = quantize(matrix, scale, zero_point, grid.scheme.type)
    if grid.partners is not None and bound is not None:
        first = np.flatnonzero(grid.partners > np.arange(depth))
        sums = codes[:, first].astype(np.int16) + codes[:, grid.partners[first]]
        if np.abs(sums).max(initial=0) > bound:  # both of a pair were rounded up
            codes[:, first] -= (sums - np.clip(sums, -bound, bound)).astype(codes.dtype)
    return codes


@dataclass(frozen=True)
class Feedback:
    """H = U D U^T, with U unit upper triangular, for the rows of H taken in `order`."""

    order: Array
    upper: Array


def factorise(rows: Array) -> Feedback:
    """Factorise the second moments of `rows` [G, R, K], which it overwrites."""
    groups, count, depth = rows.shape
    mean = rows.mean(1, keepdims=True)
    rows -= mean
    variance = np.einsum("grk,grk->gk", rows, rows) / count
    # The loudest inputs go first, while there are most others left to make up for their error.
    # Cholesky runs from the other end.
    backwards = np.argsort(variance.sum(0), kind="stable")
    rows, mean, variance = rows.take(backwards, 2), mean[..., backwards], variance[:, backwards]
    moments = np.stack([x.T @ x for x in rows]) if groups == 1 else rows.mT @ rows
    moments /= count
    # Few rows show correlations that are not there; shrink towards the diagonal to match.
    ridge = (_DAMPING + _SCARCITY * depth / count) * (variance + 0.1 * variance.mean(1)[:, None])
    ridge += 1e-4 * np.square(mean).mean(2) + 1e-20
    moments += mean.mT * mean
    moments[:, np.arange(depth), np.arange(depth)] += ridge
    lower = _cholesky(moments)
    lower /= lower.diagonal(axis1=1, axis2=2)[:, None].copy()
    return Feedback(backwards[::-1], lower[:, ::-1, ::-1])


def _cholesky(moments: Array) -> Array:
    if moments.shape[1] >= 1024:
        from scipy.linalg import lapack  # numpy works in float64, at twice the time and memory

        factors = [lapack.spotrf(m.T) for m in moments]
        if not any(failed for _, failed in factors):
            return np.stack([upper.T for upper, _ in factors])
    return np.linalg.cholesky(moments)


def round_with_feedback(matrix: Array, grid: WeightGrid, feedback: Feedback) -> Array:
    """Round one k at a time, and let the later ones make up for its error.

    This is GPTQ (Frantar et al. 2022) in the form of LDLQ (Chee et al. 2023), which needs no
    inverse: q_k = round(w_k + sum over j < k of U[j, k] (w_j - q_j)).
    """
    depth, type_, bound = matrix.shape[1], grid.scheme.type, grid.scheme.pair_bound or 0
    order = feedback.order
    errors = np.ascontiguousarray(matrix[:, order])  # holds w_k until k is rounded
    codes = np.empty(errors.shape, type_.container)
    position = np.argsort(order)
    earlier = range(depth) if grid.partners is None else position[grid.partners[order]].tolist()
    blocks = (order // (grid.scheme.block_size or depth)).tolist()
    low = -type_.high if type_.signed else 0
    zero_point = grid.zero_point.astype(np.float32)
    for start in range(0, depth, _BLOCK):
        stop = min(start + _BLOCK, depth)
        upper = np.ascontiguousarray(feedback.upper[:, :stop, start:stop]).mT
        wanted = errors[:, start:stop] + upper[:, :, :start] @ errors[:, :start]
        near = np.ascontiguousarray(upper[:, :, None, start:])
        for i, k in enumerate(range(start, stop)):
            scale = grid.scale[:, blocks[k]]
            q = (near[:, i, :, :i] @ errors[:, start:k])[:, 0]
            q += wanted[:, i]
            q /= scale
            np.rint(q, out=q)
            if earlier[k] < k:
                other = codes[:, earlier[k]].astype(np.float32)
                np.maximum(np.minimum(q, bound - other, out=q), -bound - other, out=q)
            if not type_.signed:
                q += zero_point[:, blocks[k]]
            codes[:, k] = np.maximum(np.minimum(q, type_.high, out=q), low, out=q)
            if not type_.signed:
                q -= zero_point[:, blocks[k]]
            q *= scale
            errors[:, k] -= q
    return codes[:, position]
