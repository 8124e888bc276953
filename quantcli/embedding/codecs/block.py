"""`block`: evenly spaced levels, and a scale for every few values of a row."""

from collections.abc import Iterator

from quantcli.embedding.codecs.scaled import column_choices, evenly, within_budget
from quantcli.embedding.coding import Coding
from quantcli.embedding.survey import Survey

_SMALLEST, _LARGEST = 16, 256


def fit(table: Survey) -> Iterator[Coding]:
    """Blocks of `block_size`, or else the smallest that divide a row and keep to the budget."""
    for standardised in column_choices(table):
        options = [evenly("block", table, size, standardised) for size in sizes(table)]
        yield next((coding for coding in options if within_budget(coding, table)), options[-1])


def sizes(table: Survey) -> list[int]:
    """The block sizes to consider, ascending."""
    if table.block_size is not None:
        return [min(table.block_size, table.width)]
    divisors = range(_SMALLEST, min(table.width, _LARGEST + 1))
    return [size for size in divisors if table.width % size == 0] + [table.width]
