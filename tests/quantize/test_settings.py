"""Each setting gives a correct model, and the kernels that the report claims."""

import numpy as np
import onnx
import pytest

import quantcli
from tests.nets import Net, op_types
from tests.quantize.runs import calibrated, mixed_net

FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return mixed_net().save(tmp_path_factory.mktemp("mixed"))


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize(
    ("settings", "least_db", "kernel"),
    [
        ({}, 28, "integer"),
        ({"mode": "full"}, 28, "integer"),
        ({"granularity": "tensor"}, 28, "integer"),
        ({"activation_dtype": "int8"}, 28, "integer"),
        ({"activation_dtype": "auto"}, 28, "integer"),
        ({"activation_scales": "dynamic"}, 28, "integer"),
        *(({"observer": x}, 22, "integer") for x in ("abs_max", "avg", "entropy", "pact")),
        ({"bits": 16}, 45, "simulated"),
        ({"bits": {"activations": 16}}, 34, "simulated"),
        ({"bits": {"weights": 16}}, 28, "simulated"),
        ({"bits": {"weights": 4}}, 11, "simulated"),
        ({"bits": 4}, 7, "simulated"),
        ({"bits": 4, "mode": "full", "activation_dtype": "int8"}, 7, "simulated"),
    ],
    ids=str,
)
def test_a_setting(mixed, tmp_path, effort, settings, least_db, kernel):
    run = calibrated(mixed, tmp_path, effort=effort, **settings)
    assert run.sqnr_db > least_db
    assert {layer.kernel for layer in run.report.kernels.layers} - {"weight_only"} == {kernel}
    assert FLOAT_KERNELS.isdisjoint(run.kernels) == (kernel == "integer")
    assert run.report.kernels.dynamic == ("activation_scales" in settings)


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_symmetric_is_int8_with_zero_points_of_zero(mixed, tmp_path, effort):
    run = calibrated(mixed, tmp_path, target="symmetric", effort=effort)
    nodes = [n for n in onnx.load(run.output).graph.node if n.op_type.endswith("uantizeLinear")]
    points = [run.constants[node.input[2]] for node in nodes]
    assert points
    assert run.sqnr_db > 26
    assert all(point.dtype == np.int8 and not point.any() for point in points)


def pair_sums(run):
    """Of adjacent weights, in the order in which x86 kernels add their products."""
    for name, codes in run.constants.items():
        if name.endswith("_q") and codes.dtype == np.int8:
            runs = np.moveaxis(codes, 1, -1).reshape(len(codes), -1) if codes.ndim > 2 else codes.T
            yield np.abs(runs[:, ::2].astype(int) + runs[:, 1::2]).max()


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_ort_vnni_alone_does_not_bound_pairs_of_weights(mixed, tmp_path, effort):
    assert max(pair_sums(calibrated(mixed, tmp_path, effort=effort))) == 128
    assert max(pair_sums(calibrated(mixed, tmp_path, effort=effort, target="ort-vnni"))) > 128


@pytest.mark.parametrize(("bits", "least_db"), [(8, 34), (4, 12)])
def test_weights_alone_need_no_data_and_gain_from_it(mixed, tmp_path, bits, least_db):
    settings = {"bits": {"weights": bits, "activations": "float"}}
    blind = calibrated(mixed, tmp_path, "blind", data=None, **settings)
    assert blind.report.passed and blind.report.drift.is_made_up
    assert "MatMulNBits" in blind.kernels
    assert "QuantizeLinear" not in op_types(blind.output)
    assert least_db < blind.sqnr_db < calibrated(mixed, tmp_path, **settings).sqnr_db


def test_a_threshold_bounds_every_qparams(mixed, tmp_path):
    layers = calibrated(mixed, tmp_path, threshold=1.5).report.calibration.layers
    assert all(max(-x.input.low, x.input.high) < 1.51 for x in layers)
    assert layers[0].input.clipped == pytest.approx(0.134, abs=0.01)


def test_an_excluded_layer_really_runs_in_float(mixed, tmp_path):
    names = [x.name for x in calibrated(mixed, tmp_path, effort="fast").report.calibration.layers]
    for name in names:
        run = calibrated(mixed, tmp_path, exclude=[name], effort="fast")
        assert "excluded" in run.reasons[name]
        assert sum(run.kernels[kernel] for kernel in FLOAT_KERNELS) == 1, name


def test_sections_and_overrides_reach_their_layers(mixed, tmp_path):
    layers = calibrated(mixed, tmp_path, effort="fast").report.calibration.layers
    run = calibrated(
        mixed,
        tmp_path,
        Conv={"granularity": "tensor"},
        float_layers=False,
        overrides=[{"match": layers[1].name, "bits": 16}],
    )
    found = [(x.weight.dtype, x.weight.granularity) for x in run.report.calibration.layers]
    assert found[:3] == [("int8", "tensor"), ("int16", "tensor"), ("int8", "tensor")]
    assert found[-1] == ("int8", "channel")
    assert run.sqnr_db > 28


def test_operator_types_can_be_chosen(mixed, tmp_path):
    run = calibrated(mixed, tmp_path, quantize_op_types=["MatMul", "Gemm"])
    assert set(run.reasons.values()) == {"Conv is not in quantize_op_types"}
    assert len(run.report.calibration.layers) == 2


@pytest.mark.parametrize("granularity", ["channel", "tensor"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "auto"])
@pytest.mark.parametrize("activation", ["Relu", "Clip"])
@pytest.mark.parametrize("layer", ["conv", "dense"])
def test_fused_blocks_land_on_integer_kernels(tmp_path, layer, activation, dtype, granularity):
    net = Net("block")
    make = getattr(net, layer)
    limits = [net.const(0.0), net.const(6.0)] if activation == "Clip" else []
    x = net.image(8) if layer == "conv" else net.input("x", [64, 8])
    x = net.op(activation, net.norm(make(x, 8, 8), 8), *limits)
    y = net.op(activation, net.op("Add", net.norm(make(x, 8, 8), 8), x), *limits)
    net.output(make(y, 8, 8))
    run = calibrated(net, tmp_path, activation_dtype=dtype, granularity=granularity)
    assert set(run.kernels).isdisjoint({*FLOAT_KERNELS, "BatchNormalization", activation})
    assert run.kernels["QLinearAdd"] == 1
    assert run.sqnr_db > 25


def test_a_batch_norm_before_a_relu_runs_on_integers(tmp_path):
    net = Net("dense block")
    x = net.conv(net.image(), 4, 8)
    x = net.op("Concat", x, net.conv(net.op("Relu", net.norm(x, 8)), 8, 8), axis=1)
    net.output(net.conv(net.op("Relu", net.norm(x, 16)), 16, 4))
    run = calibrated(net, tmp_path)
    assert set(run.kernels).isdisjoint({*FLOAT_KERNELS, "BatchNormalization", "Relu"})
    assert run.sqnr_db > 28


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": None}, "Give --data"),
        ({"exclude": ["*"]}, "nothing to quantize"),
        ({"exclude": ["/cnov*"]}, "fits no layer"),
        ({"block_size": 32}, "block_size has no effect"),
        ({"codec": "log"}, "codec has no effect"),
        ({"tune": {"enabled": True}}, "needs a gate"),
    ],
    ids=str,
)
def test_a_request_that_cannot_be_met_is_refused(mixed, tmp_path, settings, message):
    with pytest.raises(quantcli.InputError, match=message):
        calibrated(mixed, tmp_path, **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("second", [{"transB": 1}, {"alpha": -1.0}], ids=str)
def test_a_shared_weight_is_right_for_each_reader(tmp_path, second):
    net = Net("shared")
    weight = net.random(32, 32, scale=0.2)
    x = net.op("Tanh", net.op("Gemm", net.input("x", ["batch", 32]), weight))
    net.output(net.op("Gemm", x, weight, **second))
    run = calibrated(net, tmp_path, granularity="tensor", bits={"activations": "float"})
    assert run.sqnr_db > 35


def test_full_mode_covers_the_same_operators_at_any_width(mixed, tmp_path):
    runs = [calibrated(mixed, tmp_path, str(bits), bits=bits, mode="full") for bits in (8, 16)]
    assert len({op_types(run.output).count("QuantizeLinear") for run in runs}) == 1
    dynamic = calibrated(mixed, tmp_path, activation_scales="dynamic", mode="full")
    assert "Sigmoid" in {layer.op_type for layer in dynamic.report.calibration.left_in_float}


def test_an_overrides_threshold_clips_a_table(tmp_path):
    net = Net("table")
    rows = net.op("Gather", net.random(200, 32, name="table"), net.tokens(200))
    net.output(net.dense(rows, 32, 8))
    run = calibrated(net, tmp_path, overrides=[{"match": "table", "threshold": 1.5}])
    assert run.report.embedding.tables[0].clipped == pytest.approx(0.134, abs=0.02)
