"""What the codecs with many scales share: the bit budget, column steps and the scale search."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.survey import Survey

# What scales and codebooks may add to each weight, in bits.
OVERHEAD_BITS = 0.6
# How far a column's step may be from the usual one.
_GAIN_RANGE = (1 / 32, 8.0)
_NARROW = 64


class Levels(Protocol):
    """The values that a code can stand for. The one furthest from zero is `-top`."""

    @property
    def top(self) -> float: ...

    def snap(self, x: Array) -> Array:
        """The nearest level."""

    def codes(self, x: Array) -> Array:
        """The int8 code of the nearest level."""


@dataclass(frozen=True)
class Even:
    """The integers from `-top` to `top - 1`."""

    top: float

    def snap(self, x: Array) -> Array:
        nearest: Array = np.rint(x)
        return nearest.clip(-self.top, self.top - 1, out=nearest)

    def codes(self, x: Array) -> Array:
        return self.snap(x).astype(np.int8)


def within_budget(coding: Coding, table: Survey) -> bool:
    """Whether everything stored comes to at most `OVERHEAD_BITS` more than the codes alone."""
    return 8 * coding.stored_bytes(table.height) <= (table.bits + OVERHEAD_BITS) * table.size


def evenly(codec: str, table: Survey, block: int, standardised: bool) -> Coding:
    """Evenly spaced levels, with a scale for every `block` values."""
    coding = Coding(
        codec, table.bits, table.width, block, lambda x: (x, None), table.threshold, np.float32
    )
    if standardised:
        usual = np.median(table.spread[table.spread > 0])
        gain = np.clip(table.spread / usual, *_GAIN_RANGE).astype(np.float32)
        coding = replace(coding, gain=gain, centre=table.mean.astype(np.float32))
    # float32 scales save the decoder a cast, and span any range; float16 ones save room.
    in_range = table.quietest >= 2.0**-12 and table.peak <= 2.0**10
    if in_range and (coding.blocks > 1 or not within_budget(coding, table)):
        coding = replace(coding, scale_type=np.float16)
    return with_levels(coding, Even(1 << (table.bits - 1)), table)


def column_choices(table: Survey) -> Iterator[bool]:
    """Whether to standardise columns: no, and then yes where that has a meaning."""
    yield False
    if not table.flat and table.spread.any() and 2.0**-40 < table.peak < 2.0**40:
        yield True


def with_levels(coding: Coding, levels: Levels, table: Survey) -> Coding:
    assert coding.scale_type is not None
    tries = stretches(coding) if table.thorough else ()
    return replace(coding, quantize=partial(_quantize, levels, tries, coding.scale_type))


def stretches(coding: Coding) -> tuple[float, ...]:
    """Where to try a block's largest value, relative to the furthest level. Above 1 clips it."""
    if coding.bits == 8:
        # Wide blocks average their rounding errors out, whatever the scale.
        return (1.0, 0.992, 0.984, 0.976, 0.968, 0.96) if coding.block <= _NARROW else ()
    if coding.block <= _NARROW:
        return (1.0, 0.82, 0.88, 0.94, 1.06, 1.12, 1.18)
    return (1.0, 0.8, 0.9, 1.1, 1.22, 1.36, 1.55, 1.8)


def best_scales(blocks: Array, levels: Levels, tries: tuple[float, ...]) -> Array:
    """For each block, the least-squares scale of the stretch that leaves the smallest error."""
    # A scale has the sign that sends the largest value to the side with the extra level.
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1)[:, 0]
    scales: Array = largest / np.float32(-levels.top)
    if not tries:
        return scales
    x = divided(blocks, scales)
    best, factors = np.zeros_like(scales), np.ones_like(scales)
    for stretch in tries:
        q = levels.snap(x * np.float32(stretch))
        xq, qq = np.einsum("bv,bv->b", x, q), np.einsum("bv,bv->b", q, q)
        factor = xq / np.maximum(qq, np.float32(1e-12))
        explained = xq * factor  # the error is |x|^2 less this
        factors = np.where(explained > best, factor, factors)
        best = np.maximum(best, explained)
    return np.asarray(scales * factors)


def divided(blocks: Array, scales: Array) -> Array:
    """Blocks in units of their scales; a zero scale belongs to a block of zeros."""
    return np.asarray(blocks / np.where(scales == 0, 1, scales).astype(np.float32)[:, None])


def _quantize(
    levels: Levels, tries: tuple[float, ...], scale_type: type[np.floating], blocks: Array
) -> tuple[Array, Array]:
    scales = best_scales(blocks, levels, tries).astype(scale_type)
    return levels.codes(divided(blocks, scales)), scales
