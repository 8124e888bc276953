"""Searching a scale and a zero point for each block of a weight's inputs.

With levels l = clip(round(w / s)) and each input's importance d, the best scale for those levels is
sum(d w l) / sum(d l l), and it leaves the error sum(d w w) - sum(d w l)^2 / sum(d l l).
"""

import numpy as np

from quantcli.numerics.arithmetic import IntType, usable_scale
from quantcli.numerics.arrays import Array
from quantcli.system.threads import mapped

# The scales that are tried at 4 bits, relative to the one that clips nothing.
_SHRINKS = np.array([1.06, 1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.68], np.float32)
# So many values stay in the processor's cache. With fewer, threads would wait for each other.
_CHUNK_VALUES = 1 << 18


def block_qparams(
    matrix: Array, type_: IntType, size: int, importance: Array | None, threads: int = 1
) -> tuple[Array, Array]:
    """Scales and zero points [G, blocks, N] for `matrix` [G, K, N], with `importance` [K]."""
    groups, depth, width = matrix.shape
    blocks = np.pad(matrix, ((0, 0), (0, -depth % size), (0, 0))).reshape(-1, size, width)
    if type_.bits > 4:
        scale = usable_scale(np.abs(blocks).max(1) / type_.high).reshape(groups, -1, width)
        return scale, np.zeros(scale.shape, type_.container)
    weights = np.ones(depth, np.float32) if importance is None else importance / importance.max()
    weights = np.tile(np.pad(weights, (0, -depth % size)), groups).reshape(-1, 1, size)
    count = max(_CHUNK_VALUES // (size * width), 1)
    chunks = [slice(start, start + count) for start in range(0, len(blocks), count)]
    found = mapped(lambda x: _search(blocks[x], weights[x], type_), chunks, threads)
    scale, zero = (np.concatenate(x).reshape(groups, -1, width) for x in zip(*found, strict=True))
    return usable_scale(scale), zero.astype(type_.container)


def _search(blocks: Array, weights: Array, type_: IntType) -> tuple[Array, Array]:
    """`blocks` is [B, size, N] and `weights` [B, 1, size]."""
    peak, top = usable_scale(np.abs(blocks).max(1, keepdims=True)), np.float32(type_.high)
    x = np.ascontiguousarray(blocks / peak, np.float32)
    low, high = x.min(1, keepdims=True, initial=0), x.max(1, keepdims=True, initial=0)
    zeros = [np.zeros_like(low)]
    if not type_.signed:
        middle = -low / usable_scale(high - low) * top
        zeros = [np.floor(middle), np.minimum(np.floor(middle) + 1, top)]
    weighted, levels = x * weights.mT, np.empty_like(x)
    best, scale, zero_point = np.zeros_like(low), np.full_like(low, 1 / top), zeros[0]
    for zero in zeros:
        least, most = (zero - top, zero + top) if type_.signed else (-zero, top - zero)
        whole = usable_scale(np.maximum(low / np.minimum(least, -1), high / np.maximum(most, 1)))
        for shrink in _SHRINKS:
            np.rint(np.divide(x, whole * shrink, out=levels), out=levels)
            np.maximum(np.minimum(levels, most, out=levels), least, out=levels)
            along = np.einsum("bkn,bkn->bn", weighted, levels)[:, None]
            fitted = along / np.maximum(weights @ np.square(levels, out=levels), 1e-30)
            better = (explained := along * fitted) > best
            best = np.maximum(best, explained)
            scale, zero_point = np.where(better, fitted, scale), np.where(better, zero, zero_point)
    return scale * peak, zero_point


def packed_nibbles(codes: Array) -> Array:
    """Unsigned 4-bit codes, two to a byte along the last axis, with the first in the low bits."""
    wide = np.asarray(codes, np.uint8, order="C")
    if wide.shape[-1] % 2:
        wide = np.pad(wide, [*[(0, 0)] * (wide.ndim - 1), (0, 1)])
    return np.asarray(wide[..., ::2] | wide[..., 1::2] << 4)
