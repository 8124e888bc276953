"""Tables that also feed an output layer."""

from functools import partial

import numpy as np
import onnx
import pytest

from quantcli.numerics.arithmetic import UINT8, qparams_for
from tests.embedding.tables import compress as compress_by_default
from tests.embedding.tables import gaussian, largest_float
from tests.nets import Net, as_proto, describe, op_types, run, sqnr_db, worst_sqnr_db

ROWS, WIDTH = 300, 192
TABLE = gaussian(ROWS, WIDTH)


compress = partial(compress_by_default, decode_at_load=False)


def tied(form="transpose", table=TABLE, dtype=np.float32, opset=17):
    net = Net()
    net.dtype = dtype
    net.versions(opset, 10)
    weight = net.const(table.astype(dtype), "table")
    net.output(net.op("Gather", weight, net.tokens(ROWS)))
    shape = {"gemm": ["batch", WIDTH], "vector": [WIDTH], "mixture": ["batch", ROWS]}
    x = net.input("x", shape.get(form, ["batch", "length", WIDTH]), dtype=dtype)
    net.sizes["length"] = [5, 0]
    if form == "gemm":
        net.op("Gemm", x, weight, net.random(ROWS), transB=1, alpha=2.0, beta=0.5, out="logits")
    elif form == "copy":
        net.op("MatMul", x, net.const(table.T.copy()), out="logits")
    else:
        net.op(
            "MatMul", x, weight if form == "mixture" else net.op("Transpose", weight), out="logits"
        )
    net.output("logits")
    return net


def stored_once(model):
    sizes = [value.const_value.nbytes for value in model.graph.initializers.values()]
    return sum(sizes) < 1.3 * TABLE.size and largest_float(model) <= 2 * ROWS


@pytest.mark.parametrize(("bits", "floor_db"), [(8, 41), (4, 18)])
@pytest.mark.parametrize("form", ["transpose", "gemm", "copy", "vector"])
def test_the_head_multiplies_by_the_codes(form, bits, floor_db):
    net = tied(form)
    model, record = compress(net, bits=bits)
    assert [(head.name, head.form) for head in record.tables[0].heads] == [("/logits", "integer")]
    assert record.tables[0].bytes_before == TABLE.nbytes * (2 if form == "copy" else 1)
    assert stored_once(model)
    onnx.checker.check_model(as_proto(model), full_check=True)
    assert worst_sqnr_db(net.proto(), model, net.batches()) > floor_db


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ({"opset": 11}, {}),
        ({"opset": 21}, {}),
        ({"dtype": np.float16}, {}),
        ({}, {"codec": "abs_max"}),
        ({}, {"target": "symmetric"}),
    ],
    ids=str,
)
def test_integer_heads_in_other_settings(variant, settings):
    net = tied(**variant)
    model, record = compress(net, **settings)
    assert record.tables[0].heads[0].form == "integer"
    assert ("MatMulInteger" in op_types(model)) == ("target" not in settings)
    onnx.checker.check_model(as_proto(model), full_check=True)
    assert worst_sqnr_db(net.proto(), model, net.batches()) > 37


@pytest.mark.parametrize(
    ("form", "codec"), [("transpose", "log"), ("gemm", "codebook"), ("mixture", "auto")]
)
def test_a_head_without_an_integer_form_gets_values_not_codes(form, codec):
    net = tied(form)
    model, record = compress(net, codec=codec)
    (head,) = record.tables[0].heads
    assert (head.form, bool(head.reason)) == ("float", True)
    assert stored_once(model)
    assert worst_sqnr_db(net.proto(), model, net.batches()) > 30


def test_a_narrow_head_is_multiplied_in_float():
    net = Net()
    table = net.random(ROWS, 32)
    net.output(
        net.op("MatMul", net.op("Gather", table, net.tokens(ROWS)), net.op("Transpose", table))
    )
    model, record = compress(net)
    assert "faster in float" in record.tables[0].heads[0].reason
    assert largest_float(model) <= ROWS
    assert worst_sqnr_db(net.proto(), model, net.batches()) > 41


def test_a_copy_that_differs_is_another_weight():
    net = tied("copy")
    changed = TABLE.T.copy()
    changed[-1, -1] += 1
    copy = net.graph.initializer[-1]
    copy.CopyFrom(onnx.numpy_helper.from_array(changed, copy.name))
    model, record = compress(net)
    assert not record.tables[0].heads
    assert worst_sqnr_db(net.proto(), model, net.batches()) > 41


@pytest.mark.parametrize("static", [False, True])
def test_huge_channels_do_not_drown_the_differences_between_logits(static):
    """As in GPT-2, where the table's columns for those channels are nearly constant."""
    table = TABLE.copy()
    table[:, :2] = 0.3 + 0.03 * table[:, :2]
    table[5] = 0
    net = tied(table=table)
    feeds = net.batches(1)
    feeds[0]["x"][..., :2] += 150
    model, record = compress(net, {"/logits": qparams_for(-5, 155, UINT8)} if static else None)
    want, got = (run(m, feeds, optimize=True)[0]["logits"] for m in (net.proto(), model))
    assert not got[..., 5].any()
    want, got = want[..., 6:], got[..., 6:]
    assert sqnr_db([want - want.mean(-1, keepdims=True)], [got - got.mean(-1, keepdims=True)]) > 27
    assert record.tables[0].heads[0].form == ("static_integer" if static else "integer")
    assert ("ReduceMax" in op_types(model)) != static


@pytest.mark.parametrize("grids", [None, {"/logits": qparams_for(-1, 1, UINT8)}])
def test_two_products_always_fit_an_int16(grids):
    """Processors without VNNI add adjacent products in int16, whatever this one does."""
    net = tied()
    proto = as_proto(compress(net, grids)[0])
    (product,) = (node for node in proto.graph.node if node.op_type == "MatMulInteger")
    proto.graph.output.append(describe(product.input[0], ["a", "b", 2, WIDTH], "u1"))
    feeds = net.batches(1)
    feeds[0]["x"] *= 1000
    codes = run(proto, feeds)[0][product.input[0]]
    assert 120 < codes.max() <= np.iinfo(np.int16).max // (2 * 128)


def test_by_default_the_head_is_decoded_at_load_and_the_table_is_stored_once():
    model, record = compress_by_default(tied())
    assert [head.form for head in record.tables[0].heads] == ["float"]
    assert largest_float(model) < TABLE.size / 8 and "MatMulInteger" not in op_types(model)
    gated = compress_by_default(tied(), gates={"min_integer_share": 0.5})[1]
    assert [head.form for head in gated.tables[0].heads] == ["integer"]
