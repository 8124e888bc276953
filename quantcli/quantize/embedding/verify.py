"""Running a decoder in onnxruntime on a sample of ids, which needs only those rows in float."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, part_of
from quantcli.graph.shapes import rank
from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.stored import Stored
from quantcli.quantize.embedding.survey import sample_ids
from quantcli.quantize.embedding.table import Reader
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Runtime, Session
from quantcli.system.errors import QuantcliError

_SAMPLED_VALUES = 1 << 15
# Two encodings of a row may break ties differently, and bfloat16 keeps 8 bits of the result.
_NOISE_FACTOR, _ROUNDING = 1.5, 2.0**-15


def check_decoder(
    model: ir.Model,
    stored: Stored,
    lookup: Reader,
    mask: Array | None,
    decoded: ir.Value,
    promise: Callable[[Array], Array],
) -> None:
    """Raise unless `decoded` is as close to the original lookup as the rows of `promise` are."""
    table, ids = stored.table, lookup.node.inputs[1]
    assert ids is not None
    picked = sample_ids(table, _SAMPLED_VALUES)
    original = table.rows(picked)
    promised = promise(picked)
    if table.flat:  # the first value of each block
        picked, original, promised = picked * table.width, original[:, :1], promised[:, :1]
    if mask is not None:
        original, promised = original * mask[picked, None], promised * mask[picked, None]
    places = _with_rank(np.arange(len(picked)), rank(ids))
    session = Session(_alone(model, ids, decoded), Runtime(threads=1))
    (got,) = session.run(
        Batch({"sampled ids": np.asarray(picked[places])}, 1, "sampled ids")
    ).values()
    want, expected = (_gathered(stored, lookup, rows, places) for rows in (original, promised))
    allowed = _NOISE_FACTOR * np.square(expected - want).sum() + _ROUNDING * np.square(want).sum()
    if got.shape != want.shape or not np.square(got - want).sum() <= allowed:
        raise QuantcliError(
            f"The decoder of table {table.name!r} does not give the table's values, so nothing "
            "was written. This is a fault of quantcli; please report it."
        )


def _with_rank(places: Array, axes: int | None) -> Array:
    return np.asarray(places[-1]) if axes == 0 else places.reshape([-1] + [1] * ((axes or 1) - 1))


def _gathered(stored: Stored, lookup: Reader, rows: Array, places: Array) -> Array:
    """What the original Gather would give on a table of only these rows."""
    table = stored.table
    row_shape = [size for axis, size in enumerate(table.shape) if axis != table.axis]
    small = np.moveaxis(rows.reshape(-1, *row_shape).astype(np.float64), 0, table.axis)
    axis = attribute(lookup.node, "axis", 0)
    return np.asarray(np.take(small.transpose(lookup.order), places, axis))


def _alone(model: ir.Model, ids: ir.Value, decoded: ir.Value) -> ir.Model:
    """A model of only the nodes from `ids` to `decoded`, with a float64 result."""
    part = part_of(model, {ids: ir.val("sampled ids", ir.DataType.INT64)}, [decoded])
    part.graph.append(ir.node("Cast", [part.graph.outputs.pop()], {"to": int(ir.DataType.DOUBLE)}))
    part.graph.outputs.append(part.graph[-1].outputs[0])
    return part
