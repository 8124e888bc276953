import json

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import quantcli
from quantcli.api.commands import inspect
from tests.nets import Net, run, sqnr_db
from tests.peers import quantize_static, small_classifier


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("compare"), small_classifier()
    model, batches = net.save(folder), net.batches()
    quantize_static(model, folder / "qdq.onnx", batches, per_channel=True)
    quantize_static(model, folder / "qlinear.onnx", batches, quant_format=QuantFormat.QOperator)
    quantize_static(model, folder / "narrow.onnx", [{"x": batches[0]["x"] / 4}])
    quantize_static(model, folder / "wide.onnx", batches, activation_type=QuantType.QUInt16)
    return folder


def compare(folder, name, **settings):
    paths = folder / "model.onnx", folder / name, folder / "eval"
    return quantcli.compare(*paths, threads=1, **settings).report


@pytest.mark.parametrize("name", ["qdq.onnx", "qlinear.onnx", "wide.onnx"])
def test_drift_is_what_onnxruntime_alone_gives(folder, name):
    batches = [dict(np.load(path)) for path in sorted((folder / "eval").iterdir())]
    want, got = (
        [outputs["logits"] for outputs in run(folder / file, batches, optimize=True)]
        for file in ("model.onnx", name)
    )
    report = compare(folder, name)
    assert report.drift.outputs[0].sqnr_db == pytest.approx(sqnr_db(want, got), abs=0.01)
    assert report.drift.samples == 32 and not report.written
    assert report.kernels.integer_layers == (0 if name == "wide.onnx" else 3)


@pytest.mark.parametrize(("name", "each"), [("qdq.onnx", "channel"), ("qlinear.onnx", "tensor")])
def test_scales_and_zero_points_are_those_in_the_file(folder, name, each):
    stored = {
        t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(folder / name).graph.initializer
    }
    found = inspect(folder / name).report.inspection
    first = found.layers[0]
    assert (first.input.tensor, first.input.dtype) == ("x", "uint8")
    assert (first.input.scale_min, first.input.zero_point_max) == (
        stored["x_scale"],
        stored["x_zero_point"],
    )
    scales = stored[first.weight.tensor.replace("_quantized", "_scale")]
    assert (first.weight.scale_min, first.weight.scale_max) == (scales.min(), scales.max())
    assert (first.weight.dtype, first.weight.granularity) == ("int8", each)
    assert found.inputs[0].shape == ("batch", 4, 8, 8)
    assert all(layer.input and layer.weight for layer in found.layers) and len(found.layers) == 3


def test_the_estimate_of_a_weights_error_is_close_to_the_truth(folder):
    weight = inspect(folder / "qlinear.onnx").report.inspection.layers[2].weight
    tensors = [
        *onnx.load(folder / "model.onnx").graph.initializer,
        *onnx.load(folder / "qlinear.onnx").graph.initializer,
    ]
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in tensors}
    exact, codes = stored[weight.tensor.removesuffix("_quantized")], stored[weight.tensor]
    assert weight.sqnr_db == pytest.approx(sqnr_db([exact], [codes * weight.scale_min]), abs=0.3)


def test_clipping_is_found_in_the_layer_that_suffers_it(folder):
    sound, narrow = (compare(folder, n).inspection.layers for n in ("qdq.onnx", "narrow.onnx"))
    assert max(layer.input.observed.clipped for layer in sound) < 0.01
    assert narrow[0].input.observed.clipped > 0.2
    assert narrow[0].sqnr_db < 15 < 30 < sound[0].sqnr_db


@pytest.mark.parametrize(
    ("port", "output", "message"), [("z", "logits", "takes"), ("x", "logit", "Did you mean")]
)
def test_models_with_other_interfaces_are_refused(folder, tmp_path, port, output, message):
    net = Net()
    net.output(net.op("Relu", net.image(name=port), out=output))
    with pytest.raises(quantcli.ModelError, match=message):
        compare(folder, net.save(tmp_path))


def test_the_model_that_cannot_run_is_named(folder, tmp_path):
    net = Net()
    net.output(net.op("Reshape", net.image(), net.const([-1, 7]), out="logits"))
    with pytest.raises(quantcli.ModelError, match=f"{tmp_path.name}.model.onnx: "):
        compare(folder, net.save(tmp_path))


def test_a_grid_that_spans_a_mask_is_observed(tmp_path):
    net = Net()
    grid = net.const(np.finfo("f4").max / 255), net.const(np.uint8(255))
    net.output(net.op("DequantizeLinear", net.op("QuantizeLinear", net.image(), *grid), *grid))
    net.save(tmp_path)
    assert compare(tmp_path, "model.onnx").inspection.activations[0].sqnr_db == 0


@pytest.fixture(scope="module")
def baseline(folder):
    path = folder / "baseline.json"
    path.write_text(compare(folder, "qdq.onnx").model_dump_json(), encoding="utf-16")
    return path


def test_a_run_equals_its_own_baseline(folder, baseline):
    report = compare(folder, "qdq.onnx", gates={"baseline": baseline, "tolerance": {"sqnr_db": 0}})
    assert report.passed and len(report.gates) == 5 and report.changes == ()


def test_a_regression_fails_unless_it_is_tolerated(folder, baseline):
    report = compare(folder, "narrow.onnx", gates={"baseline": baseline})
    verdict = report.gates[0]
    assert (verdict.title, verdict.passed) == ("baseline sqnr_db on logits", False)
    assert verdict.limit == verdict.baseline - 1
    tolerance = {"sqnr_db": 60, "top1_agreement": 1}
    assert compare(
        folder, "narrow.onnx", gates={"baseline": baseline, "tolerance": tolerance}
    ).passed


def test_a_lost_kernel_fails_and_what_changed_is_listed(folder, baseline):
    report = compare(folder, "wide.onnx", gates={"baseline": baseline}, seed=3)
    assert "baseline integer_share" in [gate.gate for gate in report.gates if not gate.passed]
    changes = [(change.what, change.before, change.after) for change in report.changes]
    assert {("seed", "0", "3"), ("layer /conv_3", "integer", "simulated")} <= set(changes)


def test_an_output_that_the_baseline_had_must_still_be_there(folder, baseline, tmp_path):
    path = tmp_path / "other.json"
    path.write_text(baseline.read_text("utf-16").replace('"logits"', '"scores"'))
    assert not compare(folder, "qdq.onnx", gates={"baseline": path}).passed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<html>", "not JSON"),
        ("[]", "not a quantcli report"),
        (json.dumps({"schema_version": 99}), "newer"),
    ],
)
def test_a_bad_baseline_is_refused(folder, tmp_path, content, message):
    (tmp_path / "old.json").write_text(content)
    with pytest.raises(quantcli.ConfigError, match=message):
        compare(folder, "qdq.onnx", gates={"baseline": tmp_path / "old.json"})
