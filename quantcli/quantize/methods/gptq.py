"""Rounding weights one input at a time, so that the later ones make up for each error.

This is GPTQ (Frantar et al. 2022) in the form of LDLQ (Chee et al. 2023), which needs no inverse
of the Hessian H = X^T X: q_k = round(w_k + sum over j < k of U[j, k] (w_j - q_j)).
"""

from dataclasses import dataclass

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.quantize.methods.method import Problem, Rounding
from quantcli.quantize.solve.weights import WeightQParams
from quantcli.quantize.statistics.requests import Rows
from quantcli.quantize.transforms.transform import transformed_rows

_BLOCK = 64
_DAMPING = 0.01
_SCARCITY = 0.1


class Gptq(Rounding):
    def round(self, problem: Problem) -> Array:
        layer, transform, memo = problem.planned.layer, problem.transform, problem.memo
        key = Rows.of(problem.planned).key, layer.groups, transform and transform.key
        if key not in memo:
            memo.clear()
            memo[key] = _factorise(transformed_rows(layer, problem.rows, transform))
        return _round(problem.matrix, problem.qparams, memo[key])


@dataclass(frozen=True)
class Hessian:
    """H = U D U^T, with U unit upper triangular, for the rows of H taken in `order`."""

    order: Array
    upper: Array


def _factorise(rows: Array) -> Hessian:
    """Factorise the Hessian of `rows` [G, R, K], which it overwrites."""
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
    return Hessian(backwards[::-1], lower[:, ::-1, ::-1])


def _cholesky(moments: Array) -> Array:
    if moments.shape[1] >= 1024:
        from scipy.linalg import lapack  # numpy works in float64, at twice the time and memory

        factors = [lapack.spotrf(m.T) for m in moments]
        if not any(failed for _, failed in factors):
            return np.stack([upper.T for upper, _ in factors])
    return np.linalg.cholesky(moments)


def _round(matrix: Array, qparams: WeightQParams, hessian: Hessian) -> Array:
    depth, type_, bound = matrix.shape[1], qparams.scheme.type, qparams.scheme.pair_bound or 0
    order = hessian.order
    errors = np.ascontiguousarray(matrix[:, order])  # holds w_k until k is rounded
    codes = np.empty(errors.shape, type_.container)
    position = np.argsort(order)
    earlier = (
        range(depth) if qparams.partners is None else position[qparams.partners[order]].tolist()
    )
    blocks = (order // (qparams.scheme.block_size or depth)).tolist()
    low = -type_.high if type_.signed else 0
    zero_point = qparams.zero_point.astype(np.float32)
    for start in range(0, depth, _BLOCK):
        stop = min(start + _BLOCK, depth)
        upper = np.ascontiguousarray(hessian.upper[:, :stop, start:stop]).mT
        wanted = errors[:, start:stop] + upper[:, :, :start] @ errors[:, :start]
        near = np.ascontiguousarray(upper[:, :, None, start:])
        for i, k in enumerate(range(start, stop)):
            scale = qparams.scale[:, blocks[k]]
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
