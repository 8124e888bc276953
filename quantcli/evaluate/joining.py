"""One record for a model, from those of its graphs."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from quantcli.evaluate.record import KernelRecord
from quantcli.model.model import Model
from quantcli.system.record import Record

R = TypeVar("R", bound=Record)


def joined(model: Model, records: Mapping[str, R | None]) -> R | None:
    """Lists follow each other, with the graph's file in each name, and maps of counts add up.

    A record's class says in `joined_fields` how its other fields combine.
    """
    given = {part: record for part, record in records.items() if record is not None}
    first = next(iter(given.values()), None)
    if first is None or not model.has_parts:
        return first
    update: dict[str, Any] = {}
    for field, value in first:
        values = {part: getattr(record, field) for part, record in given.items()}
        if isinstance(value, tuple):
            update[field] = tuple(
                _named(item, model.prefix(part)) for part, own in values.items() for item in own
            )
        elif isinstance(value, Record):
            update[field] = joined(model, values)
        elif isinstance(value, dict):
            update[field] = dict(sum(map(Counter, values.values()), Counter[str]()).most_common())
    return first.model_copy(update=update | type(first).joined_fields(list(given.values())))


def _named(item: Any, prefix: str) -> Any:
    key = next((key for key in ("name", "tensor", "node") if hasattr(item, key)), None)
    return item.model_copy(update={key: prefix + getattr(item, key)}) if key else item


def joined_kernels(model: Model, records: Mapping[str, KernelRecord | None]) -> KernelRecord | None:
    """None, unless those of every graph are known."""
    return joined(model, records) if all(records.values()) else None
