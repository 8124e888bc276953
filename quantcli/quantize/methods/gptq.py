"""Rounding weights one input at a time, so that the later ones make up for each error.

This is GPTQ (Frantar et al. 2022) in the form of LDLQ (Chee et al. 2023), which needs no inverse
of the Hessian H = X^T X: q_k = round(w_k + sum over j < k of U[j, k] (w_j - q_j)).
"""

from collections.abc import Iterable

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.numerics.hessian import Hessian
from quantcli.quantize.methods.method import Rounding
from quantcli.quantize.solve.weights import WeightQParams

_BLOCK = 64


class Gptq(Rounding):
    def importance(self, depth: int, hessians: Iterable[Hessian]) -> Array:
        """The part of an input's variance that those rounded after it cannot stand in for."""
        found = np.empty(depth, np.float32)
        for hessian in hessians:
            found[hessian.order] = np.square(hessian.lower.diagonal(axis1=1, axis2=2)).sum(0)
        return found

    def round(self, matrix: Array, qparams: WeightQParams, hessians: Iterable[Hessian]) -> Array:
        codes = np.empty(matrix.shape, qparams.format.type.container)
        for hessian in hessians:
            codes[:, hessian.order[::-1]] = _round(matrix, qparams, hessian)
        return codes


def _round(matrix: Array, qparams: WeightQParams, hessian: Hessian) -> Array:
    """The loudest inputs go first, while there are most others left to make up for their error."""
    order, type_, bound = hessian.order[::-1], qparams.format.type, qparams.format.pair_bound or 0
    depth, factor = len(order), hessian.lower[:, ::-1, ::-1]
    diagonal = factor.diagonal(axis1=1, axis2=2)[:, None]
    errors = np.ascontiguousarray(matrix[:, order])  # holds w_k until k is rounded
    codes = np.empty(errors.shape, type_.container)
    position = np.zeros(matrix.shape[1], int)
    position[order] = np.arange(depth)
    earlier = (
        range(depth) if qparams.partners is None else position[qparams.partners[order]].tolist()
    )
    blocks = (order // (qparams.format.block_size or matrix.shape[1])).tolist()
    low = -type_.high if type_.signed else 0
    zero_point = qparams.zero_point.astype(np.float32)
    for start in range(0, depth, _BLOCK):
        stop = min(start + _BLOCK, depth)
        upper = (factor[:, :stop, start:stop] / diagonal[..., start:stop]).mT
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
    return codes
