"""`row` and `block`: evenly spaced levels, with a scale for each row or for every few values."""

from collections.abc import Iterator

from quantcli.quantize.embedding.codecs.scaled import column_choices, evenly, within_budget
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.survey import Survey

_SMALLEST, _LARGEST = 16, 256


def fit(table: Survey) -> Iterator[Coding]:
    """Blocks of `block_size`, or else the smallest that divide a row and keep to the budget."""
    for standardised in column_choices(table):
        options = [evenly("block", table, size, standardised) for size in sizes(table)]
        yield next((coding for coding in options if within_budget(coding, table)), options[-1])


def sizes(table: Survey) -> list[int]:
    if table.block_size is not None:
        return [min(table.block_size, table.width)]
    divisors = range(_SMALLEST, min(table.width, _LARGEST + 1))
    return [size for size in divisors if table.width % size == 0] + [table.width]


def fit_rows(table: Survey) -> Iterator[Coding]:
    for standardised in column_choices(table):
        yield evenly("block" if table.flat else "row", table, table.width, standardised)
