"""`row`: evenly spaced levels, and a scale for each row."""

from collections.abc import Iterator

from quantcli.embedding.codecs.scaled import column_choices, evenly
from quantcli.embedding.coding import Coding
from quantcli.embedding.survey import Survey


def fit(table: Survey) -> Iterator[Coding]:
    """With the columns as they are, and standardised."""
    for standardised in column_choices(table):
        yield evenly("block" if table.flat else "row", table, table.width, standardised)
