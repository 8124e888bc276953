import math

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from quantcli.numerics.arithmetic import IntType, dequantize, qparams_for, quantize, sqnr_db
from tests.nets import Net, run

TYPES = [IntType(bits, signed) for bits in (4, 8, 16) for signed in (False, True)]


@pytest.mark.parametrize("type_", TYPES, ids=lambda type_: type_.name)
@settings(max_examples=40)
@given(data=st.data())
def test_it_matches_the_runtime_bit_for_bit(type_, data):
    scale = np.float32(data.draw(st.floats(2.0**-20, 2.0**10, width=32)))
    zero_point = data.draw(st.integers(type_.low, type_.high))
    steps = data.draw(arrays("f4", 48, elements=st.floats(-(2.0**17), 2.0**17, width=32)))
    ties = np.arange(-8, 8, dtype="f4") + 0.5
    x = np.concatenate([steps, steps / 512, ties]) * scale
    net = Net()
    net.versions(21, 10)
    dtype = getattr(onnx.TensorProto, type_.name.upper())
    net.graph.initializer.append(onnx.helper.make_tensor("zero", dtype, [], [zero_point]))
    qparams = net.const(scale), "zero"
    codes = net.op("QuantizeLinear", net.input("x", [len(x)]), *qparams)
    net.output(net.op("DequantizeLinear", codes, *qparams, out="y"))
    ours = dequantize(quantize(x, scale, zero_point, type_), scale, zero_point)
    np.testing.assert_array_equal(ours, run(net.proto(), [{"x": x}])[0]["y"])


@given(st.floats(-1e6, 1e6), st.floats(0, 1e6), st.sampled_from(TYPES), st.booleans())
def test_a_qparams_holds_zero_and_spans_its_range(low, width, type_, symmetric):
    qparams = qparams_for(low, low + width, type_, symmetric)
    assert qparams.snap(np.zeros(1)) == 0
    assert qparams.low - qparams.scale * 0.51 <= low
    assert low + width <= qparams.high + qparams.scale * 0.51


def test_sqnr_is_finite_or_nan():
    assert sqnr_db(100, 1) == 20
    assert (sqnr_db(1, 0), sqnr_db(0, 1)) == (200, -200)
    assert math.isnan(sqnr_db(1, math.nan))
