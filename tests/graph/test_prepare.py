"""Preparation, constant folding, shape inference and opset conversion."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto

from quantcli.fusion.prepare import prepare
from quantcli.graph.edit import opset, values
from quantcli.graph.opset import raise_opset
from quantcli.graph.shapes import dimensions
from tests.awkward.cases import CASES
from tests.nets import Net, as_proto, assert_same, describe, op_types

STRUCTURAL = [
    "constant_node_weights",
    "weights_listed_as_inputs",
    "unnamed_nodes",
    "opset9_upsample",
    "opset11_softmax",
    "if_branches",
    "local_function",
    "resize_with_empty_roi",
    "trap_overridable_initializer",
]


@pytest.mark.parametrize("name", STRUCTURAL)
def test_a_prepared_and_upgraded_model_is_plain_and_equal(name: str) -> None:
    net = Net(name)
    CASES[name].build(net)
    prepared = prepare(net.ir())
    upgraded = raise_opset(prepared, 21)
    for model in (prepared, upgraded):
        assert_same(net.proto(), model, net.batches())
        assert [value.name for value in model.graph.inputs] == list(net.feeds)
        assert not model.functions and "Constant" not in op_types(model)
        for names in ([n.name for n in model.graph.all_nodes()], [v.name for v in values(model)]):
            assert all(names) and len(set(names)) == len(names)
    assert opset(upgraded) == 21
    assert raise_opset(upgraded, 13) is upgraded


def test_an_upgrade_keeps_names_and_metadata() -> None:
    net = Net()
    net.versions(11, 6)
    net.output(net.op("Softmax", net.conv(net.image(), 4, 4), axis=3))
    net.graph.node[0].metadata_props.add(key="origin", value="stem")
    net.model.metadata_props.add(key="labels", value="a,b")
    model = raise_opset(prepare(net.ir()), 20)
    assert [node.name for node in model.graph] == [node.name for node in net.graph.node]
    assert model.graph[0].metadata_props == {"origin": "stem"}
    assert model.metadata_props == {"labels": "a,b"}


def split(net: Net, x: str, **attributes: object) -> str:
    first, second = net.op("Split", x, axis=1, **attributes), net.fresh("second")
    net.graph.node[-1].output.append(second)
    return net.op("Concat", second, first, axis=1)


def resized(net: Net, x: str, mode: str) -> str:
    roi, scales = net.const(np.zeros(0)), net.const([1.0, 1.0, 1.5, 1.5])
    return net.op("Resize", x, roi, scales, coordinate_transformation_mode=mode)


CHANGED = {
    "ReduceSum": lambda net, x: net.op("ReduceSum", x, axes=[1, -1], keepdims=0),
    "ReduceMean": lambda net, x: net.op("ReduceMean", x, axes=[2]),
    "ReduceMax of all": lambda net, x: net.op("ReduceMax", x),
    "Squeeze": lambda net, x: net.op("Squeeze", net.op("Unsqueeze", x, axes=[0, 5]), axes=[0]),
    "equal Split": split,
    "unequal Split": lambda net, x: split(net, x, split=[1, 3]),
    "last Softmax": lambda net, x: net.op("Softmax", x, axis=3),
    "inner Softmax": lambda net, x: net.op("Softmax", x),
    "last Hardmax": lambda net, x: net.op("Hardmax", x, axis=3),
    "Dropout": lambda net, x: net.op("Dropout", x, ratio=0.2),
    "BatchNormalization": lambda net, x: net.norm(x, 4),
    "Resize": lambda net, x: resized(net, x, "asymmetric"),
}


@pytest.mark.parametrize("version", [13, 18, 23])
@pytest.mark.parametrize("name", CHANGED)
def test_an_operator_that_changed_keeps_its_meaning(name: str, version: int) -> None:
    net = Net()
    net.versions(11, 6)
    net.output(CHANGED[name](net, net.image()))
    prepared = prepare(net.ir())
    before = as_proto(prepared).SerializeToString()
    model = raise_opset(prepared, version)
    assert opset(model) == version and as_proto(prepared).SerializeToString() == before
    onnx.checker.check_model(as_proto(model), full_check=True)
    assert_same(net.proto(), model, net.batches())


def test_a_weight_shared_through_identity_is_one_constant() -> None:
    net = Net()
    x, weight = net.input("x", ["batch", 64]), net.random(64, 64)
    net.output(net.op("MatMul", net.op("MatMul", x, weight), net.op("Identity", weight)))
    model = prepare(net.ir())
    assert (op_types(model), list(model.graph.initializers)) == (["MatMul"] * 2, [weight])


def test_slices_of_one_weight_are_folded_together() -> None:
    net = Net()
    x, weight = net.input("x", ["batch", 64]), net.op("Transpose", net.random(128, 64, scale=0.1))
    for start in (0, 64):
        part = net.op("Slice", weight, *(net.const([n]) for n in (start, start + 64, 1)))
        net.output(net.op("MatMul", x, part))
    model = prepare(net.ir())
    assert op_types(model) == ["MatMul"] * 2
    assert_same(net.proto(), model, net.batches())


@pytest.mark.parametrize(
    "kind", ["Transpose", "Cast", "DequantizeLinear", "ConstantOfShape", "RandomNormal"]
)
def test_folding_neither_grows_the_file_nor_fixes_chance(kind: str) -> None:
    net = Net()
    table, codes = net.random(64, 64), np.ones((64, 64), np.int8)
    weight = {
        "Transpose": lambda: net.op(kind, table),
        "Cast": lambda: net.op(kind, net.const(codes.astype(np.float16)), to=TensorProto.FLOAT),
        "DequantizeLinear": lambda: net.op(kind, net.const(codes[:, :2]), net.const(0.1)),
        "ConstantOfShape": lambda: net.op(kind, net.const([64, 1 << 30])),
        "RandomNormal": lambda: net.op(kind, shape=[64, 2]),
    }[kind]()
    net.output(net.op("MatMul", net.op("Gather", table, net.tokens(64)), weight))
    assert kind in op_types(prepare(net.ir()))


def test_a_constant_node_that_fails_does_not_stop_the_others() -> None:
    net = Net()
    x = net.input("x", [1])
    bad = net.op("Gather", net.random(2), net.op("Neg", net.const([5])))
    net.output(net.op("Add", x, bad), net.op("Add", x, net.op("Sqrt", net.const([4.0]))))
    assert op_types(prepare(net.ir())) == ["Gather", "Add", "Add"]


def test_sizes_are_followed_through_a_computed_reshape_and_stale_ones_dropped() -> None:
    net = Net()
    net.versions(11, 6)
    net.sizes["steps"] = [5]
    x = net.input("x", ["batch", "steps", 12])
    lead = net.op("Slice", net.op("Shape", x), net.const([0]), net.const([2]))
    heads = net.op("Reshape", x, net.op("Concat", lead, net.const([-1, 4]), axis=0))
    net.output(net.op("Relu", heads))
    proto = net.proto()
    proto.graph.value_info.append(describe(heads, [1, 1, 3, 4]))
    model = prepare(ir.serde.deserialize_model(proto))
    assert dimensions(model.graph[-1].inputs[0]) == ["batch", "steps", 3, 4]
