"""The embedding tables of a report."""

from quantcli.quantize.embedding.record import EmbeddingRecord, TableRecord
from quantcli.reports.blocks import Block, Cell, Note, Table, Tone, number, size

_BRIEF_TABLES, _BRIEF_SKIPPED = 4, 3
_HEAD_FORMS = {
    "integer": "multiplies by its codes on an integer kernel",
    "static_integer": "multiplies by its codes on an integer kernel, with a fixed input range",
    "packed": "multiplies by its packed codes",
    "float": "decodes all of it when the model is loaded",
}


def blocks(record: EmbeddingRecord) -> list[Block]:
    """How each table is stored and how close it stays, largest first; then what was left."""
    tables = sorted(record.tables, key=lambda table: -table.bytes_before)
    shown: list[Block] = []
    if tables:
        storage = ("Table", "Shape", "Codec", "Bits", "Before", "After")
        accuracy = ("Table", "SQNR", "Worst cos", "Neighbours", "Scales", "Clip at", "Clipped")
        shown += [
            Table("Embedding tables", storage, [_storage(t) for t in tables], _BRIEF_TABLES),
            Table("Table accuracy", accuracy, [_accuracy(t) for t in tables], _BRIEF_TABLES),
        ]
    for table in tables:
        for head in table.heads:
            reason = f": {head.reason}" if head.reason else ""
            text = f"{head.name} shares {table.name} and {_HEAD_FORMS[head.form]}{reason}."
            shown.append(Note(text, "warn" if head.form == "float" else "plain"))
    if record.skipped:
        rows = [(left.name, _shape(left.shape), left.reason) for left in record.skipped]
        shown.append(Table("Lookups left in float", ("Name", "Shape", "Why"), rows, _BRIEF_SKIPPED))
    return shown


def _shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _storage(table: TableRecord) -> list[str | Cell]:
    blocked = table.block_size is not None and table.codec != "row"
    return [
        table.name,
        _shape(table.shape),
        f"{table.codec}/{table.block_size}" if blocked else table.codec,
        number(table.bits_per_weight, ".2f"),
        size(table.bytes_before),
        size(table.bytes_after),
    ]


def _accuracy(table: TableRecord) -> list[str | Cell]:
    tone: Tone = "bad" if table.sqnr_db < 10 else "plain"
    scales = table.scales
    ends = () if scales is None else dict.fromkeys(f"{x:.0e}" for x in (scales.min, scales.max))
    return [
        table.name,
        Cell(f"{table.sqnr_db:.1f} dB", table.sqnr_db, tone),
        number(table.worst_row_cosine, ".4f"),
        number(table.neighbour_recall, ".1%"),
        "..".join(ends).replace("e-0", "e-") or "-",
        number(table.threshold, ".3g"),
        number(None if table.threshold is None else table.clipped, ".2%"),
    ]
