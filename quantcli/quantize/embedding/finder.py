"""Which constants are embedding tables, and why the other looked-up constants are not."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, is_constant, is_decoder, is_op
from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding import readers as read
from quantcli.quantize.embedding.record import Kind, Skipped
from quantcli.quantize.embedding.table import Reader, Table

# Below these a decoder outweighs the saving, and the constant is more likely a schedule or a
# handful of type vectors than something learned for each token.
MIN_VALUES, MIN_ROWS, MIN_POOL_VALUES = 512, 8, 2048
_GATHERS = ("Gather", "GatherND", "GatherElements")


@dataclass(frozen=True)
class _Candidate:
    root: ir.Value
    tensor: ir.TensorProtocol
    lookups: list[Reader]
    products: list[Reader]
    others: list[Reader]
    exposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    @property
    def axis(self) -> int:
        return read.gathered_axis(self.lookups[0])

    @property
    def flat(self) -> bool:
        return math.prod(self.shape) == self.shape[self.axis]

    @property
    def kinds(self) -> list[Kind]:
        return list(dict.fromkeys(read.kind_of(lookup, self.flat) for lookup in self.lookups))

    @property
    def names(self) -> list[str]:
        nodes = [lookup.node.name for lookup in self.lookups]
        return [name for name in (self.root.name, *nodes) if name]


def find_tables(model: ir.Model) -> tuple[list[Table], list[Skipped]]:
    """The tables, and the looked-up float constants that are none."""
    tables, skipped = [], []
    for candidate in _candidates(model):
        found = _unfit(candidate) or _table(model, candidate)
        if isinstance(found, Table):
            tables.append(found)
        else:
            name = candidate.root.name or ""
            skipped.append(Skipped(name=name, shape=candidate.shape, reason=found))
    return tables, [*skipped, *_computed(model)]


def table_names(model: ir.Model) -> list[str]:
    """The names that `exclude` and overrides can pick a table by: its own and its lookups'."""
    return [name for candidate in _candidates(model) for name in candidate.names]


def _candidates(model: ir.Model) -> Iterator[_Candidate]:
    gathers = (n for n in model.graph.all_nodes() if is_op(n, *_GATHERS) and not is_decoder(n))
    for root in dict.fromkeys(read.origin(node.inputs[0]) for node in gathers):
        if root is None or root.const_value is None or root.const_value.dtype not in read.FLOATS:
            continue
        found, exposed = read.readers(root)
        lookups = [r for r in found if is_op(r.node, "Gather") and r.index == 0]
        products = [r for r in found if read.is_product(r)]
        others = [r for r in found if r not in lookups and r not in products]
        yield _Candidate(root, root.const_value, lookups, products, others, exposed)


def _computed(model: ir.Model) -> Iterator[Skipped]:
    """Large constants that are looked up only after operators that cannot be seen through."""
    gathers = (n for n in model.graph.all_nodes() if is_op(n, "Gather") and not is_decoder(n))
    for value in dict.fromkeys(node.inputs[0] for node in gathers):
        if value is None or (node := value.producer()) is None or read.origin(value) is not None:
            continue
        for source in read.constant_sources(value, steps=4) or ():
            tensor = source.const_value
            if tensor is not None and tensor.dtype in read.FLOATS and tensor.size >= MIN_VALUES:
                reason = f"it is looked up only after {node.op_type} {node.name!r}"
                shape = tuple(tensor.shape.numpy())
                yield Skipped(name=source.name or "", shape=shape, reason=reason)


def _unfit(candidate: _Candidate) -> str | None:
    """Why this constant cannot be treated as a table."""
    size = math.prod(candidate.shape)
    if size < MIN_VALUES:
        return f"too small to be a table: {size} values"
    if candidate.root.is_graph_input():
        return "callers can feed it as an input"
    if candidate.exposed:
        return "it is also an output"
    if candidate.others:
        node = candidate.others[0].node
        return f"{node.op_type} {node.name!r} needs it whole"
    if len({read.gathered_axis(lookup) for lookup in candidate.lookups}) > 1:
        return "it is looked up along more than one axis"
    if candidate.flat and (size < MIN_POOL_VALUES or candidate.products):
        return f"a list of {size} numbers rather than a pool"
    experts = len(candidate.shape) > 2 and size >= MIN_POOL_VALUES * candidate.shape[candidate.axis]
    if candidate.shape[candidate.axis] < MIN_ROWS and not experts:
        return f"too small to be a table: {candidate.shape[candidate.axis]} rows"
    return _unfit_lookups(candidate.lookups)


def _unfit_lookups(lookups: list[Reader]) -> str | None:
    if all(is_constant(lookup.node.inputs[1]) for lookup in lookups):
        return "it is only sliced at fixed positions"
    for lookup in lookups:
        ids = lookup.node.inputs[1]
        axis = read.gathered_axis(lookup)
        inner = list(lookup.order) != [axis, *sorted(set(lookup.order) - {axis})]
        if inner and (ids is None or ids.shape is None):
            return "it is read along an inner axis by ids of unknown rank"
        for node in lookup.node.outputs[0].consumers():
            if is_op(node, "Cast") and attribute(node, "to") not in read.FLOATS:
                return "its values are used as integers"
    return None


def _table(model: ir.Model, candidate: _Candidate) -> Table | str:
    copies = list(read.tied_copies(model, candidate.root))
    tied = candidate.products + [reader for _, found in copies for reader in found]
    masks = _masks(candidate, tied)
    if isinstance(masks, str):
        return masks
    stored = [candidate.root, *(value for value, _ in copies)]
    return Table(
        name=candidate.root.name or "",
        tensor=candidate.tensor,
        axis=candidate.axis,
        kind=candidate.kinds[0],
        names=tuple(candidate.names),
        types=("Gather", *candidate.kinds[::-1]),
        lookups=tuple(candidate.lookups),
        tied=tuple(tied),
        mask=masks[0],
        lookup_masks=masks[1],
        stored_bytes=sum(v.const_value.nbytes for v in stored if v.const_value is not None),
    )


def _masks(
    candidate: _Candidate, tied: list[Reader]
) -> tuple[Array | None, tuple[Array | None, ...]] | str:
    """The row factors that all readers share, and those left for each lookup to apply."""
    everyone, nothing = candidate.lookups + tied, (None,) * len(candidate.lookups)
    if not any(reader.masks for reader in everyone):
        return None, nothing
    found = [read.row_factors(reader, candidate.shape, candidate.axis) for reader in everyone]
    factors = [rows for rows in found if rows is not None]
    if len(factors) < len(found):
        return "it is multiplied by a constant that is not a row mask"
    if all(np.array_equal(rows, factors[0]) for rows in factors):
        return factors[0], nothing
    if any(reader.masks for reader in tied):
        return "its head and its lookups mask it differently"
    pairs = zip(candidate.lookups, factors, strict=False)
    return None, tuple(rows if lookup.masks else None for lookup, rows in pairs)
