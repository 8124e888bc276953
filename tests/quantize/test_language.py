"""Mixed widths at 4 bits, split tables, filling a size, and dynamic scales with data."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import quantcli
from quantcli.numerics.arithmetic import IntType, quantize
from quantcli.numerics.blocks import block_qparams
from quantcli.quantize.methods import sequential
from quantcli.system.errors import ConfigError
from tests.decoders import gated_language_model
from tests.nets import Net
from tests.quantize.runs import calibrated

FOUR = {"bits": {"weights": 4, "activations": "float"}}
TUNE = {"tune": {"enabled": True}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return gated_language_model().save(tmp_path_factory.mktemp("gated"))


@pytest.fixture(scope="module")
def runs(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {x: calibrated(source, folder, str(x), mixed_widths=x, **FOUR) for x in (True, False)}


def widths(run):
    return [layer.weight.dtype for layer in run.report.calibration.layers]


def test_eight_bits_go_to_the_layers_that_matter_unless_mixing_is_forbidden(runs):
    mixed, plain = runs[True], runs[False]
    assert set(widths(plain)) == {"uint4"} and plain.report.embedding.tables[0].bits == 8
    assert "int8" in widths(mixed)[:3] and set(widths(mixed)[3:]) == {"uint4"}
    assert mixed.report.task.kl < 0.8 * plain.report.task.kl
    float32_scales = 2 * 9 * 192 * 384 // 32
    assert mixed.report.candidate.bytes <= plain.report.candidate.bytes + float32_scales
    assert {x.kernel for x in mixed.report.kernels.layers} <= {"weight_only", "integer"}


def test_the_likely_rows_of_a_split_table_keep_eight_bits_wherever_they_stand(runs):
    table = runs[True].report.embedding.tables[0]
    assert (table.codec, table.wide_rows) == ("split", 1024 // 6) and table.bits_per_weight < 6.3
    stored = onnx.load(runs[True].output).graph.initializer
    (places,) = (onnx.numpy_helper.to_array(x) for x in stored if x.name.endswith("places"))
    assert (places[gated_language_model().common] < table.wide_rows).all()


@pytest.mark.parametrize("width", [192, 224])
def test_a_split_table_decodes_with_and_without_the_runtimes_optimizations(tmp_path, width):
    net = gated_language_model(width, depth=1)
    source, settings = net.save(tmp_path), {"overrides": [{"match": "table", "codec": "split"}]}
    run = calibrated(source, tmp_path, quantize_op_types=["Gather"], **settings)
    options, feeds = ort.SessionOptions(), {"input_ids": np.arange(1020).reshape(-1, 12)}
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    (want,) = ort.InferenceSession(source).run(["logits"], feeds)
    for each in (options, None):
        (got,) = ort.InferenceSession(run.output, each).run(["logits"], feeds)
        assert np.linalg.norm(got - want) < 0.15 * np.linalg.norm(want)


def test_a_large_model_at_four_bits_refits_only_the_last_layer_of_a_block(
    source, tmp_path, monkeypatch
):
    monkeypatch.setattr(sequential, "MANY_WEIGHTS", 0)
    with_it, without = (
        calibrated(source, tmp_path, str(x), methods={"sequential": x}, mixed_widths=False, **FOUR)
        for x in (True, False)
    )
    refitted = ["sequential" in layer.methods for layer in with_it.report.calibration.layers]
    assert refitted == [False, False, True] * 3
    assert with_it.report.task.kl < without.report.task.kl


def packed_attention(has_bias):
    """Four heads of queries and one of keys and values, of which only the values are fragile."""
    net, size = Net("packed"), 32
    net.model.opset_import.add(domain="com.microsoft", version=1)
    weight = net.rng.normal(0, 0.1, (128, 6 * size)) * np.repeat([0.1, 1], [5 * size, size])
    x = net.op("MatMul", net.input("x", [1, 16, 128]), net.const(weight), out="qkv")
    x = net.op("Add", x, net.random(6 * size, scale=0.1)) if has_bias else x
    lengths = [net.graph.initializer.add() for _ in range(2)]
    for tensor, name, value in zip(lengths, ("last", "total"), ([15], 16), strict=True):
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(value, np.int32), name))
    inputs, heads = [x, "", "", "", "", "last", "total"], {"num_heads": 4, "kv_num_heads": 1}
    net.graph.node.append(
        onnx.helper.make_node(
            "GroupQueryAttention", inputs, ["y", "k", "v"], domain="com.microsoft", **heads
        )
    )
    net.graph.output.append(onnx.helper.make_tensor_value_info("y", 1, [1, 16, 128]))
    return net


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_packed_query_key_and_value_each_get_their_own_width(tmp_path, has_bias):
    settings = {"gates": {"max_size_ratio": 0.215}, "keep_failed": True, **TUNE, **FOUR}
    run = calibrated(packed_attention(has_bias), tmp_path, **settings)
    found = {x.name: x.scheme for x in run.report.calibration.regions}
    assert list(found) == ["/qkv_query", "/qkv_key", "/qkv_value"]
    assert found["/qkv_query"] == "w4" and found["/qkv_value"].startswith("w8")
    assert run.report.fusion.check.status == "equal" and run.sqnr_db > 30
    whole = calibrated(run.source, tmp_path, "whole", overrides=[{"match": "/qkv", **FOUR}], **FOUR)
    assert [x.name for x in whole.report.calibration.layers] == ["/qkv"]


def test_a_layers_own_width_stands(source, tmp_path):
    run = calibrated(source, tmp_path, MatMul={"bits": {"weights": 4}}, **FOUR)
    assert set(widths(run)) == {"uint4"}


def test_keys_that_cannot_take_effect_are_refused(source, tmp_path):
    with pytest.raises(ConfigError, match="no effect without --weight-only --bits 4"):
        calibrated(source, tmp_path, mixed_widths=False)
    with pytest.raises(ConfigError, match="cannot take `codec: split`"):
        quantcli.quant_embedding(source, tmp_path / "x.onnx", codec="split")


@pytest.mark.parametrize(("settings", "sizes"), [(FOUR, (0.185, 0.22)), ({}, (0.3, 0.4))], ids=str)
def test_tuning_for_a_size_fills_it_and_can_be_repeated(source, tmp_path, settings, sizes):
    small, large = (
        calibrated(source, tmp_path, f"at{i}", gates={"max_size_ratio": x}, **TUNE, **settings)
        for i, x in enumerate(sizes)
    )
    for run, size in zip((small, large), sizes, strict=True):
        assert run.report.passed and size - 0.03 < run.report.size_ratio <= size
    assert large.report.task.kl < small.report.task.kl
    again = calibrated(source, tmp_path, "again", config=large.report.tuned_config)
    assert again.output.read_bytes() == large.output.read_bytes()


def test_a_size_that_cannot_be_reached_fails_its_gate(source, tmp_path):
    gates, data = {"max_size_ratio": 0.05}, source.parent / "calib"
    result = quantcli.calibrate(source, data, tmp_path / "x.onnx", gates=gates, **TUNE, **FOUR)
    assert not result.passed and not result.report.calibration.tune.met


def test_dynamic_scales_use_the_methods_and_count_the_activations_error(source, tmp_path):
    fast, full = (
        calibrated(source, tmp_path, x, activation_scales="dynamic", effort=x)
        for x in ("fast", "balanced")
    )
    assert full.report.task.kl < fast.report.task.kl / 3 and full.report.kernels.dynamic
    assert full.methods["equalisation"].kept and full.report.kernels.integer_share > 0.99
    down = fast.report.calibration.layers[2]
    assert down.input is None and down.sqnr_db < down.weight.sqnr_db - 6


@pytest.mark.parametrize("signed", [False, True])
def test_searched_block_scales_lose_less_where_it_matters(signed):
    rng, type_ = np.random.default_rng(0), IntType(4, signed)
    matrix, importance = rng.standard_t(4, (1, 64, 200)).astype("f4"), rng.lognormal(0, 2, 64)

    def loss(scale, zero):
        scale, zero = (np.repeat(x, 32, 1) for x in (scale, zero.astype("f4")))
        error = (quantize(matrix, scale, zero, type_) - zero) * scale - matrix
        return importance @ np.square(error[0]).sum(1)

    even = block_qparams(matrix, type_, 32, None)
    assert loss(*block_qparams(matrix, type_, 32, importance.astype("f4"))) < 0.75 * loss(*even)
    assert np.isfinite(block_qparams(np.zeros_like(matrix), type_, 32, None)[0]).all()
