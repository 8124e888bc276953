"""Results that have to hold on data that calibration did not see."""

import numpy as np
import pytest
from onnx.helper import make_node

import quantcli
from quantcli.api.commands import inspect
from tests.nets import Net, op_types, run
from tests.quantize.runs import calibrated
from tests.quantize.test_methods import gain

AS_CONV = {"pointwise": False}


def test_a_class_that_never_fired_in_calibration_still_can(tmp_path):
    net = Net("rare")
    rng, shape = np.random.default_rng(1), (8, 8, 8, 8)
    x = net.input("x", ["batch", *shape[1:]])
    logits = net.op("Conv", x, net.const(np.eye(8).reshape(8, 8, 1, 1)), net.const([-7.0] * 8))
    net.output(net.op("Sigmoid", logits))
    source = net.save(tmp_path)
    quiet = rng.normal(size=(64, *shape[1:])).astype("f4")
    quiet[:, 0] *= 4  # only the first class ever scores
    result = calibrated(source, tmp_path, data={"x": quiet}, task="none", methods=AS_CONV)
    loud = rng.normal(size=shape).astype("f4")
    loud[:, 0] = 12
    assert next(iter(run(result.output, [{"x": loud}])[0].values()))[:, 0].min() > 0.95
    (layer,) = result.report.calibration.layers
    assert layer.output.high >= 5.9


def test_more_copies_of_the_samples_give_the_same_model(tmp_path):
    net = Net("copies")
    net.output(net.conv(net.op("Relu", net.conv(net.image(), 4, 8)), 8, 4))
    source, x = net.save(tmp_path), np.random.default_rng(0).normal(size=(16, 4, 8, 8))
    once, often = (
        calibrated(source, tmp_path, f"x{n}", data={"x": np.tile(x, (n, 1, 1, 1))}) for n in (1, 8)
    )
    assert often.sqnr_db == pytest.approx(once.sqnr_db, abs=0.1)


def test_later_layers_absorb_the_error_of_earlier_ones(tmp_path):
    net = Net("chain")
    mix = net.rng.normal(size=(6, 48))
    x = net.input("x", [64, 48], lambda rng, shape: rng.normal(size=(shape[0], 6)) @ mix)
    for _ in range(4):
        x = net.op("Relu", net.dense(x, 48, 48))
    net.output(net.dense(x, 48, 8))
    settings = {"over": ["bias_correction"], "bits": {"weights": 4}}
    assert gain(net, tmp_path, "sequential", **settings) > 2


def test_the_bytes_do_not_depend_on_the_threads(tmp_path):
    net = Net("threads")
    x = net.op("Relu", net.dense(net.input("x", [128, 800]), 800, 800))
    net.output(net.dense(x, 800, 16))
    source = net.save(tmp_path)
    for threads in (1, 3):
        quantcli.calibrate(
            source, source.parent / "calib", tmp_path / f"{threads}.onnx", threads=threads
        )
    assert (tmp_path / "1.onnx").read_bytes() == (tmp_path / "3.onnx").read_bytes()


def test_a_layer_that_is_too_wide_for_one_hessian_is_fitted_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("quantcli.numerics.hessian._WIDEST", 24)
    net = Net("wide")
    x = net.input("x", [256, 64], lambda rng, shape: rng.normal(size=shape).cumsum(1))
    net.output(net.dense(x, 64, 32))
    assert gain(net, tmp_path, "rounding", bits={"weights": 4, "activations": 16}) > 5


def test_a_filter_bank_before_a_log_stays_in_float(tmp_path):
    net = Net("spectrum")
    x = net.op("Conv", net.input("x", ["batch", 1, 256]), net.random(16, 1, 32), out="bank")
    x = net.op("Log", net.op("Add", net.op("Mul", x, x), net.const(1e-6)))
    net.output(net.op("Conv", x, net.random(32, 16, 3, scale=0.1)))
    result = calibrated(net, tmp_path)
    assert "filter bank" in result.reasons["/bank"]
    assert result.sqnr_db > 30


def test_weights_without_a_kernel_are_decoded_once_at_load(tmp_path):
    net = Net("load")
    net.output(net.conv(net.op("Relu", net.conv(net.image(), 4, 32)), 32, 32))
    result = calibrated(net, tmp_path, bits={"activations": "float"})
    assert {"Cast", "Mul"} <= set(op_types(result.output))
    assert not {"Cast", "Mul", "DequantizeLinear"} & set(result.kernels)
    assert result.sqnr_db > 40
    described = inspect(result.output).report.inspection.layers
    assert [x.weight.granularity for x in described] == ["channel"] * 2


def test_scores_that_are_joined_with_boxes_and_split_again_stay_open(tmp_path):
    net, ones = Net("head"), np.eye(8).reshape(8, 8, 1, 1)
    x = net.input("x", ["batch", 8, 8, 8])
    logits = net.op("Conv", x, net.const(ones), net.const([-7.0] * 8))
    joined = net.op("Concat", net.op("Tanh", x), logits, axis=1)
    net.graph.node.append(make_node("Split", [joined], ["boxes", "scores"], axis=1))
    net.output(net.conv("boxes", 8, 4))
    net.output(net.op("Sigmoid", "scores"))
    result = calibrated(net.save(tmp_path), tmp_path, task="none", effort="fast")
    assert result.report.calibration.layers[0].output.high >= 5.9
