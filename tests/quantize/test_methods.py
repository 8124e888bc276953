import numpy as np
import pytest

from quantcli.quantize.methods.bias_correction import BiasCorrection
from quantcli.quantize.transforms.flat import flat_row
from quantcli.registry import METHODS
from tests.nets import Net, op_types
from tests.quantize.runs import calibrated, mixed_net, sample, uneven_net


def gain(net, folder, *methods, over=(), **settings):
    """How many dB `methods` add, on unseen batches."""
    source, found = net.save(folder), []
    for names in (over, (*over, *methods)):
        chosen = {name: name in names for name in METHODS}
        found.append(calibrated(source, folder, methods=chosen, **settings).sqnr_db)
    return found[1] - found[0]


def test_equalisation_saves_quiet_channels_and_folds_into_the_normalisation(tmp_path):
    assert gain(uneven_net(), tmp_path, "equalisation") > 10
    assert "Mul" not in op_types(tmp_path / "out.onnx")


def test_equalisation_between_convolutions_costs_no_node(tmp_path):
    net, sizes = Net("convs"), np.geomspace(0.03, 3, 8)
    x = net.op("Conv", net.image(), net.const(net.kernel(4, 8) * sizes[:, None, None, None]))
    weight = net.const(net.kernel(8, 32) / sizes[:, None, None])
    x = net.op("Relu", net.op("Conv", net.op("Relu", x), weight, pads=[1] * 4))
    net.output(net.project(net.op("Flatten", x), 32 * 36, 8))
    assert gain(net, tmp_path, "equalisation", holdout=0.125) > 5
    kinds = [kind for kind in op_types(tmp_path / "out.onnx") if not kind.endswith("Linear")]
    assert kinds[:3] == ["Conv", "Relu", "Conv"]


def test_outliers_take_a_float_path(tmp_path):
    net = Net("outliers")

    def spiky(rng, shape):
        x = rng.normal(size=shape)
        x[:, 0, :2] = 800  # as on a transformer's first token
        return x

    x = net.input("x", ["batch", 64, 128], spiky)
    net.output(net.op("LpNormalization", net.project(x, 128, 64)))
    assert gain(net, tmp_path, "outliers", over=["equalisation"]) > 3


@pytest.mark.parametrize("layer", ["conv", "dense"])
def test_rounding_uses_correlated_inputs(tmp_path, layer):
    net = Net("rounding")

    def smooth(rng, shape):
        return rng.normal(size=shape).cumsum(1).cumsum(-1)

    x = net.input("x", ["batch", 8, 8, 8], smooth)
    net.output(getattr(net, layer)(x, 8, 32))
    assert gain(net, tmp_path, "rounding", bits={"weights": 4, "activations": 16}) > 1.5


def test_bias_correction_removes_the_mean_error(tmp_path):
    net = Net("bias")
    x = net.input("x", [64, 32], lambda rng, shape: rng.normal(5, 1, shape))
    net.output(net.dense(x, 32, 32))
    assert gain(net, tmp_path, "bias_correction", bits={"weights": 4}) > 8


def test_the_flat_row_is_the_one_that_repeats():
    rows = np.random.default_rng(0).normal(size=(400, 12)).astype("f4")
    assert flat_row(rows) is None
    rows[::10] = rows[0]
    np.testing.assert_array_equal(flat_row(rows), rows[0])


def test_a_method_that_does_harm_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(BiasCorrection, "correct", lambda _, __, ___, earlier: earlier + 1)
    run = calibrated(mixed_net(), tmp_path, methods={"sequential": False})
    assert not run.methods["bias_correction"].kept
    assert run.methods["bias_correction"].gain_db < -10
    assert run.methods["rounding"].kept
    assert run.sqnr_db > calibrated(run.source, tmp_path, "fast", effort="fast").sqnr_db


@pytest.mark.parametrize("name", ["lenet", "resnet_mini", "glosses"])
def test_balanced_beats_fast_on_the_trained_models(tmp_path, name):
    fast, balanced = (
        sample(name, tmp_path / "out.onnx", effort=effort).drift.outputs[0].sqnr_db
        for effort in ("fast", "balanced")
    )
    assert balanced > fast


def test_an_input_that_barely_varies_is_not_reported_as_ruined(tmp_path):
    net = Net("steady")
    level = net.rng.normal(size=32)
    x = net.input("x", [16, 32], lambda rng, shape: level + rng.normal(0, 1e-7, shape))
    net.output(net.dense(x, 32, 8), net.op("Neg", net.input("varied", [16, 32])))
    run = calibrated(net, tmp_path)
    assert run.sqnr_db > 40
    assert run.report.calibration.layers[0].sqnr_db > 30


@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf])
def test_a_mask_in_the_output_does_not_hide_what_a_method_gains(tmp_path, mask):
    net = uneven_net()
    y = net.graph.output.pop().name
    net.output(net.op("Where", net.const(np.arange(64) > 0), y, net.const(mask)))
    assert calibrated(net, tmp_path).methods["equalisation"].gain_db > 10


def gated_convolutions(shape, biased=True):
    net, ones = Net("gated"), (1,) * (len(shape) - 2)
    x = net.input("x", shape)
    for kernel in ones, tuple(3 * one for one in ones), ones:
        bias = [net.random(16)] if biased else []
        pads = [size // 2 for size in kernel] * 2
        y = net.op("Conv", x, net.random(16, 16, *kernel, scale=0.2), *bias, pads=pads)
        x = net.op("Add", x, net.op("Mul", y, net.op("Sigmoid", y)))
    net.output(x)
    return net


@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize("shape", [["batch", 16, 8, 8], [4, 16, 8, 8], ["batch", 16, 32]], ids=str)
def test_pointwise_convolutions_keep_integer_kernels_and_a_float_output(tmp_path, shape, biased):
    source = gated_convolutions(shape, biased).save(tmp_path)
    plain = calibrated(source, tmp_path, "plain", effort="fast")
    run = calibrated(source, tmp_path, effort="fast", methods={"pointwise": True})
    assert run.sqnr_db > plain.sqnr_db + 0.3
    layers = run.report.calibration.layers
    assert [(x.op_type, x.output is None) for x in layers] == [("Conv", x) for x in (1, 0, 1)]
    kernels = run.kernels
    assert (kernels["MatMulIntegerToFloat"] + kernels["QGemm"], kernels["QLinearConv"]) == (2, 1)
    # Shapes that are worked out on each run would fragment the heap.
    assert not kernels["Shape"]
    assert kernels["QuickGelu"] == 3


def test_a_pointwise_convolution_before_an_integer_layer_stays_one(tmp_path):
    net = Net("chained")
    net.output(net.conv(net.op("Conv", net.image(), net.random(8, 4, 1, 1)), 8, 4))
    run = calibrated(net, tmp_path, effort="fast", methods={"pointwise": True})
    assert run.kernels["QLinearConv"] == 2 and not run.methods["pointwise"].kept
