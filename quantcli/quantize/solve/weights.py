"""Choosing a weight's scales and codes. Matrices are [G, K, N], with one scale for each (G, N)."""

from dataclasses import dataclass

import numpy as np

from quantcli.numerics.arithmetic import quantize, usable_scale
from quantcli.numerics.arrays import Array
from quantcli.quantize.plan.plan import WeightScheme

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)


@dataclass(frozen=True)
class WeightQParams:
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


def weight_qparams(
    matrix: Array, scheme: WeightScheme, partners: Array | None, least_scale: Array | None = None
) -> WeightQParams:
    """The finest grid that holds `matrix` within the pair bound."""
    if scheme.pair_bound is None:
        partners = None
    if scheme.block_size is not None:
        return WeightQParams(*_block_qparams(matrix, scheme, scheme.block_size), scheme, None)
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
    return WeightQParams(scale, np.zeros(scale.shape, scheme.type.container), scheme, partners)


def _block_qparams(matrix: Array, scheme: WeightScheme, size: int) -> tuple[Array, Array]:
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


def round_to_nearest(matrix: Array, qparams: WeightQParams) -> Array:
    """The nearest codes that keep the pair bound."""
    depth, bound = matrix.shape[1], qparams.scheme.pair_bound
    scale, zero_point = (
        qparams.per_row(qparams.scale, depth),
        qparams.per_row(qparams.zero_point, depth),
    )
    codes = quantize(matrix, scale, zero_point, qparams.scheme.type)
    if qparams.partners is not None and bound is not None:
        first = np.flatnonzero(qparams.partners > np.arange(depth))
        sums = codes[:, first].astype(np.int16) + codes[:, qparams.partners[first]]
        if np.abs(sums).max(initial=0) > bound:  # both of a pair were rounded up
            codes[:, first] -= (sums - np.clip(sums, -bound, bound)).astype(codes.dtype)
    return codes
