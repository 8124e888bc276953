"""The rules of the web, read off the files. `make check-targets` loads them in a browser."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantcli
from quantcli.reports.document import page_of
from quantcli.system.errors import ConfigError, ModelError
from tests.decoders import export, gated_language_model
from tests.nets import Net, graphs, op_types, uniform
from tests.quantize.runs import calibrated

FAST = {"target": "web", "effort": "fast", "keep_failed": True}
# WebGPU has none of these, so each would send tensors to the CPU and back.
ON_THE_CPU = {"Sum", "QuantizeLinear", "DequantizeLinear", "MatMulInteger", "BitShift"}


def alone(bits):
    return {"bits": {"weights": bits, "activations": "float"}}


def text_encoder(name="encoder"):
    """With a table, a Gemm, a Gelu, and a layer that no block divides."""
    net = Net(name)
    ids = net.input("ids", ["batch"], uniform(-300, 300), "i8")
    x = net.op("Gather", net.const(net.rng.normal(1, np.geomspace(0.2, 2, 64), (300, 64))), ids)
    x = net.op("Gemm", x, net.random(96, 64, scale=0.1), net.random(96), transB=1)
    gate = net.op("Add", net.op("Erf", net.op("Div", x, net.const(2**0.5))), net.const(1.0))
    x = net.dense(net.op("Mul", net.op("Mul", x, gate), net.const(0.5)), 96, 40)
    net.output(net.dense(x, 40, 32))
    return net


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The folder `hub` as on the Hub, beside `calib`."""
    monkeypatch.chdir(tmp_path)
    Path("hub/onnx").mkdir(parents=True)
    text_encoder().save(tmp_path).rename("hub/onnx/model.onnx")
    for name in ("model_fp16", "model_quantized", "model_qint8_avx512"):
        Path(f"hub/onnx/{name}.onnx").write_text("not read")
    own = {"kv_cache_dtype": {"q4f16": "float16"}, "use_external_data_format": True}
    Path("hub/config.json").write_text(json.dumps({"transformers.js_config": own}))


def into_site(**settings):
    return quantcli.calibrate("hub", "calib", "site", **FAST | settings).report


def files_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(("bits", "least_db"), [(4, 18), (8, 38)])
def test_weights_and_tables_stay_packed_on_webgpu(tmp_path, bits, least_db):
    run = calibrated(text_encoder(), tmp_path, **FAST, **alone(bits))
    kinds = op_types(run.output)
    assert (kinds.count("MatMulNBits"), kinds.count("GatherBlockQuantized")) == (2, 1)
    assert ON_THE_CPU.isdisjoint(kinds) and run.sqnr_db > least_db
    assert (run.report.client.device, run.report.latency) == ("webgpu", None)


def test_a_tied_head_and_its_lookup_share_one_copy_of_the_codes(tmp_path):
    run = calibrated(gated_language_model(depth=1), tmp_path, **FAST, **alone(8))
    assert [x.shape for x in run.constants.values() if x.size >= 1024 * 192] == [(1024, 6, 32)]
    assert run.report.embedding.tables[0].heads[0].form == "packed"
    assert ON_THE_CPU.isdisjoint(op_types(run.output)) and run.sqnr_db > 30


def test_a_tied_table_that_cannot_be_split_leaves_as_much_room_for_wide_layers(tmp_path):
    source = gated_language_model().save(tmp_path)
    on_cpu, on_web = (
        calibrated(source, tmp_path, name, target=name, **alone(4)).report
        for name in ("ort-cpu", "web")
    )
    wide = [
        sum(x.weight.dtype.endswith("int8") for x in y.calibration.layers) for y in (on_cpu, on_web)
    ]
    assert wide[1] >= wide[0] > 0


def test_a_gain_is_not_folded_into_a_head_that_holds_a_copy_of_the_table(tmp_path):
    net = Net("copied")
    rows = net.rng.normal(0, 1, (512, 64))
    x = net.op("Tanh", net.dense(net.op("Gather", net.const(rows), net.tokens(512)), 64, 64))
    net.output(net.op("MatMul", net.op("Mul", x, net.random(64)), net.const(rows.T)))
    run = calibrated(net, tmp_path, **FAST, **alone(8))
    assert run.report.embedding.tables[0].heads and run.report.size_ratio < 0.2


def test_a_table_that_no_block_divides_needs_no_float16_on_the_gpu(tmp_path):
    net = Net("narrow")
    net.output(net.op("Gather", net.random(2000, 24), net.tokens(2000)))
    run = calibrated(net, tmp_path, **FAST, **alone(4))
    halves = {name for name, x in run.constants.items() if x.dtype == np.float16}
    readers = {x.op_type for x in onnx.load(run.output).graph.node if halves & set(x.input)}
    assert readers == {"Cast"} and run.sqnr_db > 18


@pytest.mark.parametrize("target", ["web", "ort-cpu"])
def test_8_bits_load_in_an_old_runtime(tmp_path, target):
    net = text_encoder()
    net.versions(14, 10)
    run = calibrated(net, tmp_path, target=target, effort="fast")
    model = onnx.load(run.output)
    assert (model.ir_version, [x.version for x in model.opset_import]) == (8, [18])
    assert run.kernels["Gelu"] + run.kernels["BiasGelu"] == 1 and run.sqnr_db > 25


@pytest.mark.usefixtures("published")
def test_each_run_adds_its_variant_under_the_clients_name(monkeypatch):
    half = {"float_type": "float16"}
    gates = {"min_sqnr_db": 10}
    reports = [into_site(gates=gates, **x) for x in ({}, alone(4), alone(4) | half, half, {})]
    assert [x.client.dtype for x in reports] == ["q8", "q4", "q4f16", "fp16", "q8"]
    names = ["model_fp16.onnx", "model_q4.onnx", "model_q4f16.onnx", "model_quantized.onnx"]
    assert files_in("site/onnx") == names
    assert [x.warnings for x in reports] == [()] * 5
    assert json.loads(Path("site/config.json").read_text()) == {"transformers.js_config": {}}
    page = page_of(reports[0])
    assert '{ dtype: "q8", device: "wasm" }' in dict(page.blocks[0].rows)["Load with"]
    assert "never run in a browser" in page.verdict.text


@pytest.mark.usefixtures("published")
def test_external_data_is_declared_for_every_variant(monkeypatch):
    Path("hub/config.json").write_text("{}")
    monkeypatch.setattr("quantcli.graph.save.MAX_FILE_BYTES", 9000)
    monkeypatch.setattr("quantcli.graph.storage.STORED_FROM_BYTES", 1024)
    into_site(), into_site(**alone(8))
    graphs = ["model_int8.onnx", "model_quantized.onnx"]
    assert files_in("site/onnx") == sorted(x + end for x in graphs for end in ("", "_data"))
    own = json.loads(Path("site/config.json").read_text())["transformers.js_config"]
    assert own == {"use_external_data_format": dict.fromkeys(graphs, 1)}


@pytest.mark.usefixtures("published")
def test_variants_of_two_models_are_never_mixed():
    into_site(**alone(4))
    onnx.save(text_encoder("retrained").proto(), "hub/onnx/model.onnx")
    assert "model_q4.onnx came from another model" in into_site().warnings[0]
    assert files_in("site/onnx") == ["model_quantized.onnx"]


def test_an_encoder_gets_its_merged_decoder_whose_branches_share_their_codes(tmp_path):
    forms = ("decoder_model_merged.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx")
    folder, text = export(tmp_path / "model", "encoder_model.onnx", *forms)
    report = quantcli.calibrate(folder, text, tmp_path / "site", **FAST, **alone(8)).report
    names = ["decoder_model_merged_int8.onnx", "encoder_model_int8.onnx"]
    assert report.passed and files_in(tmp_path / "site/onnx") == names
    _, *branches = graphs(onnx.load(tmp_path / "site/onnx" / names[0]).graph)
    smaller, larger = sorted(
        ({x.input[1] for x in each.node if x.op_type == "MatMulNBits"} for each in branches),
        key=len,
    )
    assert smaller and smaller < larger
    with pytest.raises(ModelError, match="only a merged one"):
        graphs_named = ["encoder_model.onnx", *forms[1:]]
        quantcli.calibrate(folder, text, tmp_path / "site", graphs=graphs_named, **FAST)


@pytest.mark.parametrize(
    "settings",
    [{"bits": 4}, {"bits": 8, "float_type": "float16"}, {"gates": {"max_latency_ratio": 1}}],
    ids=str,
)
def test_what_no_browser_runs_or_shows_is_refused(settings):
    with pytest.raises(ConfigError, match="the target web"):
        quantcli.calibrate("model.onnx", "calib", "site", target="web", **settings)
