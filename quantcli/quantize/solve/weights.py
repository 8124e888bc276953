"""Choosing a weight's scales and codes. Matrices are [G, K, N], with one scale for each (G, N)."""

from dataclasses import dataclass

import numpy as np

from quantcli.numerics.arithmetic import quantize, usable_scale
from quantcli.numerics.arrays import Array
from quantcli.numerics.blocks import block_qparams
from quantcli.quantize.plan.plan import WeightFormat


@dataclass(frozen=True)
class WeightQParams:
    """`scale` and `zero_point` are [G, blocks, N]; without a block size there is one block."""

    scale: Array
    zero_point: Array
    format: WeightFormat
    partners: Array | None

    def per_row(self, values: Array, depth: int) -> Array:
        """`scale` or `zero_point` in a shape that broadcasts over the matrix."""
        size = self.format.block_size
        return values if size is None else np.repeat(values, size, axis=1)[:, :depth]

    def decode(self, codes: Array) -> Array:
        values = codes.astype(np.float32)
        if not self.format.type.signed:
            values -= self.per_row(self.zero_point, codes.shape[1])
        values *= self.per_row(self.scale, codes.shape[1])
        return values


def weight_qparams(
    matrix: Array,
    format_: WeightFormat,
    partners: Array | None,
    least_scale: Array | None = None,
    importance: Array | None = None,
    threads: int = 1,
) -> WeightQParams:
    """The finest grid that holds `matrix` within the pair bound. Blocks may clip it."""
    if format_.pair_bound is None:
        partners = None
    if format_.block_size is not None:
        found = block_qparams(matrix, format_.type, format_.block_size, importance, threads)
        return WeightQParams(*found, format_, None)
    scale = np.maximum(matrix.max(1), -matrix.min(1)) / format_.type.high
    if partners is not None and format_.pair_bound is not None:
        first = np.flatnonzero(partners > np.arange(len(partners)))
        sums = matrix[:, first]
        sums += matrix[:, partners[first]]
        scale = np.maximum(scale, np.abs(sums, out=sums).max(1, initial=0) / format_.pair_bound)
    if least_scale is not None:
        scale = np.maximum(scale, least_scale)
    if not format_.per_channel:
        scale = np.full_like(scale, scale.max())
    scale = usable_scale(scale)[:, None]
    return WeightQParams(scale, np.zeros(scale.shape, format_.type.container), format_, partners)


def round_to_nearest(matrix: Array, qparams: WeightQParams) -> Array:
    """The nearest codes that keep the pair bound."""
    depth, bound = matrix.shape[1], qparams.format.pair_bound
    scale, zero_point = (
        qparams.per_row(qparams.scale, depth),
        qparams.per_row(qparams.zero_point, depth),
    )
    codes = quantize(matrix, scale, zero_point, qparams.format.type)
    if qparams.partners is not None and bound is not None:
        first = np.flatnonzero(qparams.partners > np.arange(depth))
        sums = codes[:, first].astype(np.int16) + codes[:, qparams.partners[first]]
        if np.abs(sums).max(initial=0) > bound:  # both of a pair were rounded up
            codes[:, first] -= (sums - np.clip(sums, -bound, bound)).astype(codes.dtype)
    return codes
