"""The codecs. Each offers the codings it can fit to a table, and the most accurate one is used."""

from collections.abc import Callable, Iterable

import numpy as np

from quantcli.quantize.embedding.codecs import abs_max, block, codebook, log
from quantcli.quantize.embedding.codecs.scaled import within_budget
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.survey import Survey
from quantcli.quantize.embedding.table import Table

CODECS: dict[str, Callable[[Survey], Iterable[Coding]]] = {
    "row": block.fit_rows,
    "block": block.fit,
    "codebook": codebook.fit,
    "abs_max": abs_max.fit,
    "log": log.fit,
}
# At 8 bits a model no longer feels a quarter of a bit, but it does feel slower lookups.
_WORTH_SLOWER_LOOKUPS_DB = {8: 1.5, 4: 0.0}


def choose(codec: str, table: Survey) -> Coding:
    """The most accurate coding of the named codec, or for `auto` of all that keep to the budget."""
    names = _contenders(table) if codec == "auto" else [codec]
    offered = [coding for name in names for coding in CODECS[name](table)]
    if table.integer_head:
        offered = [coding for coding in offered if coding.suits_integer_head] or offered
    # The first is the plainest, and stands even where a narrow row or `block_size` costs more.
    plainest = offered[0].stored_bytes(table.height) * 1.01
    allowed = [
        coding
        for coding in offered
        if within_budget(coding, table) or coding.stored_bytes(table.height) <= plainest
    ]
    if table.tied:
        # Hidden states have huge channels where the table's columns barely vary. Table error
        # does not show that those columns need finer steps, but the head's output does.
        allowed = [coding for coding in allowed if coding.centre is not None] or allowed
    handicap = _WORTH_SLOWER_LOOKUPS_DB[table.bits]
    return min(allowed, key=lambda c: _error_db(c, table) + (0 if c.plain else handicap))


def uses_block_size(table: Table, codec: str) -> bool:
    """Whether a `block_size` in the table's settings has an effect."""
    if codec == "auto":
        return not table.integer_head
    return codec in ("block", "codebook") or (codec == "row" and table.flat)


def _contenders(table: Survey) -> list[str]:
    if table.block_size is not None and not table.integer_head:
        return ["block", "codebook"] if table.thorough else ["block"]
    if not table.thorough:
        return ["row"] if table.bits == 8 else ["row", "block"]
    return list(CODECS)


def _error_db(coding: Coding, table: Survey) -> float:
    """Pooled relative error plus the mean of each row's, so that quiet rows count too."""
    want = table.sample.astype(np.float64)
    noise = np.square(coding.decode(coding.encode(table.sample)) - want).sum(axis=1)
    signal = np.square(want).sum(axis=1)
    if not (live := signal > 0).any():
        return 0.0
    error = noise.sum() / signal.sum() + np.mean(noise[live] / signal[live])
    return float(10 * np.log10(error + 1e-20))
