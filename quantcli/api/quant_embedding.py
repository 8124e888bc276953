"""`quant_embedding`: smaller embedding tables, with or without data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from quantcli.api.deliver import deliver
from quantcli.api.job import Job, PathLike, open_job
from quantcli.api.report import Result
from quantcli.config.matching import check_patterns
from quantcli.config.resolve import resolve
from quantcli.config.schema import Config
from quantcli.core.errors import ConfigError, DataError, ModelError
from quantcli.core.progress import step
from quantcli.core.samples import Batch
from quantcli.data.open import DataSource, check_data_keys, open_data
from quantcli.embedding.codecs import uses_block_size
from quantcli.embedding.compress import compress_tables
from quantcli.embedding.finder import decoder_nodes, find_tables, table_names
from quantcli.embedding.record import EmbeddingRecord, Skipped
from quantcli.embedding.reference import with_lookups_first
from quantcli.fusion.chance import is_random
from quantcli.fusion.inputs import made_up_batches
from quantcli.graph.prepare import prepare
from quantcli.graph.session import input_specs

_POOR_SQNR_DB, _POOR_COSINE = 10.0, 0.9
_REASONS_SHOWN = 3
_LEAN_FROM_BYTES = 128 << 20
_CHANCE = "The model draws random numbers, so part of the measured drift is chance."


def quant_embedding(
    model: PathLike,
    output: PathLike,
    *,
    data: DataSource | None = None,
    config: Config | Mapping[str, Any] | PathLike | None = None,
    keep_failed: bool = False,
    **settings: Any,
) -> Result:
    """Compress the embedding tables of `model` and write the result to `output`.

    With `data`, the model's drift is measured and can be gated. `settings` are config keys, and
    win over `config`. A failed gate is `result.passed == False`; bad input raises `InputError`.
    """
    resolved = resolve(config, "quant-embedding", **settings)
    check_data_keys(resolved, data)
    has_data, inputs = data is not None, (data, config)
    with open_job("quant-embedding", model, output, resolved, has_data, inputs=inputs) as job:
        with step("Looking for tables"):
            prepared = prepare(job.source.model)
            _check_request(job, prepared)
        batches = () if data is None else _open(job, data)
        if has_data:
            job = _with_lean_reference(job)
        compressed, record = compress_tables(prepared, resolved)
        return deliver(
            job,
            compressed,
            batches or _made_up(job, compressed),
            "data" if has_data else "generated",
            measure_drift=has_data,
            keep_failed=keep_failed,
            warnings=[
                *_lost_rows(record),
                *([_CHANCE] if has_data and is_random(prepared) else []),
            ],
            alerts=list(_poor_tables(record)),
            embedding=record,
        )


def _check_request(job: Job, model: ir.Model) -> None:
    """Refuse a model without tables, and settings that would change none of them."""
    tables, skipped = find_tables(model, job.config)
    if tables or skipped:
        check_patterns(job.config, table_names(model))
    if not tables:
        raise ModelError(f"{job.source.path} {_why_no_tables(model, skipped)}")
    blocked = [table for table in tables if table.settings.block_size is not None]
    if blocked and not any(map(uses_block_size, blocked)):
        table = blocked[0]
        tied = ", as it shares its weights with a head" if table.settings.codec == "auto" else ""
        raise ConfigError(
            f"block_size has no effect on {table.name!r} with codec {table.settings.codec}{tied}. "
            "Remove it, or set `codec: block`."
        )


def _why_no_tables(model: ir.Model, skipped: Sequence[Skipped]) -> str:
    if decoder_nodes(model):
        return "has its tables compressed already. Start from the float model."
    reasons = "; ".join(f"{left.name!r}: {left.reason}" for left in skipped[:_REASONS_SHOWN])
    more = f"; and {len(skipped) - _REASONS_SHOWN} more" if skipped[_REASONS_SHOWN:] else ""
    return (
        f"has no embedding table to quantize ({reasons or 'no Gather reads a float constant'}"
        f"{more}). Use `quantcli calibrate` for its other weights."
    )


def _open(job: Job, data: DataSource) -> Sequence[Batch]:
    config, inputs = job.config, input_specs(job.source.model)
    return open_data(data, inputs, config.data, max_samples=config.max_samples, seed=config.seed)


def _with_lean_reference(job: Job) -> Job:
    """Measure a large model's drift against an equal one whose tables can stay on disk."""
    if job.source.stored_bytes < _LEAN_FROM_BYTES:
        return job
    lean = with_lookups_first(prepare(job.source.model, fold=False), job.config)
    return job if lean is None else replace(job, source=replace(job.source, model=lean))


def _made_up(job: Job, compressed: ir.Model) -> Sequence[Batch]:
    """Something to run the result on. The float model is not loaded to find it."""
    try:
        return made_up_batches(compressed, job.config.seed, job.runtime)
    except (DataError, ModelError):
        return ()  # the report then says that the result has not been run


def _poor_tables(record: EmbeddingRecord) -> Iterator[str]:
    for table in record.tables:
        if table.sqnr_db < _POOR_SQNR_DB:
            yield (
                f"Table {table.name!r} keeps only {table.sqnr_db:.1f} dB. Try `codec: auto`, "
                "8 bits or a higher threshold, or exclude it."
            )


def _lost_rows(record: EmbeddingRecord) -> Iterator[str]:
    for table in record.tables:
        if table.worst_row_cosine < _POOR_COSINE and table.sqnr_db >= _POOR_SQNR_DB:
            place = "The block at" if table.kind == "pyramid_hash" else "Row"
            yield (
                f"{place} {table.worst_row} of {table.name!r} has a cosine of only "
                f"{table.worst_row_cosine:.2f} to its original. Try `codec: auto` at 8 bits, "
                "without a threshold."
            )
