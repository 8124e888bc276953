"""Graphs and values that strain the engine, beyond the awkward cases."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import quantcli
from quantcli.graph.layers.patches import Window, sample_rows
from tests.awkward.cases import CASES
from tests.nets import Net, describe, normal, op_types, run
from tests.quantize.runs import SAMPLES, calibrated, mixed_net, sample

RELOAD = """
import sys, numpy as np, onnxruntime as ort
data = np.load(sys.argv[2])
logits = ort.InferenceSession(sys.argv[1]).run(None, {"image": data["image"].astype("f4")})[0]
print(np.mean(logits.argmax(1) == data["label"]))
"""


def test_lenet_keeps_its_accuracy_and_reloads_in_a_fresh_process(tmp_path):
    report = sample("lenet", tmp_path / "out.onnx", bits=8)
    drift = report.drift.outputs[0]
    command = [sys.executable, "-c", RELOAD, tmp_path / "out.onnx", SAMPLES / "lenet/eval.npz"]
    accuracy = float(subprocess.run(command, capture_output=True, check=True).stdout)
    assert accuracy == pytest.approx(drift.accuracy_after)
    assert drift.accuracy_before - accuracy < 0.01
    assert report.kernels.integer_layers == 5
    assert op_types(tmp_path / "out.onnx").count("QuantizeLinear") <= 9


@pytest.mark.parametrize("has_aim", [False, True])
def test_the_same_inputs_give_the_same_bytes_on_any_number_of_threads(tmp_path, has_aim):
    first = calibrated(mixed_net(), tmp_path, float_layers=has_aim)
    again = tmp_path / "again.onnx"
    quantcli.calibrate(first.source, tmp_path / "calib", again, threads=2, float_layers=has_aim)
    assert first.output.read_bytes() == (tmp_path / "again.onnx").read_bytes()


def test_no_sample_serves_twice(tmp_path):
    report = calibrated(mixed_net(), tmp_path).report
    parts = report.calibration.samples, report.calibration.steering_samples, report.drift.samples
    assert (parts, report.drift.data) == ((96, 16, 16), "held_out")


def test_a_lone_sample_is_refused_for_static_scales_and_two_are_both_fitted(tmp_path):
    net = mixed_net()
    x = net.batches(1)[0]["x"]
    with pytest.raises(quantcli.DataError, match="a single sample"):
        calibrated(net, tmp_path, data={"x": x[[0, 0, 0]]})
    alone = calibrated(net, tmp_path, data={"x": x[:1]}, bits={"activations": "float"}).report
    assert alone.passed and "only 1 independent" in alone.thin_evidence
    report = calibrated(net, tmp_path, data={"x": x[:2]}).report
    assert (report.calibration.samples, report.drift.data) == (2, "calibration")
    assert any("only 2" in warning for warning in report.warnings)


def test_layers_in_a_loop_are_quantized(tmp_path):
    net = Net("loop")
    x = net.input("x", [64, 16])
    with net.subgraph() as body:
        body.input.extend(
            [describe("i", [], "i8"), describe("go", [], bool), describe("h", [64, 16])]
        )
        net.output(net.op("Identity", "go"), net.op("Tanh", net.dense("h", 16, 16)))
    last = net.op("Loop", net.const(3), net.const(True), x, body=body)
    net.graph.output.append(describe(last, [64, 16]))
    result = calibrated(net, tmp_path)
    assert result.report.kernels.integer_share == 1
    assert result.sqnr_db > 30


def test_a_branch_that_never_ran_computes_in_float(tmp_path):
    net = Net("branch")
    x, flag = net.dense(net.input("x", [64, 16]), 16, 16), net.switch("flag")
    net.feeds["flag"] = lambda index: np.asarray(index < 8)
    branches = {}
    for name in ("then_branch", "else_branch"):
        with net.subgraph() as branches[name]:
            net.output(net.project(net.op("Tanh", x), 16, 16))
    net.output(net.op("If", flag, **branches))
    result = calibrated(net, tmp_path)
    assert list(result.reasons.values()) == [
        "the calibration data never reaches it; its weights are stored in 8 bits"
    ]
    assert result.sqnr_db > 30


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("f4").min, -np.inf])
def test_masks_survive_full_mode(tmp_path, fill):
    net = Net("mask")
    mask = net.const(np.where(np.tri(12), 0, fill).astype("f4"))
    net.output(net.attend(net.input("x", ["batch", 12, 16]), 16, lambda x: net.op("Add", x, mask)))
    result = calibrated(net, tmp_path, mode="full")
    assert "Softmax" in {layer.op_type for layer in result.report.calibration.left_in_float}
    assert result.sqnr_db > 25


@pytest.mark.parametrize(("factor", "joined"), [(1.0, True), (100.0, False)])
def test_a_concat_shares_one_scale_unless_that_crushes_an_input(tmp_path, factor, joined):
    net = Net("concat")
    x = net.image()
    loud = net.op("Conv", x, net.const(net.kernel(4, 8) * factor), pads=[1] * 4)
    net.output(net.conv(net.op("Concat", net.conv(x, 4, 8), loud, axis=1), 16, 4))
    result = calibrated(net, tmp_path, effort="fast")
    first, second, _ = result.report.calibration.layers
    assert (first.output.scale == second.output.scale) == joined
    assert any("crush" in reason for reason in result.reasons.values()) != joined


def test_float16_layers_that_stay_in_float_keep_their_size(tmp_path):
    net = Net("half")
    net.dtype = np.float16
    x = net.op("Relu", net.dense(net.input("x", ["batch", 5, 64], normal(), np.float16), 64, 64))
    net.output(x, net.op("MatMul", x, net.random(64, 64, scale=0.1, name="kept"), out="last"))
    result = calibrated(net, tmp_path, exclude=["/last"])
    assert result.constants["kept"].dtype == np.float16
    assert result.report.size_ratio < 0.9
    assert result.sqnr_db > 30


def test_a_tied_head_gets_a_static_scale(tmp_path):
    net = Net("tied")
    table = net.random(400, 256, scale=0.2)
    hidden = net.op("Tanh", net.project(net.op("Gather", table, net.tokens(400)), 256, 256))
    net.output(net.op("MatMul", hidden, net.op("Transpose", table, perm=[1, 0])))
    result = calibrated(net, tmp_path)
    assert result.report.embedding.tables[0].heads[0].form == "static_integer"
    assert result.report.size_ratio < 0.3
    assert result.sqnr_db > 30


def test_a_weight_with_nan_is_named(tmp_path):
    net = Net("nan")
    net.output(net.op("MatMul", net.input("x", [8, 4]), net.const(np.full((4, 4), np.nan), "w")))
    with pytest.raises(quantcli.ModelError, match="NaN or infinity in 'w'"):
        calibrated(net, tmp_path)


def test_runtime_fusions_are_undone(tmp_path):
    source, fused = mixed_net().save(tmp_path), tmp_path / "fused.onnx"
    quantcli.fuse(source, fused, fusion={"runtime_operators": True})
    assert "FusedConv" in op_types(fused)
    result = calibrated(fused, tmp_path)
    assert result.report.kernels.integer_share == 1
    assert {node.domain for node in onnx.load(result.output).graph.node} == {""}


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"pads": [1, 0, 2, 1], "strides": [2, 1]},
        {"dilations": [2, 2], "pads": [2] * 4},
        {"auto_pad": "SAME_UPPER", "strides": [2, 3]},
        {"auto_pad": "SAME_LOWER"},
    ],
    ids=str,
)
def test_patches_times_the_weight_are_the_convolution(attributes):
    net = Net("patches")
    weight = net.rng.normal(size=(5, 4, 3, 2))
    net.output(net.op("Conv", net.image(), net.const(weight), out="y", **attributes))
    batch = net.batches(1)[0]
    want = run(net.proto(), [batch])[0]["y"].transpose(0, 2, 3, 1).reshape(-1, 5)
    rows = sample_rows(batch["x"], Window.of(net.ir().graph[0], (3, 2)), 10_000, net.rng)
    np.testing.assert_allclose(rows @ weight.reshape(5, -1).T, want, atol=1e-4)


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_relu_that_shares_a_signed_qparams_keeps_its_layer_on_integers(tmp_path, effort):
    net = Net("signed")
    x = net.image()
    both = net.op("Concat", net.op("Relu", net.conv(x, 4, 8)), net.conv(x, 4, 8), axis=1)
    net.output(net.conv(both, 16, 4))
    result = calibrated(net, tmp_path, effort=effort)
    assert result.kernels["QLinearConv"] == 3
    assert result.sqnr_db > 32


def test_relu6_still_clips_at_six_after_equalisation(tmp_path):
    net, sizes = Net("relu6"), np.geomspace(0.1, 8, 16)

    def padded(rng, shape):
        return np.where(np.arange(8) < 4, rng.normal(size=shape), 0)

    x = net.input("x", ["batch", 4, 8, 8], padded)
    weight = net.const(net.kernel(4, 16) * sizes[:, None, None, None])
    x = net.op("Conv", x, weight, net.const(np.linspace(0.003, 0.06, 16)))
    x = net.op("Clip", x, net.const(0.0), net.const(6.0))
    net.output(
        net.op("Conv", x, net.const(net.kernel(16, 8) / np.minimum(sizes, 3)[:, None, None]))
    )
    result = calibrated(net, tmp_path, methods={"equalisation": True})
    assert result.report.kernels.integer_share == 1
    assert result.sqnr_db > 32


def test_a_large_constant_that_is_no_weight_is_listed(tmp_path):
    net = Net("positions")
    x = net.op("Tanh", net.dense(net.input("x", [1, 1024, 8]), 8, 64))
    net.output(net.op("Add", x, net.random(1024, 64, name="positions"), out="placed"))
    assert "'positions'" in calibrated(net, tmp_path, effort="fast").reasons["/placed"]


def test_a_random_model_is_measured_with_equal_seeds(tmp_path):
    net = Net("random")
    x = net.input("x", [64, 16])
    net.output(net.dense(net.op("Add", x, net.op("RandomNormalLike", x)), 16, 8))
    result = calibrated(net, tmp_path)
    assert result.report.drift.outputs[0].sqnr_db > 30
    assert not any(
        a.name == "seed" for n in onnx.load(result.output).graph.node for a in n.attribute
    )


@pytest.mark.parametrize(
    ("case", "settings", "least_db"),
    [
        ("if_branches", {"bits": {"weights": 4, "activations": "float"}}, 12),
        ("if_branches", {"bits": {"activations": "float"}}, 30),
        ("tiny_weights_large_bias", {"bits": 16}, 50),
        ("tiny_weights_large_bias", {"target": "symmetric"}, 25),
        ("saturating_products", {"target": "symmetric"}, 25),
    ],
    ids=str,
)
def test_awkward_models_under_other_settings(tmp_path, case, settings, least_db):
    net = Net(case)
    CASES[case].build(net)
    assert calibrated(net, tmp_path, **settings).sqnr_db > least_db


def test_ort_vnni_is_right_or_warns_of_this_processor(tmp_path):
    net = Net("saturating")
    CASES["saturating_products"].build(net)
    result = calibrated(net, tmp_path, target="ort-vnni", effort="fast")
    assert any("overflows" in text for text in result.report.warnings) == (result.sqnr_db < 25)
