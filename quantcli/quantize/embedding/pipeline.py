"""`quant-embedding`: the stages of `calibrate`, for tables alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantcli.config.matching import check_patterns
from quantcli.config.schema import Config
from quantcli.data.batches import Batches
from quantcli.evaluate.floor import floor_verdict
from quantcli.evaluate.gates import limits_drift
from quantcli.evaluate.job import Draft, Job
from quantcli.evaluate.record import Verdict
from quantcli.fusion.prepare import prepare
from quantcli.graph.edit import Editor, is_decoder, remove_unused
from quantcli.graph.opset import raise_opset
from quantcli.model.layout import WHOLE
from quantcli.quantize.embedding.codecs import uses_block_size
from quantcli.quantize.embedding.finder import find_tables, table_names
from quantcli.quantize.embedding.record import EmbeddingRecord, Skipped
from quantcli.quantize.embedding.table import Reader, Table
from quantcli.quantize.embedding.writer import MIN_OPSET, Writer
from quantcli.quantize.emit.graph import emit_tables
from quantcli.quantize.plan.plan import Plan
from quantcli.quantize.plan.planner import plan_tables
from quantcli.quantize.prepare.standard import LOOKUP, to_standard
from quantcli.quantize.settings import resolve_settings
from quantcli.quantize.solve.tables import solve_table
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import is_random
from quantcli.system.errors import ConfigError, ModelError
from quantcli.system.progress import step

_LEAST_SQNR_DB, _POOR_COSINE = 10.0, 0.9
_REASONS_SHOWN = 3
_LEAN_FROM_BYTES = 128 << 20
_CHANCE = "The model draws random numbers, so part of the measured drift is chance."


def compress(job: Job, batches: Sequence[Batch]) -> Draft:
    with step("Looking for tables"):
        model = raise_opset(to_standard(prepare(job.source.model), [LOOKUP]), MIN_OPSET)
        plan = plan_alone(model, job.config)
        _check_request(job, model, plan)
    solved = {planned.table.name: solve_table(planned) for planned in plan.tables}
    compressed = emit_tables(model, plan, solved, {})
    record = EmbeddingRecord(
        tables=tuple(x.record for x in solved.values()), skipped=plan.skipped_tables
    )
    return Draft(
        {WHOLE: compressed},
        batches,
        batches.origin if isinstance(batches, Batches) else "generated",
        verdicts=[] if limits_drift(job.config.gates) else [_table_floor(record)],
        warnings=[*_lost_rows(record), *([_CHANCE] if batches and is_random(model) else [])],
        sections={"embedding": record},
    )


def plan_alone(model: ir.Model, config: Config) -> Plan:
    tables, others = find_tables(model)
    settings = resolve_settings(config, model, tables, spare_heads=False)
    # Beside float layers, an integer head is slower than a float one on all but single tokens.
    asked = config.gates.min_integer_share or "decode_at_load" in config.model_fields_set
    tables = [replace(x, float_head=config.decode_at_load or not asked) for x in tables]
    planned, skipped = plan_tables(tables, settings, None)
    return Plan(settings.target, planned, (*skipped, *others))


def _check_request(job: Job, model: ir.Model, plan: Plan) -> None:
    """Refuse a model without tables, and settings that would change none of them."""
    if plan.tables or plan.skipped_tables:
        check_patterns(job.config, {"": table_names(model)})
    if not plan.tables:
        raise ModelError(f"{job.source.path} {_why_no_tables(model, plan.skipped_tables)}")
    blocked = [(x.table, x.settings.codec) for x in plan.tables if x.settings.block_size]
    if blocked and not any(uses_block_size(*each) for each in blocked):
        table, codec = blocked[0]
        tied = ", as it shares its weights with a head" if codec == "auto" else ""
        raise ConfigError(
            f"block_size has no effect on {table.name!r} with codec {codec}{tied}. "
            "Remove it, or set `codec: block`."
        )


def _why_no_tables(model: ir.Model, skipped: Sequence[Skipped]) -> str:
    if any(map(is_decoder, model.graph.all_nodes())):
        return "has its tables compressed already. Start from the float model."
    reasons = "; ".join(f"{left.name!r}: {left.reason}" for left in skipped[:_REASONS_SHOWN])
    more = f"; and {len(skipped) - _REASONS_SHOWN} more" if skipped[_REASONS_SHOWN:] else ""
    return (
        f"has no embedding table to quantize ({reasons or 'no Gather reads a float constant'}"
        f"{more}). Use `quantcli calibrate` for its other weights."
    )


def with_lean_reference(job: Job) -> Job:
    """Measure a large model's drift against an equal one whose tables can stay on disk."""
    if job.source.stored_bytes < _LEAN_FROM_BYTES:
        return job
    lean = with_lookups_first(prepare(job.source.model, fold=False))
    if lean is None:
        return job
    return replace(job, model=replace(job.model, graphs={WHOLE: replace(job.source, model=lean)}))


def _table_floor(record: EmbeddingRecord) -> Verdict:
    """Samples reach few of a table's rows, so the worst table is judged as a whole too."""
    worst = min(record.tables, key=lambda table: table.sqnr_db)
    return floor_verdict("table_sqnr_db", _LEAST_SQNR_DB, worst.sqnr_db, worst.name)


def _lost_rows(record: EmbeddingRecord) -> Iterator[str]:
    for table in record.tables:
        if table.worst_row_cosine < _POOR_COSINE:
            place = "The block at" if table.kind == "pyramid_hash" else "Row"
            yield (
                f"{place} {table.worst_row} of {table.name!r} has a cosine of only "
                f"{table.worst_row_cosine:.2f} to its original. Try `codec: auto` at 8 bits, "
                "without a threshold."
            )


def with_lookups_first(model: ir.Model) -> ir.Model | None:
    """An equal copy that casts and masks rows after their lookup; None if no table needs it.

    The runtime maps a table that is only looked up, but computes any other view of it whole.
    """
    model = model.clone()
    tables = [table for table in find_tables(model)[0] if _has_movable(table)]
    if not tables:
        return None
    editor = Editor(model)
    for table in tables:
        raw = editor.constant(table.tensor, table.name)
        for lookup, own_mask in zip(table.lookups, table.lookup_masks, strict=True):
            if not _is_movable(table, lookup):
                continue
            write, ids = Writer(editor, lookup.node), lookup.node.inputs[1]
            rows = write.cast(write.op("Gather", raw, ids), table.tensor.dtype, lookup.dtype)
            if (mask := table.mask if own_mask is None else own_mask) is not None:
                factors = np.expand_dims(mask, tuple(range(1, len(table.shape))))
                picked = write.op("Gather", factors.astype(lookup.dtype.numpy()), ids)
                rows = write.op("Mul", rows, picked)
            write.replace_anchor(rows)
    remove_unused(model)
    return model


def _has_movable(table: Table) -> bool:
    return any(_is_movable(table, lookup) for lookup in table.lookups)


def _is_movable(table: Table, lookup: Reader) -> bool:
    as_stored = table.axis == 0 and list(lookup.order) == sorted(lookup.order)
    return as_stored and (bool(lookup.masks) or lookup.dtype != table.tensor.dtype)
