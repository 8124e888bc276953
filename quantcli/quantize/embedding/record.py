"""What was done to the embedding tables, as the report tells it."""

from typing import Literal

from quantcli.system.record import Record

Kind = Literal["lookup_table", "fused_embedding_seq_pool", "pyramid_hash"]
HeadForm = Literal["integer", "static_integer", "packed", "float"]


class ScalesRecord(Record):
    """The spread of the quantization steps, leaving out those of all-zero rows."""

    count: int
    min: float
    median: float
    max: float


class HeadRecord(Record):
    """An output layer that shares the table. A `float` one decodes it whole when loaded."""

    name: str
    form: HeadForm
    reason: str | None = None


class TableRecord(Record):
    """One compressed table. Errors are measured on all of it, against the unclipped original."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    lookups: tuple[str, ...]
    heads: tuple[HeadRecord, ...]
    codec: str
    bits: int
    wide_rows: int | None = None
    """How many rows of a split table have 8 bits."""
    block_size: int | None
    """How many values share a scale; missing where the table has no scales of its own."""
    standardised: bool
    """Whether columns were centred and brought to one spread first."""
    threshold: float | None
    clipped: float
    """The share of values beyond the threshold."""
    scales: ScalesRecord | None
    bytes_before: int
    bytes_after: int
    bits_per_weight: float
    """Scales and codebooks included."""
    sqnr_db: float
    worst_row: int
    worst_row_cosine: float
    """A flat pool has no rows: there these two are a block's first position and its cosine."""
    neighbour_recall: float | None
    """The share of each row's ten nearest rows, by cosine in a sample, that stay among them."""


class Skipped(Record):
    """A constant that is looked up, and was left as it is."""

    name: str
    shape: tuple[int, ...]
    reason: str


class EmbeddingRecord(Record):
    """Tables are in the order of their first lookup."""

    tables: tuple[TableRecord, ...]
    skipped: tuple[Skipped, ...]
