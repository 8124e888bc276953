"""Selection, names, and graphs that hold more than the rules know."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from quantcli.config.fusion import Fusion
from quantcli.fusion.driver import fuse
from quantcli.fusion.prepare import prepare
from quantcli.graph.storage import StoredTensor
from quantcli.quantize.prepare.standard import to_standard
from tests.fusion.fused import applied, fused
from tests.fusion.patterns import packed_heads, weighed
from tests.nets import Net, as_proto, assert_same, describe, op_types, run


def classifier() -> Net:
    net = Net()
    y = net.op("Relu", net.norm(net.conv(net.image(), 4, 4), 4))
    net.output(net.dense(net.op("Flatten", net.op("Dropout", y)), 256, 10))
    return net


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"dropout", "batch_norm", "matmul_add"}),
        ({"rules": ["batch_norm"]}, {"batch_norm"}),
        ({"disable": ["batch_norm"]}, {"dropout", "matmul_add"}),
        ({"rules": ["batch_norm", "fused_conv"]}, {"batch_norm", "fused_conv"}),
    ],
)
def test_rules_can_be_selected_and_switched_off(settings: dict, expected: set[str]) -> None:
    assert set(applied(fused(classifier(), **settings)[1])) == expected


def test_layers_and_weights_keep_their_names() -> None:
    net = classifier()
    conv, _, relu, _, flatten, matmul, add = net.graph.node
    model, _ = fused(net)
    assert [node.name for node in model.graph] == [n.name for n in (conv, relu, flatten, matmul)]
    assert set(model.graph.initializers) == {*conv.input[1:], matmul.input[1], add.input[1]}


def test_the_given_model_is_not_changed() -> None:
    prepared = prepare(classifier().ir())
    before = as_proto(prepared).SerializeToString()
    fuse(prepared, Fusion())
    assert as_proto(prepared).SerializeToString() == before


def test_a_large_folded_weight_goes_to_disk() -> None:
    net = Net()
    net.output(net.norm(net.dense(net.input("x", ["batch", 1100]), 1100, 1000), 1000))
    (gemm,) = fused(net)[0].graph
    assert isinstance(gemm.inputs[1].const_value, StoredTensor)


def test_a_scale_passes_the_bias_of_a_sequence_layer() -> None:
    net = Net()
    y = net.dense(net.input("x", ["batch", 5, 8]), 8, 4)
    net.output(net.op("Mul", y, net.random(4)))
    assert op_types(fused(net)[0]) == ["MatMul", "Add"]


def test_a_bias_behind_a_reshape_is_folded() -> None:
    net = Net()
    bias = net.op("Reshape", net.random(4), net.const([1, 4, 1, 1]))
    net.output(net.op("Add", net.op("Conv", net.image(), net.const(net.kernel(4, 4))), bias))
    assert op_types(fused(net)[0]) == ["Conv"]


def test_a_constant_cast_like_a_tensor_is_folded() -> None:
    net = Net()
    y = net.conv(net.image(), 4, 4)
    net.output(net.op("Mul", y, net.op("CastLike", net.const(3), y)))
    assert op_types(fused(net)[0]) == ["Conv"]


@pytest.mark.parametrize(("height", "left"), [(8, ["Conv", "Tanh"]), (9, ["Conv", "Neg"])])
def test_an_if_on_a_fixed_size_is_decided(height: int, left: list[str]) -> None:
    net = Net()
    y = net.conv(net.image(), 4, 4)
    with net.subgraph() as first:
        net.output(net.op("Tanh", net.norm(y, 4)))
    with net.subgraph() as second:
        net.output(net.op("Neg", y))
    test = net.op("Equal", net.op("Gather", net.op("Shape", y), net.const(2)), net.const(height))
    net.output(net.op("If", test, then_branch=first, else_branch=second))
    assert op_types(fused(net)[0]) == left


def test_a_loop_body_is_fused_and_keeps_its_outputs() -> None:
    net = Net()
    x = net.input("x", ["batch", 8])
    with net.subgraph() as body:
        carried = describe("turn", [], "i8"), describe("go", [], bool), describe("h", ["batch", 8])
        body.input.extend(carried)
        state = net.op("Identity", net.op("Tanh", net.dense("h", 8, 8)))
        net.output(net.op("Identity", "go"), state)
    net.output(net.op("Loop", net.const(3), net.const(True), x, body=body))
    assert op_types(fused(net)[0]) == ["Loop", "Gemm", "Tanh", "Identity"]


def test_an_empty_batch_survives_a_constant_reshape_target() -> None:
    net = Net()
    net.sizes.update(batch=[0, 2], steps=[3])
    x = net.input("x", ["batch", "steps", 6])
    target = net.op("Concat", net.op("Shape", x, end=2), net.const([2, 3]), axis=0)
    net.output(net.op("Reshape", x, target))
    assert op_types(fused(net)[0]) == ["Reshape"]


def test_dimensions_named_by_a_placeholder_are_not_taken_for_equal() -> None:
    net = Net()
    x, other = net.input("x", [2, 3]), net.input("other", [3, 2])
    for value in net.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_param = "?"
    net.output(net.op("Tanh", net.op("Reshape", x, net.op("Shape", other))))
    assert op_types(fused(net)[0]) == ["Shape", "Reshape", "Tanh"]


def test_nodes_that_quantcli_has_marked_are_left_alone() -> None:
    net = Net()
    y = net.op("Mul", net.input("x", ["batch", 8]), net.const(2.0))
    net.graph.node[0].metadata_props.add(key="quantcli.table", value="words")
    net.output(net.project(y, 8, 8))
    assert not applied(fused(net)[1])


def test_a_custom_operator_with_a_standard_name_is_not_touched() -> None:
    net = Net()
    net.model.opset_import.add(domain="com.microsoft", version=1)
    y = net.op("Gelu", net.norm(net.conv(net.image(), 4, 4), 4), domain="com.microsoft")
    net.graph.output.append(describe(net.op("Relu", net.op("Relu", y)), ["batch", 4, 8, 8]))
    model, record = fused(net)
    assert applied(record) == {"batch_norm": 1, "clip_chain": 1}
    assert [node.domain for node in model.graph] == ["", "com.microsoft", ""]


@pytest.mark.parametrize("form", ["Gather", "Slice", "Split"])
def test_a_query_that_is_masked_from_every_key_stays_zero(form: str) -> None:
    net = Net()
    query, key, value = packed_heads(net, net.input("x", ["batch", 5, 8]), 2, 4, form)
    mask = np.triu(np.full((5, 5), -np.inf))
    scores = net.op("Add", net.op("MatMul", query, key), net.const(mask))
    net.output(weighed(net, scores, value, 8, guarded=True))
    model, _ = fused(net, runtime_operators=True)
    assert op_types(model)[:3] == ["Attention", "IsNaN", "Where"]
    (result,) = run(model, net.batches(1))[0].values()
    assert not result[:, 0].any() and result[:, 1:].all()


def own_operator(kind: str, *extra: str, **attributes: object) -> Net:
    net = Net()
    net.model.opset_import.add(domain="com.microsoft", version=1)
    inputs = [net.input("x", ["batch", 5, 8]), net.random(8, 24), *extra]
    net.graph.node.append(
        make_node(kind, inputs, ["y"], "/own", domain="com.microsoft", **attributes)
    )
    net.graph.output.append(onnx.helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * 3))
    return net


def test_the_runtimes_fused_matmul_is_undone() -> None:
    net = own_operator("FusedMatMul", alpha=0.5)
    model = to_standard(prepare(net.ir()))
    assert (op_types(model), list(model.opset_imports)) == (["MatMul", "Mul"], [""])
    assert_same(net.proto(), model, net.batches())


def test_attention_that_cannot_be_undone_stays() -> None:
    net = own_operator("Attention", "bias", num_heads=2, unidirectional=1)
    net.const(np.zeros(24), "bias")
    assert "Attention" in [node.op_type for node in to_standard(prepare(net.ir())).graph]
