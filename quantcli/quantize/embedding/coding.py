"""The one stored form that every codec fills in.

    value[r, c] = levels[code[r, c]] * scale[r, c // block] * gain[c] + share[r] * centre[c]

Every part but the codes is optional. A zero row has zero scales and a zero share.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.numerics.blocks import packed_nibbles

Encoder = Callable[[Array], tuple[Array, Array | None]]
FLOAT16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Encoded:
    """Some rows: int8 codes [rows, blocks, block], scales [rows, blocks] and shares [rows]."""

    codes: Array
    scales: Array | None
    shares: Array | None


@dataclass(frozen=True, eq=False)
class Coding:
    """A codec fitted to one table."""

    codec: str
    bits: int
    width: int
    block: int
    quantize: Encoder
    """From blocks, one to a row, to their codes and scales."""
    threshold: float | None = None
    scale_type: type[np.floating] | None = None
    levels: Array | None = None
    """The value of each code, negative codes counting from the end; by default the code itself."""
    gain: Array | None = None
    """One number, or one for each column."""
    centre: Array | None = None
    is_packed: bool = False
    """Whether its codes are laid out as MatMulNBits and GatherBlockQuantized read them."""

    @property
    def blocks(self) -> int:
        return -(-self.width // self.block)

    @property
    def stored_block(self) -> int:
        """The codes in a block, which at 4 bits has to fill whole bytes."""
        return self.block + self.block % (8 // self.bits)

    @property
    def layout(self) -> tuple[int, ...]:
        """The shape in which a row's levels broadcast against its scales."""
        return (self.blocks, self.stored_block) if self.blocks > 1 else (self.stored_block,)

    @property
    def integer_levels(self) -> bool:
        levels = self.levels
        return levels is None or np.array_equal(levels, np.clip(np.rint(levels), -128, 127))

    @property
    def suits_integer_head(self) -> bool:
        """Whether all else factors out of a product with a row, leaving a sum of integers."""
        return self.blocks == 1 and self.integer_levels

    @property
    def plain(self) -> bool:
        """Whether a cast and one product decode a row, which is the quickest there is."""
        return self.blocks == 1 and self.levels is None and self.centre is None

    def stored_levels(self) -> Array | None:
        """What each stored code stands for, or None if it is an int8 that stands for itself."""
        if self.bits == 8 or self.is_packed:
            return self.levels
        levels = np.roll(np.arange(-8, 8), 8) if self.levels is None else self.levels
        return levels.astype(np.int8 if self.integer_levels else np.float32)

    def stored_bytes(self, height: int) -> int:
        scale = 0 if self.scale_type is None else np.dtype(self.scale_type).itemsize
        row = self.blocks * (self.stored_block * self.bits // 8 + scale)
        row += 0 if self.centre is None else 2
        shared = (self.stored_levels(), self.gain, self.centre)
        return height * row + sum(part.nbytes for part in shared if part is not None)

    def encode(self, rows: Array) -> Encoded:
        blocks, shares = self.split(rows)
        codes, scales = self.quantize(blocks)
        shape = (len(rows), self.blocks)
        scales = None if scales is None else scales.reshape(shape)
        return Encoded(codes.reshape(*shape, -1), scales, shares)

    def split(self, rows: Array) -> tuple[Array, Array | None]:
        """The blocks that are left to quantize, and each row's share of the centre."""
        shares = None
        if self.threshold is not None:
            rows = np.clip(rows, -self.threshold, self.threshold)
        if self.centre is not None and self.gain is not None:
            direction = self.centre.astype(np.float64) / self.gain
            probe = direction / self.gain / (float(direction @ direction) or 1.0)
            shares = np.einsum("rc,c->r", rows, probe.astype(np.float32))
            shares = np.clip(shares, -FLOAT16_MAX, FLOAT16_MAX).astype(np.float16)
            rows = (rows - shares.astype(np.float32)[:, None] * self.centre) / self.gain
        if missing := self.blocks * self.stored_block - self.width:
            rows = np.pad(rows, ((0, 0), (0, missing)))
        return rows.reshape(-1, self.stored_block), shares

    def decode(self, encoded: Encoded) -> Array:
        """The float32 rows that the graph's decoder gives."""
        codes = encoded.codes
        values = codes.astype(np.float32) if self.levels is None else self.levels[codes]
        if encoded.scales is not None:
            values *= encoded.scales.astype(np.float32)[..., None]
        rows = values.reshape(len(codes), -1)[:, : self.width]
        if self.gain is not None:
            rows *= self.gain
        if encoded.shares is not None and self.centre is not None:
            rows += encoded.shares.astype(np.float32)[:, None] * self.centre
        return rows

    def pack(self, codes: Array) -> Array:
        """The codes as stored. At 4 bits, the second half of a row lies in the high nibbles."""
        if self.is_packed:  # unsigned, where the middle code stands for 0
            unsigned = codes.view(np.uint8) + np.uint8(1 << (self.bits - 1))
            return unsigned if self.bits == 8 else packed_nibbles(unsigned)
        if self.bits == 8:
            return codes
        nibbles = codes.view(np.uint8).reshape(len(codes), 2, -1) & 15
        return np.asarray(nibbles[:, 0] | nibbles[:, 1] << 4)
