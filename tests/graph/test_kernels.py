import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic

from quantcli.api.commands import inspect
from tests.nets import Net, describe
from tests.peers import quantize_static, small_classifier


def kernels_of(path):
    return inspect(path, threads=1).report.kernels


def by_name(net, folder):
    return {layer.name: layer.kernel for layer in kernels_of(net.save(folder)).layers}


def snapped(net, x, dtype="u1"):
    grid = net.const(0.05), net.const(np.array(100, dtype))
    return net.op("DequantizeLinear", net.op("QuantizeLinear", x, *grid), *grid)


def weight(net, *shape):
    codes = net.const(net.rng.integers(-60, 60, shape).astype("i1"))
    return net.op("DequantizeLinear", codes, net.const(0.01), net.const(np.int8(0)))


def test_a_float_model_has_no_integer_kernels(tmp_path):
    found = kernels_of(small_classifier().save(tmp_path))
    assert (found.integer_layers, found.integer_share, found.dynamic) == (0, 0, False)
    assert [layer.weights for layer in found.layers] == [576, 2304, 10240]


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize("named", [True, False])
def test_another_tools_static_model(tmp_path, form, named):
    net = small_classifier()
    path = quantize_static(
        net.save(tmp_path),
        tmp_path / "q.onnx",
        net.batches(),
        quant_format=form,
        op_types_to_quantize=["Conv"],
    )
    if not named:
        model = onnx.load(path)
        for node in model.graph.node:
            node.name = ""
        onnx.save(model, path)
    found = kernels_of(path)
    assert [layer.kernel for layer in found.layers] == ["integer", "integer", "float"]
    assert found.integer_share == pytest.approx(2880 / 13120)
    assert not found.dynamic


def test_dynamic_scales_are_seen(tmp_path):
    path = tmp_path / "q.onnx"
    quantize_dynamic(small_classifier().save(tmp_path), path, weight_type=QuantType.QUInt8)
    found = kernels_of(path)
    assert found.dynamic and found.integer_share == 1


def test_qdq_that_the_runtime_does_not_fuse_is_simulated(tmp_path):
    net = Net()
    x = snapped(net, net.image())
    fused = snapped(net, net.op("Conv", x, weight(net, 4, 4, 1, 1), out="fused"))
    wide = snapped(net, net.op("ConvTranspose", fused, weight(net, 4, 4, 1, 1), out="transposed"))
    net.output(net.op("Conv", wide, weight(net, 4, 4, 1, 1), out="float_output"))
    expected = {"/fused": "integer", "/transposed": "simulated", "/float_output": "simulated"}
    assert by_name(net, tmp_path) == expected


def test_a_float_layer_that_the_runtime_quantizes_itself_is_integer(tmp_path):
    net = Net()
    net.output(
        snapped(net, net.op("Conv", snapped(net, net.image()), net.random(4, 4, 1, 1), out="y"))
    )
    assert by_name(net, tmp_path) == {"/y": "integer"}


def test_weight_only_and_integer_layers_of_one_size_are_told_apart(tmp_path):
    net = Net()
    net.versions(21, 10)
    x = net.input("x", ["batch", 3, 32])
    codes = onnx.helper.make_tensor("codes", onnx.TensorProto.INT4, [32, 32], [1] * 1024)
    net.graph.initializer.append(codes)
    blocks = net.op("DequantizeLinear", "codes", net.const(np.ones((2, 32))), axis=0, block_size=16)
    x = net.op("MatMul", net.op("MatMul", x, net.random(32, 32), out="a"), blocks, out="b")
    net.output(net.op("MatMul", snapped(net, net.op("Tanh", x)), weight(net, 32, 32), out="c"))
    assert by_name(net, tmp_path) == {"/a": "float", "/b": "weight_only", "/c": "integer"}


def test_layers_inside_branches(tmp_path):
    net = Net()
    x = net.input("x", ["batch", 3, 16])
    with net.subgraph() as first:
        y = net.op("MatMul", snapped(net, x), weight(net, 16, 16), out="inside")
        first.output.append(describe(y, ["batch", 3, 16]))
    with net.subgraph() as second:
        y = net.op("MatMul", x, net.random(16, 16), out="other")
        second.output.append(describe(y, ["batch", 3, 16]))
    net.output(net.op("If", net.switch("flag"), then_branch=first, else_branch=second))
    assert by_name(net, tmp_path) == {"/inside": "integer", "/other": "float"}


def test_a_product_of_two_activations_is_not_a_layer(tmp_path):
    net = Net()
    x = net.input("x", [4, 4])
    net.output(net.op("MatMul", x, x))
    found = kernels_of(net.save(tmp_path))
    assert found.layers == () and found.integer_share is None
