"""What can be read from a model without running it."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from quantcli.system.record import Record

Granularity = Literal["tensor", "channel", "block", "dynamic"]


class PortRecord(Record):
    """An input or output. A dimension is a size, a symbol or null."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None


class TensorRecord(Record):
    """A stored tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


class ObservedRecord(Record):
    """The values that reached a quantizer: `counts` are in equal bins over `span`."""

    sqnr_db: float
    grid: tuple[float, float]
    """The lowest and highest value that the quantizer can give."""
    clipped: float
    span: tuple[float, float]
    counts: tuple[int, ...]


class QuantizerRecord(Record):
    """How a tensor is quantized. Scales and zero points are null where they are not constant."""

    tensor: str
    dtype: str | None
    granularity: Granularity
    scale_min: float | None
    scale_max: float | None
    zero_point_min: int | None
    zero_point_max: int | None
    sqnr_db: float | None = None
    """This quantizer's own error: observed for an activation, from the step size for weights."""
    observed: ObservedRecord | None = None


class QuantizedLayerRecord(Record):
    """A weighted layer with quantized weights."""

    name: str
    op_type: str
    weight: QuantizerRecord | None
    input: QuantizerRecord | None
    sqnr_db: float | None = None
    """The errors of the two quantizers, added."""


class InspectionRecord(Record):
    """One model."""

    producer: str
    opsets: dict[str, int]
    inputs: tuple[PortRecord, ...]
    outputs: tuple[PortRecord, ...]
    operators: dict[str, int]
    """How many nodes there are of each type, subgraphs included."""
    bytes_by_dtype: dict[str, int]
    tensors: tuple[TensorRecord, ...]
    """The stored tensors of a kilobyte or more, largest first."""
    layers: tuple[QuantizedLayerRecord, ...]
    activations: tuple[QuantizerRecord, ...]

    @classmethod
    def joined_fields(cls, records: Sequence[Self]) -> dict[str, Any]:
        domains = {domain for record in records for domain in record.opsets}
        return {"opsets": {k: max(x.opsets.get(k, 0) for x in records) for k in sorted(domains)}}
