"""Every way in which exporters write a table, and the constants that are not tables."""

import numpy as np
import onnx
import pytest

from quantcli.fusion.prepare import prepare
from quantcli.graph.edit import is_decoder
from quantcli.graph.opset import raise_opset
from quantcli.quantize.embedding.finder import find_tables, table_names
from quantcli.quantize.embedding.pipeline import with_lookups_first
from tests.embedding.tables import compress, gaussian, largest_float, lookup
from tests.nets import Net, as_proto, assert_same, describe, run, uniform, worst_sqnr_db

ROWS, WIDTH = 200, 32
PLAIN, POOLED, HASHED = "lookup_table", "fused_embedding_seq_pool", "pyramid_hash"
TYPES = onnx.TensorProto


def table(net):
    return net.random(ROWS, WIDTH, name="table")


def padding_mask(width=1):
    return np.ones((ROWS, width)) * (np.arange(ROWS) % 3 != 0)[:, None]


def behind_identity(net):
    net.output(net.op("Gather", net.op("Identity", table(net)), net.tokens(ROWS)))


def float16_behind_cast(net):
    half = net.const(gaussian(ROWS, WIDTH).astype(np.float16))
    net.output(net.op("Gather", net.op("Cast", half, to=TYPES.FLOAT), net.tokens(ROWS)))


def float64(net):
    net.dtype = np.float64
    net.output(net.op("Gather", table(net), net.tokens(ROWS)))


def masked(net):
    weight = net.op("Mul", net.const(padding_mask(WIDTH)), table(net))
    net.output(net.op("Gather", weight, net.tokens(ROWS)))


def masked_for_one_of_two_lookups(net):
    weight, ids = table(net), net.tokens(ROWS)
    net.output(net.op("Gather", net.op("Mul", weight, net.const(padding_mask())), ids))
    net.output(net.op("Gather", weight, ids))


def transposed(net):
    net.output(net.op("Gather", net.op("Transpose", net.random(WIDTH, ROWS)), net.tokens(ROWS)))


def last_axis(net):
    net.output(net.op("Gather", net.random(WIDTH, ROWS), net.tokens(ROWS), axis=-1))


def middle_axis(net):
    net.output(net.op("Gather", net.random(4, ROWS, 8), net.tokens(ROWS), axis=1))


def scalar_int32_id(net):
    net.output(net.op("Gather", net.random(ROWS, 128), net.input("id", [], uniform(0, ROWS), "i4")))


def opset_9(net):
    net.versions(opset=9, ir=4)
    net.output(net.op("Gather", table(net), net.tokens(ROWS)))


def in_both_branches(net):
    weight, ids = table(net), net.tokens(ROWS)
    with net.subgraph() as first:
        net.output(net.op("Gather", weight, ids))
    with net.subgraph() as second:
        net.output(net.op("Gather", weight, net.op("Neg", ids)))
    net.output(net.op("If", net.switch("first"), then_branch=first, else_branch=second))


def owned_by_a_branch(net):
    ids = net.tokens(ROWS)
    net.constant_nodes = True
    with net.subgraph() as first:
        net.output(net.op("Gather", table(net), ids))
    with net.subgraph() as second:
        net.output(net.op("Gather", net.random(ROWS, WIDTH), ids))
    net.output(net.op("If", net.switch("first"), then_branch=first, else_branch=second))


def masked_mean(net):
    rows = net.op("Gather", table(net), net.tokens(ROWS))
    kept = net.op("Mul", rows, net.input("weights", ["batch", 12, 1]))
    net.output(net.op("ReduceMean", kept, axes=[1]))


def bags_in_a_loop(net):
    """As torch exports EmbeddingBag."""
    weight, ids = table(net), net.input("ids", [24], uniform(0, ROWS), "i8")
    offsets, one, zero = net.const([0, 5, 5, 24]), net.const([1]), net.const([0])
    with net.subgraph() as body:
        body.input.extend([describe("bag", [], "i8"), describe("going", [], bool)])
        index = net.op("Unsqueeze", "bag", zero)
        ends = [net.op("Gather", offsets, i) for i in (index, net.op("Add", index, one))]
        rows = net.op("Gather", weight, net.op("Slice", ids, *ends))
        net.output(net.op("Identity", "going"), net.op("ReduceSum", rows, zero, keepdims=0))
    net.op("Loop", net.const(3), net.const(True), body=body, out="bags")
    net.graph.output.append(describe("bags", [3, WIDTH]))


def sliced_into_bags(net):
    """As torch's newer exporter writes EmbeddingBag, less its Loop."""
    rows = net.op("Gather", table(net), net.tokens(ROWS))
    for start, end in ((0, 3), (3, 8)):
        bag = net.op("Slice", rows, net.const([start]), net.const([end]))
        net.output(net.op("ReduceMax", bag, axes=[0]))


def hashed_windows(net):
    hashes = net.op("Mod", net.op("Mul", net.tokens(1000), net.const(7919)), net.const(6000))
    windows = net.op("Add", net.op("Unsqueeze", hashes, net.const([-1])), net.const(np.arange(8)))
    net.output(net.op("Gather", net.random(6008, 1), windows))


FORMS = {
    **dict.fromkeys([behind_identity, float16_behind_cast, float64, masked, transposed], PLAIN),
    **dict.fromkeys([masked_for_one_of_two_lookups, last_axis, middle_axis, opset_9], PLAIN),
    **dict.fromkeys([scalar_int32_id, in_both_branches, owned_by_a_branch], PLAIN),
    masked_mean: POOLED,
    bags_in_a_loop: POOLED,
    sliced_into_bags: POOLED,
    hashed_windows: HASHED,
}


@pytest.mark.parametrize(("bits", "floor_db"), [(8, 41), (4, 18)])
@pytest.mark.parametrize("build", FORMS)
def test_each_form_is_compressed(build, bits, floor_db):
    build(net := Net())
    model, record = compress(net, bits=bits)
    assert {found.kind for found in record.tables} == {FORMS[build]}
    assert not record.skipped
    assert largest_float(model) <= 2 * ROWS * 4
    onnx.checker.check_model(as_proto(model), full_check=True)
    assert worst_sqnr_db(net.proto(), model, net.batches()) > floor_db


@pytest.mark.parametrize("build", [masked, transposed])
def test_views_too_large_to_fold_are_seen_through(build):
    build(net := Net())
    model, record = compress(net, fold=False)
    assert len(record.tables) == 1
    assert largest_float(model) <= ROWS
    assert worst_sqnr_db(net.proto(), model, net.batches()) > 41


@pytest.mark.parametrize("build", [masked, masked_for_one_of_two_lookups, float16_behind_cast])
def test_the_reference_for_large_models_is_exact_and_only_looks_up(build):
    build(net := Net())
    lean = with_lookups_first(prepare(net.ir(), fold=False))
    assert_same(net.proto(), lean, net.batches(), tolerance=0)
    large = [v for v in lean.graph.initializers.values() if v.const_value.size > ROWS]
    assert {node.op_type for value in large for node in value.consumers()} == {"Gather"}


def test_padding_rows_are_exactly_zero():
    masked_for_one_of_two_lookups(net := Net())
    with_mask, without = run(compress(net)[0], [{"ids": np.zeros((1, 12), np.int64)}])[0].values()
    assert not with_mask.any()
    assert without.any()


def tiny(net):
    net.output(net.op("Gather", net.random(2, 384), net.tokens(2)))


def schedule(net):
    net.output(net.op("Gather", net.random(1000), net.tokens(1000)))


def overridable(net):
    net.output(net.op("Gather", table(net), net.op("Add", net.tokens(9), net.const(1))))
    net.input("table", [ROWS, WIDTH])


def also_an_output(net):
    net.output(net.op("Gather", table(net), net.tokens(ROWS)), net.op("Identity", "table"))


def also_read_whole(net):
    net.output(net.op("Gather", table(net), net.tokens(ROWS)))
    net.output(net.op("Add", net.input("x", [WIDTH]), "table"))


def two_axes(net):
    ids = net.tokens(WIDTH)
    net.output(net.op("Gather", table(net), ids), net.op("Gather", "table", ids, axis=1))


def id_map(net):
    mapped = net.op("Gather", net.const(np.arange(5000.0)), net.tokens(5000))
    net.output(net.op("Cast", mapped, to=TYPES.INT64))


def tiled(net):
    net.output(net.op("Gather", net.op("Tile", table(net), net.const([4, 1])), net.tokens(ROWS)))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (tiny, "too small to be a table: 2 rows"),
        (schedule, "rather than a pool"),
        (overridable, "callers can feed it"),
        (also_an_output, "also an output"),
        (also_read_whole, "needs it whole"),
        (two_axes, "more than one axis"),
        (id_map, "used as integers"),
        (tiled, "only after Tile"),
    ],
)
def test_what_is_left_alone_is_listed(build, reason):
    build(net := Net())
    model, record = compress(net)
    assert not record.tables
    assert [reason in left.reason for left in record.skipped] == [True]
    assert worst_sqnr_db(net.proto(), model, net.batches()) > 100


def three_kinds():
    net = Net()
    ids = net.tokens(ROWS)
    net.output(net.op("Gather", net.random(ROWS, WIDTH, name=PLAIN), ids, out="plain"))
    net.output(net.op("ReduceMax", net.op("Gather", net.random(ROWS, WIDTH, name=POOLED), ids)))
    net.output(net.op("Gather", net.random(4096, name=HASHED), ids))
    return net


@pytest.mark.parametrize("kind", [PLAIN, POOLED, HASHED])
def test_an_operator_type_selects_its_kind_and_takes_its_section(kind):
    _, record = compress(three_kinds(), quantize_op_types=[kind])
    assert ([found.name for found in record.tables], len(record.skipped)) == ([kind], 2)
    sections = {"Gather": {"codec": "abs_max"}, kind: {"quantize_type": "log"}}
    _, record = compress(three_kinds(), quantize_op_types=["Gather"], **sections)
    assert [found.codec for found in record.tables if found.name != kind] == ["abs_max"] * 2
    assert [found.codec for found in record.tables if found.name == kind] == ["log"]


def test_patterns_match_tables_and_lookups():
    overrides = [{"match": "pyramid*", "bits": 4}, {"match": POOLED, "bits": 16}]
    _, record = compress(three_kinds(), exclude=["/plain"], overrides=overrides)
    assert [(found.name, found.bits) for found in record.tables] == [(HASHED, 4)]
    assert [left.reason[:11] for left in record.skipped] == ["excluded by", "set to 16 b"]
    assert {PLAIN, "/plain"} <= set(table_names(three_kinds().ir()))


def test_decoders_stay_known_and_are_not_tables():
    model, _ = compress(lookup(gaussian(5000, 64)), codec="codebook")
    model = prepare(raise_opset(model, 21))
    assert all(map(is_decoder, model.graph))
    assert find_tables(model) == ([], [])
