"""What fusion is for: in `calibrate`, its patterns land on integer kernels."""

from pathlib import Path

import pytest

import quantcli
from tests.nets import Net, op_types, worst_sqnr_db


def residual_block(layer: str, clamp: str, forked: bool = True) -> Net:
    """Three layers with BatchNorm. The Add takes the first one's result, or else a second input."""
    net = Net()

    def normalised(x: str) -> str:
        return net.norm(net.conv(x, 16, 16) if layer == "Conv" else net.dense(x, 16, 16), 16)

    def clamped(x: str) -> str:
        limits = [net.const(0.0), net.const(6.0)] if clamp == "Clip" else []
        return net.op(clamp, x, *limits)

    shape = ["batch", 16, 8, 8] if layer == "Conv" else ["batch", 16]
    stem = clamped(normalised(net.input("x", shape)))
    skip = stem if forked else net.input("skip", shape)
    net.output(normalised(clamped(net.op("Add", normalised(stem), skip))))
    return net


@pytest.mark.parametrize("granularity", ["channel", "tensor"])
@pytest.mark.parametrize("activation_dtype", ["uint8", "int8", "auto"])
@pytest.mark.parametrize("clamp", ["Relu", "Clip"])
@pytest.mark.parametrize("layer", ["Conv", "Gemm"])
def test_a_residual_block_runs_on_integer_kernels(
    layer: str, clamp: str, activation_dtype: str, granularity: str, tmp_path: Path
) -> None:
    # onnxruntime has no integer kernel around an int8 activation with two consumers.
    net, output = residual_block(layer, clamp, activation_dtype != "int8"), tmp_path / "out.onnx"
    source = net.save(tmp_path)
    settings = {"activation_dtype": activation_dtype, "granularity": granularity}
    report = quantcli.calibrate(
        source, tmp_path / "calib", output, effort="fast", **settings
    ).report
    assert [found.kernel for found in report.kernels.layers] == ["integer"] * 3
    assert "BatchNormalization" not in op_types(output)
    assert worst_sqnr_db(source, output, net.batches()) > 25


@pytest.mark.parametrize("layer", ["Conv", "Gemm"])
def test_the_runtimes_own_operators_are_undone(layer: str, tmp_path: Path) -> None:
    net, fused, output = residual_block(layer, "Relu"), tmp_path / "f.onnx", tmp_path / "q.onnx"
    source = net.save(tmp_path)
    quantcli.fuse(source, fused, fusion={"runtime_operators": True})
    assert f"Fused{layer}" in op_types(fused)
    report = quantcli.calibrate(fused, tmp_path / "calib", output, effort="fast").report
    assert [found.kernel for found in report.kernels.layers] == ["integer"] * 3
    assert worst_sqnr_db(source, output, net.batches()) > 25


def test_a_batch_norm_with_no_layer_before_it_is_quantized_too(tmp_path: Path) -> None:
    net, output = Net(), tmp_path / "out.onnx"
    y = net.op("Relu", net.conv(net.input("x", ["batch", 16, 8, 8]), 16, 16))
    net.output(net.conv(net.op("Relu", net.norm(y, 16)), 16, 16))
    source = net.save(tmp_path)
    report = quantcli.calibrate(source, tmp_path / "calib", output, effort="fast").report
    assert {found.kernel for found in report.kernels.layers} == {"integer"}
    assert "BatchNormalization" not in op_types(output)
    assert worst_sqnr_db(source, output, net.batches()) > 25
