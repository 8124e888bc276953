"""Near matches: each is left correct, and the record says why."""

from collections.abc import Callable

import numpy as np
import pytest
from onnx import TensorProto

from tests.fusion.fused import applied, fused, reasons
from tests.fusion.patterns import END, packed_heads, weighed
from tests.nets import Net, op_types

REFUSALS: list[tuple[str, str, Callable[[Net], str]]] = []


def refusal(rule: str, reason: str) -> Callable[[Callable[[Net], str]], None]:
    return lambda build: REFUSALS.append((rule, reason, build))


def matrix(net: Net) -> str:
    return net.input("x", ["batch", 8], dtype=net.dtype)


def spelled_gelu(net: Net, x: str, root: float = 2**0.5) -> str:
    gate = net.op("Add", net.op("Erf", net.op("Div", x, net.const(root))), net.const(1.0))
    return net.op("Mul", net.op("Mul", x, gate), net.const(0.5))


@refusal("batch_norm", "second consumer")
def norm_beside_a_skip(net: Net) -> str:
    y = net.conv(net.image(), 4, 4)
    return net.op("Add", net.norm(y, 4), y)


@refusal("batch_norm", "not all constants")
def computed_norm_scale(net: Net) -> str:
    y = net.conv(net.image(), 4, 4)
    return net.op("BatchNormalization", y, net.input("gamma", [4]), *net.statistics(4)[1:])


@refusal("batch_norm", "another axis")
def norm_over_steps(net: Net) -> str:
    return net.norm(net.project(net.input("x", ["batch", 8, 8]), 8, 8), 8)


@refusal("affine_after", "each output channel")
def add_along_width(net: Net) -> str:
    return net.op("Add", net.conv(net.image(), 4, 8), net.random(8))


@refusal("affine_after", "not be finite in float16")
def float16_overflow(net: Net) -> str:
    net.dtype = np.float16
    x = net.input("x", ["batch", 8], lambda rng, shape: np.zeros(shape), np.float16)
    return net.op("Mul", net.op("MatMul", x, net.random(8, 8, scale=300)), net.const(1000.0))


@refusal("affine_after", "make the file larger")
def scaled_tied_head(net: Net) -> str:
    table = net.random(300, 16)
    rows = net.op("Gather", table, net.input("ids", ["batch"], lambda rng, s: np.ones(s), "i8"))
    return net.op("Mul", net.op("Gemm", rows, table, transB=1), net.const(0.5))


@refusal("affine_before", "precision would be lost")
def tiny_scale_before_padding(net: Net) -> str:
    y = net.op("Add", net.op("Mul", net.image(), net.const(1e-6)), net.const(1.0))
    return net.conv(y, 4, 4)


@refusal("affine_chain", "change the rounding")
def rounding_by_a_large_constant(net: Net) -> str:
    magic = net.const(1.5 * 2**23)
    return net.op("Tanh", net.op("Sub", net.op("Add", matrix(net), magic), magic))


@refusal("matmul_add", "only 2-D")
def dense_on_a_sequence(net: Net) -> str:
    return net.dense(net.input("x", ["batch", 5, 8]), 8, 4)


@refusal("pad_conv", "does not fill with zeros")
def reflecting_pad(net: Net) -> str:
    padded = net.op("Pad", net.image(), net.const([0, 0, 1, 1] * 2), mode="reflect")
    return net.conv(padded, 4, 4)


@refusal("pad_conv", "channels")
def padded_channels(net: Net) -> str:
    return net.conv(net.op("Pad", net.image(), net.const([0, 1, 0, 0] * 2)), 6, 4)


@refusal("casts", "round trip through float16")
def cast_down_and_up(net: Net) -> str:
    narrow = net.op("Cast", matrix(net), to=TensorProto.FLOAT16)
    return net.op("Cast", narrow, to=TensorProto.FLOAT)


@refusal("dropout", "training mode")
def dropout_with_a_switch(net: Net) -> str:
    return net.op("Dropout", matrix(net), net.const(0.0), net.switch("training"))


@refusal("layer_norm", "only the last axes")
def norm_over_channels(net: Net) -> str:
    x = net.image()
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[1]))
    variance = net.op("ReduceMean", net.op("Mul", centred, centred), axes=[1])
    return net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, net.const(1e-5))))


@refusal("sequence_conv", "not consecutive")
def context_out_of_order(net: Net) -> str:
    x = net.op("Pad", net.input("x", ["batch", 6, 4]), net.const([0, 1, 0, 0, 0, 0]))
    cuts = [net.op("Slice", x, *(net.const([n]) for n in w)) for w in ((1, END, 1), (0, -1, 1))]
    return net.project(net.op("Concat", *cuts, axis=2), 8, 4)


@refusal("fused_conv", "no kernel for HardSwish")
def conv_with_hard_swish(net: Net) -> str:
    return net.op("HardSwish", net.conv(net.image(), 4, 4))


@refusal("fused_conv", "shape of the Conv's result")
def broadcast_residual(net: Net) -> str:
    x = net.image()
    return net.op("Add", net.conv(x, 4, 4), net.op("GlobalAveragePool", x))


@refusal("fused_gemm", "no kernel for Gelu")
def gemm_with_gelu(net: Net) -> str:
    return spelled_gelu(net, net.dense(matrix(net), 8, 8))


@refusal("fused_gemm", "only for float32")
def float64_gemm(net: Net) -> str:
    net.dtype = np.float64
    return net.op("Relu", net.dense(matrix(net), 8, 8))


@refusal("attention", "not in that order")
def keys_packed_before_queries(net: Net) -> str:
    query, key, value = packed_heads(net, net.input("x", ["batch", 5, 8]), 2, 4, "Gather", "kqv")
    return weighed(net, net.op("MatMul", query, key), value, 8)


@pytest.mark.parametrize(
    ("rule", "reason", "build"), REFUSALS, ids=[build.__name__ for *_, build in REFUSALS]
)
def test_is_declined_with_its_reason(rule: str, reason: str, build: Callable[[Net], str]) -> None:
    net = Net()
    net.output(build(net))
    _, record = fused(net, 1e-3, runtime_operators=rule.startswith(("fused", "attention")))
    assert rule not in applied(record)
    assert reason in reasons(record, rule)


def test_the_prefix_before_a_second_consumer_still_fuses() -> None:
    net = Net()
    normalised = net.norm(net.conv(net.image(), 4, 4), 4)
    net.output(net.op("Add", net.op("Mul", normalised, net.const(3.0)), normalised))
    model, record = fused(net)
    assert op_types(model) == ["Conv", "Mul", "Add"]
    assert "second consumer" in reasons(record, "affine_after")


def test_other_constants_make_it_another_function() -> None:
    net = Net()
    net.output(spelled_gelu(net, matrix(net), root=1.4))
    assert "Gelu" not in op_types(fused(net)[0])


def test_a_neutral_constant_that_broadcasts_stays() -> None:
    net = Net()
    net.output(net.op("Tanh", net.op("Add", matrix(net), net.const(np.zeros((3, 1, 1))))))
    assert op_types(fused(net)[0]) == ["Add", "Tanh"]


@pytest.mark.parametrize(("cap", "opset"), [(None, 20), (20, 20), (19, 17)])
def test_the_opset_rises_only_as_far_as_needed_and_allowed(cap: int | None, opset: int) -> None:
    net = Net()
    net.output(net.project(spelled_gelu(net, matrix(net)), 8, 8))
    _, record = fused(net, max_opset=cap)
    assert (record.opset_before, record.opset_after) == (17, opset)
    assert record.opset_raised_by == (("gelu",) if opset == 20 else ())
    assert ("needs opset 20, and max_opset is 19" in reasons(record, "gelu")) == (cap == 19)
