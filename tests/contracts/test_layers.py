"""What every kind of layer that can be quantized has to do, given its forms in `EXAMPLES`."""

import numpy as np
import pytest

from quantcli.fusion.prepare import prepare
from quantcli.graph.layers import KINDS, Layer, weighted_layers
from quantcli.graph.layers.patches import sample_rows
from tests.nets import Net, run
from tests.quantize.runs import calibrated

# The input's shape, the constants' shapes, and the attributes.
EXAMPLES = {
    "Conv": [
        ([2, 4, 8, 8], [(6, 4, 3, 3), (6,)], {"pads": [1, 0, 1, 2], "strides": [2, 1]}),
        ([2, 4, 128], [(6, 2, 3)], {"group": 2, "dilations": [2]}),
    ],
    "ConvTranspose": [([2, 4, 8, 8], [(4, 6, 2, 2), (6,)], {"strides": [2, 2]})],
    "Gemm": [
        ([32, 8], [(8, 6), (1, 6)], {"alpha": 0.5, "beta": 2.0}),
        ([32, 8], [(6, 8)], {"transB": 1}),
    ],
    "MatMul": [([2, 16, 8], [(8, 6)], {}), ([2, 16, 8], [(2, 8, 6)], {})],
}
FORMS = [(op, x) for op, kind in KINDS.items() if kind.layer is not Layer for x in EXAMPLES[op]]


@pytest.fixture(params=FORMS, ids=str)
def net(request):
    op_type, (shape, constants, attributes) = request.param
    net = Net("layer")
    operands = net.input("x", shape), *(net.random(*each, scale=0.3) for each in constants)
    net.output(net.op(op_type, *operands, out="y", **attributes))
    return net


def test_its_matrix_holds_the_weight_and_gives_the_output(net):
    (layer,), (feeds,) = weighted_layers(prepare(net.ir())), net.batches(1)
    matrix = layer.matrix()
    assert layer.obstacle() is None and matrix.size == layer.weights
    np.testing.assert_array_equal(
        layer.stored(matrix), matrix[0] if layer.is_dense else layer.tensor.numpy()
    )
    if (partners := layer.partners()) is not None:
        np.testing.assert_array_equal(partners[partners], np.arange(layer.depth))
    if layer.is_plain:
        rows = sample_rows(feeds["x"], layer.window, 1 << 20, net.rng)
        products = rows.reshape(len(rows), layer.groups, -1).transpose(1, 0, 2) @ matrix
        bias = 0 if layer.bias is None else layer.bias_vector()
        want = np.moveaxis(run(net.proto(), [feeds])[0]["y"], layer.channel_axis, -1)
        got = products.transpose(1, 0, 2).reshape(want.shape) + bias
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"bits": {"activations": "float"}}], ids=str)
def test_it_is_quantized(net, tmp_path, settings):
    result = calibrated(net, tmp_path, **settings)
    assert {layer.weight.dtype for layer in result.report.calibration.layers} == {"int8"}
    assert result.sqnr_db > 28
