"""What holds for every rule."""

from typing import get_args

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from quantcli.config.fusion import Fusion, RuleName
from quantcli.fusion.driver import fuse
from quantcli.fusion.prepare import prepare
from quantcli.fusion.rule import Stage
from quantcli.fusion.rules import RULES
from quantcli.quantize.prepare.standard import to_standard
from tests.fusion.fused import applied, fused
from tests.fusion.patterns import PATTERNS, Draw
from tests.nets import Net, as_proto, assert_same, op_types, run

OWN = {rule.name for rule in RULES if rule.stage == Stage.RUNTIME}
every_rule = pytest.mark.parametrize("rule", PATTERNS)


def test_each_rule_has_a_config_name_and_a_pattern() -> None:
    assert sorted(rule.name for rule in RULES) == sorted(get_args(RuleName)) == sorted(PATTERNS)


@every_rule
@settings(max_examples=10)
@given(st.data())
def test_fuses_once_and_for_all(rule: str, data: st.DataObject) -> None:
    draw, pattern = Draw(data), PATTERNS[rule]
    draw.net.output(pattern.build(draw))
    model, record = fused(draw.net, runtime_operators=rule in OWN)
    assert rule in applied(record)
    assert not pattern.gone & set(op_types(model))
    assert pattern.made <= set(op_types(model))
    assert pattern.may_grow or record.nodes_after < record.nodes_before

    again, second = fuse(prepare(model, fold=False), Fusion(runtime_operators=rule in OWN))
    assert not applied(second)
    assert as_proto(again).graph.node == as_proto(model).graph.node
    if rule in OWN:
        standard = to_standard(prepare(model))
        assert {node.domain for node in standard.graph} == {""}
        assert_same(draw.net.proto(), standard, draw.net.batches())


def as_second_consumer(net: Net, value: str) -> str:
    return net.op("Neg", value)


def as_graph_output(net: Net, value: str) -> str:
    return value


def inside_a_subgraph(net: Net, value: str) -> str:
    branches = {}
    for name, kind in (("then_branch", "Neg"), ("else_branch", "Abs")):
        with net.subgraph() as branches[name]:
            net.output(net.op(kind, value))
    return net.op("If", net.switch("which"), **branches)


@every_rule
@pytest.mark.parametrize("use", [as_second_consumer, as_graph_output, inside_a_subgraph])
@settings(max_examples=3)
@given(st.data())
def test_an_intermediate_that_is_needed_keeps_its_values(rule, use, data) -> None:
    draw = Draw(data)
    net, result = draw.net, PATTERNS[rule].build(draw)
    inner = [node.output[0] for node in net.graph.node if node.output[0] != result]
    net.output(result, use(net, draw.one_of(*reversed(inner))))
    # onnxruntime loses the end of a chain of Casts that a subgraph reads, in the original too.
    assume(rule != "casts" or net.graph.node[1].output[0] not in str(net.graph.node[-1].attribute))
    fused(net, runtime_operators=rule in OWN)


@every_rule
@settings(max_examples=2)
@given(st.data())
def test_shared_weights_keep_their_values(rule: str, data: st.DataObject) -> None:
    draw = Draw(data)
    net = draw.net
    net.output(PATTERNS[rule].build(draw))
    other = draw.input(1)
    for tensor in net.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            net.output(net.op("Add", other, tensor.name))
    fused(net, runtime_operators=rule in OWN)


@every_rule
@settings(max_examples=2)
@given(st.data())
def test_a_pattern_inside_a_subgraph_is_fused_there(rule: str, data: st.DataObject) -> None:
    draw = Draw(data)
    net, result = draw.net, PATTERNS[rule].build(draw)
    nodes = list(net.graph.node)
    del net.graph.node[:]
    branches = {}
    for name, kind in (("then_branch", "Neg"), ("else_branch", "Abs")):
        with net.subgraph() as branches[name]:
            net.graph.node.extend(nodes)  # sibling branches may repeat each other's names
            net.output(net.op(kind, result))
    net.output(net.op("If", net.switch("which"), **branches))
    assert applied(fused(net, runtime_operators=rule in OWN)[1])[rule] >= 2


@every_rule
@settings(max_examples=3)
@given(st.data())
def test_float64_loses_neither_precision_nor_its_kernels(rule: str, data: st.DataObject) -> None:
    draw = Draw(data, np.float64)
    net = draw.net
    net.output(PATTERNS[rule].build(draw))
    model, _ = fuse(prepare(net.ir(), fold=False), Fusion(runtime_operators=True))
    batch = net.batches(1)
    try:
        run(net.proto(), batch)
    except runtime_errors.NotImplemented:  # such as Conv; ONNX's own evaluator has it
        assume("ConvTranspose" not in op_types(model))  # which it gets wrong in groups
        want, got = (ReferenceEvaluator(as_proto(m)).run(None, batch[0]) for m in (net.ir(), model))
        np.testing.assert_allclose(got[0], want[0], 1e-9, 1e-9)
    else:
        assert_same(net.proto(), model, batch, 1e-7)
