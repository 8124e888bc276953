"""Models with one table, and ways to compress and read them."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantcli.config.resolve import resolve
from quantcli.fusion.prepare import prepare
from quantcli.graph.opset import raise_opset
from quantcli.quantize.embedding.pipeline import plan_alone
from quantcli.quantize.embedding.record import EmbeddingRecord, TableRecord
from quantcli.quantize.embedding.writer import MIN_OPSET
from quantcli.quantize.emit.graph import emit_tables
from quantcli.quantize.solve.tables import solve_table
from tests.nets import Array, Net, run, uniform


def gaussian(*shape: int, scale: float = 0.1) -> Array:
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(np.float32)


def lookup(table: Array) -> Net:
    """Gather(table, ids), for a list of ids."""
    net = Net()
    ids = net.input("ids", ["batch"], uniform(-len(table), len(table)), "i8")
    net.output(net.op("Gather", net.const(table, "table"), ids, out="rows"))
    return net


def compress(
    net: Net, heads: Any = None, fold: bool = True, **settings: Any
) -> tuple[ir.Model, EmbeddingRecord]:
    """`heads` gives the quantization parameters of those with a static scale."""
    model = raise_opset(prepare(net.ir(), fold=fold), MIN_OPSET)
    plan = plan_alone(model, resolve(settings, "quant-embedding"))
    static = dict.fromkeys(heads or (), "")
    solved = {x.table.name: solve_table(replace(x, static_heads=static)) for x in plan.tables}
    record = EmbeddingRecord(
        tables=[x.record for x in solved.values()], skipped=plan.skipped_tables
    )
    return emit_tables(model, plan, solved, heads or {}), record


def round_trip(table: Array, **settings: Any) -> tuple[Array, TableRecord]:
    """All of `table` as onnxruntime decodes it, the same with optimizations off and on."""
    model, record = compress(lookup(table), **settings)
    feeds = [{"ids": np.arange(len(table))}]
    plain, optimized = (run(model, feeds, optimize)[0]["rows"] for optimize in (False, True))
    np.testing.assert_array_equal(plain, optimized)
    assert (plain.shape, plain.dtype) == (table.shape, table.dtype)
    return plain, record.tables[0]


def largest_float(model: ir.Model) -> int:
    """The size of the largest float constant."""
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    return max((t.size for t in tensors if t.dtype.is_floating_point()), default=0)
