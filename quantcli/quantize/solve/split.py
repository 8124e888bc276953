"""Finding the common rows of a tied table, and rounding the others to few levels for its head."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.graph import storage
from quantcli.numerics.arithmetic import IntType, usable_scale
from quantcli.numerics.arrays import Array
from quantcli.numerics.hessian import Hessian, factorise
from quantcli.numerics.products import product
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.split import LEVELS, Split
from quantcli.quantize.embedding.table import Table
from quantcli.quantize.methods.method import Rounding
from quantcli.quantize.plan.plan import WeightFormat
from quantcli.quantize.solve.weights import WeightQParams, round_to_nearest
from quantcli.system.progress import track

_COMMON_SHARE = 1 / 6
# The step that suits normal values of unit variance, and some coarser ones.
_STEPS, _HALF = (0.16, 0.18, 0.21, 0.26, 0.35, 0.6), len(LEVELS) // 2
_TOKENS, _TOKENS_AT_ONCE, _ROWS_AT_ONCE = 2048, 512, 4096
# Softer probabilities say more of the tokens that other text would have.
_TEMPERATURE = 1.15


class _Digit(IntType):
    @property
    def high(self) -> int:
        return len(LEVELS) - 1


_FORMAT = WeightFormat(_Digit(6, False), True, None, None)


@dataclass(frozen=True)
class Head:
    """Some of the inputs [R, width] that the table is multiplied by."""

    rows: Array
    rounding: Rounding | None
    threads: int


def split_table(table: Table, coding: Coding, head: Head) -> Split | None:
    """None if the data never reaches the head."""
    if len(head.rows) < 2 or not np.isfinite(head.rows.sum()):
        return None
    count = max(int(_COMMON_SHARE * table.height), 1)
    common = np.sort(np.argsort(-_likelihood(table, head), kind="stable")[:count])
    inputs = head.rows * (1 if coding.gain is None else coding.gain)
    hessian = factorise(inputs[None], np.arange(table.width), False, head.threads)
    codes, scales, shares = storage.ScratchFile(), [], []
    with codes.open() as file:
        for start in track(range(0, table.height, _ROWS_AT_ONCE), f"Splitting {table.name}"):
            rows = table.rows(slice(start, start + _ROWS_AT_ONCE))
            wide, rare = coding.encode(rows), ~np.isin(np.arange(len(rows)) + start, common)
            assert wide.scales is not None
            narrow = _narrowed(coding.split(rows[rare])[0], hessian, head.rounding, wide.scales)
            wide.codes[rare, 0], wide.scales[rare, 0] = narrow
            file.write(wide.codes.tobytes())
            scales.append(wide.scales[:, 0])
            shares += [] if wide.shares is None else [wide.shares]
    stored = storage.StoredTensor(codes.path, 0, ir.DataType.INT8, (table.height, table.width))
    return Split(common, stored, np.concatenate(scales), np.concatenate(shares) if shares else None)


def _likelihood(table: Table, head: Head) -> Array:
    """How probable the model finds each token, summed over the data."""
    tokens, total = head.rows[:: -(-len(head.rows) // _TOKENS)], np.zeros(table.height)
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        some = tokens[start : start + _TOKENS_AT_ONCE].T / np.float32(_TEMPERATURE)
        scores = np.empty((table.height, some.shape[1]), np.float32)
        for row in range(0, table.height, _ROWS_AT_ONCE):
            part = slice(row, row + _ROWS_AT_ONCE)
            scores[part] = product(table.rows(part)[None], some[None], head.threads)[0]
        scores -= scores.max(0)
        total += np.exp(scores, out=scores) @ (1 / scores.sum(0))
    return total


def _narrowed(
    rows: Array, hessian: Hessian, rounding: Rounding | None, like: Array
) -> tuple[Array, Array]:
    """Each value's level, and each row's scale in the type of `like`."""
    spread = np.sqrt(np.square(rows).mean(1, keepdims=True))
    units = rows / usable_scale(spread)
    errors = [
        np.square((np.floor(units / step).clip(-_HALF, _HALF - 1) + 0.5) * step - units).sum(1)
        for step in _STEPS
    ]
    scales = (spread[:, 0] * np.take(_STEPS, np.argmin(errors, 0)) / 2).astype(like.dtype)
    steps = usable_scale(2 * scales.astype(np.float32))[None, None]
    qparams = WeightQParams(steps, np.full(steps.shape, _HALF, np.uint8), _FORMAT, None)
    matrix = rows.T[None] - steps / 2  # the levels lie between the codes
    codes = (
        rounding.round(matrix, qparams, [hessian])
        if rounding
        else round_to_nearest(matrix, qparams)
    )
    return LEVELS[codes[0].T], scales
